//! Two words by which a segment's pieces pass through a ring: the reader's wish, and the feeder's answer.
//!
//! Each segment has a ticket of its own, and an answer counts only under that ticket. So a reader may
//! leave at any time: what a late feeder then writes is never read.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::{Error, Result};
use crate::sync::Word;

pub const LOST: Error = Error::Unreachable("its ring has passed to another reader");

/// The pieces that a ring holds.
pub const SLOTS: u8 = if cfg!(loom) { 2 } else { 8 };

/// In a wish, the pieces that the reader still lacks. In an answer, those that have been fed.
#[derive(Clone, Copy)]
struct Pieces {
    /// 48 bits, which never come round.
    ticket: u64,
    start: u8,
    end: u8,
}

impl Pieces {
    fn of(word: u64) -> Self {
        Self {
            ticket: word >> 16,
            start: (word >> 8) as u8,
            end: word as u8,
        }
    }

    fn word(self) -> u64 {
        self.ticket << 16 | u64::from(self.start) << 8 | u64::from(self.end)
    }

    /// How many have been fed under this ticket.
    fn fed(self, answer: u64) -> u8 {
        let answer = Self::of(answer);
        if answer.ticket == self.ticket {
            answer.end
        } else {
            0
        }
    }
}

/// The reader's end. A ring has one reader at a time.
pub struct Reading<'a> {
    wish: &'a Word,
    answer: &'a Word,
    lacking: Pieces,
    /// As last seen.
    fed: u8,
}

impl<'a> Reading<'a> {
    /// Publishes whatever describes the segment, too.
    pub fn begin(wish: &'a Word, answer: &'a Word, pieces: u8) -> Self {
        let lacking = Pieces {
            ticket: Pieces::of(wish.load(Relaxed).wrapping_add(1 << 16)).ticket,
            start: 0,
            end: pieces,
        };
        wish.store(lacking.word(), Release);
        Self {
            wish,
            answer,
            lacking,
            fed: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.lacking.start == self.lacking.end
    }

    /// The first lacking piece, if it is in the ring. It stays there until [`Self::take_first`].
    pub fn first_ready(&mut self) -> Option<u8> {
        let first = self.lacking.start;
        if first >= self.fed {
            self.fed = self.lacking.fed(self.answer.load(Acquire));
        }
        (first < self.fed.min(self.lacking.end)).then_some(first)
    }

    /// Says that it has been read. Unless this succeeds, its bytes may be another reader's.
    pub fn take_first(&mut self) -> Result<()> {
        self.lack(self.lacking.start + 1..self.lacking.end)
    }

    /// Up to `most` pieces, which the caller gets in another way.
    pub fn take_last(&mut self, most: u8) -> Result<Range<u8>> {
        let Pieces { start, end, .. } = self.lacking;
        let first = end.saturating_sub(most).max(start);
        self.lack(start..first).map(|()| first..end)
    }

    /// Fails if the wish was withdrawn: a program that closes our descriptors makes us look dead for a while.
    fn lack(&mut self, Range { start, end }: Range<u8>) -> Result<()> {
        let (old, new) = (
            self.lacking,
            Pieces {
                start,
                end,
                ..self.lacking
            },
        );
        // Pairs with the acquire in `wanted`, after which a slot is written again.
        (self
            .wish
            .compare_exchange(old.word(), new.word(), Release, Relaxed))
        .map_err(|_| LOST)?;
        self.lacking = new;
        Ok(())
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if !self.is_done() {
            let _ = self.take_last(u8::MAX);
        }
    }
}

/// What the feeder is to do.
pub enum Wanted {
    Nothing,
    /// More, once the ring has room.
    Later {
        ticket: u64,
    },
    Now(Order),
}

impl Wanted {
    pub fn ticket(&self) -> Option<u64> {
        match *self {
            Self::Nothing => None,
            Self::Later { ticket } | Self::Now(Order { ticket, .. }) => Some(ticket),
        }
    }
}

/// A piece whose slot is the feeder's to write. A ring has one feeder.
pub struct Order {
    pub ticket: u64,
    pub piece: u8,
}

pub fn wanted(wish: &Word, answer: &Word) -> Wanted {
    let lacking = Pieces::of(wish.load(Acquire));
    let piece = lacking.fed(answer.load(Relaxed));
    if lacking.start >= lacking.end || piece >= lacking.end {
        Wanted::Nothing
    } else if piece.wrapping_sub(lacking.start) >= SLOTS {
        Wanted::Later {
            ticket: lacking.ticket,
        }
    } else {
        let ticket = lacking.ticket;
        Wanted::Now(Order { ticket, piece })
    }
}

impl Order {
    /// Once the slot is written.
    pub fn publish(self, answer: &Word) {
        let fed = Pieces {
            ticket: self.ticket,
            start: 0,
            end: self.piece + 1,
        };
        answer.store(fed.word(), Release);
    }
}

/// Ends the wish of a reader that has exited.
pub fn withdraw(wish: &Word) {
    // A reader that still lives has read what its last change says that it has.
    wish.fetch_and(!0 << 16, Acquire);
}
