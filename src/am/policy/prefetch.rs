//! Which lines the receiver fetches before they are asked for.
//!
//! A message's own lines travel while its handler is still matching it. Those of the next message
//! are fetched at once in a stream, and along with its slot in a conversation.

use std::cell::Cell;

use super::lines::{Lines, takes_second_line};
use super::polling::is_fragment;
use super::traffic::TrafficPattern;
use crate::am::format::{Envelope, Mailbox, Place, RINGS, Slot};
use crate::am::ring;
use crate::cpu::tuning::{
    IN_FLIGHT_BYTES, LONG_PREFETCH_BYTES, PULLED_BYTES, READ_AHEAD_MESSAGES, STREAM_PREFETCH_BYTES,
    UNPREWRITTEN_PREFETCH_BYTES, Writing,
};
use crate::cpu::{CACHE_LINE, copy};
use crate::span::Span;

pub struct Prefetcher {
    /// Where the next payload is expected. It is polled along with the slot, so both come at once.
    expected: Cell<Lines>,
    /// The same, whatever has come in slots since.
    next_payload: Cell<Lines>,
    /// A sender that pre-writes no payloads is so little ahead that we would take lines from it.
    reads_ahead: bool,
}

impl Prefetcher {
    pub fn new(writing: &Writing) -> Self {
        Self {
            expected: Cell::default(),
            next_payload: Cell::default(),
            reads_ahead: writing.prewrites_rings,
        }
    }

    #[inline(always)]
    pub fn while_polling(&self) {
        self.expected.get().read();
    }

    #[inline(always)]
    pub fn expect_nothing(&self) {
        self.expected.take();
    }

    /// For a message that outgrows the first line of this slot, and goes to the ring if the last such did.
    #[inline(always)]
    pub fn expect_long(&self, slot: &Slot) {
        self.expected.set(match self.next_payload.take() {
            Lines { len: 0, .. } => Lines::at(slot, CACHE_LINE),
            payload => payload,
        });
    }

    /// For `len` bytes in a slot, in a conversation.
    #[inline(always)]
    pub fn for_slot<'a>(&self, slot: &Slot, next: impl Fn() -> &'a Slot, len: usize) {
        let mut expected = Lines::default();
        if takes_second_line(len) {
            Lines::at(slot, CACHE_LINE).read();
            expected = Lines::at(next(), CACHE_LINE);
        }
        self.expected.set(expected);
    }

    /// For a payload at the start of `buffer`. The next slot is given in a stream.
    #[inline(always)]
    pub fn for_ring(
        &self,
        buffer: Span,
        envelope: Envelope,
        next_slot: Option<&Slot>,
        traffic: &TrafficPattern,
    ) {
        let (offset, len) = (envelope.ring_offset(), envelope.len());
        let is_polled = len <= traffic.most_polled();
        let early = match next_slot {
            Some(_) => len,
            None if is_polled => len.min(IN_FLIGHT_BYTES),
            None => len.min(LONG_PREFETCH_BYTES),
        };
        let this = Lines::from(buffer, early);
        let next = Lines {
            start: this.start + ring::end_of(offset, len) - offset,
            ..this
        };
        match next_slot {
            None => {
                if self.expected.get().start != this.start {
                    this.read();
                }
                self.expected
                    .set(if is_polled { next } else { Lines::default() });
                self.next_payload.set(self.expected.get());
            }
            Some(slot) if len <= STREAM_PREFETCH_BYTES => {
                this.read();
                if self.reads_ahead {
                    Lines::at(slot, 0).read();
                    next.read();
                }
            }
            Some(_) => Lines::from(buffer, self.early_in_stream(len).unwrap_or(0)).read(),
        }
        pull_from_memory(buffer, envelope);
    }

    #[inline(always)]
    pub fn for_cell(&self, mailbox: &Mailbox, cell: usize, envelope: Envelope, streaming: bool) {
        let (buffer, len) = (*mailbox.cell(cell), envelope.len());
        let early = self.early_in_stream(len).filter(|_| streaming);
        Lines::from(buffer, early.unwrap_or(len.min(IN_FLIGHT_BYTES))).read();
        // Freeing the cell would otherwise hold up the reply's stores.
        if !streaming {
            Lines::at(&mailbox.cell_owners[cell], 0).own();
        }
        pull_from_memory(buffer, envelope);
    }

    /// How much of a streamed payload to fetch while it is matched, if that pays.
    #[inline(always)]
    fn early_in_stream(&self, len: usize) -> Option<usize> {
        (!self.reads_ahead && len <= UNPREWRITTEN_PREFETCH_BYTES && !is_fragment(len))
            .then(|| len.min(LONG_PREFETCH_BYTES + CACHE_LINE))
    }
}

/// Once a payload has been handled. A near sender writes faster than we read, so it has done with what follows.
#[inline(always)]
pub fn next_fragment<'a>(ring: Span, last: Envelope, next_slot: impl Fn() -> &'a Slot) {
    if is_fragment(last.len()) && !last.is_non_temporal() {
        let mut payload = Lines::from(ring, IN_FLIGHT_BYTES);
        payload.start += ring::end_of(last.ring_offset(), last.len());
        Lines::at(next_slot(), 0).read();
        payload.read();
    }
}

#[inline(always)]
fn pull_from_memory(buffer: Span, envelope: Envelope) {
    if envelope.is_non_temporal() && envelope.len() >= PULLED_BYTES {
        copy::pull(buffer.part(0, envelope.len().min(buffer.len())));
    }
}

#[inline(always)]
pub fn payload(buffer: Span, len: usize) {
    Lines::from(buffer, len.min(IN_FLIGHT_BYTES)).read();
}

/// For a message like the first, which is a fastbox's number `count`.
#[inline(always)]
pub fn second_of_pair(mailbox: &Mailbox, fastbox: usize, count: u64, first: Envelope) {
    let (slot, len) = (mailbox.slot(fastbox, count.wrapping_add(1)), first.len());
    Lines::at(slot, 0).read();
    match first.place() {
        Place::Inline if takes_second_line(len) => Lines::at(slot, CACHE_LINE).read(),
        Place::Ring if fastbox < RINGS && len <= IN_FLIGHT_BYTES => {
            let mut payload = Lines::from(*mailbox.ring(fastbox), len);
            payload.start += ring::end_of(first.ring_offset(), len);
            payload.read();
        }
        _ => {}
    }
}

/// For a later message like the one at this position of the FIFO, whose senders are ahead.
#[inline(always)]
pub fn in_backlog(mailbox: &Mailbox, position: u64, len: usize) {
    let slot = mailbox.fifo_slot(position.wrapping_add(READ_AHEAD_MESSAGES));
    Lines::at(slot, 0).read();
    if takes_second_line(len) {
        Lines::at(slot, CACHE_LINE).read();
    }
}

/// In a stream whose messages take both lines of their slots.
#[inline(always)]
pub fn long_slots(this: &Slot, next: &Slot) {
    for line in [
        Lines::at(this, CACHE_LINE),
        Lines::at(next, 0),
        Lines::at(next, CACHE_LINE),
    ] {
        line.read();
    }
}
