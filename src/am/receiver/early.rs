//! Which lines to fetch before they are asked for. Nothing here affects correctness.
//!
//! A message's own lines travel while its handler is still matching it. Those of the next message
//! are fetched at once in a stream, and along with its slot in a conversation.

use std::sync::atomic::Ordering::Relaxed;

use super::super::layout::Header;
use super::super::pace::{ESCORTED, Lines, STREAMED_EARLY};
use super::super::ring;
use super::Receiver;
use crate::shm::area::CACHE_LINE;
use crate::span::Span;

/// About as much as a core can have on the way at once.
const EARLY_BYTES: usize = 1024;

impl Receiver {
    /// For a payload of `len` bytes at the start of `buffer`.
    #[inline(never)]
    pub(super) fn fetch_if_uncached(&self, lane: usize, count: u64, buffer: Span, len: usize) {
        if self.mailbox.uncached_hint(lane, count).load(Relaxed) == 1 {
            self.mailbox
                .area
                .pull(buffer.part(0, len.min(buffer.len())));
        }
    }

    /// In a conversation.
    #[inline(always)]
    pub(super) fn fetch_for_slot(&self, lane: usize, count: u64, len: usize) {
        let second_line = |count| Lines::one(self.mailbox.slot_address(lane, count) + CACHE_LINE);
        let mut next = Lines::default();
        if 8 + len > CACHE_LINE {
            second_line(count).read();
            next = second_line(count.wrapping_add(1));
        }
        self.expected.set(next);
    }

    #[inline(always)]
    pub(super) fn fetch_for_ring(&self, lane: usize, count: u64, header: Header, streaming: bool) {
        let (position, len) = (header.position(), header.len());
        let early = if streaming { len } else { len.min(EARLY_BYTES) };
        let lines = |position: usize| Lines {
            start: self.mailbox.ring_address(lane) + position,
            len: early,
        };
        let (this, next) = (lines(position), lines(ring::end_of(position, len)));
        if !streaming {
            if self.expected.get().start != this.start {
                this.read();
            }
            self.expected.set(if len <= ESCORTED {
                next
            } else {
                Lines::default()
            });
        } else if len <= STREAMED_EARLY {
            this.read();
            Lines::one(self.mailbox.slot_address(lane, count.wrapping_add(1))).read();
            next.read();
        }
    }

    #[inline(always)]
    pub(super) fn fetch_for_cell(&self, cell: usize, len: usize, streaming: bool) {
        Lines::of_cell(&self.mailbox, cell, len.min(EARLY_BYTES)).read();
        // Freeing the cell would otherwise hold up the reply's stores.
        if !streaming {
            Lines::of(self.mailbox.cell_owner(cell)).own();
        }
    }
}

/// In a stream whose messages take both lines of their slots, given the payloads of this one and the next.
#[inline(always)]
pub(super) fn fetch_long_slots(this: Span, next: Span) {
    let (this, next) = (this.address() as usize, next.address() as usize);
    for line in [this + CACHE_LINE, next, next + CACHE_LINE] {
        Lines::one(line).read();
    }
}
