//! The part of a ring that the next burst of messages will fill, if it is like the last.

use std::cell::Cell;

use crate::am::ring::{Ring, end_of, most_room, room_for};
use crate::cpu::tuning::{
    HASTE_POINTS, NON_TEMPORAL_RING_BYTES, RING_START_BYTES, SHORT_BURST_BYTES,
};

/// How far the pre-writing of a burst has come.
#[derive(Debug, PartialEq, Eq)]
pub enum Preparation {
    GoesOn,
    /// The receiver has yet to read what is there, or is reading the last burst.
    Later,
    Finished,
}

#[derive(Default)]
pub struct BurstPredictor {
    /// The room that the last burst took, and its longest message.
    burst: Cell<usize>,
    extent: Cell<usize>,
    stage: Cell<Stage>,
    /// High while bursts often come before their preparation has begun, as in exchanges both ways.
    haste: Cell<u8>,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Nothing,
    Due,
    /// Where it goes on, and how much room it has yet to cover.
    At {
        position: usize,
        left: usize,
    },
}

impl BurstPredictor {
    /// Notes a message of `extent` bytes. Returns whether a preparation has just become due.
    #[inline(always)]
    pub fn note(&self, starts_burst: bool, extent: usize) -> bool {
        let was_due = matches!(self.stage.replace(Stage::Due), Stage::Due);
        if starts_burst {
            let haste = self.haste.get();
            self.haste.set(if was_due {
                haste.saturating_add(HASTE_POINTS)
            } else {
                haste.saturating_sub(1)
            });
            self.burst.set(0);
            self.extent.set(0);
        }
        self.burst
            .set(self.burst.get().saturating_add(room_for(extent)));
        self.extent.set(self.extent.get().max(extent));
        !was_due || starts_burst
    }

    #[inline(always)]
    pub fn forget(&self) {
        self.stage.set(Stage::Nothing);
    }

    /// Has `prewrite` take one more message's place, within the first `most` bytes of the burst. That gets
    /// where the ring's head would be and an extent, and returns where the extent starts.
    pub fn prepare_next(
        &self,
        ring: &Ring,
        most: usize,
        prewrite: impl FnOnce(usize, usize) -> Option<usize>,
    ) -> Preparation {
        if let Stage::Due = self.stage.get() {
            // The lines of a ring's first part are in the receiver's own cache, and slower to get.
            if self.haste.get() <= 2 * HASTE_POINTS {
                rewind_for(ring, self.burst.get());
            }
            let (position, left) = (ring.head(), self.burst.get().min(most));
            self.stage.set(Stage::At { position, left });
            // It would slow the receiver's copy of this one.
            if left > SHORT_BURST_BYTES {
                return Preparation::Later;
            }
        }
        let Stage::At {
            position,
            left: left @ 1..,
        } = self.stage.get()
        else {
            return Preparation::Finished;
        };
        let extent = self.extent.get().min(left);
        let Some(start) = prewrite(position, extent) else {
            return Preparation::Later;
        };
        let (position, left) = (end_of(start, extent), left.saturating_sub(room_for(extent)));
        self.stage.set(Stage::At { position, left });
        if left == 0 {
            Preparation::Finished
        } else {
            Preparation::GoesOn
        }
    }
}

/// Before a short burst, skips the rest of the ring, so that few pages and lines are in use.
#[inline(always)]
pub fn rewind_for(ring: &Ring, burst: usize) {
    if burst <= SHORT_BURST_BYTES && ring.head() >= (burst + most_room()).max(RING_START_BYTES) {
        ring.rewind();
    }
}

/// The same for payloads that go past the caches, which a long ring only slows. Not while the receiver
/// is far behind, as the sender may then need all of the ring.
#[inline(always)]
pub fn rewind_for_memory(ring: &Ring, read_tail: impl FnOnce() -> u64) {
    if ring.head() >= NON_TEMPORAL_RING_BYTES {
        ring.set_tail(read_tail());
        if ring.tail() >= NON_TEMPORAL_RING_BYTES / 2 {
            ring.rewind();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::am::format::MAX_MESSAGE;

    fn long_ring() -> Ring {
        let ring = Ring::default();
        ring.restart(2 << 20, 0);
        ring
    }

    /// How far into the ring short bursts go, if every `period`th comes unprepared.
    fn reach(period: usize) -> usize {
        let (bursts, ring) = (BurstPredictor::default(), long_ring());
        let (mut tail, mut reach) = (0, 0);
        for burst in 1..2000 {
            let position = ring.room(4096, || tail).unwrap();
            ring.advance(position, 4096);
            bursts.note(true, 4096);
            (tail, reach) = (ring.head() as u64, reach.max(position));
            if burst % period != 0 {
                bursts.prepare_next(&ring, usize::MAX, |at, len| {
                    ring.room_ahead(at, len, || tail)
                });
            }
        }
        reach
    }

    #[test]
    fn only_bursts_that_often_come_unprepared_take_the_long_way() {
        assert!(reach(100) < 100 << 10);
        assert!(reach(4) > 2000 << 10);
    }

    #[test]
    fn non_temporal_payloads_keep_to_the_start_without_running_out_of_room() {
        for lag in [0, 1, 5] {
            let (ring, mut random) = (long_ring(), fastrand::Rng::with_seed(1));
            let (mut unread, mut tail) = (VecDeque::new(), 0);
            for _ in 0..5000 {
                let len = random.usize(MAX_MESSAGE - 2000..=MAX_MESSAGE);
                let position = ring.room(len, || tail).expect("there is room");
                ring.advance(position, len);
                rewind_for_memory(&ring, || tail);
                assert!(
                    position + len < NON_TEMPORAL_RING_BYTES + 2 * MAX_MESSAGE,
                    "{lag}"
                );
                unread.push_back(end_of(position, len) as u64);
                if unread.len() > lag {
                    tail = unread.pop_front().unwrap();
                }
            }
        }
    }

    #[test]
    fn a_receiver_that_has_read_nothing_leaves_the_whole_ring() {
        let (ring, mut sent) = (long_ring(), 0);
        while let Some(position) = ring.room(4096, || 0) {
            ring.advance(position, 4096);
            rewind_for_memory(&ring, || 0);
            sent += 1;
        }
        assert_eq!(sent, 512);
    }
}
