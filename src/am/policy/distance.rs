//! Whether the receiver is so far away that it reads memory sooner than it reads our cache.
//!
//! Between the core complexes of an AMD processor, a long message moves twice as fast through memory.
//! Within one it moves half as fast. Processes and virtual CPUs move, so this is measured as it goes.

use std::cell::Cell;

use crate::cpu;
use crate::cpu::tuning::{FAR_LOAD_TICKS, FAR_SAMPLES, SAMPLE_EVERY_MESSAGES};

const MOST_SAMPLES: u8 = 2 * FAR_SAMPLES;

pub struct Distance {
    is_measured: bool,
    until_sample: Cell<u8>,
    slow_samples: Cell<u8>,
}

impl Distance {
    /// It is measured unless `is_far` is given, or this processor has no such cores.
    pub fn new(is_far: Option<bool>) -> Self {
        Self {
            is_measured: is_far.is_none() && cpu::has_distant_caches(),
            until_sample: Cell::new(0),
            slow_samples: Cell::new(if is_far == Some(true) { FAR_SAMPLES } else { 0 }),
        }
    }

    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.slow_samples.get() >= FAR_SAMPLES
    }

    /// Now and then, times `load`, which says whether the receiver has written its line since we last had it.
    #[inline(always)]
    pub fn sample(&self, load: impl Fn() -> bool) {
        match self.until_sample.get() {
            _ if !self.is_measured => {}
            0 => self.time(load),
            left => self.until_sample.set(left - 1),
        }
    }

    #[cold]
    fn time(&self, load: impl Fn() -> bool) {
        let (taken, was_written) = cpu::ticks_of(load);
        if was_written {
            self.note(taken);
        }
        let is_sure = was_written && matches!(self.slow_samples.get(), 0 | MOST_SAMPLES);
        self.until_sample
            .set(SAMPLE_EVERY_MESSAGES[usize::from(is_sure)]);
    }

    fn note(&self, load: u64) {
        let slow = self.slow_samples.get();
        self.slow_samples.set(if load > FAR_LOAD_TICKS {
            (slow + 1).min(MOST_SAMPLES)
        } else {
            slow / 2
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_odd_loads_change_nothing() {
        let (distance, slow, fast) = (Distance::new(None), 2 * FAR_LOAD_TICKS, FAR_LOAD_TICKS / 2);
        let is_far_after = |loads: &[u64]| {
            loads.iter().for_each(|&load| distance.note(load));
            distance.is_far()
        };
        assert!(!is_far_after(&[slow, slow, fast, slow, slow]));
        assert!(is_far_after(&[slow; 8]) && is_far_after(&[fast]));
        assert!(!is_far_after(&[fast]));
    }
}
