//! Tells buffers whose pages stay from addresses that merely come back.
//!
//! Faulting a buffer into an attachment costs more than one copy saves. So from a buffer's second
//! transfer on, one page of it is read through the attachment. If that needs no fault, the page has
//! been mapped since the last time, and the buffer is worth mapping. Unmapping a buffer takes its
//! pages out of every attachment, so one that is mapped anew each time never passes.

use crate::cpu::tuning;
use crate::hash::mix;

const ENTRIES: usize = 1024;
const MAX_PAUSE: u8 = 6;

#[derive(Clone, Copy, Default)]
struct Entry {
    tag: u32,
    /// Transfers until the next probe.
    wait: u8,
    /// Probes in a row that faulted.
    misses: u8,
    reused: bool,
}

#[derive(Default)]
pub struct Reuse(Vec<Entry>);

impl Reuse {
    /// Whether to map this transfer. The function probes the byte at an offset in the buffer.
    pub fn is_reused(
        &mut self,
        owner: u64,
        address: u64,
        len: usize,
        page_has_stayed: impl FnOnce(usize) -> bool,
    ) -> bool {
        let (entry, tag) = self.entry(owner, address);
        if entry.tag != tag {
            *entry = Entry {
                tag,
                ..Entry::default()
            };
        } else if entry.wait > 0 {
            entry.wait -= 1;
        } else {
            // Deep enough to be past what malloc keeps when it trims its heap, and the same page for
            // lengths that vary a little.
            let offset = (len / 2)
                .checked_ilog2()
                .map_or(0, |bits| 1 << bits.min(18));
            entry.reused = page_has_stayed(offset);
            entry.misses = if entry.reused {
                0
            } else {
                (entry.misses + 1).min(MAX_PAUSE + 1)
            };
            entry.wait = match entry.misses {
                0 => (tuning::REUSE_TRUSTED_BYTES / len.max(1)).min(64) as u8,
                // The first miss is to be expected.
                misses => (1 << (misses - 1)) - 1,
            };
        }
        entry.reused
    }

    /// Starts a buffer afresh, after a transfer of it failed.
    pub fn forget(&mut self, owner: u64, address: u64) {
        *self.entry(owner, address).0 = Entry::default();
    }

    fn entry(&mut self, owner: u64, address: u64) -> (&mut Entry, u32) {
        self.0.resize(ENTRIES, Entry::default());
        let hash = mix(mix(address) ^ owner);
        (
            &mut self.0[hash as usize % ENTRIES],
            (hash >> 32) as u32 | 1,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of `count` transfers are mapped, and how many were probed. `remapped` says whether the
    /// buffer was mapped anew before a transfer.
    fn run(count: usize, remapped: impl Fn(usize) -> bool) -> (Vec<bool>, usize) {
        let (mut reuse, mut page_present, mut probes) = (Reuse::default(), false, 0);
        let mapped = (0..count).map(|transfer| {
            page_present &= !remapped(transfer);
            reuse.is_reused(1, 0x7000_0000, 4 << 20, |_| {
                probes += 1;
                std::mem::replace(&mut page_present, true)
            })
        });
        (mapped.collect(), probes)
    }

    #[test]
    fn a_kept_buffer_is_mapped_from_its_third_transfer() {
        assert_eq!(run(5, |_| false).0, [false, false, true, true, true]);
    }

    #[test]
    fn a_buffer_mapped_anew_each_time_is_never_mapped_and_seldom_probed() {
        let (mapped, probes) = run(1000, |_| true);
        assert!(!mapped.contains(&true));
        assert!(probes < 25, "{probes}");
    }

    #[test]
    fn a_buffer_changes_sides_with_its_habits() {
        let (mapped, _) = run(400, |transfer| (100..200).contains(&transfer));
        assert!(mapped[99] && !mapped[100..200].contains(&true) && mapped[300]);
    }

    #[test]
    fn new_addresses_are_not_even_probed() {
        let mut reuse = Reuse::default();
        assert!(
            !(0..10_000).any(|page| reuse.is_reused(1, page << 12, 1 << 20, |_| panic!("probed")))
        );
    }
}
