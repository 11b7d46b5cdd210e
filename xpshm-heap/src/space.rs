//! Which pages are free, and which of those keep their memory for the next block.

use std::mem;

use crate::extents::{Extents, Run};

pub struct Space {
    free: Extents,
    /// The free pages that may hold memory, and old bytes.
    cached: Extents,
    /// The run that was freed last. It is cached, but in neither set, as it is often taken next.
    parked: Run,
    /// Grows towards `cache_max` while the program asks again for what went back to the system.
    cache_limit: usize,
    cache_max: usize,
    /// Pages that went back to the system, and that have not been asked for again.
    evicted: usize,
}

impl Space {
    /// All sizes are in pages.
    pub fn new(pages: usize, cache_min: usize, cache_max: usize) -> Option<Self> {
        let mut free = Extents::new(pages)?;
        free.insert(0..pages);
        Some(Self {
            free,
            cached: Extents::new(pages)?,
            parked: 0..0,
            cache_limit: cache_min.min(cache_max),
            cache_max,
            evicted: 0,
        })
    }

    pub fn free_pages(&self) -> usize {
        self.free.pages() + self.parked.len()
    }

    fn unpark(&mut self) {
        if !self.parked.is_empty() {
            self.free.insert(self.parked.clone());
            self.cached.insert(mem::take(&mut self.parked));
        }
    }

    /// The tightest place in the cache, or else the lowest of all. `align` is a power of two.
    pub fn find(&mut self, pages: usize, align: usize) -> Option<Run> {
        if self.parked.len() == pages && self.parked.start & (align - 1) == 0 {
            return Some(self.parked.clone());
        }
        self.unpark();
        let place = |run: &Run| {
            let start = (run.start + align - 1) & !(align - 1);
            (start + pages <= run.end).then_some(start..start + pages)
        };
        let fitting = self.cached.runs().iter().filter(|run| place(run).is_some());
        match fitting.min_by_key(|run| run.len()) {
            Some(run) => place(run),
            None => self.free.runs().iter().find_map(place),
        }
    }

    pub fn is_free(&mut self, run: &Run) -> bool {
        self.unpark();
        self.free.contains(run)
    }

    pub fn is_cached(&self, run: &Run) -> bool {
        *run == self.parked || self.cached.contains(run)
    }

    /// Takes a run that has just been found free, and tells whether it holds only zeros.
    pub fn take(&mut self, run: &Run) -> bool {
        if *run == self.parked {
            self.parked = 0..0;
            return false;
        }
        self.free.remove(run);
        let cached = self.cached.remove(run);
        if cached < run.len() && run.len() <= self.cache_max {
            let missed = self.evicted.min(run.len() - cached);
            self.evicted -= missed;
            self.cache_limit = self.cache_max.min(self.cache_limit + missed);
        }
        cached == 0
    }

    /// Frees a run that has been in use.
    pub fn give(&mut self, run: Run) {
        self.unpark();
        self.parked = run;
    }

    /// Takes a run out of a cache that is too full, or with `all` out of any. The caller empties
    /// it, and then calls [`Space::give_empty`].
    pub fn evict(&mut self, all: bool) -> Option<Run> {
        if !all && self.cached.pages() + self.parked.len() <= self.cache_limit {
            return None;
        }
        self.unpark();
        let run = self.cached.runs().iter().max_by_key(|run| run.len())?;
        let run = run.clone();
        self.cached.remove(&run);
        self.free.remove(&run);
        self.evicted = self.cache_max.min(self.evicted + run.len());
        Some(run)
    }

    pub fn give_empty(&mut self, run: Run) {
        self.free.insert(run);
    }

    /// Notes that every free page may have been given memory.
    pub fn cache_all(&mut self) {
        self.unpark();
        for run in self.free.runs() {
            self.cached.remove(run);
            self.cached.insert(run.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Page {
        Empty,
        Cached,
        Used,
    }

    fn trim(space: &mut Space, model: &mut [Page]) -> usize {
        let mut evicted = 0;
        while let Some(run) = space.evict(false) {
            assert!(model[run.clone()].iter().all(|&page| page == Page::Cached));
            model[run.clone()].fill(Page::Empty);
            evicted += run.len();
            space.give_empty(run);
        }
        evicted
    }

    #[test]
    fn agrees_with_a_model_of_every_page() {
        const PAGES: usize = 300;
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut space = Space::new(PAGES, 8, 64).unwrap();
            let room = (space.free.runs().as_ptr(), space.cached.runs().as_ptr());
            let (mut model, mut live) = ([Page::Empty; PAGES], Vec::new());
            for _ in 0..2000 {
                if live.is_empty() || random.u8(..100) < 55 {
                    let pages = random.usize(1..=1 + seed as usize);
                    let align = 1 << random.u8(..4);
                    let fits = |start: usize| !model[start..start + pages].contains(&Page::Used);
                    let Some(run) = space.find(pages, align) else {
                        assert!(!(0..=PAGES - pages).step_by(align).any(fits), "{seed}");
                        continue;
                    };
                    assert!(fits(run.start), "{seed}");
                    assert_eq!((run.len(), run.start % align), (pages, 0));
                    let zeros = !model[run.clone()].contains(&Page::Cached);
                    assert_eq!(space.take(&run), zeros, "{seed}");
                    assert!(!space.is_cached(&run) && !space.is_free(&run));
                    model[run.clone()].fill(Page::Used);
                    live.push(run);
                } else {
                    let run: Run = live.swap_remove(random.usize(..live.len()));
                    model[run.clone()].fill(Page::Cached);
                    space.give(run);
                    trim(&mut space, &mut model);
                }
                let count = |kind| model.iter().filter(|&&page| page == kind).count();
                assert_eq!(space.free_pages(), PAGES - count(Page::Used), "{seed}");
                assert_eq!(
                    space.cached.pages() + space.parked.len(),
                    count(Page::Cached),
                    "{seed}"
                );
                assert!(count(Page::Cached) <= 64, "{seed}");
            }
            let after = (space.free.runs().as_ptr(), space.cached.runs().as_ptr());
            assert_eq!(room, after, "the sets have grown");
        }
    }

    #[test]
    fn a_loop_soon_keeps_its_pages() {
        let (mut space, mut model) = (Space::new(300, 8, 64).unwrap(), [Page::Cached; 300]);
        let evicted = [(); 3].map(|()| {
            let run = space.find(40, 1).unwrap();
            space.take(&run);
            space.give(run);
            trim(&mut space, &mut model)
        });
        assert_eq!(evicted, [40, 0, 0]);
    }
}
