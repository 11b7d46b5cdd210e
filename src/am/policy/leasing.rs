//! When a sender takes a fastbox or gives it back, and which cells it goes round.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::prewrite::Route;
use super::traffic::TrafficPattern;
use crate::am::cells;
use crate::am::format::{Mailbox, RINGS, STARVED};
use crate::cpu::tuning::{self, LEASE_MESSAGES};
use crate::peer::owner::OwnerId;

#[derive(Default)]
pub struct Leasing {
    /// How many more messages go by the FIFO before the next look at its traffic.
    to_pass: Cell<u32>,
    /// At the last look, unless a pause has followed it: what our worker had received, and the FIFO's position.
    last_look: Cell<Option<(u32, u64)>>,
    failed_tries: Cell<u32>,
    head_at_review: Cell<u64>,
    cell_turn: Cell<u32>,
}

impl Leasing {
    /// With each message, at its position in the FIFO. Returns the fastbox that it has just leased, if any.
    #[inline(always)]
    pub fn consider(
        &self,
        route: Route,
        traffic: &TrafficPattern,
        (us, position): (OwnerId, u64),
    ) -> Option<usize> {
        if self.can_pass() {
            self.pass();
            return None;
        }
        self.try_lease(route, traffic, (us, position))
    }

    /// Whether [`Self::consider`] would only count the next message, as [`Self::pass`] does.
    #[inline(always)]
    pub fn can_pass(&self) -> bool {
        self.to_pass.get() > 0
    }

    #[inline(always)]
    pub fn pass(&self) {
        self.to_pass.set(self.to_pass.get() - 1);
    }

    #[inline(never)]
    fn try_lease(
        &self,
        Route { mailbox, fastbox }: Route,
        traffic: &TrafficPattern,
        (us, position): (OwnerId, u64),
    ) -> Option<usize> {
        let received = traffic.received_by_fifo();
        let last_look = self.last_look.replace(Some((received, position)));
        // This message is the first of those that are counted, and the next look comes with the last.
        if let (None, Some(between)) = (last_look, LEASE_MESSAGES.checked_sub(2)) {
            self.to_pass.set(between);
            return None;
        }
        let (received_then, position_then) = last_look.unwrap_or((received, position));
        // A receiver looks at quiet fastboxes only in turn, so one of many senders is better off here.
        let is_one_of_many = position.wrapping_sub(position_then)
            > u64::from(tuning::LEASING_SENDERS * LEASE_MESSAGES);
        if is_one_of_many || received.wrapping_sub(received_then) > tuning::CROWD_MESSAGES {
            self.last_look.set(None);
            self.to_pass.set(tuning::CROWD_PAUSE_MESSAGES);
            return None;
        }
        self.to_pass.set(LEASE_MESSAGES - 1);
        let ring_bytes = if traffic.is_crowded() {
            tuning::CROWDED_RING_BYTES
        } else {
            usize::MAX
        };
        let leased = fastbox.lease(mailbox, us, ring_bytes);
        match leased {
            Some(index) => {
                self.cell_turn.set(index as u32 * tuning::STRIDE_CELLS);
                // Once it has been given back, the counting starts afresh.
                self.last_look.set(None);
                self.to_pass.set(0);
            }
            None if mailbox.geometry.fastboxes > 0 => {
                self.failed_tries
                    .set(self.failed_tries.get().wrapping_add(1));
                // The dead may be holding them.
                if self
                    .failed_tries
                    .get()
                    .is_multiple_of(1024 / LEASE_MESSAGES)
                {
                    mailbox.control.requests.fetch_or(STARVED, Relaxed);
                }
            }
            None => {}
        }
        leased
    }

    /// Whether others need our fastbox more, or one with a longer ring could replace it.
    pub fn is_better_elsewhere(&self, Route { mailbox, fastbox }: Route) -> bool {
        let Some(index) = fastbox.index() else {
            return false;
        };
        let is_idle = self.head_at_review.replace(fastbox.head()) == fastbox.head();
        let has_free = |first| {
            mailbox
                .fastbox_owners()
                .iter()
                .take(first)
                .any(|it| it.load(Relaxed) == 0)
        };
        match (is_idle, fastbox.has_ring()) {
            (true, true) => !has_free(RINGS),
            (true, false) => !has_free(usize::MAX),
            (false, _) => has_free(index.min(RINGS)),
        }
    }

    /// A fastbox without a ring goes round the cells, as lines that were read lately are the slowest to get.
    pub fn next_cell(&self, mailbox: &Mailbox, capacity: usize) -> usize {
        let cells = cells::suited_to(mailbox, capacity);
        cells.start + (self.cell_turn.get() % cells.len() as u32) as usize
    }

    /// Returns the cell that another such payload would try.
    pub fn note_cell(&self, mailbox: &Mailbox, cell: usize, len: usize) -> usize {
        let first = if cell < mailbox.geometry.small_cells() {
            0
        } else {
            mailbox.geometry.small_cells()
        };
        self.cell_turn.set((cell - first + 1) as u32);
        self.next_cell(mailbox, len)
    }
}

/// The large cell to try first without a fastbox. Only streams go round, so that a quiet mailbox touches few pages.
#[inline(always)]
pub fn cell_for_fifo(mailbox: &Mailbox, is_streaming: bool) -> usize {
    let cells = cells::suited_to(mailbox, usize::MAX);
    match is_streaming {
        true => cells.start + mailbox.control.fifo_hint.load(Relaxed) as usize % cells.len(),
        false => cells.start,
    }
}
