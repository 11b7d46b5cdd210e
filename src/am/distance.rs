//! Whether the receiver is so far away that it reads memory sooner than it reads our cache.
//!
//! Between the core complexes of an AMD processor, a long message moves twice as fast through memory.
//! Within one it moves half as fast. Processes and virtual CPUs move, so this is measured as it goes.

use std::cell::Cell;

use crate::cpu;
use crate::cpu::copy;

/// A load of a line that the receiver has written takes more ticks than this only if it is far. They
/// are 70 ns at 2.6 GHz. The system's clock would cost a system call on some machines.
const FAR: u64 = 180;
/// Anything can make a load slow, so one fast load outweighs several.
const SLOW_SAMPLES: u8 = 4;
const MOST_SLOW_SAMPLES: u8 = 2 * SLOW_SAMPLES;
/// How many questions go by between samples.
const WHEN_SURE: u8 = 48;
const WHEN_IN_DOUBT: u8 = 4;

pub struct Distance {
    is_measured: bool,
    until_sample: Cell<u8>,
    slow_samples: Cell<u8>,
}

impl Distance {
    /// It is measured unless `is_far` is given, or this processor has no such cores.
    pub fn new(is_far: Option<bool>) -> Self {
        Self {
            is_measured: is_far.is_none() && copy::has_distant_caches(),
            until_sample: Cell::new(0),
            slow_samples: Cell::new(if is_far == Some(true) {
                SLOW_SAMPLES
            } else {
                0
            }),
        }
    }

    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.slow_samples.get() >= SLOW_SAMPLES
    }

    /// Now and then, times `load`, which says whether the receiver had written since the last.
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
        let is_sure = was_written && matches!(self.slow_samples.get(), 0 | MOST_SLOW_SAMPLES);
        self.until_sample
            .set(if is_sure { WHEN_SURE } else { WHEN_IN_DOUBT });
    }

    fn note(&self, load: u64) {
        let slow = self.slow_samples.get();
        self.slow_samples.set(if load > FAR {
            (slow + 1).min(MOST_SLOW_SAMPLES)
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
        let (distance, slow, fast) = (Distance::new(None), 2 * FAR, FAR / 2);
        let is_far_after = |loads: &[u64]| {
            loads.iter().for_each(|&load| distance.note(load));
            distance.is_far()
        };
        assert!(!is_far_after(&[slow, slow, fast, slow, slow]));
        assert!(is_far_after(&[slow; 8]) && is_far_after(&[fast]));
        assert!(!is_far_after(&[fast]));
    }
}
