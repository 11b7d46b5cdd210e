//! A working XPMEM, and the exporting side of it.

use std::sync::{Arc, PoisonError, RwLock};

use crate::attach::Permit;
use crate::backend::Backend;
use crate::constants::WHOLE_SPACE;
use crate::driver::Driver;
use crate::error::Error;
use crate::memory::{end_of_user_space, page_size};
use crate::variant::Variant;

/// Only the same user gets in.
const MODE: usize = 0o600;

/// HPE's module allows a process 65,535 exports in its life, so ranges are widened to this.
const HULL: usize = 1 << 30;

/// Names an export to other processes on this node. Ids are guessable, and reused after an exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentId(pub i64);

/// An export, and the exporter's addresses that it spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// What a peer takes a [`Permit`] for.
    pub id: SegmentId,
    /// The address at offset 0.
    pub base: usize,
    /// The length in bytes, a whole number of pages.
    pub len: usize,
}

impl Extent {
    /// Whether all of the range is in the export.
    pub fn contains(&self, address: usize, len: usize) -> bool {
        address
            .checked_sub(self.base)
            .and_then(|offset| offset.checked_add(len))
            .is_some_and(|end| end <= self.len)
    }
}

/// An export with mode 0600, withdrawn on drop. It follows the addresses, whatever is mapped there.
///
/// An HPE library without a remove call keeps the export until the process exits.
#[derive(Debug)]
pub struct Segment {
    driver: Arc<Driver>,
    extent: Extent,
}

impl Segment {
    fn new(driver: &Arc<Driver>, base: usize, len: usize) -> Result<Self, Error> {
        let id = SegmentId(driver.backend()?.make(base, len, MODE)?);
        let len = if len == WHOLE_SPACE {
            end_of_user_space()
        } else {
            len
        };
        Ok(Self {
            driver: Arc::clone(driver),
            extent: Extent { id, base, len },
        })
    }

    /// The id to send to a peer.
    pub fn id(&self) -> SegmentId {
        self.extent.id
    }

    /// The id and the addresses.
    pub fn extent(&self) -> Extent {
        self.extent
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.driver.undo(|backend| backend.remove(self.extent.id.0));
    }
}

/// An XPMEM that has passed its self-test. Clones share it.
///
/// The exports that [`covering`](Self::covering) gives last until the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Xpmem(Arc<Exports>);

#[derive(Debug)]
struct Exports {
    driver: Arc<Driver>,
    whole: Option<Segment>,
    hulls: RwLock<Vec<Segment>>,
}

impl Xpmem {
    pub(crate) fn exporting_whole_space(driver: &Arc<Driver>) -> Result<Self, Error> {
        Ok(Self::new(
            driver,
            Some(Segment::new(driver, 0, WHOLE_SPACE)?),
        ))
    }

    pub(crate) fn exporting_ranges(driver: &Arc<Driver>) -> Self {
        Self::new(driver, None)
    }

    fn new(driver: &Arc<Driver>, whole: Option<Segment>) -> Self {
        Self(Arc::new(Exports {
            driver: Arc::clone(driver),
            whole,
            hulls: RwLock::default(),
        }))
    }

    /// The back end in use.
    pub fn variant(&self) -> Variant {
        self.0.driver.variant
    }

    /// The back end's own calls, which outlive this value and its exports.
    pub fn backend(&self) -> Result<Arc<dyn Backend>, Error> {
        self.0.driver.backend().cloned()
    }

    /// False once the program has closed the device. The addresses of attachments may then be anything's.
    /// It costs a system call.
    pub fn is_open(&self) -> bool {
        self.0
            .driver
            .backend()
            .is_ok_and(|backend| backend.is_open())
    }

    /// Whether one export covers the whole address space.
    pub fn exports_whole_space(&self) -> bool {
        self.0.whole.is_some()
    }

    /// An export that holds the range. It is cheap enough to call for every message.
    ///
    /// That is the whole address space where the back end can export it, and otherwise the range
    /// widened to 1 GiB boundaries, exported at its first use. So the base is a multiple of 1 GiB.
    pub fn covering(&self, address: usize, len: usize) -> Result<Extent, Error> {
        // Before any lock, which a forked child may have inherited held.
        self.0.driver.backend()?;
        let holding = |segments: &[Segment]| {
            segments
                .iter()
                .map(Segment::extent)
                .find(|extent| extent.contains(address, len))
        };
        let known = holding(self.0.whole.as_slice())
            .or_else(|| holding(&self.0.hulls.read().unwrap_or_else(PoisonError::into_inner)));
        if let Some(extent) = known {
            return Ok(extent);
        }
        let mut hulls = self.0.hulls.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(extent) = holding(&hulls) {
            return Ok(extent);
        }
        let hull = self.export_widened(address, len.max(1), HULL)?;
        let extent = hull.extent;
        hulls.push(hull);
        Ok(extent)
    }

    /// Exports only the pages that hold the range, until the segment is dropped.
    ///
    /// Each call spends one of the process's limited number of exports. For huge pages on HPE
    /// systems, start the range on a 2 MiB boundary.
    pub fn export(&self, address: usize, len: usize) -> Result<Segment, Error> {
        self.export_widened(address, len, page_size())
    }

    fn export_widened(&self, address: usize, len: usize, unit: usize) -> Result<Segment, Error> {
        let (base, end) = widen(address, len, unit).ok_or(Error::Range {
            start: address,
            len,
        })?;
        Segment::new(&self.0.driver, base, end - base)
    }

    /// Asks for read and write access to an export, which may be this process's own.
    ///
    /// HPE's module allows a process 65,535 of these in its life, so keep the permit.
    pub fn permit(&self, id: SegmentId) -> Result<Permit, Error> {
        Permit::new(&self.0.driver, id.0)
    }
}

/// The start and end of the range, moved out to multiples of `unit` but not out of user space.
fn widen(address: usize, len: usize, unit: usize) -> Option<(usize, usize)> {
    let end = address.checked_add(len).filter(|_| len > 0)?;
    let limit = if end <= end_of_user_space() {
        end_of_user_space()
    } else {
        usize::MAX
    };
    Some((
        address - address % unit,
        end.checked_next_multiple_of(unit)?.min(limit),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hulls_are_aligned_and_stop_at_the_end_of_user_space() {
        assert_eq!(widen(HULL + 5, 10, HULL), Some((HULL, 2 * HULL)));
        assert_eq!(widen(HULL - 1, 2, HULL), Some((0, 2 * HULL)));
        assert_eq!(widen(HULL, HULL, HULL), Some((HULL, 2 * HULL)));
        let end = end_of_user_space();
        assert_eq!(
            widen(end - 8, 8, HULL),
            Some(((end - 8) / HULL * HULL, end))
        );
    }

    #[test]
    fn empty_and_wrapping_ranges_have_no_hull() {
        assert_eq!(widen(HULL, 0, HULL), None);
        assert_eq!(widen(usize::MAX - 3, 8, HULL), None);
        assert_eq!(widen(usize::MAX - 8, 4, HULL), None);
    }

    #[test]
    fn an_extent_contains_only_its_own_bytes() {
        let extent = Extent {
            id: SegmentId(1),
            base: 4096,
            len: 8192,
        };
        assert!(extent.contains(4096, 8192));
        assert!(!extent.contains(4095, 1));
        assert!(!extent.contains(4097, 8192));
        assert!(!extent.contains(8192, usize::MAX));
    }
}
