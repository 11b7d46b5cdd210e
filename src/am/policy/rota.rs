//! Which peer a worker will send to next through a FIFO: the one that followed this one last time.
//!
//! With a hundred peers, an endpoint's state has left the caches by its next turn. So it is fetched
//! during the turn before.

use std::cell::Cell;
use std::mem::offset_of;

use super::lines::Lines;
use crate::am::format::Control;
use crate::cpu::tuning::SENDER_PREFETCH_BYTES;

/// When a sender last had its turn. Past so many peers it wraps, and nothing is fetched.
pub type Turn = Cell<u8>;

/// The addresses that a sender's next message will need. It may since have gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Places {
    pub sender: usize,
    pub control: usize,
    pub claim: usize,
}

pub struct Rota {
    last_sender: Cell<usize>,
    now: Turn,
    expected_sender: Cell<usize>,
    turns: Box<[Cell<Places>; 1 << u8::BITS]>,
}

impl Default for Rota {
    fn default() -> Self {
        Self {
            last_sender: Cell::new(0),
            now: Cell::new(0),
            expected_sender: Cell::new(0),
            turns: Box::new(std::array::from_fn(|_| Cell::default())),
        }
    }
}

impl Rota {
    /// After a message that is not one of a stream.
    #[inline(always)]
    pub fn note(&self, turn: &Turn, places: Places) {
        if self.last_sender.replace(places.sender) != places.sender {
            self.fetch_next(turn, places.sender, places.control, places.claim);
        }
    }

    /// Its arguments fit in registers.
    #[inline(never)]
    fn fetch_next(&self, turn: &Turn, sender: usize, control: usize, claim: usize) {
        let places = Places {
            sender,
            control,
            claim,
        };
        if let Some(next) = self.advance(turn, places) {
            let lines = |start, len| Lines { start, len };
            lines(next.sender, SENDER_PREFETCH_BYTES).read();
            lines(next.control, 1).read();
            lines(next.control + offset_of!(Control, fifo_hint), 1).own();
            lines(next.claim, 1).own();
        }
    }

    /// Guesses only after a guess that was right, as a wrong one takes lines from other senders.
    #[inline(always)]
    fn advance(&self, turn: &Turn, places: Places) -> Option<Places> {
        let now = self.now.get().wrapping_add(1);
        self.now.set(now);
        self.turns[usize::from(now)].set(places);
        let next = self.turns[usize::from(turn.replace(now).wrapping_add(1))].get();
        (self.expected_sender.replace(next.sender) == places.sender).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many guesses were made while sending to peers in this order, and how many were right.
    fn guesses(order: &[usize]) -> (usize, usize) {
        let (rota, turns) = (Rota::default(), vec![Turn::default(); 1000]);
        let places = |peer: usize| Places {
            sender: 1 + peer,
            ..Places::default()
        };
        let right: Vec<bool> = (order.windows(2))
            .filter_map(|it| Some(rota.advance(&turns[it[0]], places(it[0]))? == places(it[1])))
            .collect();
        (right.len(), right.iter().filter(|&&it| it).count())
    }

    #[test]
    fn an_order_that_repeats_is_known_from_its_second_round() {
        let order: Vec<usize> = (0..10 * 127).map(|step| step % 127).collect();
        let (made, right) = guesses(&order);
        assert!(right >= 9 * 127 - 2 && made - right <= 2, "{made} {right}");
    }

    #[test]
    fn a_random_order_is_seldom_guessed_at() {
        let mut random = fastrand::Rng::with_seed(1);
        let order: Vec<usize> = (0..10_000).map(|_| random.usize(..127)).collect();
        assert!(guesses(&order).0 < 200);
    }
}
