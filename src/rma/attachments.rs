//! The cache of XPMEM windows, bounded in number and in pinned bytes.
//!
//! A window follows its owner's addresses, so nothing here is invalidated (but see `reuse`).
//! But a page that was
//! touched through it stays pinned until it is detached, so touches are counted.

use crate::hash::mix;

/// Attachments are aligned to their size, within a segment.
pub const WINDOW: u64 = 32 << 20;
/// The longest range that may be asked for at once. With its margins it fits the least budget.
pub const MAX_TOUCH: usize = 2 << 20;
const GRANULE: usize = WINDOW as usize / 128;
const HINTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachmentId {
    /// The owner's token: segment ids alone are reused with pids.
    pub owner: u64,
    pub segment: u64,
    pub index: u64,
}

struct Window<A> {
    id: AttachmentId,
    attachment: A,
    /// A bit for each granule that may have pinned pages.
    touched: u128,
    last_use: u64,
}

/// `A` is an attachment, which detaches when dropped.
pub struct Attachments<A> {
    windows: Vec<Window<A>>,
    /// Where a window with this hash was last found.
    hints: [u16; HINTS],
    max_windows: usize,
    max_granules: usize,
    /// How far from a touch the module may pin pages.
    margin: usize,
    granules: usize,
    clock: u64,
}

impl<A> Attachments<A> {
    pub fn new(max_windows: usize, max_pinned: usize, margin: usize) -> Self {
        Self {
            windows: Vec::new(),
            hints: [0; HINTS],
            max_windows,
            max_granules: max_pinned / GRANULE,
            margin,
            granules: 0,
            clock: 0,
        }
    }

    /// The window through which `len` bytes at `offset` are about to be touched. If attaching fails
    /// it is tried once more with all other windows gone, as address space may be what is short.
    #[inline]
    pub fn touch(
        &mut self,
        id: AttachmentId,
        offset: usize,
        len: usize,
        attach: impl Fn() -> Option<A>,
    ) -> Option<&A> {
        let first = offset.saturating_sub(self.margin) / GRANULE;
        let last = ((offset + len + self.margin).div_ceil(GRANULE) - 1).min(127);
        let wanted = (u128::MAX >> (127 - last)) & (u128::MAX << first);
        let hint = mix(id.owner ^ id.segment ^ id.index) as usize % HINTS;
        let mut place = usize::from(self.hints[hint]);
        if !self
            .windows
            .get(place)
            .is_some_and(|window| window.id == id && wanted & !window.touched == 0)
        {
            place = self.admit(id, wanted, attach)?;
            self.hints[hint] = place as u16;
        }
        self.clock += 1;
        let window = &mut self.windows[place];
        window.last_use = self.clock;
        Some(&window.attachment)
    }

    #[cold]
    fn admit(
        &mut self,
        id: AttachmentId,
        wanted: u128,
        attach: impl Fn() -> Option<A>,
    ) -> Option<usize> {
        let found = loop {
            let found = self.windows.iter().position(|window| window.id == id);
            let touched = found.map_or(0, |place| self.windows[place].touched);
            let fits = self.granules + (wanted & !touched).count_ones() as usize
                <= self.max_granules
                && (found.is_some() || self.windows.len() < self.max_windows);
            // The wanted window goes last, and then only to shed what it has pinned.
            let age = |place: &usize| (Some(*place) == found, self.windows[*place].last_use);
            match (0..self.windows.len()).min_by_key(age).filter(|_| !fits) {
                Some(oldest) => self.evict(oldest),
                None => break found,
            }
        };
        let place = match found {
            Some(place) => place,
            None => {
                let attachment = attach().or_else(|| {
                    self.windows.clear();
                    self.granules = 0;
                    attach()
                })?;
                self.windows.push(Window {
                    id,
                    attachment,
                    touched: 0,
                    last_use: 0,
                });
                self.windows.len() - 1
            }
        };
        let window = &mut self.windows[place];
        self.granules += (wanted & !window.touched).count_ones() as usize;
        window.touched |= wanted;
        Some(place)
    }

    fn evict(&mut self, place: usize) {
        self.granules -= self.windows.swap_remove(place).touched.count_ones() as usize;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeSet;
    use std::rc::Rc;

    use super::*;

    const PAGE: usize = 4096;
    const MARGIN: usize = 48 * PAGE;

    /// A stand-in for an attachment: it records the pages that a module would pin.
    struct StandIn {
        id: AttachmentId,
        pinned: RefCell<BTreeSet<usize>>,
    }

    fn id(index: u64) -> AttachmentId {
        AttachmentId {
            owner: index % 3,
            segment: 7,
            index,
        }
    }

    #[test]
    fn windows_and_pinned_bytes_stay_within_their_bounds() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (max_windows, max_pinned) = (random.usize(1..12), random.usize(8..64) << 20);
            let mut windows = Attachments::new(max_windows, max_pinned, MARGIN);
            let attached = RefCell::new(Vec::new());
            for _ in 0..300 {
                let id = id(random.u64(..16));
                let longest = MAX_TOUCH >> random.usize(..16);
                let len = random.usize(1..=longest);
                let offset = random.usize(..=WINDOW as usize - len);
                let attach = || {
                    let window = Rc::new(StandIn {
                        id,
                        pinned: RefCell::default(),
                    });
                    attached.borrow_mut().push(Rc::downgrade(&window));
                    Some(window)
                };
                let window = windows.touch(id, offset, len, attach).unwrap();
                assert_eq!(window.id, id);
                let end = (offset + len + MARGIN).min(WINDOW as usize);
                window
                    .pinned
                    .borrow_mut()
                    .extend(offset.saturating_sub(MARGIN) / PAGE..end.div_ceil(PAGE));

                let live: Vec<_> = attached
                    .borrow()
                    .iter()
                    .filter_map(|window| window.upgrade())
                    .collect();
                let pinned: usize = live
                    .iter()
                    .map(|window| window.pinned.borrow().len() * PAGE)
                    .sum();
                assert!(
                    live.len() <= max_windows && pinned <= max_pinned,
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn the_least_recently_used_window_goes_first() {
        let mut windows = Attachments::new(2, usize::MAX, 0);
        let attaches = RefCell::new(Vec::new());
        for index in [1, 2, 1, 3, 1, 2] {
            windows.touch(id(index), 0, 1, || {
                attaches.borrow_mut().push(index);
                Some(())
            });
        }
        assert_eq!(attaches.into_inner(), [1, 2, 3, 2]);
    }

    #[test]
    fn a_failed_attach_is_retried_with_the_cache_empty() {
        let mut windows = Attachments::new(8, usize::MAX, 0);
        let space = Rc::new(());
        let attach = || (Rc::strong_count(&space) < 3).then(|| Rc::clone(&space));
        for index in 0..5 {
            assert!(windows.touch(id(index), 0, 1, attach).is_some());
        }
        assert!(windows.touch(id(9), 0, 1, || None).is_none());
        assert_eq!((windows.windows.len(), windows.granules), (0, 0));
    }
}
