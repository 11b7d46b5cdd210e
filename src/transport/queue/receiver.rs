//! The owner's side of a mailbox.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::layout::{
    Geometry, Header, LANE_RETURNED, Mailbox, Place, RETURNED, STACK_TOP, STARVED, WIDE_LANES,
    Watch,
};
use super::pace::{ESCORTED, Lines, Pace};
use super::ring::{self, RING};
use crate::os::span::Span;
use crate::os::witness::Witness;
use crate::transport::area::{Area, CACHE_LINE, fence};

/// The most messages taken from one lane in one poll.
const BATCH: usize = 32;
const GLANCES_BESIDE_COLD_LANES: u32 = 3;
/// About as much as a core can have on the way at once.
const EARLY_BYTES: usize = 1024;
/// Coolings without a nap, after which senders need no longer fence.
const WAKEFUL_COOLINGS: u8 = 16;
/// Far longer than a store can take to leave its CPU.
const STORES_SETTLE: Duration = Duration::from_micros(100);
/// Looking for dead senders costs system calls.
const SEARCH_INTERVAL: Duration = Duration::from_millis(50);

/// A message, in place. Its memory is reused once the handler returns.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub label: u8,
    pub payload: Span<'a>,
}

pub struct Receiver {
    pub pace: Pace,
    mailbox: Mailbox,
    /// Where the next payload is expected. It is polled along with the slot, so both come at once.
    expected: Cell<Lines>,
    watched: Cell<Watch>,
    own_token: u64,
    /// Sets of lanes: those in use, those polled every time, and those heard from lately.
    open: Cell<u32>,
    hot: Cell<u32>,
    heard: Cell<u32>,
    /// The open lanes whose turn in this round is still to come.
    round: Cell<u32>,
    polling: Cell<bool>,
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
            pace: Pace::default(),
            expected: Cell::default(),
            watched: Cell::new(Watch::NOTHING),
            own_token,
            open: Cell::new(0),
            hot: Cell::new(0),
            heard: Cell::new(0),
            round: Cell::new(0),
            polling: Cell::new(false),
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
        if self.open.get() != 0 {
            let round = if self.round.get() == 0 {
                self.open.get()
            } else {
                self.round.get()
            };
            let turn = round & round.wrapping_neg();
            self.round.set(round ^ turn);
            self.expected.get().read();
            for lane in members((self.hot.get() | turn) & self.open.get()) {
                if let Some(header) = self.next_in_lane(lane) {
                    count += self.exclusively(|| self.poll_lane(lane, header, handle));
                }
            }
        }
        if self.mailbox.stack().load(Relaxed) != 0 {
            count += self.exclusively(|| self.poll_cells(handle));
        }
        count
    }

    /// After a poll that found nothing, picks the lane that [`Self::looks_idle`] watches. Returns how
    /// many times that may stand in for a poll. A poll that is skipped for longer loses nothing.
    #[inline(always)]
    pub fn focus(&self) -> u32 {
        let (open, hot) = (self.open.get(), self.hot.get() & self.open.get());
        let watched = if hot == 0 { open } else { hot };
        self.watched.set(match members(watched).next() {
            Some(lane) => self.mailbox.watch(lane, self.tails[lane].get()),
            None => Watch::NOTHING,
        });
        if hot & hot.wrapping_sub(1) != 0 || self.expected.get().len > 0 {
            0
        } else if open & open.wrapping_sub(1) != 0 {
            GLANCES_BESIDE_COLD_LANES
        } else {
            u32::MAX
        }
    }

    #[inline(always)]
    pub fn looks_idle(&self) -> bool {
        self.mailbox.stack().load(Relaxed) == 0 && !self.mailbox.has_arrived(self.watched.get())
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
        // Pairs with the release in `Sender::send`.
        let header = Header(self.mailbox.slot_header(lane, count).load(Acquire));
        header.is_number(count).then_some(header)
    }

    #[inline(never)]
    fn poll_lane(&self, lane: usize, first: Header, handle: &impl Fn(Message)) -> usize {
        self.hot.set(self.hot.get() | 1 << lane);
        self.heard.set(self.heard.get() | 1 << lane);
        let (mut next, mut count) = (Some(first), 0);
        while let Some(header) = next {
            let streaming = self.pace.receive();
            self.deliver_from_lane(lane, header, streaming, handle);
            self.tails[lane].set(self.tails[lane].get().wrapping_add(1));
            count += 1;
            // In a conversation the sender already owns the next slot, and looking would delay the reply.
            next = if streaming && count < BATCH {
                self.next_in_lane(lane)
            } else {
                None
            };
        }
        // Pairs with the acquire in `Sender::has_slot`.
        self.mailbox
            .tail(lane)
            .store(self.tails[lane].get(), Release);
        count
    }

    #[inline(always)]
    fn deliver_from_lane(
        &self,
        lane: usize,
        header: Header,
        streaming: bool,
        handle: &impl Fn(Message),
    ) {
        let (position, len) = (header.position(), header.len());
        match header.place() {
            Place::Inline => {
                let count = self.tails[lane].get();
                // A slot's second line is fetched early, as a short payload is below.
                if 8 + len > CACHE_LINE {
                    let next = self.mailbox.slot_address(lane, count.wrapping_add(1));
                    Lines::one(self.mailbox.slot_address(lane, count) + CACHE_LINE).read();
                    if streaming {
                        Lines {
                            start: next,
                            len: 8 + len,
                        }
                        .read();
                    }
                    self.expected.set(if streaming {
                        Lines::default()
                    } else {
                        Lines::one(next + CACHE_LINE)
                    });
                }
                deliver(header, self.mailbox.slot(lane, count).1, handle);
            }
            Place::Ring if lane < WIDE_LANES && position < RING => {
                let (start, end) = (self.mailbox.ring_address(lane), ring::end_of(position, len));
                let (this, next) = (
                    Lines {
                        start: start + position,
                        len,
                    },
                    Lines {
                        start: start + end,
                        len,
                    },
                );
                // These lines travel while the handler is still matching the message.
                match (streaming, len <= ESCORTED) {
                    (false, _) => Lines {
                        len: len.min(EARLY_BYTES),
                        ..this
                    }
                    .read(),
                    (true, true) => {
                        let slot = self
                            .mailbox
                            .slot_address(lane, self.tails[lane].get().wrapping_add(1));
                        [this, Lines::one(slot), next]
                            .into_iter()
                            .for_each(Lines::read);
                    }
                    (true, false) => {}
                }
                self.expected.set(if !streaming && len <= ESCORTED {
                    next
                } else {
                    Lines::default()
                });
                deliver(
                    header,
                    self.mailbox.ring(lane).part(position, RING - position),
                    handle,
                );
                // Pairs with the acquire in `Sender::ring_room`.
                self.mailbox.ring_tail(lane).store(end as u64, Release);
            }
            Place::Cell if position < self.mailbox.cells() => {
                deliver(header, self.mailbox.cell(position).1, handle);
                self.mailbox.cell_owner(position).store(0, Release);
            }
            _ => corrupt(),
        }
    }

    #[inline(never)]
    fn poll_cells(&self, handle: &impl Fn(Message)) -> usize {
        // Pairs with the releases in `Sender::send_in_cell` and `Sender::return_lane`.
        let stack = self.mailbox.stack().swap(0, Acquire);
        let mut count = self.deliver_cells(stack, handle);
        if stack & (LANE_RETURNED | STARVED) != 0 {
            let dead = if stack & STARVED == 0 {
                Vec::new()
            } else {
                self.dead_senders()
            };
            count += self.take_back(&dead, handle);
        }
        count
    }

    fn deliver_cells(&self, stack: u64, handle: &impl Fn(Message)) -> usize {
        let mailbox = &self.mailbox;
        let mut batch = self.batch.borrow_mut();
        batch.clear();
        let mut link = (stack & STACK_TOP) as usize;
        while link != 0 {
            if link > mailbox.cells() || batch.len() == mailbox.cells() {
                corrupt();
                break;
            }
            batch.push(link as u16 - 1);
            link = Header(mailbox.cell(link - 1).0.load(Relaxed)).below();
        }
        for cell in batch.iter().rev().map(|&cell| usize::from(cell)) {
            let (header, buffer) = mailbox.cell(cell);
            let header = Header(header.load(Relaxed));
            self.pace.receive();
            deliver(header, buffer, handle);
            // Pairs with the acquire in `Sender::claim`.
            mailbox.cell_owner(cell).store(0, Release);
            if (1..=mailbox.geometry.lanes).contains(&header.position()) {
                self.open
                    .set(self.open.get() | 1 << (header.position() - 1));
                self.hot.set(self.hot.get() | 1 << (header.position() - 1));
            }
        }
        batch.len()
    }

    fn dead_senders(&self) -> Vec<u64> {
        if self
            .last_search
            .get()
            .is_some_and(|last| last.elapsed() < SEARCH_INTERVAL)
        {
            return Vec::new();
        }
        self.last_search.set(Some(Instant::now()));
        let mailbox = &self.mailbox;
        let lanes = (0..mailbox.geometry.lanes).map(|lane| mailbox.lane_owner(lane));
        let cells = (0..mailbox.cells()).map(|cell| mailbox.cell_owner(cell));
        let mut owners: Vec<_> = lanes
            .chain(cells)
            .map(|owner| owner.load(Relaxed))
            .collect();
        owners.sort_unstable();
        owners.dedup();
        owners.retain(|&owner| owner > RETURNED && Witness(owner).has_exited(self.own_token));
        owners
    }

    /// Frees the returned lanes, and all that the dead hold, after delivering what they did send.
    /// The owners are read first, so whatever they sent is on the stack or in the lanes by then.
    pub(super) fn take_back(&self, dead: &[u64], handle: &impl Fn(Message)) -> usize {
        let mailbox = &self.mailbox;
        let ended = (0..mailbox.geometry.lanes).fold(0, |set, lane| {
            // Pairs with the release in `Sender::return_lane`.
            let owner = mailbox.lane_owner(lane).load(Acquire);
            set | u32::from(owner == RETURNED || dead.contains(&owner)) << lane
        });
        let mut count = self.deliver_cells(mailbox.stack().fetch_and(!STACK_TOP, Acquire), handle);
        for lane in members(ended) {
            for _ in 0..mailbox.geometry.slots {
                count += self
                    .next_in_lane(lane)
                    .map_or(0, |header| self.poll_lane(lane, header, handle));
            }
            self.open.set(self.open.get() & !(1 << lane));
            // Pairs with the acquire in `Sender::claim`.
            mailbox.lane_owner(lane).store(0, Release);
        }
        for owner in (0..mailbox.cells())
            .filter(|_| !dead.is_empty())
            .map(|cell| mailbox.cell_owner(cell))
        {
            if dead.contains(&owner.load(Relaxed)) {
                owner.store(0, Release);
            }
        }
        count
    }
}

#[inline(always)]
fn deliver(header: Header, buffer: Span, handle: &impl Fn(Message)) {
    if header.len() > buffer.len().min(super::MAX_MESSAGE) {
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
