//! The owner's side of a mailbox.

mod cells;
mod early;

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::layout::{
    Geometry, Header, MAX_MESSAGE, Mailbox, Place, SHORTEST_HINTED, STACK_TOP, WIDE_LANES, Watch,
};
use super::pace::{Lines, TrafficPattern};
use super::ring;
use crate::shm::area::{Area, AtomicU64, fence};
use crate::span::Span;

/// The most messages taken from one lane in one poll.
const BATCH: u64 = 64;
const GLANCES_BESIDE_COLD_LANES: u32 = 3;
/// Coolings without a nap, after which senders need no longer fence.
const WAKEFUL_COOLINGS: u8 = 16;
/// Far longer than a store can take to leave its CPU.
const STORES_SETTLE: Duration = Duration::from_micros(100);

/// A message, in place. Its memory is reused once the handler returns.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub label: u8,
    pub payload: Span<'a>,
}

pub struct Receiver {
    pub pace: TrafficPattern,
    mailbox: Mailbox,
    /// Where the next payload is expected. It is polled along with the slot, so both come at once.
    expected: Cell<Lines>,
    /// The lane that a glance looks at, and its next message.
    watched_lane: Cell<u8>,
    watched: Cell<Watch>,
    own_token: u64,
    /// Sets of lanes: those in use, those polled every time, and those heard from lately.
    open: Cell<u32>,
    hot: Cell<u32>,
    heard: Cell<u32>,
    /// The open lanes whose turn in this round is still to come.
    round: Cell<u32>,
    /// Where a poll starts: after the lane at which the last one was cut short.
    first_lane: Cell<u8>,
    polling: Cell<bool>,
    /// For each lane: its last payload was as long as any can be, so the message probably goes on.
    in_fragments: [Cell<bool>; 32],
    /// The last value given to the mailbox's sleep word, other than 0.
    nap: Cell<u64>,
    heard_in_nap: Cell<bool>,
    coolings_awake: Cell<u8>,
    tails: [Cell<u64>; 32],
    batch: RefCell<Vec<u16>>,
    last_search: Cell<Option<Instant>>,
}

impl Receiver {
    /// `area` is zeroed, and has [`Geometry::bytes`]. Lanes count their messages from `start`.
    pub fn new(area: Area, geometry: Geometry, own_token: u64, start: u64) -> Self {
        let mailbox = Mailbox::create(area, geometry, start);
        Self {
            batch: RefCell::new(Vec::with_capacity(mailbox.cells())),
            mailbox,
            pace: TrafficPattern::default(),
            expected: Cell::default(),
            watched_lane: Cell::new(0),
            watched: Cell::new(Watch::NOTHING),
            own_token,
            open: Cell::new(0),
            hot: Cell::new(0),
            heard: Cell::new(0),
            round: Cell::new(0),
            first_lane: Cell::new(0),
            polling: Cell::new(false),
            in_fragments: Default::default(),
            nap: Cell::new(0),
            heard_in_nap: Cell::new(false),
            coolings_awake: Cell::new(0),
            tails: std::array::from_fn(|_| Cell::new(start)),
            last_search: Cell::new(None),
        }
    }

    /// Hands waiting messages to `handle`, and counts them. Idle peers add nothing to its cost: it
    /// looks at the stack, at the lanes heard from lately, and at one other lane.
    #[inline(always)]
    pub fn poll(&self, handle: &impl Fn(Message)) -> usize {
        let mut count = 0;
        self.pace.hush.cancel();
        if self.open.get() != 0 {
            self.look_at_one_cold_lane();
            self.expected.get().read();
            let first = u32::from(self.first_lane.get());
            let hot = (self.hot.get() & self.open.get()).rotate_right(first);
            for lane in members(hot).map(|lane| (lane + first as usize) % self.tails.len()) {
                let Some(header) = self.next_in_lane(lane) else {
                    continue;
                };
                let taken = self.exclusively(|| self.poll_lane(lane, header, handle));
                count += taken;
                // More than one stream would outrun the posted receives, and cost a copy each.
                if taken > 1 {
                    self.first_lane.set(lane as u8 + 1);
                    break;
                }
            }
        }
        if self.mailbox.stack().load(Relaxed) != 0 {
            count += self.exclusively(|| self.poll_cells(handle));
        }
        count
    }

    #[inline(always)]
    fn look_at_one_cold_lane(&self) {
        let round = if self.round.get() == 0 {
            self.open.get()
        } else {
            self.round.get()
        };
        let turn = round & round.wrapping_neg();
        self.round.set(round ^ turn);
        if let Some(lane) = members(turn & !self.hot.get()).next()
            && self.next_in_lane(lane).is_some()
        {
            self.hot.set(self.hot.get() | turn);
        }
    }

    /// After a poll, picks the lane that [`Self::looks_idle`] watches. Returns how many times that and
    /// [`Self::poll_watched`] may stand in for a poll. A poll that is skipped for longer loses nothing.
    #[inline(always)]
    pub fn focus(&self) -> u32 {
        let (open, hot) = (self.open.get(), self.hot.get() & self.open.get());
        match members(if hot == 0 { open } else { hot }).next() {
            Some(lane) => {
                self.watched_lane.set(lane as u8);
                self.watch_next(lane);
            }
            None => self.watched.set(Watch::NOTHING),
        }
        if hot & hot.wrapping_sub(1) != 0 {
            0
        } else if open & open.wrapping_sub(1) != 0 {
            GLANCES_BESIDE_COLD_LANES
        } else {
            u32::MAX
        }
    }

    #[inline(always)]
    pub fn looks_idle(&self) -> bool {
        if self.pace.hush.is_due() {
            return false;
        }
        self.expected.get().read();
        !self.mailbox.has_arrived(self.watched.get()) && self.mailbox.stack().load(Relaxed) == 0
    }

    /// The short way to the watched lane's messages. `None` if there is more to see than that lane.
    #[inline(always)]
    pub fn poll_watched(&self, handle: impl Fn(Message)) -> Option<usize> {
        let lane = usize::from(self.watched_lane.get()) % self.tails.len();
        if self.open.get() & 1 << lane == 0 || self.mailbox.stack().load(Relaxed) != 0 {
            return None;
        }
        let count = self.tails[lane].get();
        let (word, _) = self.mailbox.slot(lane, count);
        let header = if self.pace.hush.is_due() {
            let expected = self.expected.get();
            self.pace
                .hush
                .await_reply(|| expected.read(), || arrived(word, count))
        } else {
            arrived(word, count)
        };
        Some(header.map_or(
            0,
            #[inline(always)]
            |header| {
                self.exclusively(
                    #[inline(always)]
                    || {
                        let count = self.drain_lane(lane, header, &handle);
                        self.watch_next(lane);
                        count
                    },
                )
            },
        ))
    }

    #[inline(always)]
    fn watch_next(&self, lane: usize) {
        self.watched
            .set(self.mailbox.watch(lane, self.tails[lane].get()));
    }

    /// Returns whether the caller may sleep. If so, the sender of the next message wakes it.
    pub fn arm(&self) -> bool {
        self.nap.set((self.nap.get() + 1) | 1);
        self.heard_in_nap.set(false);
        self.coolings_awake.set(0);
        let senders_fenced = self.mailbox.sleep().swap(self.nap.get(), Relaxed) != 0;
        // Pairs with the fence in `Sender::sees_new_nap`.
        fence(SeqCst);
        if !senders_fenced && self.open.get() != 0 && !cfg!(loom) {
            // A sender may have just read 0, with its message still on the way out of its CPU. Cells
            // need no such wait, as their senders always fence.
            let start = Instant::now();
            while start.elapsed() < STORES_SETTLE {
                std::hint::spin_loop();
            }
        }
        let waiting = members(self.open.get()).filter(|&lane| self.next_in_lane(lane).is_some());
        let waiting = waiting.fold(0, |set, lane| set | 1 << lane);
        self.hot.set(self.hot.get() | waiting);
        waiting == 0 && self.mailbox.stack().load(Relaxed) == 0
    }

    /// Returns how many bytes at the start must outlast the mailbox, so that the senders of messages
    /// that were never handled can tell.
    pub fn close(&self) -> usize {
        self.mailbox.close();
        if self.mailbox.stack().load(Relaxed) & STACK_TOP == 0 {
            0
        } else {
            self.mailbox.claims_len()
        }
    }

    /// A handler that polls again finds nothing.
    #[inline(always)]
    fn exclusively(&self, work: impl FnOnce() -> usize) -> usize {
        if self.polling.replace(true) {
            return 0;
        }
        let count = work();
        self.polling.set(false);
        self.heard_in_nap.set(true);
        count
    }

    /// Call it every thousand polls or so. Lanes that were silent since the last call are from now on
    /// looked at only in their turn.
    ///
    /// It also ends a nap in which messages were handled, and then returns true: the caller must wake
    /// whoever may still be sleeping, as their senders may not have.
    pub fn cool(&self) -> bool {
        self.hot.set(self.heard.replace(0));
        if self.hot.get() == 0 {
            self.expected.take();
        }
        if self.nap.get().is_multiple_of(2) && self.coolings_awake.get() < WAKEFUL_COOLINGS {
            self.coolings_awake.set(self.coolings_awake.get() + 1);
            if self.coolings_awake.get() == WAKEFUL_COOLINGS {
                self.mailbox.sleep().store(0, Relaxed);
            }
        }
        let ends_nap = self.nap.get() % 2 == 1 && self.heard_in_nap.get();
        if ends_nap {
            self.nap.set(self.nap.get() + 1);
            self.mailbox.sleep().store(self.nap.get(), Relaxed);
        }
        ends_nap
    }

    #[inline(always)]
    fn next_in_lane(&self, lane: usize) -> Option<Header> {
        let count = self.tails[lane].get();
        arrived(self.mailbox.slot(lane, count).0, count)
    }

    #[inline(never)]
    fn poll_lane(&self, lane: usize, first: Header, handle: &impl Fn(Message)) -> usize {
        self.drain_lane(lane % self.tails.len(), first, handle)
    }

    #[inline(always)]
    fn drain_lane(&self, lane: usize, first: Header, handle: &impl Fn(Message)) -> usize {
        let mut count = 1;
        if self.pace.receive() {
            count = self.drain_stream(lane, handle);
        } else {
            // In a conversation the sender already owns the next slot, and looking would delay the reply.
            let number = self.tails[lane].get();
            self.deliver_from_lane(lane, number, first, false, handle);
            self.tails[lane].set(number.wrapping_add(1));
            self.in_fragments[lane].set(first.len() == MAX_MESSAGE);
        }
        // Pairs with the acquire in `Sender::has_slot`.
        self.mailbox
            .tail(lane)
            .store(self.tails[lane].get(), Release);
        self.hot.set(self.hot.get() | 1 << lane);
        self.heard.set(self.heard.get() | 1 << lane);
        count
    }

    /// The smallest messages get a loop that does little else: their rate is the receiver's.
    #[inline(never)]
    fn drain_stream(&self, lane: usize, handle: &impl Fn(Message)) -> usize {
        let lane = lane % self.tails.len();
        let (slots, start) = (self.mailbox.slots(lane), self.tails[lane].get());
        // A last fragment may end a wait. What follows it would find no receive, and cost a copy.
        let mut most = if self.in_fragments[lane].get() {
            1
        } else {
            BATCH
        };
        let (mut taken, mut fragments_end) = (0, u64::MAX);
        self.expected.take();
        while taken < most {
            let count = start.wrapping_add(taken);
            let (word, inline) = slots.get(count);
            let header = read_header(word);
            if header.is_short_number(count) {
                deliver(header, inline, handle);
            } else if header.is_number(count) && header.place() == Place::Inline {
                early::fetch_long_slots(inline, slots.get(count.wrapping_add(1)).1);
                deliver(header, inline, handle);
            } else if header.is_number(count) {
                self.deliver_from_stream(lane, count, header, handle);
                if header.len() == MAX_MESSAGE {
                    fragments_end = taken + 1;
                    most = BATCH.min(fragments_end + 1);
                }
            } else {
                break;
            }
            taken += 1;
        }
        self.in_fragments[lane].set(taken == fragments_end);
        self.tails[lane].set(start.wrapping_add(taken));
        taken as usize
    }

    #[inline(never)]
    fn deliver_from_stream(
        &self,
        lane: usize,
        count: u64,
        header: Header,
        handle: &impl Fn(Message),
    ) {
        self.deliver_from_lane(lane % self.tails.len(), count, header, true, handle);
    }

    #[inline(always)]
    fn deliver_from_lane(
        &self,
        lane: usize,
        count: u64,
        header: Header,
        streaming: bool,
        handle: &impl Fn(Message),
    ) {
        let position = header.position();
        match header.place() {
            Place::Inline => {
                self.fetch_for_slot(lane, count, header.len());
                deliver(header, self.mailbox.slot(lane, count).1, handle);
            }
            Place::Ring if lane < WIDE_LANES && position < self.mailbox.ring(lane).len() => {
                self.fetch_for_ring(lane, count, header, streaming);
                let ring = self.mailbox.ring(lane);
                let buffer = ring.part(position, ring.len() - position);
                if header.len() >= SHORTEST_HINTED {
                    self.fetch_if_uncached(lane, count, buffer, header.len());
                }
                deliver(header, buffer, handle);
                let end = ring::end_of(position, header.len());
                // Pairs with the acquire in `Sender::read_ring_tail`.
                self.mailbox.ring_tail(lane).store(end as u64, Release);
            }
            _ => self.deliver_from_cell(header, streaming, handle),
        }
    }

    #[inline(never)]
    fn deliver_from_cell(&self, header: Header, streaming: bool, handle: &impl Fn(Message)) {
        let cell = header.position();
        if header.place() != Place::Cell || cell >= self.mailbox.cells() {
            return corrupt();
        }
        self.fetch_for_cell(cell, header.len(), streaming);
        deliver(header, self.mailbox.cell(cell).1, handle);
        self.mailbox.cell_owner(cell).store(0, Release);
    }
}

/// The header in a slot, if it is that of message number `count`.
#[inline(always)]
fn arrived(word: &AtomicU64, count: u64) -> Option<Header> {
    Some(read_header(word)).filter(|header| header.is_number(count))
}

#[inline(always)]
fn read_header(word: &AtomicU64) -> Header {
    // Pairs with the releases in `Sender::send_in_slot` and `Sender::publish`.
    Header(word.load(Acquire))
}

#[inline(always)]
fn deliver(header: Header, buffer: Span, handle: &impl Fn(Message)) {
    if header.len() > buffer.len().min(MAX_MESSAGE) {
        return corrupt();
    }
    handle(Message {
        label: header.label(),
        payload: buffer.part(0, header.len()),
    });
}

#[cold]
fn corrupt() {
    tracing::error!("dropped a message with a corrupt header");
}

#[inline(always)]
fn members(mut set: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}
