//! The sender's bookkeeping for a lane's ring of payloads. Positions are in bytes.

use std::cell::Cell;

use super::layout::MAX_MESSAGE;
use crate::shm::area::CACHE_LINE;

/// With gaps between short payloads, the receiver's hardware prefetch does not take away the lines
/// that the sender is about to write.
const SPACING: usize = if cfg!(loom) { CACHE_LINE } else { 1024 };
/// Prepared bursts of up to this size gain nothing from a long ring, and keep to its first part.
const SHORT_BURST: usize = 10 << 10;
const FIRST_PART: usize = if cfg!(loom) { 0 } else { 84 << 10 };
/// Payloads that go past the caches keep to this much.
const UNCACHED_PART: usize = 272 << 10;

/// How much of the ring a payload takes, counted from the start of its first cache line.
#[inline(always)]
pub fn room_for(extent: usize) -> usize {
    extent.next_multiple_of(SPACING)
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
    /// Starts on an empty ring of `len` bytes.
    pub fn restart(&self, len: usize, position: u64) {
        self.len.set(len);
        self.head.set(self.within(position));
        self.tail.set(self.within(position));
    }

    pub fn len(&self) -> usize {
        self.len.get()
    }

    #[inline(always)]
    pub fn head(&self) -> usize {
        self.head.get()
    }

    /// Where `extent` bytes fit in one piece. The tail is read only if they seem not to.
    #[inline(always)]
    pub fn room(&self, extent: usize, read_tail: impl FnOnce() -> u64) -> Option<usize> {
        self.room_after(self.head.get(), extent, read_tail)
    }

    /// The same if the head were at `head`, which is in the free part.
    #[inline(always)]
    pub fn room_after(
        &self,
        head: usize,
        extent: usize,
        read_tail: impl FnOnce() -> u64,
    ) -> Option<usize> {
        let room = room_for(extent);
        let fits = |tail: usize| {
            if head < tail {
                (head + room < tail).then_some(head)
            } else if head + room <= self.len.get() {
                Some(head)
            } else {
                (room < tail).then_some(0)
            }
        };
        fits(self.tail.get()).or_else(|| {
            self.set_tail(read_tail());
            fits(self.tail.get())
        })
    }

    /// Returns whether it has moved.
    #[inline(always)]
    pub fn set_tail(&self, position: u64) -> bool {
        let tail = self.within(position);
        self.tail.replace(tail) != tail
    }

    /// Before a short burst, skips the rest of the ring, so that few pages and lines are in use.
    #[inline(always)]
    pub fn rewind_for(&self, burst: usize) {
        let head = self.head.get();
        // A message of any size must fit before the tail, once that has come this far.
        let least = (burst + room_for(CACHE_LINE + MAX_MESSAGE + 1)).max(FIRST_PART);
        if burst <= SHORT_BURST && head >= least && head >= self.tail.get() {
            self.head.set(self.len.get());
        }
    }

    /// The same for payloads that go past the caches, which a long ring only slows. Not while the receiver
    /// is far behind, as the sender may then need all of the ring.
    #[inline(always)]
    pub fn rewind_uncached(&self, read_tail: impl FnOnce() -> u64) {
        let head = self.head.get();
        if head >= UNCACHED_PART {
            self.set_tail(read_tail());
            if (UNCACHED_PART / 2..=head).contains(&self.tail.get()) {
                self.head.set(self.len.get());
            }
        }
    }

    #[inline(always)]
    pub fn advance(&self, position: usize, len: usize) {
        self.head.set(end_of(position, len));
    }

    /// A position that was read from shared memory, made safe to use.
    #[inline(always)]
    fn within(&self, position: u64) -> usize {
        (position as usize).min(self.len.get()) & !(CACHE_LINE - 1)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Sends to a receiver that is `lag` messages behind. Returns how far into the ring they went.
    fn reach_uncached(lag: usize) -> usize {
        let (ring, mut random) = (Ring::default(), fastrand::Rng::with_seed(1));
        let (mut unread, mut tail, mut reach) = (VecDeque::new(), 0, 0);
        ring.restart(2 << 20, 0);
        for _ in 0..5000 {
            let len = random.usize(MAX_MESSAGE - 2000..=MAX_MESSAGE);
            let position = ring.room(len, || tail).expect("there is room");
            ring.advance(position, len);
            ring.rewind_uncached(|| tail);
            reach = reach.max(position + len);
            unread.push_back(end_of(position, len) as u64);
            if unread.len() > lag {
                tail = unread.pop_front().unwrap();
            }
        }
        reach
    }

    #[test]
    fn uncached_payloads_keep_to_the_start_without_running_out_of_room() {
        for lag in [0, 1, 5] {
            assert!(
                reach_uncached(lag) < UNCACHED_PART + 2 * MAX_MESSAGE,
                "{lag}"
            );
        }
    }

    #[test]
    fn a_receiver_that_has_read_nothing_leaves_the_whole_ring() {
        let ring = Ring::default();
        ring.restart(2 << 20, 0);
        let mut sent = 0;
        while let Some(position) = ring.room(4096, || 0) {
            ring.advance(position, 4096);
            ring.rewind_uncached(|| 0);
            sent += 1;
        }
        assert_eq!(sent, 512);
    }
}
