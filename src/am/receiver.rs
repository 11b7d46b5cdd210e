//! The owner's side of a mailbox.

mod quick;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::backlog::Backlog;
use super::fifo::Consumer;
use super::format::{Envelope, Geometry, MAX_FASTBOXES, MAX_IN_RING, MAX_SMALL, Mailbox, Place};
use super::format::{RETURNED, RINGS, STARVED, arrived};
use super::policy::polling::{Polling, members};
use super::policy::prefetch::{self, Prefetcher};
use super::policy::traffic::TrafficPattern;
use super::sleep::Sleeper;
use super::{cells, ring};
use crate::cpu::tuning::{self, BATCH_MESSAGES, DEAD_SEARCH_INTERVAL, READ_AHEAD_MESSAGES};
use crate::peer::owner::OwnerId;
use crate::shm::lull::Lull;
use crate::shm::mapping::Mapping;
use crate::span::{Span, SpanMut};

/// A message, in place. Its memory is reused once the handler returns.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub am_id: u8,
    pub payload: Span<'a>,
}

impl Message<'_> {
    /// The id of an empty message that stands for one whose envelope makes no sense.
    pub const CORRUPT: u8 = u8::MAX;
}

/// The next message of the fastbox that quick polls look at.
#[derive(Clone, Copy)]
struct Watched {
    /// Its slot's index, which is out of range if no fastbox is open.
    place: usize,
    count: u64,
    fastbox: u8,
}

impl Watched {
    const NOTHING: Self = Self {
        place: usize::MAX,
        count: 0,
        fastbox: 0,
    };
}

#[repr(C)]
pub struct Receiver {
    /// Shared with the worker's senders.
    pub traffic: TrafficPattern,
    prefetcher: Prefetcher,
    /// The set of fastboxes whose first message through the FIFO has been read.
    open: Cell<u32>,
    /// Those that quick polls look at, if not just the watched one.
    scanned: Cell<u32>,
    is_delivering: Cell<bool>,
    watched: Cell<Watched>,
    sleeper: Sleeper,
    polling: Polling,
    fifo: Consumer,
    mailbox: Mailbox,
    /// The number of each one's next message.
    tails: [Cell<u64>; MAX_FASTBOXES],
    pub backlog: Rc<Backlog>,
    large_cells_lull: Lull,
    own_token: u64,
    last_search: Cell<Option<Instant>>,
}

impl Receiver {
    /// The mapping is zeroed, and has [`Geometry::bytes`]. Messages are counted from `start`.
    pub fn new(
        mapping: &Mapping,
        geometry: Geometry,
        (own_token, serial): (u64, u64),
        budget: usize,
        start: u64,
    ) -> Self {
        let mailbox = Mailbox::over(mapping, geometry);
        for tails in mailbox.tails.iter().filter(|_| start != 0) {
            tails.messages.store(start, Relaxed);
        }
        let receiver = Self {
            traffic: TrafficPattern::default(),
            polling: Polling::default(),
            prefetcher: Prefetcher::new(tuning::Writing::of_processor()),
            fifo: Consumer::new(&mailbox, start),
            open: Cell::new(0),
            scanned: Cell::new(0),
            tails: std::array::from_fn(|_| Cell::new(start)),
            is_delivering: Cell::new(false),
            watched: Cell::new(Watched::NOTHING),
            sleeper: Sleeper::new(&mailbox.control.sleep),
            backlog: Rc::new(Backlog::new(&mailbox, budget)),
            large_cells_lull: Lull::default(),
            own_token,
            last_search: Cell::new(None),
            mailbox,
        };
        receiver.mailbox.publish(serial);
        receiver.focus();
        receiver
    }

    /// Hands waiting messages to `handle`, and counts them. Idle peers add nothing to its cost.
    #[inline(always)]
    pub fn poll(&self, handle: &impl Fn(Message)) -> usize {
        let mut count = 0;
        self.traffic.delay.cancel();
        if self.open.get() != 0 {
            self.prefetcher.while_polling();
            for index in self
                .polling
                .due(self.open.get(), |index| self.next_in(index).is_some())
            {
                let Some(first) = self.next_in(index) else {
                    continue;
                };
                let taken = self.exclusively(|| self.poll_fastbox(index, first, handle));
                count += taken;
                if self.polling.ends_poll(index, taken) {
                    break;
                }
            }
        }
        if self.fifo.looks_busy(&self.mailbox) {
            count += self.exclusively(|| self.drain_fifo(handle));
        }
        if self.mailbox.control.requests.load(Relaxed) != 0 {
            count += self.exclusively(|| self.serve_requests(handle));
        }
        count
    }

    /// Returns whether the caller may sleep. If so, the sender of the next message wakes it.
    pub fn arm(&self) -> bool {
        self.sleeper.arm(&self.mailbox.control.sleep);
        let waiting = members(self.open.get()).filter(|&index| self.next_in(index).is_some());
        waiting.inspect(|&index| self.polling.note(index)).count() == 0
            && (self.is_delivering.get() || self.fifo.find(&self.mailbox).is_none())
            && self.mailbox.control.requests.load(Relaxed) == 0
    }

    /// The next message is likely to take several lines, although the last did not.
    #[inline(always)]
    pub fn expect_long(&self) {
        if let Some(slot) = self.mailbox.fastbox_slots.get(self.watched.get().place) {
            self.prefetcher.expect_long(slot);
        }
    }

    /// Call it every thousand polls or so. Returns whether to wake whoever sleeps on this mailbox.
    pub fn beat(&self) -> bool {
        if !self.polling.age() {
            self.prefetcher.expect_nothing();
        }
        self.sleeper.beat(&self.mailbox.control.sleep)
    }

    /// Call it now and then. A sender that has died in a slot would keep every poll on the long way.
    pub fn tick(&self) {
        if !self.fifo.stragglers(&self.mailbox).is_empty() {
            self.mailbox.control.requests.fetch_or(STARVED, Relaxed);
        }
        if self.traffic.is_crowded() {
            self.large_cells_lull
                .tick(|| cells::discard_large(&self.mailbox));
        }
    }

    /// Returns how many bytes at the start must outlast the mailbox, so that the senders of messages
    /// that were never handled can tell.
    pub fn close(&self) -> usize {
        self.backlog.close();
        self.mailbox.close();
        size_of_val(&*self.mailbox.control)
    }

    /// A handler that polls again finds nothing.
    #[inline(always)]
    fn exclusively(&self, work: impl FnOnce() -> usize) -> usize {
        if self.is_delivering.replace(true) {
            return 0;
        }
        let count = work();
        self.is_delivering.set(false);
        self.sleeper.has_heard.set(true);
        count
    }

    #[inline(always)]
    fn next_in(&self, index: usize) -> Option<Envelope> {
        let count = self.tails[index % MAX_FASTBOXES].get();
        arrived(&self.mailbox.slot(index, count).envelope, count)
    }

    #[inline(always)]
    fn next_of(&self, index: usize) -> Watched {
        let count = self.tails[index % MAX_FASTBOXES].get();
        Watched {
            place: self.mailbox.slot_place(index, count),
            count,
            fastbox: index as u8,
        }
    }

    #[inline(always)]
    fn fifo_has_arrived(&self) -> bool {
        arrived(
            &self.mailbox.fifo_slot(self.fifo.next()).envelope,
            self.fifo.next(),
        )
        .is_some()
    }

    /// The smallest messages get a loop that does little else.
    #[inline(never)]
    fn drain_fifo(&self, handle: &impl Fn(Message)) -> usize {
        let (mut count, mut goes_on) = (0, true);
        if self.traffic.next_is_of_stream() {
            let start = self.fifo.next();
            count = self.fifo.take_short(
                &self.mailbox,
                BATCH_MESSAGES,
                #[inline(always)]
                |envelope, slot, taken| {
                    if taken >= READ_AHEAD_MESSAGES {
                        prefetch::in_backlog(
                            &self.mailbox,
                            start.wrapping_add(taken),
                            envelope.len(),
                        );
                    }
                    deliver(envelope, slot.payload.span(), handle);
                },
            );
        } else if let Some((slot, envelope)) = self.fifo.next_short(&self.mailbox) {
            return self.take_inline_from_fifo(slot, envelope, handle);
        }
        if count > 0 {
            self.traffic.receive_by_fifo(count as u32);
            self.polling.note_fifo(0);
            // With no message there, `take` would look at the claims, and take their line from the senders.
            goes_on = count < BATCH_MESSAGES && self.fifo_has_arrived();
        }
        while goes_on && self.take_from_fifo(handle) {
            count += 1;
            goes_on = count < BATCH_MESSAGES
                && self.polling.goes_on_in_fifo(&self.traffic)
                && self.fifo_has_arrived();
        }
        count as usize
    }

    #[inline(never)]
    fn take_from_fifo(&self, handle: &impl Fn(Message)) -> bool {
        self.fifo.take(&self.mailbox, |envelope, position| {
            let streaming = self.traffic.receive_by_fifo(1);
            self.polling.note_fifo(envelope.len());
            let buffer = match envelope.place() {
                Place::Inline => Some(self.mailbox.fifo_slot(position).payload.span()),
                Place::Annex => Some(self.mailbox.annex(position)),
                _ => None,
            };
            if let Some(buffer) = buffer {
                prefetch::payload(*buffer, envelope.len());
                deliver(envelope, buffer, handle);
            } else {
                self.deliver_from_cell(envelope, streaming, handle);
            }
            if let Some(index) = envelope
                .opens()
                .filter(|&index| index < self.mailbox.tails.len())
            {
                self.open.set(self.open.get() | 1 << index);
                self.polling.note(index);
            }
        })
    }

    #[inline(never)]
    fn poll_fastbox(&self, index: usize, first: Envelope, handle: &impl Fn(Message)) -> usize {
        self.drain_fastbox(index, first, handle)
    }

    #[inline(always)]
    fn drain_fastbox(&self, index: usize, first: Envelope, handle: &impl Fn(Message)) -> usize {
        let tail = &self.tails[index % MAX_FASTBOXES];
        let taken = if self.traffic.receive() {
            self.drain_stream(index, handle)
        } else {
            // In a conversation the sender already owns the next slot, and looking would delay the reply.
            if self.traffic.is_first_of_pair() {
                prefetch::second_of_pair(&self.mailbox, index, tail.get(), first);
            }
            self.deliver_from_fastbox(index, tail.get(), first, false, handle);
            match self.polling.note_last(index, first.len()) {
                true => 1 + self.take_second_fragment(index, handle),
                false => 1,
            }
        };
        tail.set(tail.get().wrapping_add(taken));
        // Pairs with the acquire in `Writer::look_for_slots`.
        self.mailbox.tails[index]
            .messages
            .store(tail.get(), Release);
        self.polling.note(index);
        self.watched.set(self.next_of(index));
        taken as usize
    }

    /// Takes the message after the one that was just handled, if it has come. The way back through MPI is slow.
    #[inline(never)]
    fn take_second_fragment(&self, index: usize, handle: &impl Fn(Message)) -> u64 {
        let count = self.tails[index % MAX_FASTBOXES].get().wrapping_add(1);
        arrived(&self.mailbox.slot(index, count).envelope, count).map_or(0, |envelope| {
            self.traffic.receive();
            self.deliver_from_stream(index, count, envelope, handle);
            self.polling.note_last(index, envelope.len());
            1
        })
    }

    /// The smallest messages get a loop that does little else: their rate is the receiver's.
    #[inline(never)]
    fn drain_stream(&self, index: usize, handle: &impl Fn(Message)) -> u64 {
        let len = self.mailbox.geometry.slots;
        let slots = &self.mailbox.fastbox_slots[index * len..][..len];
        let slot_of = |count: u64| &slots[count as usize & (slots.len() - 1)];
        let (start, mut batch) = (
            self.tails[index % MAX_FASTBOXES].get(),
            self.polling.batch(index),
        );
        self.prefetcher.expect_nothing();
        while batch.goes_on() {
            let count = start.wrapping_add(batch.taken);
            let slot = slot_of(count);
            let envelope = Envelope(slot.envelope.load(Acquire));
            if envelope.is_short_number(count) {
                deliver(envelope, slot.payload.span(), handle);
            } else if !envelope.is_number(count) {
                break;
            } else if envelope.place() == Place::Inline {
                prefetch::long_slots(slot, slot_of(count.wrapping_add(1)));
                deliver(envelope, slot.payload.span(), handle);
            } else {
                self.deliver_from_stream(index, count, envelope, handle);
                batch.note_long(envelope.len());
            }
            batch.taken += 1;
        }
        self.polling.end_batch(index, batch)
    }

    #[inline(never)]
    fn deliver_from_stream(
        &self,
        index: usize,
        count: u64,
        envelope: Envelope,
        handle: &impl Fn(Message),
    ) {
        self.deliver_from_fastbox(index, count, envelope, true, handle);
    }

    #[inline(always)]
    fn deliver_from_fastbox(
        &self,
        index: usize,
        count: u64,
        envelope: Envelope,
        streaming: bool,
        handle: &impl Fn(Message),
    ) {
        let (mailbox, offset) = (&self.mailbox, envelope.ring_offset());
        let next_slot = || mailbox.slot(index, count.wrapping_add(1));
        match envelope.place() {
            Place::Inline => {
                let slot = mailbox.slot(index, count);
                self.prefetcher.for_slot(slot, next_slot, envelope.len());
                deliver(envelope, slot.payload.span(), handle);
            }
            Place::Ring if index < RINGS && offset < mailbox.ring(index).len() => {
                let ring = mailbox.ring(index);
                let buffer = ring.part(offset, ring.len() - offset);
                self.prefetcher.for_ring(
                    *buffer,
                    envelope,
                    streaming.then(next_slot),
                    &self.traffic,
                );
                deliver(envelope, buffer, handle);
                prefetch::next_fragment(*ring, envelope, next_slot);
                // Pairs with the acquire in `Writer::read_ring_tail`.
                (mailbox.tails[index].ring)
                    .store(ring::end_of(offset, envelope.len()) as u64, Release);
            }
            _ => self.deliver_from_cell(envelope, streaming, handle),
        }
    }

    #[inline(never)]
    fn deliver_from_cell(&self, envelope: Envelope, streaming: bool, handle: &impl Fn(Message)) {
        let (mailbox, cell) = (&self.mailbox, envelope.cell());
        if envelope.place() != Place::Cell || cell >= mailbox.cell_owners.len() {
            return corrupt(handle);
        }
        self.prefetcher.for_cell(mailbox, cell, envelope, streaming);
        deliver(envelope, mailbox.cell(cell), handle);
        cells::free(mailbox, cell);
        if envelope.len() > MAX_SMALL {
            self.large_cells_lull.note_use();
        }
    }

    #[cold]
    fn serve_requests(&self, handle: &impl Fn(Message)) -> usize {
        // Pairs with the release in `Writer::give_back`.
        let is_starved = self.mailbox.control.requests.swap(0, Acquire) & STARVED != 0;
        let is_due = self
            .last_search
            .get()
            .is_none_or(|last| last.elapsed() >= DEAD_SEARCH_INTERVAL);
        let mut holders = Vec::new();
        if is_starved && is_due {
            self.last_search.set(Some(Instant::now()));
            let mailbox = &self.mailbox;
            let owners = mailbox.fastbox_owners().iter().chain(&*mailbox.cell_owners);
            holders.extend(owners.map(|owner| owner.load(Relaxed)));
            holders.extend(
                self.fifo
                    .stragglers(mailbox)
                    .into_iter()
                    .map(|(_, writer)| writer),
            );
            holders.sort_unstable();
            holders.dedup();
            holders
                .retain(|&holder| holder > RETURNED && OwnerId(holder).has_exited(self.own_token));
        }
        self.take_back(&holders, handle)
    }

    /// Frees the returned fastboxes, and all that the dead hold, after delivering what they did send.
    /// The owners are read first, so whatever they sent can be seen by then.
    pub(super) fn take_back(&self, dead: &[u64], handle: &impl Fn(Message)) -> usize {
        let mailbox = &self.mailbox;
        let ended = (mailbox.fastbox_owners().iter().enumerate()).fold(0, |set, (index, owner)| {
            let owner = owner.load(Acquire);
            set | u32::from(owner == RETURNED || dead.contains(&owner)) << index
        });
        // Each slot holds one message at most, but live senders' stragglers may get in between.
        let (len, first) = (mailbox.fifo.len() as u64, self.fifo.next());
        let mut count = 0;
        while self.fifo.next().wrapping_sub(first) <= 2 * len && self.take_from_fifo(handle) {
            count += 1;
        }
        self.fifo.forget_dead(mailbox, dead);
        for index in members(ended) {
            for _ in 0..mailbox.geometry.slots {
                count += self
                    .next_in(index)
                    .map_or(0, |first| self.poll_fastbox(index, first, handle));
            }
            self.open.set(self.open.get() & !(1 << index));
            self.watched.set(Watched::NOTHING);
            mailbox.control.fastbox_owners[index].store(0, Release);
        }
        for cell in (0..mailbox.cell_owners.len()).filter(|_| !dead.is_empty()) {
            if dead.contains(&mailbox.cell_owners[cell].load(Relaxed)) {
                cells::free(mailbox, cell);
            }
        }
        count
    }
}

#[inline(always)]
fn deliver(envelope: Envelope, buffer: SpanMut, handle: &impl Fn(Message)) {
    if envelope.len() > buffer.len().min(MAX_IN_RING) {
        return corrupt(handle);
    }
    handle(Message {
        am_id: envelope.am_id(),
        payload: *buffer.part(0, envelope.len()),
    });
}

#[cold]
fn corrupt(handle: &dyn Fn(Message)) {
    handle(Message {
        am_id: Message::CORRUPT,
        payload: Span::of(&[]),
    });
}
