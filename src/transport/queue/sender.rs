//! One endpoint's side of a mailbox.

mod claims;

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::distance::Distance;
use super::forecast::{Forecast, Next};
use super::layout::{Header, MAX_INLINE, MAX_MESSAGE, Mailbox, Place, STARVED, WIDE_LANES};
use super::pace::{ESCORTED, Lines, Pace, Run, STREAMED_EARLY};
use super::ring::{self, Ring};
use crate::error::Result;
use crate::os::copy::{self, Reach};
use crate::os::span::Span;
use crate::os::witness::Witness;
use crate::transport::area::{Area, CACHE_LINE, fence};

const NO_LANE: usize = usize::MAX;
/// How many messages ahead a stream takes over its slots.
const SLOTS_AHEAD: u64 = 3;
/// Towards a distant receiver, so much of a burst goes through the caches. So does any short message,
/// as a store to memory must be waited for.
const CACHED_WHEN_FAR: usize = 16 << 10;
const SHORTEST_TO_MEMORY: usize = 3000;
/// A shorter payload starts on a cache line, so that it touches the fewest.
const LONGEST_UNSKEWED: usize = 640;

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

/// How far [`Sender::prepare`] has come.
#[derive(Debug, PartialEq, Eq)]
pub enum Preparation {
    GoesOn,
    /// The receiver has yet to read what is there.
    Blocked,
    Finished,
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
    forecast: Forecast,
    distance: Distance,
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
            forecast: Forecast::default(),
            distance: Distance::default(),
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
        let lane = self.lane.get();
        if !self.has_slot_at_hand() {
            if lane == NO_LANE {
                return self.send_in_cell(pace, draft, fill);
            }
            if !self.has_slot(lane) {
                return Err(Full);
            }
        }
        if draft.capacity <= MAX_INLINE {
            Ok(self.send_in_slot(pace, draft, fill))
        } else if lane < WIDE_LANES {
            self.send_in_ring(pace, draft, fill)
        } else {
            self.send_beside_slot(pace, draft, fill)
        }
    }

    /// Whether [`Self::send`] would take its shortest path, and make no call.
    #[inline(always)]
    pub fn has_slot_at_hand(&self) -> bool {
        self.head.get() != self.limit.get()
    }

    /// Where the next message, of `len` bytes, is best written. A distant core reads memory sooner
    /// than it reads our cache, but the start of a burst finds its lines prepared.
    #[inline(always)]
    pub fn reach_for(&self, pace: &Pace, len: usize) -> Reach {
        let lane = self.lane.get();
        let is_deep_in_burst =
            || pace.continues(&self.run) && self.forecast.burst() >= CACHED_WHEN_FAR;
        if len < SHORTEST_TO_MEMORY
            || lane >= WIDE_LANES
            || !is_deep_in_burst()
            || !copy::has_distant_caches()
        {
            return Reach::Cache;
        }
        // Pairs with the release in `Receiver::deliver_from_lane`: the payload has been read.
        self.distance.sample(|| {
            self.ring
                .set_tail(self.mailbox.ring_tail(lane).load(Acquire))
        });
        if self.distance.is_far() {
            Reach::Memory
        } else {
            Reach::Cache
        }
    }

    #[inline(always)]
    fn send_in_slot(
        &self,
        pace: &Pace,
        draft: Draft,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> Result<Sent> {
        let (lane, count) = (self.lane.get(), self.head.get());
        let (word, inline) = self.mailbox.slot(lane, count);
        let len = fill(inline.part(0, draft.capacity))?.min(draft.capacity);
        // Pairs with the acquire in `Receiver::next_in_lane`.
        word.store(
            Header::new(count, Place::Inline, draft.label, len, 0).0,
            Release,
        );
        let second_line = 8 + len > CACHE_LINE;
        let (next, streaming) = self.advance(pace);
        let rest = |slot: usize| Lines {
            start: slot + CACHE_LINE,
            len: second_line.into(),
        };
        if streaming {
            rest(next).own();
        } else {
            self.take_over_next_slot(len);
            pace.expect_reply_in(next, rest(next));
        }
        Ok(self.sent(len, false))
    }

    #[inline(always)]
    fn send_in_ring(
        &self,
        pace: &Pace,
        draft: Draft,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> Outcome {
        let Draft {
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
        let position = self.ring_room(lane, skew + capacity).ok_or(Full)? + skew;
        let buffer = self.mailbox.ring(lane).part(position, capacity);
        let len = match fill(buffer) {
            Ok(len @ ..=MAX_INLINE) => {
                return Ok(self.move_to_slot(pace, label, buffer.part(0, len)));
            }
            Ok(len) => len.min(capacity),
            Err(error) => return Ok(Err(error)),
        };
        self.publish(Place::Ring, label, len, position);
        self.ring.advance(position, len);

        let (next, streaming) = self.advance(pace);
        let extent = skew + len;
        let escorted = extent <= ESCORTED && !streaming && !self.run.follows_stream();
        if escorted {
            self.ring.rewind_for(extent);
        }
        let head = self.ring.head();
        let payload = |ahead: usize| Lines {
            start: self.mailbox.ring_address(lane) + head + ahead * ring::room_for(extent),
            len: extent,
        };
        let worth_preparing = if escorted {
            if let Some(position) = self.ring_room(lane, extent) {
                copy::take_over(self.mailbox.ring(lane).part(position, extent));
            }
            self.take_over_next_slot(0);
            pace.expect_reply_in(next, payload(0));
            self.forecast.forget();
            false
        } else {
            if streaming && extent <= STREAMED_EARLY {
                payload(1).own();
            }
            self.forecast.note(self.run.has_just_begun(), extent)
        };
        Ok(Ok(self.sent(len, worth_preparing)))
    }

    /// Gets the lines that a message of `len` bytes would take there, if the slot is known to be free.
    #[inline(always)]
    fn take_over_next_slot(&self, len: usize) {
        if self.has_slot_at_hand() {
            let (_, inline) = self.mailbox.slot(self.lane.get(), self.head.get());
            copy::take_over(inline.part(0, 1));
            if 8 + len > CACHE_LINE {
                copy::take_over(inline.part(MAX_INLINE - 1, 1));
            }
        }
    }

    /// For a lane that has no ring.
    #[inline(never)]
    fn send_beside_slot(
        &self,
        pace: &Pace,
        draft: Draft,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> Outcome {
        let cell = self.claim_cell(draft.capacity).ok_or(Full)?;
        let buffer = self.mailbox.cell(cell).1.part(0, draft.capacity);
        let sent = match fill(buffer) {
            Ok(len @ ..=MAX_INLINE) => self.move_to_slot(pace, draft.label, buffer.part(0, len)),
            Ok(len) => {
                let len = len.min(draft.capacity);
                self.publish(Place::Cell, draft.label, len, cell);
                self.advance(pace);
                return Ok(Ok(self.sent(len, false)));
            }
            Err(error) => Err(error),
        };
        self.mailbox.cell_owner(cell).store(0, Release);
        Ok(sent)
    }

    /// A message that turned out small reaches the receiver sooner in the slot.
    #[inline(never)]
    fn move_to_slot(&self, pace: &Pace, label: u8, payload: Span) -> Result<Sent> {
        let capacity = payload.len();
        let draft = Draft {
            label,
            capacity,
            origin: 0,
        };
        self.send_in_slot(pace, draft, |slot| {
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

    /// Moves past a published slot. Returns the address of the slot to fetch early, and whether this
    /// is a stream, for which that has been started.
    #[inline(always)]
    fn advance(&self, pace: &Pace) -> (usize, bool) {
        let head = self.head.get().wrapping_add(1);
        self.head.set(head);
        let address = |count| self.mailbox.slot_address(self.lane.get(), count);
        if pace.send(&self.run) {
            let slot = address(head.wrapping_add(SLOTS_AHEAD));
            Lines::one(slot).own();
            (slot, true)
        } else {
            (address(head), false)
        }
    }

    #[inline(always)]
    fn sent(&self, len: usize, worth_preparing: bool) -> Sent {
        Sent {
            len,
            must_wake: self.must_wake(),
            needs_review: false,
            worth_preparing,
        }
    }

    /// Takes over some of the lines that a burst like the last would fill. The receiver has them in
    /// its cache from the last lap. Call it in time that would be spent waiting.
    pub fn prepare(&self) -> Preparation {
        let lane = self.lane.get();
        // Where several senders stream to one receiver, it is the receiver that sets the pace.
        if self.run.is_long() && self.has_rivals() {
            return Preparation::Finished;
        }
        // Pairs with the release in `Receiver::deliver_from_lane`: the payload has been read.
        let read_tail = || self.mailbox.ring_tail(lane).load(Acquire);
        let most = if self.distance.is_far() {
            ring::room_for(CACHE_LINE + MAX_MESSAGE)
        } else {
            self.ring.len()
        };
        match self.forecast.next(&self.ring, most, read_tail) {
            Next::Free {
                position,
                len,
                is_last,
            } => {
                copy::take_over(self.mailbox.ring(lane).part(position, len));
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
