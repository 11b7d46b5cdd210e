//! Seeded interleavings of the claim protocol, and the cutting of transfers.

use super::board::Cut;
use super::claim::{self, Front, MAX_UNITS, Next, Step};
use crate::transport::area::AtomicU64;

#[test]
fn every_unit_is_copied_once_whoever_claims_or_hands_back() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (units, word) = (random.u32(2..60), AtomicU64::new(0));
        let mut front = Front::post(&word, 1, units);
        let (mut copied, mut held) = (vec![0], None);
        loop {
            let size = random.u32(..8);
            if random.bool() {
                match front.step(&word, |_, _| size) {
                    Step::Copy(chunk) => copied.extend(chunk),
                    Step::Wait => assert!(held.is_some(), "waits for a chunk that nobody holds"),
                    Step::Done { .. } => break,
                    Step::Lost => panic!("lost, with seed {seed}"),
                }
                continue;
            }
            held = match held {
                None => claim::take_back(&word, |_| size),
                Some(chunk) if size == 0 => {
                    claim::hand_back(&word, &chunk);
                    None
                }
                Some(chunk) => {
                    copied.extend(chunk);
                    match claim::finish(&word, |_| size) {
                        Next::Copy(next) => Some(next),
                        Next::Leave { .. } => None,
                    }
                }
            };
        }
        copied.sort_unstable();
        assert!(
            held.is_none() && copied.into_iter().eq(0..units),
            "seed {seed}"
        );
    }
}

#[test]
fn a_closed_board_does_not_read_as_finished() {
    let word = AtomicU64::new(0);
    let mut front = Front::post(&word, 0, 4);
    word.store(0, std::sync::atomic::Ordering::Relaxed);
    assert_eq!(front.step(&word, |left, _| left), Step::Lost);
    assert_eq!(claim::take_back(&word, |left| left), None);
}

#[test]
fn chunks_tile_a_transfer_of_any_length() {
    let mut random = fastrand::Rng::with_seed(4);
    for bits in 13..47 {
        let len = random.usize(1 << bits..2 << bits);
        let cut = Cut::new(len);
        assert!(cut.units() <= MAX_UNITS && (1..cut.units()).contains(&cut.first()));
        let (_, first) = cut.bytes(&(0..cut.first())).unwrap();
        assert_eq!(
            cut.bytes(&(cut.first()..cut.units())),
            Some((first, len - first))
        );
        assert_eq!(cut.bytes(&(0..cut.units() + 1)), None);
    }
}
