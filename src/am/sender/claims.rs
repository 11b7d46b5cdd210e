//! What a sender takes in a mailbox and gives back: cells, and a lane.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::super::contents::SHORTEST_UNCACHED;
use super::super::layout::{
    Header, LANE_RETURNED, MAX_SMALL_CELL, Place, RETURNED, STACK_TOP, STARVED, WIDE_LANES,
};
use super::{Contents, Full, NO_LANE, Outcome, SendParams, Sender, Sent, TrafficPattern};
use crate::error::Result;
use crate::shm::area::AtomicU64;

/// A sender looks for a lane at every so many messages that it sends without one.
const LEASE_AFTER: u32 = if cfg!(loom) { 1 } else { 16 };
/// Unless its worker has received this many cells meanwhile: then it talks to too many peers for lanes.
const LEASE_CROWD: u32 = 40 * LEASE_AFTER;

/// Neighbouring lanes start their rounds so many cells apart.
const CELL_STRIDE: u32 = 11;

pub(super) struct Filled {
    pub cell: usize,
    pub len: usize,
    pub past_caches: bool,
}

impl Sender {
    /// Whether the last message that went by a cell has yet to be handled.
    pub fn is_unheard(&self) -> bool {
        self.last_cell
            .get()
            .is_some_and(|cell| self.mailbox.cell_owner(cell).load(Relaxed) == self.witness.0)
    }

    /// Gives back a lane that others need more, or that a wider one could replace. Returns whether
    /// the sender still holds anything in the mailbox.
    pub fn review(&self) -> bool {
        self.review_lane();
        self.under_review
            .set(self.lane.get() != NO_LANE || self.is_unheard());
        self.under_review.get()
    }

    fn review_lane(&self) {
        let (lane, head) = (self.lane.get(), self.head.get());
        if lane == NO_LANE {
            return;
        }
        let idle = self.head_at_review.replace(head) == head;
        let lanes = self.mailbox.geometry.lanes;
        let has_free =
            |lanes: usize| (0..lanes).any(|lane| self.mailbox.lane_owner(lane).load(Relaxed) == 0);
        let better_elsewhere = match (idle, lane < WIDE_LANES) {
            (true, true) => !has_free(lanes.min(WIDE_LANES)),
            (true, false) => !has_free(lanes),
            // The lower the lane, the longer its ring.
            (false, _) => has_free(lane.min(WIDE_LANES)),
        };
        // Only an empty lane: the next message goes by a cell, and must not overtake.
        if better_elsewhere && self.mailbox.tail(lane).load(Acquire) == head {
            self.return_lane();
        }
    }

    /// Whether another sender has a ring in this mailbox.
    pub(super) fn has_rivals(&self) -> bool {
        (0..self.mailbox.geometry.lanes.min(WIDE_LANES)).any(|lane| {
            lane != self.lane.get() && self.mailbox.lane_owner(lane).load(Relaxed) > RETURNED
        })
    }

    /// Gives back the lane, if there is one. What is in it is still delivered.
    pub fn return_lane(&self) {
        let lane = self.lane.replace(NO_LANE);
        self.limit.set(self.head.get());
        self.forecast.forget();
        if lane != NO_LANE && self.is_open() {
            // Pairs with the acquire in `Receiver::take_back`.
            self.mailbox.lane_owner(lane).store(RETURNED, Release);
            self.mailbox.stack().fetch_or(LANE_RETURNED, Release);
        }
    }

    /// The cells that are long enough, and no longer than they need be.
    fn cells_for(&self, capacity: usize) -> Range<usize> {
        if capacity <= MAX_SMALL_CELL {
            0..self.mailbox.small_cells()
        } else {
            self.mailbox.small_cells()..self.mailbox.cells()
        }
    }

    /// Where the search for a free cell starts. A sender with a lane goes round them, as lines that were
    /// read lately are the slowest to get. The others start low, so that a quiet mailbox touches few pages.
    pub(super) fn next_cell(&self, capacity: usize) -> usize {
        let cells = self.cells_for(capacity);
        match self.lane.get() {
            NO_LANE => cells.start,
            _ => cells.start + (self.cell_turn.get() % cells.len() as u32) as usize,
        }
    }

    fn claim_cell(&self, capacity: usize) -> Option<usize> {
        let (Range { start, end }, next) = (self.cells_for(capacity), self.next_cell(capacity));
        let cell = (next..end)
            .chain(start..next)
            .chain(end..self.mailbox.cells())
            .find(|&cell| self.claim(self.mailbox.cell_owner(cell)))?;
        self.cell_turn.set((cell - start + 1) as u32);
        Some(cell)
    }

    fn claim(&self, owner: &AtomicU64) -> bool {
        // Acquire pairs with the release that freed it: its last contents have been read.
        owner.load(Relaxed) == 0
            && owner
                .compare_exchange(0, self.witness.0, Acquire, Relaxed)
                .is_ok()
    }

    /// Claims a cell and writes the contents to it. If they cannot be written, it is freed again.
    #[inline(always)]
    pub(super) fn fill_cell<C: Contents>(
        &self,
        pace: &TrafficPattern,
        draft: SendParams,
        contents: C,
    ) -> std::result::Result<Result<Filled>, Full> {
        // The claim would fetch the line by which the distance is timed.
        let streams = C::CAN_STREAM && self.memory_is_sooner(pace, draft.capacity);
        let cell = self.claim_cell(draft.capacity).ok_or(Full)?;
        let written = if streams {
            contents.stream(self.mailbox.cell_lines(cell), 8)
        } else {
            contents.write(self.mailbox.cell(cell).1.part(0, draft.capacity))
        };
        if written.is_err() {
            self.mailbox.cell_owner(cell).store(0, Release);
        }
        Ok(written.map(|len| Filled {
            cell,
            len: len.min(draft.capacity),
            past_caches: streams && len >= SHORTEST_UNCACHED,
        }))
    }

    #[inline(never)]
    pub(super) fn send_in_cell(
        &self,
        pace: &TrafficPattern,
        draft: SendParams,
        contents: impl Contents,
    ) -> Outcome {
        let Filled {
            cell,
            len,
            past_caches,
        } = match self.fill_cell(pace, draft, contents)? {
            Ok(filled) => filled,
            Err(error) => return Ok(Err(error)),
        };
        let (word, _) = self.mailbox.cell(cell);
        self.last_cell.set(Some(cell));
        let needs_review = !self.under_review.replace(true);
        // The receiver starts on the lane when it gets this message, which keeps the order.
        let lane = self.lease(pace).map_or(0, |lane| lane + 1);
        pace.send(&self.run);
        let stack = self.mailbox.stack();
        let mut top = stack.load(Relaxed);
        loop {
            word.store(
                Header::new(top, Place::Cell, draft.label, len, lane).0,
                Relaxed,
            );
            // Pairs with the acquire in `Receiver::poll_cells`.
            match stack.compare_exchange(
                top,
                top & !STACK_TOP | (cell as u64 + 1),
                Release,
                Relaxed,
            ) {
                Ok(_) => break,
                Err(now) => top = now,
            }
        }
        Ok(Ok(Sent {
            len,
            must_wake: self.sees_new_nap(),
            needs_review,
            worth_preparing: false,
            past_caches,
        }))
    }

    fn lease(&self, pace: &TrafficPattern) -> Option<usize> {
        let sends = self.laneless_sends.get().wrapping_add(1);
        self.laneless_sends.set(sends);
        if !sends.is_multiple_of(LEASE_AFTER) {
            return None;
        }
        if pace
            .received_in_cells()
            .wrapping_sub(self.received_at_lease.replace(pace.received_in_cells()))
            > LEASE_CROWD
        {
            return None;
        }
        let mailbox = &self.mailbox;
        let Some(lane) =
            (0..mailbox.geometry.lanes).find(|&lane| self.claim(mailbox.lane_owner(lane)))
        else {
            if mailbox.geometry.lanes > 0 && sends.is_multiple_of(1024) {
                mailbox.stack().fetch_or(STARVED, Relaxed);
            }
            return None;
        };
        // A free lane is empty, and counts on from where its last owner stopped.
        let count = mailbox.tail(lane).load(Relaxed);
        self.head.set(count);
        self.limit
            .set(count.wrapping_add(mailbox.geometry.slots as u64));
        if lane < WIDE_LANES {
            let position = mailbox.ring_tail(lane).load(Relaxed);
            self.ring.restart(mailbox.ring(lane).len(), position);
        }
        self.cell_turn.set(lane as u32 * CELL_STRIDE);
        self.lane.set(lane);
        Some(lane)
    }
}
