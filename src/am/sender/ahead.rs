//! Getting the next messages' cache lines before they are needed, or doing without them.
//!
//! The receiver has them from the last lap. Only free lines are written here, so nothing but speed
//! depends on it.

use super::super::contents::SHORTEST_UNCACHED;
use super::super::forecast::Next;
use super::super::layout::{MAX_INLINE, MAX_MESSAGE, WIDE_LANES};
use super::super::pace::{ESCORTED, Lines, STREAMED_EARLY, TrafficPattern};
use super::super::ring;
use super::{NO_LANE, Sender};
use crate::shm::area::CACHE_LINE;

/// A stream takes over the lines of so many messages at once, as their trips then overlap.
const BATCH: u64 = 8;
/// A shorter payload goes through the caches even to a distant receiver, unless it is in a stream,
/// which has no time to spare for taking over lines.
const SHORTEST_TO_MEMORY: usize = 3000;

/// How far [`Sender::prepare`] has come.
#[derive(Debug, PartialEq, Eq)]
pub enum Preparation {
    GoesOn,
    /// The receiver has yet to read what is there.
    Blocked,
    Finished,
}

impl Sender {
    /// Whether the next message, of `len` bytes, is best written past the caches. Taking a line from a
    /// distant core costs six times as much as writing it to memory, and reading it there costs no more.
    #[inline(always)]
    pub(super) fn memory_is_sooner(&self, pace: &TrafficPattern, len: usize) -> bool {
        let shortest = if pace.would_stream(&self.run) {
            SHORTEST_UNCACHED
        } else {
            SHORTEST_TO_MEMORY
        };
        len >= shortest && self.is_far()
    }

    #[inline(always)]
    fn is_far(&self) -> bool {
        self.distance.sample(|| self.has_read_more());
        self.distance.is_far()
    }

    /// Loads a word that the receiver writes as it reads our messages. Returns whether it has.
    #[inline(always)]
    fn has_read_more(&self) -> bool {
        match self.lane.get() {
            NO_LANE => self.last_cell.get().is_some() && !self.is_unheard(),
            lane => {
                let limit = self.limit.get();
                self.has_slot(lane);
                // The two tails share a line, which a look at either has brought here.
                let moved = lane >= WIDE_LANES || self.ring.set_tail(self.read_ring_tail());
                moved && self.limit.get() != limit
            }
        }
    }

    /// After a payload that went past the caches.
    #[inline(always)]
    pub(super) fn follow_up_memory(&self, streaming: bool) {
        self.forecast.forget();
        if !self.run.is_long() {
            self.ring.rewind_uncached(|| self.read_ring_tail());
        }
        if streaming {
            self.keep_ahead(0, 0);
        } else {
            self.take_over_slot(self.head.get(), 0);
        }
    }

    /// After a payload that took `extent` bytes of the ring. Returns whether to call [`Self::prepare`].
    #[inline(always)]
    pub(super) fn follow_up_ring(
        &self,
        pace: &TrafficPattern,
        extent: usize,
        streaming: bool,
    ) -> bool {
        if streaming {
            self.keep_ahead(0, extent);
        } else if extent <= ESCORTED && !self.run.follows_stream() {
            let lane = self.lane.get();
            self.ring.rewind_for(extent);
            if let Some(position) = self.ring_room(extent) {
                self.take_over_ring(lane, position, extent);
            }
            let start = self.mailbox.ring_address(lane) + self.ring.head();
            self.expect_reply(pace, 0, Lines { start, len: extent });
            self.forecast.forget();
            return false;
        }
        self.forecast.note(self.run.has_just_begun(), extent)
    }

    /// In a conversation, after a payload of which `cached` bytes went through the caches to a cell. The
    /// next cell is not ours yet, so its lines can only be prefetched.
    #[inline(always)]
    pub(super) fn follow_up_cell(&self, pace: &TrafficPattern, capacity: usize, cached: usize) {
        let next = self.next_cell(capacity);
        if cached > 0 {
            Lines::of_cell(&self.mailbox, next, cached.min(ESCORTED)).own();
        }
        self.expect_reply(pace, 0, Lines::of(self.mailbox.cell_owner(next)));
    }

    /// In a conversation, after `inline` bytes in a slot. A reply like it would also fill `payload`.
    #[inline(always)]
    pub(super) fn expect_reply(&self, pace: &TrafficPattern, inline: usize, payload: Lines) {
        let slot = self.mailbox.slot_address(self.lane.get(), self.head.get());
        self.take_over_slot(self.head.get(), inline);
        let rest = if 8 + inline > CACHE_LINE {
            Lines::one(slot + CACHE_LINE)
        } else {
            payload
        };
        pace.expect_reply_in(slot, rest);
    }

    /// In a stream of messages with `inline` bytes in the slot, and `extent` bytes in the ring.
    #[inline(always)]
    pub(super) fn keep_ahead(&self, inline: usize, extent: usize) {
        if self.head.get().is_multiple_of(BATCH) {
            self.take_over_batch(inline, extent);
        }
    }

    #[inline(never)]
    fn take_over_batch(&self, inline: usize, extent: usize) {
        let (lane, head) = (self.lane.get(), self.head.get());
        if self.limit.get().wrapping_sub(head) < BATCH {
            self.has_slot(lane);
        }
        // Nearby, `prepare` has done it, or a payload's own stores are as quick.
        let with_payloads = (1..=STREAMED_EARLY).contains(&extent) && self.is_far();
        let mut position = self.ring.head();
        for ahead in 0..BATCH.min(self.limit.get().wrapping_sub(head)) {
            self.take_over_slot(head.wrapping_add(ahead), inline);
            if with_payloads
                && let Some(start) = self
                    .ring
                    .room_after(position, extent, || self.read_ring_tail())
            {
                self.take_over_ring(lane, start, extent);
                position = ring::end_of(start, extent);
            }
        }
    }

    /// For a part of the ring that is known to be free.
    #[inline(always)]
    fn take_over_ring(&self, lane: usize, position: usize, len: usize) {
        let mailbox = &self.mailbox;
        mailbox
            .area
            .take_over(mailbox.ring(lane).part(position, len));
    }

    /// Gets the lines that `len` bytes would take in a slot from the head on, if it is known to be free.
    #[inline(always)]
    fn take_over_slot(&self, count: u64, len: usize) {
        if count != self.limit.get() {
            let (_, inline) = self.mailbox.slot(self.lane.get(), count);
            self.mailbox.area.take_over(inline.part(0, 1));
            if 8 + len > CACHE_LINE {
                self.mailbox.area.take_over(inline.part(MAX_INLINE - 1, 1));
            }
        }
    }

    /// Takes over some of the lines that a burst like the last would fill. Call it in time that
    /// would be spent waiting.
    pub fn prepare(&self) -> Preparation {
        let lane = self.lane.get();
        // Where several senders stream to one receiver, it is the receiver that sets the pace.
        if self.run.is_long() && self.has_rivals() {
            return Preparation::Finished;
        }
        let most = if self.distance.is_far() {
            ring::room_for(CACHE_LINE + MAX_MESSAGE)
        } else {
            self.ring.len()
        };
        match self
            .forecast
            .next(&self.ring, most, || self.read_ring_tail())
        {
            Next::Free {
                position,
                len,
                is_last,
            } => {
                self.take_over_ring(lane, position, len);
                if is_last {
                    Preparation::Finished
                } else {
                    Preparation::GoesOn
                }
            }
            Next::NoRoomYet => Preparation::Blocked,
            Next::Finished => Preparation::Finished,
        }
    }
}
