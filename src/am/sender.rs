//! One endpoint's side of a mailbox.

use std::sync::atomic::Ordering::Relaxed;

use super::backlog::Ticket;
use super::cells;
use super::contents::Contents;
use super::fastbox::Writer;
use super::fifo::{self, Producer};
use super::format::{Envelope, MAX_INLINE, MAX_MESSAGE, MAX_SMALL, Mailbox, Place, STARVED};
use super::policy::huge_ring::HugeRing;
use super::policy::leasing::{self, Leasing};
use super::policy::prewrite::{Preparation, Prewriter, Route, skew_for};
use super::policy::traffic::TrafficPattern;
use super::sleep::Waker;
use crate::cpu::CACHE_LINE;
use crate::cpu::tuning::Writing;
use crate::peer::owner::OwnerId;
use crate::shm::mapping::Mapping;
use crate::span::SpanMut;

/// What a sender needs to know, besides the mapping.
#[derive(Clone, Copy)]
pub struct Connect {
    /// From the receiver's address.
    pub serial: u64,
    /// This process, in the form that the receiver can check, and its token.
    pub us: OwnerId,
    pub own_token: u64,
    /// Whether the receiver is on another core complex. With `None` that is measured.
    pub distant: Option<bool>,
    pub writing: &'static Writing,
}

/// A message that is yet to be written.
#[derive(Clone, Copy)]
pub struct SendParams {
    pub am_id: u8,
    /// The most bytes that it will have, up to [`Sender::longest`].
    pub capacity: usize,
    /// Where it would start if its bulk stayed where it is; 0 if that is not known.
    pub origin: u64,
}

/// There is no room for the message just now.
#[derive(Debug)]
pub struct Full;

/// A message is in the mailbox.
#[derive(Debug, Default)]
pub struct Sent {
    pub len: usize,
    /// The caller must ask [`Sender::must_wake`].
    pub may_sleep: bool,
    /// [`Sender::prepare`] would speed up another like it.
    pub worth_preparing: bool,
    pub non_temporal: bool,
}

#[repr(C)]
pub struct Sender {
    fifo: Producer,
    waker: Waker,
    leasing: Leasing,
    fastbox: Writer,
    prewriter: Prewriter,
    huge_ring: HugeRing,
    mailbox: Mailbox,
    us: OwnerId,
}

impl Sender {
    pub fn new(mapping: &Mapping, connect: Connect) -> crate::Result<Self> {
        let mailbox = Mailbox::open(mapping, connect.serial)?;
        Ok(Self {
            fastbox: Writer::new(),
            fifo: Producer::new(&mailbox, connect.us, connect.own_token),
            mailbox,
            waker: Waker::new(),
            prewriter: Prewriter::new(connect.distant, connect.writing),
            huge_ring: HugeRing::default(),
            leasing: Leasing::default(),
            us: connect.us,
        })
    }

    #[inline(always)]
    fn route(&self) -> Route<'_> {
        Route {
            mailbox: &self.mailbox,
            fastbox: &self.fastbox,
        }
    }

    #[inline(always)]
    pub fn send(
        &self,
        traffic: &TrafficPattern,
        params: SendParams,
        contents: impl Contents,
    ) -> Result<Sent, Full> {
        if !self.has_slot_at_hand() {
            if !self.has_fastbox() {
                return self.send_by_fifo(traffic, params, contents);
            }
            if !self.fastbox.look_for_slots(&self.mailbox) {
                return Err(Full);
            }
        }
        if params.capacity <= MAX_INLINE {
            Ok(self.send_in_slot(traffic, params, contents))
        } else if self.fastbox.has_ring() {
            self.send_in_ring(traffic, params, contents)
        } else {
            self.send_in_cell(traffic, params, contents)
        }
    }

    #[inline(always)]
    pub fn has_fastbox(&self) -> bool {
        self.fastbox.index().is_some()
    }

    /// The longest that the next message may be: at least [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn longest(&self) -> usize {
        match self.fastbox.has_ring() {
            true => self.fastbox.ring.longest(),
            false => MAX_MESSAGE,
        }
    }

    /// Whether a short message would take the shortest path, and make no call.
    #[inline(always)]
    pub fn has_slot_at_hand(&self) -> bool {
        self.fastbox.slots_at_hand() != 0
    }

    /// For a message that fits in a slot, while one is at hand.
    #[inline(always)]
    pub fn send_in_slot(
        &self,
        traffic: &TrafficPattern,
        params: SendParams,
        contents: impl Contents,
    ) -> Sent {
        let slot = self.fastbox.slot(&self.mailbox, 0);
        let len = contents
            .write(slot.payload.span().part(0, params.capacity))
            .min(params.capacity);
        self.fastbox.publish(
            &self.mailbox,
            slot,
            Envelope::new(Place::Inline, params.am_id, len, 0),
        );
        self.prewriter.after_inline(self.route(), traffic, len);
        self.sent(len, false)
    }

    #[inline(always)]
    fn send_in_ring(
        &self,
        traffic: &TrafficPattern,
        mut params: SendParams,
        mut contents: impl Contents,
    ) -> Result<Sent, Full> {
        let (mailbox, fastbox) = (&self.mailbox, &self.fastbox);
        let skew = skew_for(params.capacity, params.origin);
        let start = fastbox
            .ring_room(mailbox, skew + params.capacity)
            .ok_or(Full)?;
        let non_temporal = self.settle(traffic, &mut params, &mut contents);
        if params.capacity <= MAX_INLINE {
            return Ok(self.send_in_slot(traffic, params, contents));
        }
        let lines = (skew + params.capacity).next_multiple_of(CACHE_LINE);
        let lines = fastbox.ring_memory(mailbox).part(start, lines);
        let len = write(contents, lines, skew, params.capacity, non_temporal);
        let envelope = Envelope::new(Place::Ring, params.am_id, len, start + skew);
        fastbox.publish(
            mailbox,
            fastbox.slot(mailbox, 0),
            envelope.with_non_temporal(non_temporal),
        );
        fastbox.ring.advance(start + skew, len);
        let worth_preparing = self.huge_ring.note(&fastbox.ring)
            | (self.prewriter).after_ring(self.route(), traffic, skew + len, non_temporal);
        Ok(Sent {
            worth_preparing,
            ..self.sent(len, non_temporal)
        })
    }

    /// For a fastbox that has no ring.
    #[inline(never)]
    fn send_in_cell(
        &self,
        traffic: &TrafficPattern,
        mut params: SendParams,
        mut contents: impl Contents,
    ) -> Result<Sent, Full> {
        let mailbox = &self.mailbox;
        let first = self.leasing.next_cell(mailbox, params.capacity);
        let cell = cells::take(mailbox, params.capacity, first, self.us).ok_or(Full)?;
        let non_temporal = self.settle(traffic, &mut params, &mut contents);
        if params.capacity <= MAX_INLINE {
            cells::free(mailbox, cell);
            return Ok(self.send_in_slot(traffic, params, contents));
        }
        let len = write(
            contents,
            mailbox.cell(cell),
            0,
            params.capacity,
            non_temporal,
        );
        let envelope = Envelope::new(Place::Cell, params.am_id, len, cell);
        (self.fastbox).publish(
            mailbox,
            self.fastbox.slot(mailbox, 0),
            envelope.with_non_temporal(non_temporal),
        );
        let next = self.leasing.note_cell(mailbox, cell, len);
        (self.prewriter).after_cell(
            self.route(),
            traffic,
            next,
            if non_temporal { 0 } else { len },
        );
        Ok(self.sent(len, non_temporal))
    }

    /// Whether the next message may be `TRUSTED` to continue a stream through the FIFO.
    #[inline(always)]
    pub fn trusts_stream(&self) -> bool {
        self.prewriter.trusts_stream()
    }

    /// As [`Self::send_in_slot`], without a fastbox. `None` leaves the message to [`Self::send`].
    #[inline(always)]
    pub fn send_in_fifo_slot<const TRUSTED: bool>(
        &self,
        traffic: &TrafficPattern,
        params: SendParams,
        contents: impl Contents,
    ) -> Option<Sent> {
        let position =
            (self.leasing.can_pass()).then(|| self.fifo.claim_at_once(&self.mailbox))??;
        let slot = self.mailbox.fifo_slot(position);
        let len = write(contents, slot.payload.span(), 0, params.capacity, false);
        fifo::publish(
            slot,
            position,
            Envelope::new(Place::Inline, params.am_id, len, 0),
        );
        self.leasing.pass();
        if TRUSTED {
            (self.prewriter).after_trusted(&self.mailbox, position, len);
        } else {
            self.after_fifo(traffic, position, len);
        }
        Some(self.sent(len, false))
    }

    #[inline(always)]
    fn publish_in_fifo(&self, traffic: &TrafficPattern, position: u64, envelope: Envelope) {
        let leased = (self.leasing).consider(self.route(), traffic, (self.us, position));
        fifo::publish(
            self.mailbox.fifo_slot(position),
            position,
            envelope.opening(leased),
        );
        let inline = match envelope.place() {
            Place::Inline => envelope.len(),
            _ => 0,
        };
        self.after_fifo(traffic, position, inline);
    }

    #[inline(always)]
    fn after_fifo(&self, traffic: &TrafficPattern, position: u64, inline: usize) {
        let ends = (std::ptr::from_ref(self).addr(), &self.mailbox);
        (self.prewriter).after_fifo(ends, traffic, position, inline);
    }

    #[inline(never)]
    fn send_by_fifo(
        &self,
        traffic: &TrafficPattern,
        mut params: SendParams,
        mut contents: impl Contents,
    ) -> Result<Sent, Full> {
        let mailbox = &self.mailbox;
        let take_cell = |capacity| {
            let first = leasing::cell_for_fifo(mailbox, self.prewriter.would_stream(traffic));
            cells::take(mailbox, capacity, first, self.us)
        };
        let cell = match params.capacity {
            ..=MAX_SMALL => None,
            capacity => Some(take_cell(capacity).ok_or(Full)?),
        };
        let Some(position) = self.fifo.claim(mailbox) else {
            cell.inspect(|&cell| cells::free(mailbox, cell));
            return Err(Full);
        };
        let non_temporal = cell.is_some() && self.settle(traffic, &mut params, &mut contents);
        let SendParams {
            am_id, capacity, ..
        } = params;
        let (envelope, unused) = match cell {
            Some(cell) if capacity > MAX_SMALL => {
                let len = write(contents, mailbox.cell(cell), 0, capacity, non_temporal);
                (Envelope::new(Place::Cell, am_id, len, cell), None)
            }
            unused => {
                let (place, buffer) = match capacity {
                    ..=MAX_INLINE => (Place::Inline, mailbox.fifo_slot(position).payload.span()),
                    _ => (Place::Annex, mailbox.annex(position)),
                };
                let len = write(contents, buffer, 0, capacity, false);
                (Envelope::new(place, am_id, len, 0), unused)
            }
        };
        self.publish_in_fifo(traffic, position, envelope.with_non_temporal(non_temporal));
        unused.inspect(|&cell| cells::free(mailbox, cell));
        Ok(self.sent(envelope.len(), non_temporal))
    }

    /// Narrows the capacity to the true length where that is known. Returns whether to write past the caches.
    #[inline(always)]
    fn settle<C: Contents>(
        &self,
        traffic: &TrafficPattern,
        params: &mut SendParams,
        contents: &mut C,
    ) -> bool {
        let least = C::non_temporal_bytes(self.prewriter.writing);
        let is_far = |len| {
            least.is_some_and(|least| {
                (self.prewriter).prefers_memory(self.route(), traffic, len, least)
            })
        };
        let non_temporal = is_far(params.capacity);
        match contents.settle(non_temporal) {
            Some(len) => {
                params.capacity = len.min(params.capacity);
                non_temporal && is_far(params.capacity)
            }
            None => non_temporal,
        }
    }

    #[inline(always)]
    fn sent(&self, len: usize, non_temporal: bool) -> Sent {
        Sent {
            len,
            may_sleep: self.waker.may_sleep(&self.mailbox.control.sleep),
            worth_preparing: false,
            non_temporal,
        }
    }

    /// Whether a message of any size would fit.
    pub fn has_room(&self) -> bool {
        let (mailbox, fastbox) = (&self.mailbox, &self.fastbox);
        if fastbox.index().is_none() {
            self.fifo.has_room(mailbox) && cells::has_large(mailbox)
        } else if !self.has_slot_at_hand() && !fastbox.look_for_slots(mailbox) {
            false
        } else if fastbox.has_ring() {
            fastbox
                .ring_room(mailbox, CACHE_LINE + self.longest())
                .is_some()
        } else {
            cells::has_large(mailbox)
        }
    }

    /// Has the next payload go to the ring's start, once it would lie past `bytes`.
    #[inline(always)]
    pub fn keep_ring_within(&self, bytes: usize) {
        if self.fastbox.ring.head() >= bytes {
            self.fastbox.ring.rewind();
        }
    }

    /// Pre-writes some of the lines that a burst like the last would fill. Call it in time that would be
    /// spent waiting.
    pub fn prepare(&self) -> Preparation {
        self.huge_ring.ask_if_due(&self.mailbox);
        self.prewriter.prepare(self.route())
    }

    /// Call it from time to time. It gives back a fastbox that others need more.
    pub fn review(&self) {
        // Only an empty one: the next message goes by the FIFO, and must not overtake.
        if self.leasing.is_better_elsewhere(self.route()) && self.fastbox.is_empty(&self.mailbox) {
            self.give_back_fastbox();
        }
    }

    /// For good, or only while it is empty.
    pub fn give_back_fastbox(&self) {
        self.fastbox.give_back(&self.mailbox);
    }

    /// Asks the receiver to take back what dead senders hold. It may have to be woken.
    pub fn report_starvation(&self) {
        self.mailbox.control.requests.fetch_or(STARVED, Relaxed);
    }

    /// Whether the receiver sleeps, and has yet to be woken by us.
    pub fn must_wake(&self) -> bool {
        self.waker.sees_new_epoch(&self.mailbox.control.sleep)
    }

    /// Whether the receiver is on another core complex, once that is known. A call may time a load.
    #[inline(always)]
    pub fn is_far(&self) -> Option<bool> {
        self.prewriter.known_distance(self.route())
    }

    pub fn is_open(&self) -> bool {
        self.mailbox.is_open()
    }

    /// Whether the last message that went by the FIFO has yet to be handled.
    pub fn is_unheard(&self) -> bool {
        self.fifo.is_unread(&self.mailbox)
    }

    /// Whether the receiver keeps more than its budget.
    #[inline(always)]
    pub fn is_congested(&self) -> bool {
        self.mailbox.control.congested.load(Relaxed) != 0
    }

    /// `None` if all are out. The search starts at number `first`.
    pub fn take_ticket(&self, first: u64) -> Option<Ticket> {
        Ticket::take(&self.mailbox, first)
    }

    /// Ends [`Self::is_unheard`], until the next message.
    pub fn forget_last(&self) {
        self.fifo.forget_last();
    }
}

/// Writes at most `capacity` bytes, from `skew` bytes into `lines`.
#[inline(always)]
fn write(
    contents: impl Contents,
    lines: SpanMut,
    skew: usize,
    capacity: usize,
    non_temporal: bool,
) -> usize {
    let len = if non_temporal {
        contents.write_non_temporal(lines, skew)
    } else {
        contents.write(lines.part(skew, capacity))
    };
    len.min(capacity)
}
