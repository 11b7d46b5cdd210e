//! One endpoint's side of a mailbox.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::layout::{
    Header, LANE_RETURNED, MAX_INLINE, MAX_MESSAGE, MAX_SMALL_CELL, Mailbox, Place, RETURNED,
    RING_LINES, STACK_TOP, STARVED, WIDE_LANES,
};
use crate::error::Result;
use crate::os::span::Span;
use crate::os::witness::Witness;
use crate::os::{copy, guard};
use crate::transport::area::{Area, AtomicU64, CACHE_LINE, fence};

/// A sender looks for a lane at every so many messages that it sends without one.
const LEASE_AFTER: u32 = if cfg!(loom) { 1 } else { 16 };
const NO_LANE: usize = usize::MAX;

/// There is no room for the message just now.
#[derive(Debug)]
pub struct Full;

/// A message is in the mailbox.
#[derive(Debug)]
pub struct Sent {
    pub len: usize,
    /// The receiver sleeps, and the caller must wake it.
    pub must_wake: bool,
    /// The sender has just leased a lane: call [`Sender::review_lease`] now and then.
    pub leased: bool,
}

pub struct Sender {
    mailbox: Mailbox,
    witness: Witness,
    lane: Cell<usize>,
    /// The number of the lane's next message, and the first number known to have no slot yet.
    head: Cell<u64>,
    limit: Cell<u64>,
    ring_head: Cell<usize>,
    ring_tail: Cell<usize>,
    head_at_review: Cell<u64>,
    laneless_sends: Cell<u32>,
    last_nap_woken: Cell<u64>,
}

impl Sender {
    pub fn new(area: Area, witness: Witness) -> Result<Self> {
        Ok(Self {
            mailbox: Mailbox::open(area)?,
            witness,
            lane: Cell::new(NO_LANE),
            head: Cell::new(0),
            limit: Cell::new(0),
            ring_head: Cell::new(0),
            ring_tail: Cell::new(0),
            head_at_review: Cell::new(0),
            laneless_sends: Cell::new(0),
            last_nap_woken: Cell::new(0),
        })
    }

    pub fn is_open(&self) -> bool {
        self.mailbox.is_open()
    }

    /// Sends what `fill` writes into a span of `capacity` bytes, at most [`MAX_MESSAGE`]. It returns
    /// the length that it used. If it fails, nothing is sent. `label` has 13 bits.
    #[inline(always)]
    pub fn send(
        &self,
        label: u16,
        capacity: usize,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> std::result::Result<Result<Sent>, Full> {
        let lane = self.lane.get();
        if lane == NO_LANE {
            return self.send_in_cell(label, capacity, fill);
        }
        let count = self.head.get();
        if count == self.limit.get() && !self.has_slot(lane) {
            return Err(Full);
        }
        let (header, inline) = self.mailbox.slot(lane, count);
        let (place, position, buffer) = if capacity <= MAX_INLINE {
            (Place::Inline, 0, inline)
        } else if lane < WIDE_LANES {
            let line = self.ring_room(lane, capacity).ok_or(Full)?;
            (
                Place::Ring,
                line,
                self.mailbox.ring(lane).part(line * CACHE_LINE, capacity),
            )
        } else {
            let cell = self.claim_cell(capacity).ok_or(Full)?;
            (Place::Cell, cell, self.mailbox.cell(cell).1)
        };

        let mut filled = fill(buffer.part(0, capacity)).map(|len| (place, len.min(capacity)));
        if let Ok((Place::Ring | Place::Cell, len @ ..=MAX_INLINE)) = filled {
            // It turned out small, and one cache line reaches the receiver sooner than two.
            filled =
                copy::copy(inline.part(0, len), buffer.part(0, len)).map(|()| (Place::Inline, len));
        }
        if place == Place::Cell && !matches!(filled, Ok((Place::Cell, _))) {
            self.mailbox.cell_owner(position).store(0, Release);
        }
        Ok(filled.map(|(place, len)| {
            // Pairs with the acquire in `Receiver::next_in_lane`.
            header.store(Header::new(count, place, label, len, position).0, Release);
            self.head.set(count.wrapping_add(1));
            if place == Place::Ring {
                self.advance_ring(lane, position, len);
            }
            Sent {
                len,
                must_wake: self.must_wake(),
                leased: false,
            }
        }))
    }

    /// Whether a message of any size would fit.
    pub fn has_room(&self) -> bool {
        let mailbox = &self.mailbox;
        let has_cell = || {
            (mailbox.small_cells()..mailbox.cells())
                .any(|cell| mailbox.cell_owner(cell).load(Relaxed) == 0)
        };
        match self.lane.get() {
            NO_LANE => has_cell(),
            lane if self.head.get() == self.limit.get() && !self.has_slot(lane) => false,
            lane if lane < WIDE_LANES => self.ring_room(lane, MAX_MESSAGE).is_some(),
            _ => has_cell(),
        }
    }

    /// Asks the receiver to take back what dead senders hold. Returns whether it must be woken.
    pub fn report_starvation(&self) -> bool {
        self.mailbox.stack().fetch_or(STARVED, Relaxed);
        self.sees_new_nap()
    }

    /// Gives back a lane that others need more, or that a wider one could replace. Returns whether
    /// the sender still has one.
    pub fn review_lease(&self) -> bool {
        let (lane, head) = (self.lane.get(), self.head.get());
        if lane == NO_LANE {
            return false;
        }
        let idle = self.head_at_review.replace(head) == head;
        let lanes = self.mailbox.geometry.lanes;
        let has_free =
            |lanes: usize| (0..lanes).any(|lane| self.mailbox.lane_owner(lane).load(Relaxed) == 0);
        let wide_is_free = has_free(lanes.min(WIDE_LANES));
        let better_elsewhere = match (idle, lane < WIDE_LANES) {
            (true, true) => !wide_is_free,
            (true, false) => !has_free(lanes),
            (false, wide) => !wide && wide_is_free,
        };
        // Only an empty lane: the next message goes by a cell, and must not overtake.
        if better_elsewhere && self.mailbox.tail(lane).load(Acquire) == head {
            self.return_lane();
        }
        self.lane.get() != NO_LANE
    }

    /// Gives back the lane, if there is one. What is in it is still delivered.
    pub fn return_lane(&self) {
        let lane = self.lane.replace(NO_LANE);
        if lane != NO_LANE && self.is_open() {
            // Pairs with the acquire in `Receiver::take_back`.
            self.mailbox.lane_owner(lane).store(RETURNED, Release);
            self.mailbox.stack().fetch_or(LANE_RETURNED, Release);
        }
    }

    #[inline(never)]
    fn has_slot(&self, lane: usize) -> bool {
        // Pairs with the release in `Receiver::poll_lane`: the slot has been read.
        let tail = self.mailbox.tail(lane).load(Acquire);
        let slots = self.mailbox.geometry.slots as u64;
        let has_slot = self.head.get().wrapping_sub(tail) < slots;
        if has_slot {
            self.limit.set(tail.wrapping_add(slots));
        }
        has_slot
    }

    /// The line at which `len` bytes fit in one piece. The head never catches up with the tail, so
    /// that equal positions mean an empty ring.
    #[inline(always)]
    fn ring_room(&self, lane: usize, len: usize) -> Option<usize> {
        let (head, lines) = (self.ring_head.get(), len.div_ceil(CACHE_LINE));
        let fits = |tail: usize| {
            if head < tail {
                (head + lines < tail).then_some(head)
            } else if head + lines <= RING_LINES {
                Some(head)
            } else {
                (lines < tail).then_some(0)
            }
        };
        fits(self.ring_tail.get()).or_else(|| {
            self.ring_tail.set(self.shared_ring_tail(lane));
            fits(self.ring_tail.get())
        })
    }

    fn shared_ring_tail(&self, lane: usize) -> usize {
        // Pairs with the release in `Receiver::deliver_from_lane`: the payload has been read.
        (self.mailbox.ring_tail(lane).load(Acquire) as usize).min(RING_LINES)
    }

    /// Also takes over the lines that a next message of this size would fill. The receiver has them
    /// in its cache from the last lap, and this is time that would be spent waiting for its reply.
    #[inline(always)]
    fn advance_ring(&self, lane: usize, line: usize, len: usize) {
        let lines = len.div_ceil(CACHE_LINE);
        self.ring_head.set(line + lines);
        if let Some(next) = self.ring_room(lane, len) {
            let start = self.mailbox.ring(lane).as_ptr();
            (next..next + lines)
                .for_each(|line| guard::prefetch_to_write(start.wrapping_add(line * CACHE_LINE)));
        }
    }

    /// The lowest free one, so that a quiet mailbox touches few pages.
    fn claim_cell(&self, capacity: usize) -> Option<usize> {
        let first = if capacity <= MAX_SMALL_CELL {
            0
        } else {
            self.mailbox.small_cells()
        };
        (first..self.mailbox.cells()).find(|&cell| self.claim(self.mailbox.cell_owner(cell)))
    }

    fn claim(&self, owner: &AtomicU64) -> bool {
        // Acquire pairs with the release that freed it: its last contents have been read.
        owner.load(Relaxed) == 0
            && owner
                .compare_exchange(0, self.witness.0, Acquire, Relaxed)
                .is_ok()
    }

    #[inline(never)]
    fn send_in_cell(
        &self,
        label: u16,
        capacity: usize,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> std::result::Result<Result<Sent>, Full> {
        let cell = self.claim_cell(capacity).ok_or(Full)?;
        let (header, payload) = self.mailbox.cell(cell);
        let len = match fill(payload.part(0, capacity)) {
            Ok(len) => len.min(capacity),
            Err(error) => {
                self.mailbox.cell_owner(cell).store(0, Release);
                return Ok(Err(error));
            }
        };
        // The receiver starts on the lane when it gets this message, which keeps the order.
        let lane = self.lease();
        let stack = self.mailbox.stack();
        let mut top = stack.load(Relaxed);
        loop {
            header.store(
                Header::new(
                    top,
                    Place::Cell,
                    label,
                    len,
                    lane.map_or(0, |lane| lane + 1),
                )
                .0,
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
            leased: lane.is_some(),
        }))
    }

    fn lease(&self) -> Option<usize> {
        let sends = self.laneless_sends.get().wrapping_add(1);
        self.laneless_sends.set(sends);
        if !sends.is_multiple_of(LEASE_AFTER) {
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
        self.ring_head.set(self.shared_ring_tail(lane));
        self.ring_tail.set(self.ring_head.get());
        self.lane.set(lane);
        Some(lane)
    }

    /// A receiver that only polls costs its senders no fence. `Receiver::arm` makes up for that when
    /// it first sleeps.
    #[inline(always)]
    fn must_wake(&self) -> bool {
        compiler_fence(SeqCst);
        self.mailbox.sleep().load(Relaxed) != 0 && self.sees_new_nap()
    }

    /// Each sender wakes the receiver for itself, so one that dies here delays nobody.
    fn sees_new_nap(&self) -> bool {
        // Pairs with the fence in `Receiver::arm`: it sees our message, or we see its nap.
        fence(SeqCst);
        let nap = self.mailbox.sleep().load(Relaxed);
        nap % 2 == 1 && self.last_nap_woken.replace(nap) != nap
    }
}
