//! The offsets of an arena that are not in use.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each free range, by its start. No two touch.
pub struct FreeList(BTreeMap<u64, u64>);

impl FreeList {
    pub fn new(len: u64) -> Self {
        Self(BTreeMap::from([(0, len)]))
    }

    /// The lowest range of this length that ends at a multiple of `alignment`.
    pub fn take(&mut self, len: u64, alignment: u64) -> Option<Range<u64>> {
        let end_from = |first: u64| (first + len).next_multiple_of(alignment);
        let (&first, &end) = (self.0.iter()).find(|&(&first, &end)| end_from(first) <= end)?;
        let start = end_from(first) - len;
        self.0.remove(&first);
        let rest = [(first, start), (start + len, end)];
        self.0
            .extend(rest.into_iter().filter(|(from, to)| from < to));
        Some(start..start + len)
    }

    pub fn give(&mut self, range: Range<u64>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        match self.0.range_mut(..range.start).next_back() {
            Some((_, before)) if *before == range.start => *before = end,
            _ => drop(self.0.insert(range.start, end)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_all_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut free, mut live) = (FreeList::new(1000), Vec::<Range<u64>>::new());
        for _ in 0..5000 {
            let alignment = 1 << random.u32(..5);
            if let Some(new) = free.take(random.u64(1..90), alignment) {
                assert!(new.end <= 1000 && new.end % alignment == 0);
                assert!((live.iter()).all(|old| old.end <= new.start || new.end <= old.start));
                live.push(new);
            }
            for _ in 0..random.usize(..3).min(live.len()) {
                free.give(live.swap_remove(random.usize(..live.len())));
            }
        }
        live.into_iter().for_each(|range| free.give(range));
        assert_eq!(free.take(1000, 1), Some(0..1000));
    }
}
