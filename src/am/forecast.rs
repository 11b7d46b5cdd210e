//! The part of a ring that the next burst of messages will fill, if it is like the last.

use std::cell::Cell;

use super::ring::{Ring, end_of, room_for};

/// A burst that comes before the last one's preparation has begun adds this much haste, and any other
/// takes off one. Exchanges in both directions have many such bursts, and ping-pong a rare one.
const HASTE: u8 = 16;

#[derive(Default)]
pub struct BurstPredictor {
    /// The room that the last burst took, and its longest message.
    burst: Cell<usize>,
    extent: Cell<usize>,
    stage: Cell<Stage>,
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

/// What [`BurstPredictor::next`] has to offer.
pub enum Next {
    Free {
        position: usize,
        len: usize,
        is_last: bool,
    },
    NoRoomYet,
    Finished,
}

impl BurstPredictor {
    /// Notes a message of `extent` bytes. After any other use of the ring, call [`Self::forget`].
    /// Returns whether the forecast has just become due.
    #[inline(always)]
    pub fn note(&self, starts_burst: bool, extent: usize) -> bool {
        let was_due = matches!(self.stage.replace(Stage::Due), Stage::Due);
        if starts_burst {
            let haste = self.haste.get();
            self.haste.set(if was_due {
                haste.saturating_add(HASTE)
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

    /// The place of the next message, within the first `most` bytes of the burst.
    pub fn next(&self, ring: &Ring, most: usize, read_tail: impl FnOnce() -> u64) -> Next {
        if let Stage::Due = self.stage.get() {
            // The lines of a ring's first part are in the receiver's own cache, and slower to get.
            if self.haste.get() <= 2 * HASTE {
                ring.rewind_for(self.burst.get());
            }
            let (position, left) = (ring.head(), self.burst.get().min(most));
            self.stage.set(Stage::At { position, left });
        }
        let Stage::At {
            position,
            left: left @ 1..,
        } = self.stage.get()
        else {
            return Next::Finished;
        };
        let extent = self.extent.get().min(left);
        let Some(start) = ring.room_after(position, extent, read_tail) else {
            return Next::NoRoomYet;
        };
        let left = left.saturating_sub(room_for(extent));
        self.stage.set(Stage::At {
            position: end_of(start, extent),
            left,
        });
        Next::Free {
            position: start,
            len: extent,
            is_last: left == 0,
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// How far into the ring short bursts go, if every `period`th comes unprepared.
    fn reach(period: usize) -> usize {
        let (forecast, ring) = (BurstPredictor::default(), Ring::default());
        ring.restart(2 << 20, 0);
        let (mut tail, mut reach) = (0, 0);
        for burst in 1..2000 {
            let position = ring.room(4096, || tail).unwrap();
            ring.advance(position, 4096);
            forecast.note(true, 4096);
            (tail, reach) = (ring.head() as u64, reach.max(position));
            if burst % period != 0 {
                forecast.next(&ring, usize::MAX, || tail);
            }
        }
        reach
    }

    #[test]
    fn only_bursts_that_often_come_unprepared_take_the_long_way() {
        assert!(reach(100) < 100 << 10);
        assert!(reach(4) > 2000 << 10);
    }
}
