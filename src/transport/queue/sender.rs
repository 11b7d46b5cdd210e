//! One endpoint's side of a mailbox.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::layout::{
    Header, LANE_RETURNED, MAX_INLINE, MAX_MESSAGE, MAX_SMALL_CELL, Mailbox, Place, RETURNED,
    STACK_TOP, STARVED, WIDE_LANES,
};
use super::pace::{ESCORTED, Lines, Pace, Run};
use super::ring::{self, Ring};
use crate::error::Result;
use crate::os::copy;
use crate::os::span::Span;
use crate::os::witness::Witness;
use crate::transport::area::{Area, AtomicU64, CACHE_LINE, fence};

/// A sender looks for a lane at every so many messages that it sends without one.
const LEASE_AFTER: u32 = if cfg!(loom) { 1 } else { 16 };
const NO_LANE: usize = usize::MAX;
/// Unless its worker has received this many meanwhile: then it talks to too many peers for lanes.
const LEASE_CROWD: u32 = 40 * LEASE_AFTER;
/// How many messages ahead a stream takes over its slots.
const SLOTS_AHEAD: u64 = 3;

/// A message that is yet to be written.
#[derive(Clone, Copy)]
pub struct Draft {
    /// For the receiver.
    pub label: u8,
    /// The most bytes that it will have, up to [`MAX_MESSAGE`].
    pub capacity: usize,
    /// Where it would start if its bulk stayed where it is; 0 if that is not known.
    pub origin: u64,
}

/// There is no room for the message just now.
#[derive(Debug)]
pub struct Full;

/// A message is in the mailbox.
#[derive(Debug)]
pub struct Sent {
    pub len: usize,
    /// The receiver sleeps, and the caller must wake it.
    pub must_wake: bool,
    /// From now on, call [`Sender::review`] from time to time, until that returns false.
    pub needs_review: bool,
    /// [`Sender::prepare`] would speed up another like it.
    pub worth_preparing: bool,
}

type Outcome = std::result::Result<Result<Sent>, Full>;

pub struct Sender {
    lane: Cell<usize>,
    /// The number of the lane's next message, and the first number known to have no slot yet.
    head: Cell<u64>,
    limit: Cell<u64>,
    run: Run,
    mailbox: Mailbox,
    ring: Ring,
    /// The bytes of the ring that the last message took.
    last_extent: Cell<usize>,
    witness: Witness,
    last_cell: Cell<Option<usize>>,
    under_review: Cell<bool>,
    head_at_review: Cell<u64>,
    laneless_sends: Cell<u32>,
    received_at_lease: Cell<u32>,
    last_nap_woken: Cell<u64>,
}

impl Sender {
    pub fn new(area: Area, witness: Witness) -> Result<Self> {
        Ok(Self {
            lane: Cell::new(NO_LANE),
            head: Cell::new(0),
            limit: Cell::new(0),
            run: Run::default(),
            mailbox: Mailbox::open(area)?,
            ring: Ring::default(),
            last_extent: Cell::new(0),
            witness,
            last_cell: Cell::new(None),
            under_review: Cell::new(false),
            head_at_review: Cell::new(0),
            laneless_sends: Cell::new(0),
            received_at_lease: Cell::new(0),
            last_nap_woken: Cell::new(0),
        })
    }

    pub fn is_open(&self) -> bool {
        self.mailbox.is_open()
    }

    /// Sends what `fill` writes into a span of the draft's capacity. It returns the length that it
    /// used. If it fails, nothing is sent.
    #[inline(always)]
    pub fn send(
        &self,
        pace: &Pace,
        draft: Draft,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> Outcome {
        let (lane, count) = (self.lane.get(), self.head.get());
        if lane == NO_LANE {
            return self.send_in_cell(pace, draft, fill);
        }
        if count == self.limit.get() && !self.has_slot(lane) {
            return Err(Full);
        }
        if draft.capacity > MAX_INLINE {
            return self.send_beside_slot(pace, lane, draft, fill);
        }
        let (word, inline) = self.mailbox.slot(lane, count);
        Ok(fill(inline.part(0, draft.capacity)).map(|len| {
            let header = Header::new(
                count,
                Place::Inline,
                draft.label,
                len.min(draft.capacity),
                0,
            );
            self.publish(pace, lane, word, header, 0)
        }))
    }

    /// Whether [`Self::send`] would take its shortest path, and make no call.
    #[inline(always)]
    pub fn has_slot_at_hand(&self) -> bool {
        self.head.get() != self.limit.get() && self.lane.get() != NO_LANE
    }

    #[inline(always)]
    fn send_beside_slot(
        &self,
        pace: &Pace,
        lane: usize,
        draft: Draft,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> Outcome {
        let Draft {
            label,
            capacity,
            origin,
        } = draft;
        let (place, position, buffer) = if lane < WIDE_LANES {
            // Long copies are up to half as fast again between places that are aligned alike.
            let skew = if capacity > ESCORTED {
                origin as usize % CACHE_LINE
            } else {
                0
            };
            let position = self.ring_room(lane, skew + capacity).ok_or(Full)? + skew;
            (
                Place::Ring,
                position,
                self.mailbox.ring(lane).part(position, capacity),
            )
        } else {
            let cell = self.claim_cell(capacity).ok_or(Full)?;
            (
                Place::Cell,
                cell,
                self.mailbox.cell(cell).1.part(0, capacity),
            )
        };
        let count = self.head.get();
        let (word, inline) = self.mailbox.slot(lane, count);
        let filled = fill(buffer).and_then(|len| match len {
            // It turned out small, and reaches the receiver sooner in the slot.
            ..=MAX_INLINE => {
                copy::copy(inline.part(0, len), buffer.part(0, len)).map(|()| (Place::Inline, len))
            }
            _ => Ok((place, len.min(capacity))),
        });
        let mut extent = 0;
        match filled {
            Ok((Place::Ring, len)) => {
                self.ring.advance(position, len);
                extent = position % CACHE_LINE + len;
            }
            Ok((Place::Inline, _)) | Err(_) if place == Place::Cell => {
                self.mailbox.cell_owner(position).store(0, Release)
            }
            _ => {}
        }
        self.last_extent.set(extent);
        Ok(filled.map(|(place, len)| {
            self.publish(
                pace,
                lane,
                word,
                Header::new(count, place, label, len, position),
                extent,
            )
        }))
    }

    /// `extent` is how many bytes of the ring the message takes.
    #[inline(always)]
    fn publish(
        &self,
        pace: &Pace,
        lane: usize,
        word: &AtomicU64,
        header: Header,
        extent: usize,
    ) -> Sent {
        // Pairs with the acquire in `Receiver::next_in_lane`.
        word.store(header.0, Release);
        let head = self.head.get().wrapping_add(1);
        self.head.set(head);

        let payload = |ahead: usize, most: usize| match extent {
            1.. if extent <= most => Lines {
                start: self.mailbox.ring_address(lane)
                    + self.ring.head()
                    + ahead * ring::room_for(extent),
                len: extent,
            },
            _ => Lines::default(),
        };
        let in_slot = if header.place() == Place::Inline {
            8 + header.len()
        } else {
            8
        };
        let streaming = pace.send(&self.run);
        if streaming {
            Lines {
                start: self
                    .mailbox
                    .slot_address(lane, head.wrapping_add(SLOTS_AHEAD)),
                len: in_slot,
            }
            .own();
            payload(1, 2 * ESCORTED).own();
        } else if extent <= ESCORTED {
            let slot = self.mailbox.slot_address(lane, head);
            let rest = if in_slot > CACHE_LINE {
                Lines::one(slot + CACHE_LINE)
            } else {
                payload(0, ESCORTED)
            };
            pace.expect_reply_in(slot, rest);
        }
        Sent {
            len: header.len(),
            must_wake: self.must_wake(),
            needs_review: false,
            worth_preparing: extent > ESCORTED && !streaming,
        }
    }

    /// Takes over the lines that another message like the last would fill. The receiver has them in
    /// its cache from the last lap. Call it in time that would be spent waiting.
    pub fn prepare(&self) {
        let (lane, extent) = (
            self.lane.get(),
            self.last_extent.replace(0).next_multiple_of(CACHE_LINE),
        );
        if lane < WIDE_LANES
            && let Some(position) = self.ring_room(lane, extent)
        {
            copy::take_over(self.mailbox.ring(lane).part(position, extent));
        }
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
            lane if lane < WIDE_LANES => self.ring_room(lane, CACHE_LINE + MAX_MESSAGE).is_some(),
            _ => has_cell(),
        }
    }

    /// Asks the receiver to take back what dead senders hold. Returns whether it must be woken.
    pub fn report_starvation(&self) -> bool {
        self.mailbox.stack().fetch_or(STARVED, Relaxed);
        self.sees_new_nap()
    }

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

    #[inline(always)]
    fn ring_room(&self, lane: usize, len: usize) -> Option<usize> {
        // Pairs with the release in `Receiver::deliver_from_lane`: the payload has been read.
        self.ring
            .room(len, || self.mailbox.ring_tail(lane).load(Acquire))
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
        pace: &Pace,
        draft: Draft,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> Outcome {
        let cell = self.claim_cell(draft.capacity).ok_or(Full)?;
        let (word, payload) = self.mailbox.cell(cell);
        let len = match fill(payload.part(0, draft.capacity)) {
            Ok(len) => len.min(draft.capacity),
            Err(error) => {
                self.mailbox.cell_owner(cell).store(0, Release);
                return Ok(Err(error));
            }
        };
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
        }))
    }

    fn lease(&self, pace: &Pace) -> Option<usize> {
        let sends = self.laneless_sends.get().wrapping_add(1);
        self.laneless_sends.set(sends);
        if !sends.is_multiple_of(LEASE_AFTER) {
            return None;
        }
        if pace
            .received()
            .wrapping_sub(self.received_at_lease.replace(pace.received()))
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
        self.ring.restart_at(mailbox.ring_tail(lane).load(Relaxed));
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
    #[inline(always)]
    fn sees_new_nap(&self) -> bool {
        // Pairs with the fence in `Receiver::arm`: it sees our message, or we see its nap.
        fence(SeqCst);
        let nap = self.mailbox.sleep().load(Relaxed);
        nap % 2 == 1 && self.last_nap_woken.replace(nap) != nap
    }
}
