//! Whether a worker is in a conversation or a stream, which decides what is worth fetching early.
//!
//! In a conversation a line's first trip can start before the reply is written. In a stream it can be
//! made for several messages at once.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::lines::Lines;
use super::poll_delay::PollDelay;
use super::rota::{Rota, Turn};
use crate::cpu::tuning::{self, CONVERSATION_MESSAGES, CROWD_PEERS, LONG_RUN_MESSAGES};

/// Shared by a worker's receiver and all of its senders. Its counts wrap.
#[derive(Default)]
pub struct TrafficPattern {
    received: Cell<u32>,
    received_by_fifo: Cell<u32>,
    received_at_last_send: Cell<u32>,
    /// Where a reply like our last message would go: its slot's address or 0, and its payload.
    reply_slot: Cell<usize>,
    reply_payload: Cell<Lines>,
    /// Whether our last two messages went together, as the peer's then do.
    pub(super) sends_pairs: Cell<bool>,
    pub(in crate::am) delay: PollDelay,
    pub(super) rota: Rota,
    /// UCX's own thread may connect to a peer, and so set it.
    is_crowded: AtomicBool,
}

/// One sender's messages since its worker last received one.
#[derive(Default)]
pub struct Run {
    received: Cell<u32>,
    sent: Cell<u32>,
    /// How many the run before had.
    sent_before: Cell<u32>,
    pub(super) turn: Turn,
    /// How many more short ones through the FIFO are taken to continue a stream, and go uncounted.
    pub(super) trusted: Cell<u8>,
}

impl TrafficPattern {
    /// Notes how many other processes this one has met.
    pub fn note_peers(&self, peers: usize) {
        self.is_crowded.store(peers > CROWD_PEERS, Relaxed);
    }

    /// Whether this is a full node, where memory counts for more than a copy.
    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }

    /// After a message whose answer may have to wait for a long copy.
    #[inline(always)]
    pub fn expect_slow_reply(&self) {
        self.delay.cancel();
    }

    /// The longest payload to poll with its slot. With no delay before it, a poll takes lines from their writer.
    #[inline(always)]
    pub(in crate::am) fn most_polled(&self) -> usize {
        match self.delay.is_crossing() {
            true => tuning::POLLED_CROSSING_BYTES,
            false => tuning::POLLED_PAYLOAD_BYTES,
        }
    }

    pub(super) fn received_by_fifo(&self) -> u32 {
        self.received_by_fifo.get()
    }

    /// As [`Self::receive`], for so many in a row.
    #[inline(always)]
    pub(in crate::am) fn receive_by_fifo(&self, messages: u32) -> bool {
        self.received_by_fifo
            .set(self.received_by_fifo().wrapping_add(messages));
        self.receive()
    }

    /// Notes a message, and starts on the lines of the reply. Returns whether this is a stream.
    #[inline(always)]
    pub(in crate::am) fn receive(&self) -> bool {
        let start = self.reply_slot.take();
        if start != 0 {
            self.reply_payload.get().own();
            Lines { start, len: 1 }.own();
        }
        self.received.set(self.received.get().wrapping_add(1));
        self.is_receiving_stream()
    }

    /// What [`Self::receive`] would return.
    #[inline(always)]
    pub(in crate::am) fn next_is_of_stream(&self) -> bool {
        (self.received.get()).wrapping_sub(self.received_at_last_send.get())
            >= CONVERSATION_MESSAGES
    }

    #[inline(always)]
    pub(super) fn is_receiving_stream(&self) -> bool {
        self.received
            .get()
            .wrapping_sub(self.received_at_last_send.get())
            > CONVERSATION_MESSAGES
    }

    /// Whether another message is likely to lie behind the one that was just noted.
    #[inline(always)]
    pub(in crate::am) fn is_first_of_pair(&self) -> bool {
        self.sends_pairs.replace(false)
    }

    /// What [`Self::send`] would return.
    #[inline(always)]
    pub(super) fn would_stream(&self, run: &Run) -> bool {
        run.received.get() == self.received.get() && run.sent.get() >= CONVERSATION_MESSAGES
    }

    /// Notes a message of one sender, and returns whether that sender streams.
    #[inline(always)]
    pub(super) fn send(&self, run: &Run) -> bool {
        let received = self.received.get();
        self.received_at_last_send.set(received);
        if run.received.replace(received) == received {
            run.sent.set(run.sent.get().saturating_add(1));
        } else {
            run.sent_before.set(run.sent.replace(1));
        }
        run.sent.get() > CONVERSATION_MESSAGES
    }

    #[inline(always)]
    pub(super) fn expect_reply(&self, slot: Lines, payload: Lines) {
        self.reply_slot.set(slot.start);
        self.reply_payload.set(payload);
    }
}

impl Run {
    #[inline(always)]
    pub(super) fn has_just_begun(&self) -> bool {
        self.sent.get() == 1
    }

    #[inline(always)]
    pub(super) fn is_pair(&self) -> bool {
        self.sent.get() == 2
    }

    /// Whether messages go one at a time. Pairs mostly cross with the peer's, which are then already due.
    #[inline(always)]
    pub(super) fn is_lone_request(&self) -> bool {
        self.sent.get() == 1 && self.sent_before.get() != 2
    }

    /// Whether the run before was a stream, so that this one is likely to become one too.
    #[inline(always)]
    pub(super) fn follows_stream(&self) -> bool {
        self.sent_before.get() > CONVERSATION_MESSAGES
    }

    #[inline(always)]
    pub(super) fn is_long(&self) -> bool {
        self.sent.get() > LONG_RUN_MESSAGES
    }
}
