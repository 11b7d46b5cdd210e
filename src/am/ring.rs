//! The sender's bookkeeping for a fastbox's ring of payloads. Positions are in bytes.

use std::cell::Cell;

use super::format::{MAX_IN_RING, MAX_MESSAGE, RING_SPACING};
use crate::cpu::CACHE_LINE;

/// How much of the ring a payload takes, counted from the start of its first cache line.
#[inline(always)]
pub fn room_for(extent: usize) -> usize {
    extent.next_multiple_of(RING_SPACING)
}

/// The room of [`MAX_MESSAGE`], wherever in a line it starts.
#[inline(always)]
pub fn most_room() -> usize {
    room_for(CACHE_LINE + MAX_MESSAGE)
}

/// Where the payload after this one starts, unless it wraps. Both ends work it out alike.
#[inline(always)]
pub fn end_of(position: usize, len: usize) -> usize {
    let skew = position % CACHE_LINE;
    position - skew + room_for(skew + len)
}

/// The head never catches up with the tail, so equal positions mean an empty ring.
#[derive(Default)]
pub struct Ring {
    len: Cell<usize>,
    head: Cell<usize>,
    /// As last read. The true one is no further back.
    tail: Cell<usize>,
}

impl Ring {
    /// Starts on an empty ring, of which `len` bytes will be used.
    pub fn restart(&self, len: usize, position: u64) {
        self.len.set(len);
        self.head.set(self.within(position));
        self.tail.set(self.within(position));
    }

    pub fn len(&self) -> usize {
        self.len.get()
    }

    /// The longest message: short enough that several are under way at once.
    #[inline(always)]
    pub fn longest(&self) -> usize {
        (self.len() / 4 + CACHE_LINE).clamp(MAX_MESSAGE, MAX_IN_RING)
    }

    #[inline(always)]
    pub fn room_of_longest(&self) -> usize {
        room_for(CACHE_LINE + self.longest())
    }

    #[inline(always)]
    pub fn head(&self) -> usize {
        self.head.get()
    }

    #[inline(always)]
    pub fn tail(&self) -> usize {
        self.tail.get()
    }

    /// Where `extent` bytes fit in one piece. The tail is read only if they seem not to.
    #[inline(always)]
    pub fn room(&self, extent: usize, read_tail: impl FnOnce() -> u64) -> Option<usize> {
        self.room_from(self.head(), extent, read_tail)
    }

    /// The same if the head had moved on to `ahead`. `None` unless that is in the free part.
    #[inline(always)]
    pub fn room_ahead(
        &self,
        ahead: usize,
        extent: usize,
        read_tail: impl FnOnce() -> u64,
    ) -> Option<usize> {
        let (head, tail) = (self.head(), self.tail());
        let is_free = if head < tail {
            head <= ahead && ahead < tail
        } else {
            head <= ahead || ahead < tail
        };
        is_free.then(|| self.room_from(ahead, extent, read_tail))?
    }

    #[inline(always)]
    fn room_from(
        &self,
        head: usize,
        extent: usize,
        read_tail: impl FnOnce() -> u64,
    ) -> Option<usize> {
        let room = room_for(extent);
        let fits = |tail: usize| {
            if head < tail {
                (head + room < tail).then_some(head)
            } else if head + room <= self.len() {
                Some(head)
            } else {
                (room < tail).then_some(0)
            }
        };
        if let Some(start) = fits(self.tail()) {
            return Some(start);
        }
        self.set_tail(read_tail());
        fits(self.tail())
    }

    /// Returns whether it has moved.
    #[inline(always)]
    pub fn set_tail(&self, position: u64) -> bool {
        let tail = self.within(position);
        self.tail.replace(tail) != tail
    }

    /// Skips the rest of the ring, unless that would pass the tail or leave no room for the longest message.
    #[inline(always)]
    pub fn rewind(&self) {
        if self.head() > self.room_of_longest() && self.head() >= self.tail() {
            self.head.set(self.len());
        }
    }

    #[inline(always)]
    pub fn advance(&self, position: usize, len: usize) {
        self.head.set(end_of(position, len));
    }

    /// A position that was read from shared memory, made safe to use.
    #[inline(always)]
    fn within(&self, position: u64) -> usize {
        (position as usize).min(self.len()) & !(CACHE_LINE - 1)
    }
}
