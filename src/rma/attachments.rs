//! The cache of XPMEM attachments, bounded in number and in pinned bytes.
//!
//! An attachment follows its owner's addresses, so nothing here is invalidated. But a page that was
//! touched through it stays pinned until it is detached, so touches are counted.

use crate::hash::mix;

/// Attachments are aligned to their size, within a segment.
pub const ATTACHMENT_BYTES: u64 = 32 << 20;
/// The longest range that may be asked for at once. With its margins it fits the least budget.
pub const MAX_TOUCH: usize = 2 << 20;
const GRANULE: usize = ATTACHMENT_BYTES as usize / 128;
const HINTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachmentId {
    /// The owner's token: segment ids alone are reused with pids.
    pub owner: u64,
    pub segment: u64,
    pub index: u64,
}

struct Entry<A> {
    id: AttachmentId,
    attachment: A,
    /// A bit for each granule that may have pinned pages.
    touched: u128,
    last_use: u64,
}

/// `A` is an attachment, which detaches when dropped.
pub struct Attachments<A> {
    entries: Vec<Entry<A>>,
    /// Where an attachment with this hash was last found.
    hints: [u16; HINTS],
    max_attachments: usize,
    max_granules: usize,
    /// How far from a touch the module may pin pages.
    margin: usize,
    granules: usize,
    clock: u64,
}

impl<A> Attachments<A> {
    pub fn new(max_attachments: usize, max_pinned: usize, margin: usize) -> Self {
        Self {
            entries: Vec::new(),
            hints: [0; HINTS],
            max_attachments,
            max_granules: max_pinned / GRANULE,
            margin,
            granules: 0,
            clock: 0,
        }
    }

    /// The attachment through which `len` bytes at `offset` are about to be touched. If attaching fails
    /// it is tried once more with all other attachments gone, as address space may be what is short.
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
            .entries
            .get(place)
            .is_some_and(|entry| entry.id == id && wanted & !entry.touched == 0)
        {
            place = self.admit(id, wanted, attach)?;
            self.hints[hint] = place as u16;
        }
        self.clock += 1;
        let entry = &mut self.entries[place];
        entry.last_use = self.clock;
        Some(&entry.attachment)
    }

    #[cold]
    fn admit(
        &mut self,
        id: AttachmentId,
        wanted: u128,
        attach: impl Fn() -> Option<A>,
    ) -> Option<usize> {
        let found = loop {
            let found = self.entries.iter().position(|entry| entry.id == id);
            let touched = found.map_or(0, |place| self.entries[place].touched);
            let fits = self.granules + (wanted & !touched).count_ones() as usize
                <= self.max_granules
                && (found.is_some() || self.entries.len() < self.max_attachments);
            // The wanted attachment goes last, and then only to shed what it has pinned.
            let age = |place: &usize| (Some(*place) == found, self.entries[*place].last_use);
            match (0..self.entries.len()).min_by_key(age).filter(|_| !fits) {
                Some(oldest) => self.evict(oldest),
                None => break found,
            }
        };
        let place = match found {
            Some(place) => place,
            None => {
                let attachment = attach().or_else(|| {
                    self.entries.clear();
                    self.granules = 0;
                    attach()
                })?;
                self.entries.push(Entry {
                    id,
                    attachment,
                    touched: 0,
                    last_use: 0,
                });
                self.entries.len() - 1
            }
        };
        let entry = &mut self.entries[place];
        self.granules += (wanted & !entry.touched).count_ones() as usize;
        entry.touched |= wanted;
        Some(place)
    }

    pub fn retain(&mut self, keep: impl Fn(AttachmentId) -> bool) {
        while let Some(place) = self.entries.iter().position(|entry| !keep(entry.id)) {
            self.evict(place);
        }
    }

    fn evict(&mut self, place: usize) {
        self.granules -= self.entries.swap_remove(place).touched.count_ones() as usize;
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
    fn attachments_and_pinned_bytes_stay_within_their_bounds() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (max_attachments, max_pinned) = (random.usize(1..12), random.usize(8..64) << 20);
            let mut cache = Attachments::new(max_attachments, max_pinned, MARGIN);
            let attached = RefCell::new(Vec::new());
            for _ in 0..300 {
                let id = id(random.u64(..16));
                let longest = MAX_TOUCH >> random.usize(..16);
                let len = random.usize(1..=longest);
                let offset = random.usize(..=ATTACHMENT_BYTES as usize - len);
                let attach = || {
                    let entry = Rc::new(StandIn {
                        id,
                        pinned: RefCell::default(),
                    });
                    attached.borrow_mut().push(Rc::downgrade(&entry));
                    Some(entry)
                };
                let entry = cache.touch(id, offset, len, attach).unwrap();
                assert_eq!(entry.id, id);
                let end = (offset + len + MARGIN).min(ATTACHMENT_BYTES as usize);
                entry
                    .pinned
                    .borrow_mut()
                    .extend(offset.saturating_sub(MARGIN) / PAGE..end.div_ceil(PAGE));

                let live: Vec<_> = attached
                    .borrow()
                    .iter()
                    .filter_map(|entry| entry.upgrade())
                    .collect();
                let pinned: usize = live
                    .iter()
                    .map(|entry| entry.pinned.borrow().len() * PAGE)
                    .sum();
                assert!(
                    live.len() <= max_attachments && pinned <= max_pinned,
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn the_least_recently_used_attachment_goes_first() {
        let mut cache = Attachments::new(2, usize::MAX, 0);
        let attaches = RefCell::new(Vec::new());
        for index in [1, 2, 1, 3, 1, 2] {
            cache.touch(id(index), 0, 1, || {
                attaches.borrow_mut().push(index);
                Some(())
            });
        }
        assert_eq!(attaches.into_inner(), [1, 2, 3, 2]);
    }

    #[test]
    fn a_failed_attach_is_retried_with_the_cache_empty() {
        let mut cache = Attachments::new(8, usize::MAX, 0);
        let space = Rc::new(());
        let attach = || (Rc::strong_count(&space) < 3).then(|| Rc::clone(&space));
        for index in 0..5 {
            assert!(cache.touch(id(index), 0, 1, attach).is_some());
        }
        assert!(cache.touch(id(9), 0, 1, || None).is_none());
        assert_eq!((cache.entries.len(), cache.granules), (0, 0));
    }
}
