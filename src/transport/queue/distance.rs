//! Whether the receiver is so far away that it reads memory sooner than it reads our cache.
//!
//! Between the core complexes of an AMD processor, a long burst moves twice as fast through memory.
//! Within one it moves half as fast. Processes and virtual CPUs move, so this is measured as it goes.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A load of a line that the receiver has written takes longer than this only if it is far.
const FAR: Duration = Duration::from_nanos(70);
const QUESTIONS_PER_SAMPLE: u8 = 16;
/// Anything can make a load slow, so one fast load outweighs several.
const SLOW_SAMPLES: u8 = 4;

#[derive(Default)]
pub struct Distance {
    until_sample: Cell<u8>,
    slow_samples: Cell<u8>,
}

impl Distance {
    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.slow_samples.get() >= SLOW_SAMPLES
    }

    /// Now and then, times `load`, which says whether the receiver had written since the last.
    #[inline(always)]
    pub fn sample(&self, load: impl Fn() -> bool) {
        match self.until_sample.get() {
            0 => self.time(load),
            left => self.until_sample.set(left - 1),
        }
    }

    #[cold]
    fn time(&self, load: impl Fn() -> bool) {
        let start = Instant::now();
        let before = Instant::now();
        let was_written = load();
        let taken = before.elapsed().saturating_sub(before - start);
        if was_written {
            self.note(taken);
        }
        self.until_sample.set(if was_written {
            QUESTIONS_PER_SAMPLE
        } else {
            QUESTIONS_PER_SAMPLE / 4
        });
    }

    fn note(&self, load: Duration) {
        let slow = self.slow_samples.get();
        self.slow_samples.set(if load > FAR {
            (slow + 1).min(2 * SLOW_SAMPLES)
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
        let (distance, slow, fast) = (Distance::default(), 2 * FAR, FAR / 2);
        let is_far_after = |loads: &[Duration]| {
            loads.iter().for_each(|&load| distance.note(load));
            distance.is_far()
        };
        assert!(!is_far_after(&[slow, slow, fast, slow, slow]));
        assert!(is_far_after(&[slow; 8]) && is_far_after(&[fast]));
        assert!(!is_far_after(&[fast]));
    }
}
