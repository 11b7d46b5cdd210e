//! Whether a worker is in a conversation or a stream, which decides what is worth fetching early.
//!
//! A message costs two trips of a cache line: the sender takes it from the polling receiver, and
//! the receiver takes it back. In a conversation the first trip can start before the reply is
//! written. In a stream it can be made for several messages at once. Nothing here affects correctness.

use std::cell::Cell;

use super::hush::PollDelay;
use super::layout::Mailbox;
use crate::cpu;
use crate::shm::area::{AtomicU64, CACHE_LINE};

/// A payload of up to this many bytes travels together with its slot, or its first part does.
pub const ESCORTED: usize = (2 << 10) + 128;
/// In a stream, a payload of up to this many bytes is fetched early, by both ends.
pub const STREAMED_EARLY: usize = 1536;
/// More than so many messages one way, with none the other way, are a stream.
const CONVERSATION: u32 = 2;

/// Cache lines, by address alone. Prefetching never faults, so they may since have been unmapped.
#[derive(Clone, Copy, Default)]
pub struct Lines {
    pub start: usize,
    pub len: usize,
}

impl Lines {
    #[inline(always)]
    pub fn one(start: usize) -> Self {
        Self { start, len: 1 }
    }

    #[inline(always)]
    pub fn of(word: &AtomicU64) -> Self {
        Self::one(std::ptr::from_ref(word).addr())
    }

    /// A cell's header, and the first `len` bytes of its payload.
    #[inline(always)]
    pub fn of_cell(mailbox: &Mailbox, cell: usize, len: usize) -> Self {
        Self {
            start: mailbox.cell(cell).1.address() as usize - 8,
            len: 8 + len,
        }
    }

    #[inline(always)]
    pub fn read(self) {
        self.each(cpu::prefetch_to_read);
    }

    #[inline(always)]
    pub fn own(self) {
        self.each(cpu::prefetch_to_write);
    }

    #[inline(always)]
    fn each(self, prefetch: fn(*const u8)) {
        let mut offset = 0;
        while offset < self.len {
            prefetch(std::ptr::without_provenance(
                self.start.wrapping_add(offset),
            ));
            offset += CACHE_LINE;
        }
    }
}

/// Shared by a worker's receiver and all of its senders.
#[derive(Default)]
pub struct TrafficPattern {
    received: Cell<u32>,
    received_in_cells: Cell<u32>,
    received_at_last_send: Cell<u32>,
    /// Where a reply like the last message would go. 0 for no slot.
    reply_slot: Cell<usize>,
    reply_payload: Cell<Lines>,
    pub(super) hush: PollDelay,
}

impl TrafficPattern {
    /// How many messages have come from senders without a lane, wrapping.
    pub(super) fn received_in_cells(&self) -> u32 {
        self.received_in_cells.get()
    }

    /// As [`Self::receive`].
    pub(super) fn receive_cell(&self) -> bool {
        self.received_in_cells
            .set(self.received_in_cells().wrapping_add(1));
        self.receive()
    }

    /// Notes a message, and starts on the lines of the reply. Returns whether this is a stream.
    #[inline(always)]
    pub(super) fn receive(&self) -> bool {
        let slot = self.reply_slot.replace(0);
        if slot != 0 {
            self.reply_payload.get().own();
            cpu::prefetch_to_write(std::ptr::without_provenance(slot));
        }
        self.received.set(self.received.get().wrapping_add(1));
        self.received
            .get()
            .wrapping_sub(self.received_at_last_send.get())
            > CONVERSATION
    }

    /// What [`Self::send`] would return.
    #[inline(always)]
    pub(super) fn would_stream(&self, run: &Run) -> bool {
        run.received.get() == self.received.get() && run.sent.get() >= CONVERSATION
    }

    /// Notes a message of one sender, and returns whether that sender streams.
    #[inline(always)]
    pub(super) fn send(&self, run: &Run) -> bool {
        let received = self.received.get();
        self.received_at_last_send.set(received);
        let unanswered = run.received.replace(received) == received;
        if unanswered {
            run.sent.set(run.sent.get().saturating_add(1));
        } else {
            run.sent_before.set(run.sent.replace(1));
        }
        run.sent.get() > CONVERSATION
    }

    #[inline(always)]
    pub(super) fn expect_reply_in(&self, slot: usize, payload: Lines) {
        self.reply_slot.set(slot);
        self.reply_payload.set(payload);
        self.hush.expect_reply();
    }
}

impl Run {
    #[inline(always)]
    pub(super) fn has_just_begun(&self) -> bool {
        self.sent.get() == 1
    }

    /// Then it is likely to become a stream too.
    #[inline(always)]
    pub(super) fn follows_stream(&self) -> bool {
        self.sent_before.get() > CONVERSATION
    }

    /// Whether it has more messages than UCP cuts any one eager message into.
    pub(super) fn is_long(&self) -> bool {
        self.sent.get() > 16
    }
}

/// One sender's messages since its worker last received one.
#[derive(Default)]
pub struct Run {
    received: Cell<u32>,
    sent: Cell<u32>,
    /// How many the run before had.
    sent_before: Cell<u32>,
}
