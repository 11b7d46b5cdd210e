//! loom's model of the ring. Each slot is a loom cell, so loom reports a read that a write may overlap.
#![allow(unsafe_code)]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::protocol::{Reading, SLOTS, Wanted, wanted};
use crate::sync::Word;

#[derive(Default)]
struct Ring {
    wish: Word,
    answer: Word,
    slots: [UnsafeCell<(u64, u8)>; SLOTS as usize],
}

#[test]
fn loom_a_reader_that_may_leave_early_reads_only_its_own_pieces() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4);
    builder.check(|| {
        let ring = Arc::new(Ring::default());
        let fed = Arc::clone(&ring);
        let feeder = thread::spawn(move || {
            for _ in 0..4 {
                if let Wanted::Now(order) = wanted(&fed.wish, &fed.answer) {
                    let slot = &fed.slots[usize::from(order.piece % SLOTS)];
                    // SAFETY: loom checks the access.
                    slot.with_mut(|slot| unsafe { *slot = (order.ticket, order.piece) });
                    order.publish(&fed.answer);
                }
            }
        });
        for (ticket, pieces) in [(1, 4), (2, 2)] {
            let mut reading = Reading::begin(&ring.wish, &ring.answer, pieces);
            while !reading.is_done() {
                let Some(piece) = reading.first_ready() else {
                    reading.take_last(1).unwrap();
                    continue;
                };
                let slot = &ring.slots[usize::from(piece % SLOTS)];
                // SAFETY: as above.
                assert_eq!(slot.with(|slot| unsafe { *slot }), (ticket, piece));
                reading.take_first().unwrap();
            }
        }
        feeder.join().unwrap();
    });
}
