//! A set of page numbers, as sorted runs that do not touch.

use std::ops::Range;

/// A run of pages.
pub type Run = Range<usize>;

pub struct Extents {
    runs: Vec<Run>,
    pages: usize,
}

impl Extents {
    /// An empty set of pages below `limit`. It never allocates again, as it is used inside `malloc`.
    pub fn new(limit: usize) -> Option<Self> {
        let mut runs = Vec::new();
        runs.try_reserve_exact(limit / 2 + 1).ok()?;
        Some(Self { runs, pages: 0 })
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn contains(&self, run: &Run) -> bool {
        let found = self.runs.get(self.first_past(run.start));
        found.is_some_and(|found| found.start <= run.start && run.end <= found.end)
    }

    /// None of `run` may be in the set.
    pub fn insert(&mut self, run: Run) {
        self.pages += run.len();
        let at = self.first_past(run.start);
        let joins_left = at > 0 && self.runs[at - 1].end == run.start;
        let joins_right = self.runs.get(at).is_some_and(|next| next.start == run.end);
        match (joins_left, joins_right) {
            (true, true) => self.runs[at - 1].end = self.runs.remove(at).end,
            (true, false) => self.runs[at - 1].end = run.end,
            (false, true) => self.runs[at].start = run.start,
            (false, false) => self.runs.insert(at, run),
        }
    }

    /// Returns how many pages of `run` were in the set.
    pub fn remove(&mut self, run: &Run) -> usize {
        let (mut at, mut removed) = (self.first_past(run.start), 0);
        while let Some(found) = self.runs.get(at).filter(|found| found.start < run.end) {
            let (left, right) = (found.start..run.start, run.end..found.end);
            removed += found.len() - left.len() - right.len();
            match (left.is_empty(), right.is_empty()) {
                (true, true) => {
                    self.runs.remove(at);
                    continue;
                }
                (true, false) => self.runs[at] = right,
                (false, true) => self.runs[at] = left,
                (false, false) => {
                    self.runs[at] = left;
                    self.runs.insert(at + 1, right);
                }
            }
            at += 1;
        }
        self.pages -= removed;
        removed
    }

    fn first_past(&self, page: usize) -> usize {
        self.runs.partition_point(|run| run.end <= page)
    }
}
