//! When the memory that a burst has touched goes back to the system.

use std::cell::Cell;

use crate::cpu::tuning::LULL_TICKS;

#[derive(Default)]
pub struct Lull {
    /// Since the last use. `None` while there is nothing to give back.
    ticks: Cell<Option<u16>>,
    /// Senders pay for each time with page faults, so the next takes a lull twice as long.
    times: Cell<u8>,
}

impl Lull {
    #[inline(always)]
    pub fn note_use(&self) {
        self.ticks.set(Some(0));
    }

    /// Calls `give_back` if that is due. It returns whether it could.
    pub fn tick(&self, give_back: impl FnOnce() -> bool) {
        let ticks = self.ticks.get().map(|ticks| ticks.saturating_add(1));
        self.ticks.set(ticks);
        let is_due = |ticks| u64::from(ticks) >= LULL_TICKS << self.times.get();
        if ticks.is_some_and(is_due) && give_back() {
            self.ticks.set(None);
            self.times.set(self.times.get() + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_time_takes_a_use_and_a_longer_lull() {
        let lull = Lull::default();
        let ticks_until_due = || {
            (1..100).find(|_| {
                let mut is_due = false;
                lull.tick(|| !std::mem::replace(&mut is_due, true));
                is_due
            })
        };
        for expected in [LULL_TICKS, 2 * LULL_TICKS, 4 * LULL_TICKS] {
            assert_eq!(ticks_until_due(), None);
            lull.note_use();
            assert_eq!(ticks_until_due(), Some(expected));
        }
    }
}
