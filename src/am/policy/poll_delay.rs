//! Leaves a reply's cache line alone until the reply is due.
//!
//! A receiver that polls a line takes it from the sender, who must then fetch it again to write. So
//! after a request, the first look waits for as long as replies have lately taken. That saves one of
//! the line's two trips.
//!
//! But where both ends send at once, as in a collective, there is no wait to spend on this or on any other
//! preparation. So now and then the first look comes at once: what it finds cannot be a reply.

use std::cell::Cell;
use std::hint::black_box;

use crate::cpu::tuning::{
    CROSSING_MESSAGES, EARLY_LOOK_EVERY_MESSAGES, POLL_DELAY_LOOKS, POLL_DELAY_STEP_TURNS,
    POLL_DELAY_TURNS, UNCHECKED_CROSSING_MESSAGES, UNTIMED_MESSAGES,
};

const SHORTER: u32 = POLL_DELAY_STEP_TURNS[0];
const LONGER: u32 = POLL_DELAY_STEP_TURNS[1];

#[derive(Default)]
pub struct PollDelay {
    due: Cell<bool>,
    /// For so many more requests, the peer's message is taken to cross ours.
    crossings: Cell<u8>,
    since_early_look: Cell<u8>,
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

    /// Whether the peer's messages have lately set out before ours arrived.
    #[inline(always)]
    pub fn is_crossing(&self) -> bool {
        self.crossings.get() != 0
    }

    #[inline(always)]
    pub fn note_crossing(&self) {
        self.crossings.set(CROSSING_MESSAGES);
    }

    /// For a poll that looks at every sender, and so must not wait for one.
    #[inline(always)]
    pub fn cancel(&self) {
        self.due.set(false);
    }

    /// Waits, for a microsecond at most, until `look` finds the reply.
    #[inline(always)]
    pub fn await_reply(&self, prefetch: impl Fn(), look: impl Fn() -> bool) -> bool {
        self.due.set(false);
        if self.looks_early() {
            return self.look_early(look);
        }
        self.since_early_look.set(self.since_early_look.get() + 1);
        let length = self.length.get();
        (0..length).for_each(|_| black_box(()));
        prefetch();
        if look() {
            self.length.set(length.saturating_sub(SHORTER));
            self.skipped.set(0);
            return true;
        }
        let reply = (0..POLL_DELAY_LOOKS).any(|_| {
            black_box(());
            look()
        });
        prefetch();
        if reply && length < POLL_DELAY_TURNS {
            self.length.set(length + LONGER);
        } else {
            self.length.set(length - length / 8);
            self.to_skip.set(self.skipped.get());
            self.skipped
                .set((2 * self.skipped.get() + 1).min(UNTIMED_MESSAGES));
        }
        reply
    }

    #[inline(always)]
    fn looks_early(&self) -> bool {
        self.is_crossing() || self.since_early_look.get() == EARLY_LOOK_EVERY_MESSAGES
    }

    #[inline(always)]
    fn look_early(&self, look: impl Fn() -> bool) -> bool {
        let has_crossed = look();
        self.since_early_look.set(0);
        if has_crossed && self.crossings.get() == CROSSING_MESSAGES {
            self.to_skip.set(UNCHECKED_CROSSING_MESSAGES);
        }
        // One find may only mean that we were held up.
        self.crossings.set(match has_crossed {
            true => (2 * self.crossings.get() + 1).min(CROSSING_MESSAGES),
            false => self.crossings.get().saturating_sub(1),
        });
        has_crossed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes requests whose reply takes `delay`, where a look takes one turn. Returns how many were
    /// timed, and how many of those were found by the first look.
    fn converse(waiter: &PollDelay, requests: usize, delay: u32) -> (usize, usize) {
        let (mut timed, mut at_once) = (0, 0);
        for _ in 0..requests {
            waiter.expect_reply();
            if waiter.is_due() {
                let start = if waiter.looks_early() {
                    0
                } else {
                    waiter.length.get()
                };
                let looks = Cell::new(0);
                let look = || start + looks.replace(looks.get() + 1) >= delay;
                let found = waiter.await_reply(|| (), look);
                timed += 1;
                at_once += usize::from(found && looks.get() == 1);
            }
        }
        (timed, at_once)
    }

    #[test]
    fn the_wait_follows_the_replies() {
        let waiter = PollDelay::default();
        for delay in [600, 100, 10] {
            converse(&waiter, 400, delay);
            assert!(waiter.length.get().abs_diff(delay) <= LONGER);
            assert!(converse(&waiter, 100, delay).1 >= 78);
        }
    }

    #[test]
    fn crossing_messages_are_not_waited_for_until_replies_resume() {
        let waiter = PollDelay::default();
        converse(&waiter, 400, 600);
        assert!(!waiter.is_crossing());
        converse(&waiter, 140, 0);
        assert!(waiter.is_crossing() && converse(&waiter, 1600, 0).0 == 100);
        converse(&waiter, 32, 600);
        assert!(!waiter.is_crossing());
    }

    #[test]
    fn one_early_find_costs_one_more_look() {
        let waiter = PollDelay::default();
        while !waiter.looks_early() {
            converse(&waiter, 1, 600);
        }
        converse(&waiter, 1, 0);
        converse(&waiter, 1, 600);
        assert!(!waiter.looks_early());
    }

    #[test]
    fn slow_replies_are_seldom_waited_for() {
        let waiter = PollDelay::default();
        converse(&waiter, 400, 600);
        assert!(converse(&waiter, 10_000, 1 << 20).0 < 50);
        assert!(waiter.length.get() < 10);
    }
}
