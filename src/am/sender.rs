//! One endpoint's side of a mailbox.

mod ahead;
mod claims;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

pub use self::ahead::Preparation;
use self::claims::Filled;
use super::contents::{Contents, SHORTEST_UNCACHED};
use super::distance::Distance;
use super::forecast::BurstPredictor;
use super::layout::{
    Header, MAX_INLINE, MAX_MESSAGE, Mailbox, Place, SHORTEST_HINTED, STARVED, WIDE_LANES,
};
use super::pace::{Lines, Run, TrafficPattern};
use super::ring::Ring;
use crate::cpu::copy;
use crate::error::Result;
use crate::peer::owner::OwnerId;
use crate::shm::area::{Area, CACHE_LINE, fence};
use crate::span::Span;

const NO_LANE: usize = usize::MAX;
/// A shorter payload starts on a cache line, so that it touches the fewest.
const LONGEST_UNSKEWED: usize = 640;

/// A message that is yet to be written.
#[derive(Clone, Copy)]
pub struct SendParams {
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
    pub past_caches: bool,
}

type Outcome = std::result::Result<Result<Sent>, Full>;

pub struct Sender {
    lane: Cell<usize>,
    /// The number of the lane's next message, and the first number known to have no slot yet.
    /// Without a lane they are equal.
    head: Cell<u64>,
    limit: Cell<u64>,
    run: Run,
    mailbox: Mailbox,
    ring: Ring,
    forecast: BurstPredictor,
    distance: Distance,
    witness: OwnerId,
    last_cell: Cell<Option<usize>>,
    cell_turn: Cell<u32>,
    under_review: Cell<bool>,
    head_at_review: Cell<u64>,
    laneless_sends: Cell<u32>,
    received_at_lease: Cell<u32>,
    last_nap_woken: Cell<u64>,
}

impl Sender {
    /// `distant` says whether the receiver is on another core complex. With `None` that is measured.
    pub fn new(area: Area, witness: OwnerId, distant: Option<bool>) -> Result<Self> {
        Ok(Self {
            lane: Cell::new(NO_LANE),
            head: Cell::new(0),
            limit: Cell::new(0),
            run: Run::default(),
            mailbox: Mailbox::open(area)?,
            ring: Ring::default(),
            forecast: BurstPredictor::default(),
            distance: Distance::new(distant),
            witness,
            last_cell: Cell::new(None),
            cell_turn: Cell::new(0),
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

    /// Sends contents of up to the draft's capacity. If they cannot be written, nothing is sent.
    #[inline(always)]
    pub fn send(
        &self,
        pace: &TrafficPattern,
        draft: SendParams,
        contents: impl Contents,
    ) -> Outcome {
        let lane = self.lane.get();
        if !self.has_slot_at_hand() {
            if lane == NO_LANE {
                return self.send_in_cell(pace, draft, contents);
            }
            if !self.has_slot(lane) {
                return Err(Full);
            }
        }
        if draft.capacity <= MAX_INLINE {
            Ok(self.send_in_slot(pace, draft, contents))
        } else if lane < WIDE_LANES {
            self.send_in_ring(pace, draft, contents)
        } else {
            self.send_beside_slot(pace, draft, contents)
        }
    }

    /// Whether [`Self::send`] would take its shortest path, and make no call.
    #[inline(always)]
    pub fn has_slot_at_hand(&self) -> bool {
        self.head.get() != self.limit.get()
    }

    #[inline(always)]
    fn send_in_slot(
        &self,
        pace: &TrafficPattern,
        draft: SendParams,
        contents: impl Contents,
    ) -> Result<Sent> {
        let (lane, count) = (self.lane.get(), self.head.get());
        let (word, inline) = self.mailbox.slot(lane, count);
        let len = contents
            .write(inline.part(0, draft.capacity))?
            .min(draft.capacity);
        // Pairs with the acquire in `Receiver::next_in_lane`.
        word.store(
            Header::new(count, Place::Inline, draft.label, len, 0).0,
            Release,
        );
        if self.advance(pace) {
            self.keep_ahead(len, 0);
        } else {
            self.expect_reply(pace, len, Lines::default());
        }
        Ok(self.sent(len))
    }

    #[inline(always)]
    fn send_in_ring<C: Contents>(
        &self,
        pace: &TrafficPattern,
        draft: SendParams,
        contents: C,
    ) -> Outcome {
        let SendParams {
            label,
            capacity,
            origin,
        } = draft;
        let lane = self.lane.get();
        // Long copies are up to half as fast again between places that are aligned alike.
        let skew = if capacity > LONGEST_UNSKEWED {
            origin as usize % CACHE_LINE
        } else {
            0
        };
        let position = self.ring_room(skew + capacity).ok_or(Full)? + skew;
        let buffer = self.mailbox.ring(lane).part(position, capacity);
        let streams = C::CAN_STREAM && self.memory_is_sooner(pace, capacity);
        let written = if streams {
            let lines = (skew + capacity).next_multiple_of(CACHE_LINE);
            contents.stream(self.mailbox.ring(lane).part(position - skew, lines), skew)
        } else {
            contents.write(buffer)
        };
        let len = match written {
            Ok(len @ ..=MAX_INLINE) => {
                return Ok(self.move_to_slot(pace, label, buffer.part(0, len)));
            }
            Ok(len) => len.min(capacity),
            Err(error) => return Ok(Err(error)),
        };
        let past_caches = streams && len >= SHORTEST_UNCACHED;
        if len >= SHORTEST_HINTED {
            let hint = self.mailbox.uncached_hint(lane, self.head.get());
            hint.store(past_caches.into(), Relaxed);
        }
        self.publish(Place::Ring, label, len, position);
        self.ring.advance(position, len);
        let streaming = self.advance(pace);
        let worth_preparing = if past_caches {
            self.follow_up_memory(streaming);
            false
        } else {
            self.follow_up_ring(pace, skew + len, streaming)
        };
        Ok(Ok(Sent {
            worth_preparing,
            past_caches,
            ..self.sent(len)
        }))
    }

    /// For a lane that has no ring.
    #[inline(never)]
    fn send_beside_slot(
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
        if len <= MAX_INLINE {
            let sent = self.move_to_slot(pace, draft.label, self.mailbox.cell(cell).1.part(0, len));
            self.mailbox.cell_owner(cell).store(0, Release);
            return Ok(sent);
        }
        self.publish(Place::Cell, draft.label, len, cell);
        if self.advance(pace) {
            self.keep_ahead(0, 0);
        } else {
            self.follow_up_cell(pace, draft.capacity, if past_caches { 0 } else { len });
        }
        Ok(Ok(Sent {
            past_caches,
            ..self.sent(len)
        }))
    }

    /// A message that turned out small reaches the receiver sooner in the slot.
    #[inline(never)]
    fn move_to_slot(&self, pace: &TrafficPattern, label: u8, payload: Span) -> Result<Sent> {
        let capacity = payload.len();
        let draft = SendParams {
            label,
            capacity,
            origin: 0,
        };
        self.send_in_slot(pace, draft, |slot: Span| {
            copy::copy(slot, payload).map(|()| capacity)
        })
    }

    #[inline(always)]
    fn publish(&self, place: Place, label: u8, len: usize, position: usize) {
        let count = self.head.get();
        let (word, _) = self.mailbox.slot(self.lane.get(), count);
        // Pairs with the acquire in `Receiver::next_in_lane`.
        word.store(Header::new(count, place, label, len, position).0, Release);
    }

    /// Moves past a published slot. Returns whether this is a stream.
    #[inline(always)]
    fn advance(&self, pace: &TrafficPattern) -> bool {
        self.head.set(self.head.get().wrapping_add(1));
        pace.send(&self.run)
    }

    #[inline(always)]
    fn sent(&self, len: usize) -> Sent {
        Sent {
            len,
            must_wake: self.must_wake(),
            needs_review: false,
            worth_preparing: false,
            past_caches: false,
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
            lane if lane < WIDE_LANES => self.ring_room(CACHE_LINE + MAX_MESSAGE).is_some(),
            _ => has_cell(),
        }
    }

    /// Asks the receiver to take back what dead senders hold. Returns whether it must be woken.
    pub fn report_starvation(&self) -> bool {
        self.mailbox.stack().fetch_or(STARVED, Relaxed);
        self.sees_new_nap()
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
    fn ring_room(&self, len: usize) -> Option<usize> {
        self.ring.room(len, || self.read_ring_tail())
    }

    #[inline(always)]
    fn read_ring_tail(&self) -> u64 {
        // Pairs with the release in `Receiver::deliver_from_lane`: the payload has been read.
        self.mailbox.ring_tail(self.lane.get()).load(Acquire)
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
