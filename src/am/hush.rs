//! Leaves a reply's cache line alone until the reply is due.
//!
//! A receiver that polls a line takes it from the sender, who must then fetch it again to write. So
//! after a request, the first look waits for as long as replies have lately taken. That saves one of
//! the line's two trips. Nothing here affects correctness.

use std::cell::Cell;
use std::hint::black_box;

/// Times are turns of an empty loop, of about a clock cycle each.
const LONGEST: u32 = 2048;
/// Their ratio sets how many first looks come too early: one in five.
const SHORTER: u32 = 2;
const LONGER: u32 = 8;
/// A reply that is not there after so many more looks is not worth timing.
const LOOKS: u32 = 1024;
const MOST_SKIPPED: u32 = 255;

#[derive(Default)]
pub struct PollDelay {
    due: Cell<bool>,
    length: Cell<u32>,
    /// After replies that were slow: how many requests are yet to go untimed, and how many last did.
    to_skip: Cell<u32>,
    skipped: Cell<u32>,
}

impl PollDelay {
    #[inline(always)]
    pub fn expect_reply(&self) {
        match self.to_skip.get() {
            0 => self.due.set(true),
            left => self.to_skip.set(left - 1),
        }
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.due.get()
    }

    /// Something else has arrived, or is being done instead.
    #[inline(always)]
    pub fn cancel(&self) {
        self.due.set(false);
    }

    /// Waits, for a microsecond at most, until `look` finds the reply.
    #[inline(always)]
    pub fn await_reply<T>(&self, prefetch: impl Fn(), look: impl Fn() -> Option<T>) -> Option<T> {
        self.due.set(false);
        let length = self.length.get();
        (0..length).for_each(|_| black_box(()));
        prefetch();
        if let Some(reply) = look() {
            self.length.set(length.saturating_sub(SHORTER));
            self.skipped.set(0);
            return Some(reply);
        }
        let reply = (0..LOOKS).find_map(|_| {
            black_box(());
            look()
        });
        prefetch();
        if reply.is_some() && length < LONGEST {
            self.length.set(length + LONGER);
        } else {
            self.length.set(length - length / 8);
            self.to_skip.set(self.skipped.get());
            self.skipped
                .set((2 * self.skipped.get() + 1).min(MOST_SKIPPED));
        }
        reply
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes requests whose reply takes `delay`, where a look takes one turn. Returns how many were
    /// timed, and how many of those were found by the first look.
    fn converse(hush: &PollDelay, requests: usize, delay: u32) -> (usize, usize) {
        let (mut timed, mut at_once) = (0, 0);
        for _ in 0..requests {
            hush.expect_reply();
            if hush.is_due() {
                let (start, looks) = (hush.length.get(), Cell::new(0));
                let look = || (start + looks.replace(looks.get() + 1) >= delay).then_some(());
                let found = hush.await_reply(|| (), look).is_some();
                timed += 1;
                at_once += usize::from(found && looks.get() == 1);
            }
        }
        (timed, at_once)
    }

    #[test]
    fn the_wait_follows_the_replies() {
        let hush = PollDelay::default();
        for delay in [600, 100, 0] {
            converse(&hush, 400, delay);
            assert!(hush.length.get().abs_diff(delay) <= LONGER);
            assert!(converse(&hush, 100, delay).1 >= 79);
        }
    }

    #[test]
    fn slow_replies_are_seldom_waited_for() {
        let hush = PollDelay::default();
        converse(&hush, 400, 600);
        assert!(converse(&hush, 10_000, 1 << 20).0 < 50);
        assert!(hush.length.get() < 10);
    }
}
