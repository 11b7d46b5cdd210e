//! The word through which two processes divide a transfer.
//!
//! It holds the range of units that nobody has claimed. The helper holds one chunk at a time, so it
//! can hand one back by moving the end of that range up again.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::Word;

/// The most units that a transfer can have.
pub const MAX_UNITS: u32 = (1 << 24) - 1;

/// Set in every posted job, so that a table whose pages were freed does not read as finished.
const POSTED: u64 = 1 << 48;
const HELD: u64 = 1 << 49;
/// The helper has handed back a chunk, and claims no more.
const REFUSED: u64 = 1 << 50;
/// The initiator sleeps until the held chunk is done.
const WAKE: u64 = 1 << 51;

#[derive(Clone, Copy)]
struct State(u64);

impl State {
    fn unclaimed(self) -> Range<u32> {
        self.0 as u32 & MAX_UNITS..(self.0 >> 24) as u32 & MAX_UNITS
    }

    fn with(self, unclaimed: Range<u32>) -> u64 {
        self.0 >> 48 << 48 | u64::from(unclaimed.end) << 24 | u64::from(unclaimed.start)
    }

    fn is_open_to_help(self) -> bool {
        self.has(POSTED) && !self.has(REFUSED) && !self.unclaimed().is_empty()
    }

    fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }
}

/// What the initiator should do next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Copy(Range<u32>),
    /// Only the helper's chunk is left.
    Wait,
    Done {
        helped: bool,
    },
    /// The word is not what we posted: the table was closed, or damaged.
    Lost,
}

/// The initiator's view of a job of `units`, of which it has claimed those before `front`.
pub struct Front {
    front: u32,
    units: u32,
}

impl Front {
    /// Posts a job, with its first `first` units already claimed.
    pub fn post(word: &Word, first: u32, units: u32) -> Self {
        // Pairs with the acquire in `take_back`: the job's description is complete.
        word.store(State(POSTED).with(first..units), Release);
        Self {
            front: first,
            units,
        }
    }

    /// `size` gets the unclaimed units and whether the helper has taken part, and says how many to take.
    pub fn step(&mut self, word: &Word, size: impl Fn(u32, bool) -> u32) -> Step {
        // Pairs with the release in `finish`: the helper's bytes are in place.
        let mut state = State(word.load(Acquire));
        loop {
            let Range { start, end } = state.unclaimed();
            if !state.has(POSTED) || start != self.front || start > end || end > self.units {
                return Step::Lost;
            }
            let helped = end < self.units;
            if start == end {
                return if state.has(HELD) {
                    Step::Wait
                } else {
                    Step::Done { helped }
                };
            }
            let front = start + size(end - start, helped).clamp(1, end - start);
            match word.compare_exchange(state.0, state.with(front..end), Acquire, Acquire) {
                Ok(_) => return Step::Copy(std::mem::replace(&mut self.front, front)..front),
                Err(now) => state = State(now),
            }
        }
    }

    /// Returns whether the initiator may sleep. If so, the helper wakes it when its chunk is done.
    pub fn request_wake(&self, word: &Word) -> bool {
        State(word.fetch_or(WAKE, Relaxed)).has(HELD)
    }
}

/// Whether there are units left that the helper may yet take.
pub fn is_open_to_help(word: &Word) -> bool {
    State(word.load(Relaxed)).is_open_to_help()
}

pub fn is_held(word: &Word) -> bool {
    State(word.load(Relaxed)).has(HELD)
}

/// As [`Front::request_wake`], for an initiator that leaves every unit to the helper.
pub fn request_wake_at_end(word: &Word) -> bool {
    let state = State(word.fetch_or(WAKE, Relaxed));
    state.has(HELD) || state.is_open_to_help()
}

/// Claims up to `most` units at the back, if the job is open to help.
pub fn take_back(word: &Word, size: impl Fn(u32) -> u32) -> Option<Range<u32>> {
    let mut state = State(word.load(Relaxed));
    loop {
        let Range { start, end } = state.unclaimed();
        if !state.is_open_to_help() || state.has(HELD) {
            return None;
        }
        let back = end - size(end - start).clamp(1, end - start);
        // The word may by now be a later job's. That does no harm: the description is read afterwards.
        match word.compare_exchange(state.0, state.with(start..back) | HELD, Acquire, Relaxed) {
            Ok(_) => return Some(back..end),
            Err(now) => state = State(now),
        }
    }
}

/// What is left for the helper to do after a chunk.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Copy(Range<u32>),
    /// The job is no longer the helper's to look at.
    Leave {
        must_wake: bool,
    },
}

/// Marks the held chunk as copied, and claims the next in the same step.
pub fn finish(word: &Word, size: impl Fn(u32) -> u32) -> Next {
    let mut state = State(word.load(Relaxed));
    loop {
        let Range { start, end } = state.unclaimed();
        let (new, next) = if start < end {
            let back = end - size(end - start).clamp(1, end - start);
            (state.with(start..back), Next::Copy(back..end))
        } else {
            (
                state.0 & !HELD,
                Next::Leave {
                    must_wake: state.has(WAKE),
                },
            )
        };
        // Pairs with the acquire in `Front::step`.
        match word.compare_exchange(state.0, new, AcqRel, Relaxed) {
            Ok(_) => return next,
            Err(now) => state = State(now),
        }
    }
}

/// Gives the held chunk back, for the initiator to copy. Returns whether it must be woken.
pub fn hand_back(word: &Word, chunk: &Range<u32>) -> bool {
    let give = |word| {
        let state = State(word);
        Some(state.with(state.unclaimed().start..chunk.end) & !HELD | REFUSED)
    };
    // Release: what we did copy must not land after the initiator's bytes.
    let (Ok(before) | Err(before)) = word.fetch_update(Release, Relaxed, give);
    State(before).has(WAKE)
}
