//! Whether the receiver is so far away that it reads memory sooner than it reads our cache.
//!
//! Between the core complexes of an AMD processor, a long message moves twice as fast through memory.
//! Within one it moves half as fast. Processes and virtual CPUs move, so this is measured as it goes.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use crate::cpu;
use crate::cpu::tuning::{FAR_LOAD_TICKS, FAR_SAMPLES, SAMPLE_EVERY_MESSAGES};
use crate::sync::Word;

const MOST_SAMPLES: u8 = 2 * FAR_SAMPLES;

pub struct Distance {
    is_measured: bool,
    until_sample: Cell<u8>,
    slow_samples: Cell<u8>,
    has_been_near: Cell<bool>,
}

impl Distance {
    /// It is measured unless `is_far` is given, or this processor has no such cores.
    pub fn new(is_far: Option<bool>) -> Self {
        Self {
            is_measured: is_far.is_none() && cpu::has_distant_caches(),
            until_sample: Cell::new(0),
            slow_samples: Cell::new(if is_far == Some(true) { FAR_SAMPLES } else { 0 }),
            has_been_near: Cell::new(is_far == Some(false)),
        }
    }

    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.slow_samples.get() >= FAR_SAMPLES
    }

    pub fn has_been_near(&self) -> bool {
        self.has_been_near.get()
    }

    /// Now and then, times a load of `word`, after `warm` has brought its page into the TLB. `is_new` then
    /// says whether the receiver has written its line since we last had it.
    #[inline(always)]
    pub fn sample(&self, warm: impl Fn(), word: &Word, is_new: impl Fn(u64) -> bool) {
        match self.until_sample.get() {
            _ if !self.is_measured => {}
            0 => self.time(warm, word, is_new),
            left => self.until_sample.set(left - 1),
        }
    }

    #[cold]
    fn time(&self, warm: impl Fn(), word: &Word, is_new: impl Fn(u64) -> bool) {
        warm();
        let (taken, value) = cpu::ticks_of(|| word.load(Relaxed));
        let was_written = is_new(value);
        if was_written {
            self.note(taken);
        }
        let is_sure = was_written && matches!(self.slow_samples.get(), 0 | MOST_SAMPLES);
        self.until_sample
            .set(SAMPLE_EVERY_MESSAGES[usize::from(is_sure)]);
    }

    fn note(&self, load: u64) {
        let slow = self.slow_samples.get();
        (self.has_been_near).set(self.has_been_near() || load <= FAR_LOAD_TICKS);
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
        assert!(!is_far_after(&[slow, slow]) && !distance.has_been_near());
        assert!(!is_far_after(&[fast, slow, slow]) && distance.has_been_near());
        assert!(is_far_after(&[slow; 8]) && is_far_after(&[fast]));
        assert!(!is_far_after(&[fast]));
    }
}
