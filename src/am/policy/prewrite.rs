//! Getting the cache lines of a sender's next messages before they are needed, or doing without them.
//! The receiver has them from the last lap.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::burst::{self, BurstPredictor};
use super::distance::Distance;
use super::lines::{Lines, takes_second_line};
use super::rota::Places;
use super::traffic::{Run, TrafficPattern};
use crate::am::fastbox::Writer;
use crate::am::format::{MAX_INLINE, Mailbox, RETURNED, RINGS};
use crate::am::ring;
use crate::cpu::CACHE_LINE;
use crate::cpu::tuning::{self, PREWRITE_MESSAGES, Writing};

pub use super::burst::Preparation;

/// A sender's way into a mailbox.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub mailbox: &'a Mailbox,
    pub fastbox: &'a Writer,
}

/// How far into a cache line a payload starts. Long copies are faster between places that are aligned alike.
#[inline(always)]
pub fn skew_for(capacity: usize, origin: u64) -> usize {
    if capacity > tuning::UNSKEWED_BYTES {
        origin as usize % CACHE_LINE
    } else {
        0
    }
}

pub struct Prewriter {
    run: Run,
    /// Whether the last payload in the ring was too long to be polled.
    was_long: Cell<bool>,
    pub writing: &'static Writing,
    bursts: BurstPredictor,
    distance: Distance,
    /// At the last sample of the distance.
    fifo_read: Cell<u64>,
}

impl Prewriter {
    pub fn new(distant: Option<bool>, writing: &'static Writing) -> Self {
        Self {
            run: Run::default(),
            was_long: Cell::new(false),
            writing,
            bursts: BurstPredictor::default(),
            distance: Distance::new(distant),
            fifo_read: Cell::new(0),
        }
    }

    /// Whether the next message, of `len` bytes, is best written past the caches.
    #[inline(always)]
    pub fn prefers_memory(
        &self,
        route: Route,
        traffic: &TrafficPattern,
        len: usize,
        [in_stream, otherwise]: [usize; 2],
    ) -> bool {
        len >= if self.would_stream(traffic) {
            in_stream
        } else {
            otherwise
        } && self.is_far(route)
    }

    /// As [`Self::is_far`], but `None` while that is in doubt.
    #[inline(always)]
    pub fn known_distance(&self, route: Route) -> Option<bool> {
        let is_far = self.is_far(route);
        (is_far || self.distance.has_been_near()).then_some(is_far)
    }

    #[inline(always)]
    fn is_far(&self, Route { mailbox, fastbox }: Route) -> bool {
        let word = match fastbox.index() {
            None => &mailbox.control.fifo_read,
            Some(index) => &mailbox.tails[index].messages,
        };
        // The control block is on the same page, and seldom written.
        let warm = || _ = mailbox.is_open();
        self.distance
            .sample(warm, word, |read| match fastbox.index() {
                None => self.fifo_read.replace(read) != read,
                // Both tails lie on one line, which a look at either has fetched.
                Some(_) => {
                    let ring_moved = || fastbox.ring.set_tail(fastbox.read_ring_tail(mailbox));
                    let uses_ring =
                        fastbox.has_ring() && fastbox.ring.head() != fastbox.ring.tail();
                    fastbox.look_for_slots(mailbox) & (!uses_ring || ring_moved())
                }
            });
        self.distance.is_far()
    }

    /// After `len` bytes in a fastbox's slot.
    #[inline(always)]
    pub fn after_inline(&self, route: Route, traffic: &TrafficPattern, len: usize) {
        if traffic.send(&self.run) {
            self.keep_ahead(route, len, 0);
        } else {
            expect_reply(route, &self.run, traffic, len, Lines::default());
        }
    }

    /// After a payload that took `extent` bytes of the ring. Returns whether to call [`Self::prepare`].
    #[inline(always)]
    pub fn after_ring(
        &self,
        route: Route,
        traffic: &TrafficPattern,
        extent: usize,
        non_temporal: bool,
    ) -> bool {
        let Route { mailbox, fastbox } = route;
        let streaming = traffic.send(&self.run);
        // A short last fragment goes with the long one before it.
        let is_long = extent > tuning::POLLED_PAYLOAD_BYTES;
        let ends_long = self.was_long.replace(is_long) && self.run.is_pair();
        if streaming {
            self.keep_ahead(route, 0, if non_temporal { 0 } else { extent });
        }
        if non_temporal {
            if !self.run.is_long() {
                burst::rewind_for_memory(&fastbox.ring, || fastbox.read_ring_tail(mailbox));
            }
            if !streaming {
                prewrite_slot(route, 0, 0);
            }
        } else if !streaming && !is_long && !ends_long && !self.run.follows_stream() {
            let payload = self.next_payload(route, extent, traffic.delay.is_crossing());
            expect_reply(route, &self.run, traffic, 0, payload);
        } else if self.needs_lines_back(traffic, extent) {
            let next = || fastbox.free_in_ring(mailbox, fastbox.ring.head(), extent);
            if let Some((_, free)) = (!traffic.delay.is_crossing()).then(next).flatten() {
                free.prewrite();
            }
            expect_reply(route, &self.run, traffic, 0, Lines::default());
        } else {
            return self.writing.prewrites_rings
                && self.bursts.note(self.run.has_just_begun(), extent);
        }
        self.bursts.forget();
        false
    }

    /// Whether to pre-write where that is not the rule: a crowd's ring is so short that the receiver still has its lines.
    #[inline(always)]
    fn needs_lines_back(&self, traffic: &TrafficPattern, extent: usize) -> bool {
        !self.writing.prewrites_rings
            && traffic.is_crowded()
            && extent <= tuning::CROWDED_PREWRITE_BYTES
            && self.run.is_lone_request()
            && !self.run.follows_stream()
    }

    /// Whether the next message would be one of a stream.
    #[inline(always)]
    pub fn would_stream(&self, traffic: &TrafficPattern) -> bool {
        traffic.would_stream(&self.run)
    }

    /// In a conversation, makes ready for another payload of `extent` bytes. Returns the lines to get
    /// again when the peer's message arrives.
    #[inline(always)]
    fn next_payload(&self, route: Route, extent: usize, is_crossing: bool) -> Lines {
        let Route { mailbox, fastbox } = route;
        // Without pre-writing, many lines are best had where the receiver has long left them.
        let goes_far = is_crossing && extent > tuning::LONG_CROSSING_BYTES;
        if !goes_far {
            burst::rewind_for(&fastbox.ring, extent);
        }
        let Some((start, free)) = fastbox.free_in_ring(mailbox, fastbox.ring.head(), extent) else {
            return Lines::default();
        };
        if self.writing.prewrites_rings && !is_crossing {
            free.prewrite();
        }
        let len = if goes_far {
            tuning::IN_FLIGHT_BYTES
        } else {
            extent
        };
        Lines::from(*fastbox.ring_memory(mailbox).part(start, 0), len)
    }

    /// After a payload of which `cached` bytes went through the caches to a cell. The next cell is not
    /// ours yet, so its lines can only be prefetched.
    #[inline(always)]
    pub fn after_cell(&self, route: Route, traffic: &TrafficPattern, next: usize, cached: usize) {
        if traffic.send(&self.run) {
            return self.keep_ahead(route, 0, 0);
        }
        Lines::from(
            *route.mailbox.cell(next),
            cached.min(tuning::POLLED_PAYLOAD_BYTES),
        )
        .own();
        expect_reply(
            route,
            &self.run,
            traffic,
            0,
            Lines::at(&route.mailbox.cell_owners[next], 0),
        );
    }

    /// After `inline` bytes in the FIFO. Its next slot is not ours yet either. `sender` is the address of our owner.
    #[inline(always)]
    pub fn after_fifo(
        &self,
        (sender, mailbox): (usize, &Mailbox),
        traffic: &TrafficPattern,
        position: u64,
        inline: usize,
    ) {
        if traffic.send(&self.run) {
            if self.run.is_long() {
                self.run.trusted.set(tuning::TRUSTED_STREAM_MESSAGES);
            }
            keep_ahead_in_fifo(mailbox, position, inline);
        } else {
            self.run.trusted.set(0);
            if self.run.is_lone_request() {
                traffic.delay.expect_reply();
            } else if self.run.is_pair() {
                traffic.delay.note_crossing();
            }
            let claim = Lines::at(mailbox.fifo_claim(position.wrapping_add(1)), 0);
            claim.own();
            let [first, rest] = fifo_lines(mailbox, position.wrapping_add(1), inline);
            traffic.expect_reply(first, rest);
            let places = Places {
                sender,
                control: Lines::at(&*mailbox.control, 0).start,
                claim: claim.start,
            };
            traffic.rota.note(&self.run.turn, places);
        }
    }

    /// Whether [`Self::after_trusted`] may stand in for [`Self::after_fifo`].
    #[inline(always)]
    pub fn trusts_stream(&self) -> bool {
        self.run.trusted.get() > 0
    }

    #[inline(always)]
    pub fn after_trusted(&self, mailbox: &Mailbox, position: u64, inline: usize) {
        self.run.trusted.set(self.run.trusted.get() - 1);
        keep_ahead_in_fifo(mailbox, position, inline);
    }

    /// In a stream of messages with `inline` bytes in the slot, and `extent` bytes in the ring.
    #[inline(always)]
    fn keep_ahead(&self, route: Route, inline: usize, extent: usize) {
        if route.fastbox.head().is_multiple_of(PREWRITE_MESSAGES) {
            self.prewrite_batch(route, inline, extent);
        }
    }

    #[inline(never)]
    fn prewrite_batch(&self, route: Route, inline: usize, extent: usize) {
        // Where payloads are not worth it, neither is the slot of a message of several lines.
        if !self.writing.prewrites_rings && (extent > 0 || takes_second_line(inline)) {
            return;
        }
        let Route { mailbox, fastbox } = route;
        if fastbox.slots_at_hand() < PREWRITE_MESSAGES {
            fastbox.look_for_slots(mailbox);
        }
        // Nearby, `prepare` has done it, or a payload's own stores are as quick.
        let with_payloads =
            (1..=tuning::STREAM_PREFETCH_BYTES).contains(&extent) && self.is_far(route);
        let mut position = fastbox.ring.head();
        for ahead in 0..PREWRITE_MESSAGES.min(fastbox.slots_at_hand()) {
            prewrite_slot(route, ahead, inline);
            if with_payloads
                && let Some((start, free)) = fastbox.free_in_ring(mailbox, position, extent)
            {
                free.prewrite();
                position = ring::end_of(start, extent);
            }
        }
    }

    pub fn prepare(&self, Route { mailbox, fastbox }: Route) -> Preparation {
        let is_rival = |(index, owner): (usize, &crate::sync::Word)| {
            Some(index) != fastbox.index() && owner.load(Relaxed) > RETURNED
        };
        // Where several senders stream to one receiver, it is the receiver that sets the pace.
        let has_rivals = || {
            mailbox
                .fastbox_owners()
                .iter()
                .take(RINGS)
                .enumerate()
                .any(is_rival)
        };
        if !fastbox.has_ring() || self.run.is_long() && has_rivals() {
            return Preparation::Finished;
        }
        let most = if self.distance.is_far() {
            ring::most_room()
        } else {
            fastbox.ring.len()
        };
        self.bursts
            .prepare_next(&fastbox.ring, most, |ahead, extent| {
                let (start, free) = fastbox.free_in_ring(mailbox, ahead, extent)?;
                free.prewrite();
                Some(start)
            })
    }
}

/// In a stream, takes the lines of a later slot, if that is known to have been read in its last lap.
#[inline(always)]
fn keep_ahead_in_fifo(mailbox: &Mailbox, position: u64, inline: usize) {
    const AHEAD: u64 = PREWRITE_MESSAGES / 2;
    let unread = position.wrapping_sub(mailbox.control.fifo_known_tail.load(Relaxed));
    if unread < (mailbox.fifo.len() as u64).saturating_sub(AHEAD) {
        let lines = fifo_lines(mailbox, position.wrapping_add(AHEAD), inline);
        lines.into_iter().for_each(Lines::own);
    }
}

/// The lines that `inline` bytes would take in a slot of the FIFO.
#[inline(always)]
fn fifo_lines(mailbox: &Mailbox, position: u64, inline: usize) -> [Lines; 2] {
    let slot = mailbox.fifo_slot(position);
    let rest = takes_second_line(inline).then(|| Lines::at(slot, CACHE_LINE));
    [Lines::at(slot, 0), rest.unwrap_or_default()]
}

/// In a conversation, after `inline` bytes in a slot. A reply like it would also fill `payload`.
#[inline(always)]
fn expect_reply(route: Route, run: &Run, traffic: &TrafficPattern, inline: usize, payload: Lines) {
    let slot = route.fastbox.slot(route.mailbox, 0);
    traffic.sends_pairs.set(run.is_pair());
    if run.is_lone_request() {
        if !traffic.delay.is_crossing() {
            prewrite_slot(route, 0, inline);
        }
        traffic.delay.expect_reply();
    } else if run.is_pair() {
        traffic.delay.note_crossing();
        prewrite_slot(route, 1, inline);
    }
    let rest = if takes_second_line(inline) {
        Lines::at(slot, CACHE_LINE)
    } else {
        payload
    };
    traffic.expect_reply(Lines::at(slot, 0), rest);
}

/// Gets the lines that `len` bytes would take in a slot.
#[inline(always)]
fn prewrite_slot(Route { mailbox, fastbox }: Route, ahead: u64, len: usize) {
    if takes_second_line(len) {
        fastbox
            .free_slot(mailbox, ahead, MAX_INLINE)
            .into_iter()
            .for_each(|free| free.prewrite());
    } else if let Some(free) = fastbox.free_slot(mailbox, ahead, 1) {
        free.prewrite();
    }
}
