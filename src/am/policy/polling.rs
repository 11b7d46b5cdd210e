//! Which fastboxes a poll looks at, and how much it takes from each.
//!
//! Those heard from lately are *hot*, and are looked at every time. The others take turns, one a poll,
//! so idle peers cost nothing.

use std::cell::Cell;

use super::traffic::TrafficPattern;
use crate::am::format::{MAX_FASTBOXES, MAX_PAYLOAD};
use crate::cpu::tuning::{
    BATCH_MESSAGES, FRAGMENT_SLACK_BYTES, LAST_OF_POLL_BYTES, PACKED_FRAGMENT_BYTES, QUICK_POLLS,
    SCANNED_FASTBOXES,
};

/// Sets of fastboxes are bit masks.
#[derive(Default)]
pub struct Polling {
    hot: Cell<u32>,
    /// Those heard from since the last ageing.
    heard: Cell<u32>,
    /// Those whose turn in this round is still to come.
    round: Cell<u32>,
    /// Where a poll starts: after the fastbox at which the last one was cut short.
    first: Cell<u8>,
    /// For each: its last payload was a fragment.
    in_fragments: [Cell<bool>; MAX_FASTBOXES],
    /// The same for the FIFO.
    fifo_in_fragments: Cell<bool>,
    /// Its last payload has ended a long message.
    fifo_ends_poll: Cell<bool>,
}

/// What quick polls look at, beside the FIFO.
pub struct Focus {
    /// The only busy fastbox, whose messages take a short way.
    pub watched: Option<usize>,
    /// Or a set of them, where several are busy.
    pub scanned: u32,
    /// How many such polls may follow each other.
    pub quick_polls: u32,
}

/// The messages that one poll takes from a stream.
pub struct Batch {
    pub taken: u64,
    most: u64,
    fragments_end: u64,
}

impl Polling {
    /// The fastboxes to look at now, of the `open` ones.
    #[inline(always)]
    pub fn due(
        &self,
        open: u32,
        has_message: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = usize> {
        let round = Some(self.round.get() & open)
            .filter(|&round| round != 0)
            .unwrap_or(open);
        let turn = round & round.wrapping_neg();
        self.round.set(round ^ turn);
        if members(turn & !self.hot.get())
            .next()
            .is_some_and(has_message)
        {
            self.hot.set(self.hot.get() | turn);
        }
        let first = self.first.get();
        let hot = (self.hot.get() & open).rotate_right(first.into());
        members(hot).map(move |index| (index + usize::from(first)) % MAX_FASTBOXES)
    }

    /// More than one stream would outrun the posted receives, and cost a copy each.
    #[inline(always)]
    pub fn ends_poll(&self, index: usize, taken: usize) -> bool {
        if taken > 1 {
            self.first.set(index as u8 + 1);
        }
        taken > 1
    }

    #[inline(always)]
    pub fn focus(&self, open: u32) -> Focus {
        let hot = self.hot.get() & open;
        let has_several = |set: u32| set & set.wrapping_sub(1) != 0;
        if has_several(hot) {
            let scans_all = hot == open || open.count_ones() <= SCANNED_FASTBOXES;
            return Focus {
                watched: None,
                scanned: if scans_all { open } else { 0 },
                quick_polls: if scans_all { u32::MAX } else { 0 },
            };
        }
        Focus {
            watched: members(if hot == 0 { open } else { hot }).next(),
            scanned: 0,
            quick_polls: if has_several(open) {
                QUICK_POLLS
            } else {
                u32::MAX
            },
        }
    }

    /// A fastbox has had a message.
    #[inline(always)]
    pub fn note(&self, index: usize) {
        self.hot.set(self.hot.get() | 1 << index);
        self.heard.set(self.heard.get() | 1 << index);
    }

    /// Returns whether it was a fragment.
    #[inline(always)]
    pub fn note_last(&self, index: usize, len: usize) -> bool {
        self.in_fragments[index % MAX_FASTBOXES].set(is_fragment(len));
        is_fragment(len)
    }

    #[inline(always)]
    pub fn note_fifo(&self, len: usize) {
        let was_in_fragments = self.fifo_in_fragments.replace(is_fragment(len));
        (self.fifo_ends_poll)
            .set(!is_fragment(len) && (was_in_fragments || len > LAST_OF_POLL_BYTES));
    }

    /// In a conversation the next slot's line is the sender's, and looking would delay the reply.
    /// And what follows a long message may find no receive, and cost a copy.
    #[inline(always)]
    pub fn goes_on_in_fifo(&self, traffic: &TrafficPattern) -> bool {
        traffic.is_receiving_stream() && !self.fifo_ends_poll.get()
    }

    /// Fastboxes that were silent since the last call stop being hot. Returns whether any still is.
    pub fn age(&self) -> bool {
        self.hot.set(self.heard.replace(0));
        self.hot.get() != 0
    }

    /// A last fragment may end a wait. What follows it would find no receive, and cost a copy.
    #[inline(always)]
    pub fn batch(&self, index: usize) -> Batch {
        let in_fragments = self.in_fragments[index % MAX_FASTBOXES].get();
        Batch {
            taken: 0,
            most: if in_fragments { 1 } else { BATCH_MESSAGES },
            fragments_end: u64::MAX,
        }
    }

    #[inline(always)]
    pub fn end_batch(&self, index: usize, batch: Batch) -> u64 {
        self.in_fragments[index % MAX_FASTBOXES].set(batch.taken == batch.fragments_end);
        batch.taken
    }
}

impl Batch {
    #[inline(always)]
    pub fn goes_on(&self) -> bool {
        self.taken < self.most
    }

    /// The message being taken has a payload outside its slot.
    #[inline(always)]
    pub fn note_long(&mut self, len: usize) {
        if is_fragment(len) {
            self.fragments_end = self.taken + 1;
            self.most = BATCH_MESSAGES.min(self.fragments_end + 1);
        }
    }
}

/// Whether a payload is as long as one of its kind can be, so that UCP's message probably goes on.
#[inline(always)]
pub fn is_fragment(len: usize) -> bool {
    let fills = |limit: usize| (limit - FRAGMENT_SLACK_BYTES..=limit).contains(&len);
    len + FRAGMENT_SLACK_BYTES >= MAX_PAYLOAD || PACKED_FRAGMENT_BYTES.into_iter().any(fills)
}

#[inline(always)]
pub fn members(mut set: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}
