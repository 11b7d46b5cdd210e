//! Seeded interleavings of the claim protocol, the cutting of transfers, and revocation.

use std::sync::atomic::Ordering::Relaxed;

use super::claim::{self, Front, MAX_UNITS, Next, Step};
use super::table::Chunking;
use crate::error::Error;
use crate::peer::header::WRITER_COUNT;
use crate::peer::wire::rights;
use crate::rma::access::{Access, Direction, Transfer};
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::rma::registry::Registration;
use crate::runtime::Process;
use crate::settings::Settings;
use crate::shm::area::AtomicU64;
use crate::span::Span;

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
    word.store(0, Relaxed);
    assert_eq!(front.step(&word, |left, _| left), Step::Lost);
    assert_eq!(claim::take_back(&word, |left| left), None);
}

#[test]
fn chunks_tile_a_transfer_of_any_length() {
    let mut random = fastrand::Rng::with_seed(4);
    for bits in 13..47 {
        let len = random.usize(1 << bits..2 << bits);
        let cut = Chunking::new(len);
        assert!(cut.units() <= MAX_UNITS && (1..cut.units()).contains(&cut.first()));
        let (_, first) = cut.bytes(&(0..cut.first())).unwrap();
        assert_eq!(
            cut.bytes(&(cut.first()..cut.units())),
            Some((first, len - first))
        );
        assert_eq!(cut.bytes(&(0..cut.units() + 1)), None);
    }
}

#[test]
fn a_put_through_a_revocable_key_announces_itself_before_it_writes() {
    let process = Process::start(&Settings::default()).unwrap();
    let target = Registration::allocate(process, 8, rights::ALL).unwrap();
    let key = RemoteKey::open(process, target.key(None, true), ErrorMode::None).unwrap();
    let mut word = [7; 8];
    assert!(key.direct(key.wire.start, 8, rights::PUT).is_none());
    // With every place for a notice taken, a writer that announces itself has to wait.
    let notices: Vec<_> = (0..WRITER_COUNT)
        .map(|_| key.announce_write(process))
        .collect();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let put = Transfer {
                direction: Direction::Put,
                local: Span::of_mut(&mut word),
                remote: key.wire.start,
            };
            Access::new(process).copy_alone(&key, put)
        });
        std::thread::sleep(std::time::Duration::from_millis(50));
        process.header.generation(key.wire.slot).store(0, Relaxed);
        drop(notices);
        assert_eq!(writer.join().unwrap(), Err(Error::StaleKey));
    });
}
