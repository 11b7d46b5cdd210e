//! The side that holds a key.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

use crate::peer::wire::{Key, Record};
use crate::rma::access::{Access, Direction};
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::runtime::Process;
use crate::span::Span;
use crate::{Error, Result};

thread_local! {
    /// A thread stands for a worker: one budget of windows serves all the keys that it uses.
    static ACCESS: Cell<Option<Box<Access>>> = const { Cell::new(None) };
}

/// Another process's [`Export`](super::Export). Threads may share it.
pub struct Remote {
    process: &'static Process,
    key: RemoteKey,
}

impl Remote {
    /// Opens a key. [`Error::NoAnswer`] means that the exporter may be stopped: try again.
    pub fn open(key: &[u8]) -> Result<Self> {
        let wire = Key::unpack(key)?;
        // Nothing would hold off the owner's revocation while we write.
        if wire.flags & Key::REVOCABLE == 0 {
            return Err(Error::Malformed("key"));
        }
        let process = super::process()?;
        process.directory.forget_dead();
        let key = RemoteKey::open(process, wire, ErrorMode::None)?;
        key.is_valid()?;
        Ok(Self { process, key })
    }

    /// The export's length in bytes.
    pub fn len(&self) -> usize {
        self.key.wire.len as usize
    }

    /// Whether the export has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads the ranges into `target`, one after another in the order given.
    ///
    /// They may be unsorted, overlapping or empty. Nothing is copied if one is out of bounds, or if
    /// their lengths do not add up to that of `target`.
    pub fn gather(&self, ranges: &[Range<usize>], target: &mut [u8]) -> Result<()> {
        self.copy(Direction::Get, extents(ranges), Span::of_mut(target))
    }

    /// Writes consecutive parts of `source` to the ranges. Where they overlap, the later one wins.
    ///
    /// It makes the same checks as [`Self::gather`].
    pub fn scatter(&self, ranges: &[Range<usize>], source: &[u8]) -> Result<()> {
        // SAFETY: borrowed for the call, and only read.
        let source = unsafe { Span::new(source.as_ptr(), source.len()) };
        self.copy(Direction::Put, extents(ranges), source)
    }

    /// `extents` are offsets and lengths.
    pub(super) fn copy(
        &self,
        direction: Direction,
        extents: impl Iterator<Item = (usize, usize)> + Clone,
        packed: Span,
    ) -> Result<()> {
        if self.process.is_inherited() {
            return Err(Error::Invalid("a forked child must open the key anew"));
        }
        let start = self.key.wire.start;
        let mut total = 0usize;
        for (offset, len) in extents.clone() {
            let address = start.wrapping_add(offset as u64);
            self.key.covers(address, len, direction.right())?;
            total = total.saturating_add(len);
        }
        if total != packed.len() {
            return Err(Error::Invalid(
                "the buffer's length is not the sum of the ranges' lengths",
            ));
        }
        let mut used = 0;
        let pairs = extents.map(move |(offset, len)| {
            used += len;
            (packed.part(used - len, len), start + offset as u64)
        });
        // The thread's storage may be gone as it ends, or be the parent's after a fork.
        let access = (ACCESS.try_with(Cell::take).ok().flatten())
            .filter(|access| std::ptr::eq(access.process, self.process))
            .unwrap_or_else(|| Box::new(Access::new(self.process)));
        let outcome = access.copy_many(&self.key, direction, pairs);
        let _ = ACCESS.try_with(|kept| kept.set(Some(access)));
        outcome
    }
}

/// A range that runs backwards gets a length that no export has.
fn extents(ranges: &[Range<usize>]) -> impl Iterator<Item = (usize, usize)> + Clone {
    ranges
        .iter()
        .map(|range| (range.start, range.end.wrapping_sub(range.start)))
}

impl fmt::Debug for Remote {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pid = self.key.wire.owner.pid;
        write!(out, "Remote({} bytes of process {pid})", self.len())
    }
}
