//! Seeded interleavings of the claim protocol, the cutting of transfers, and revocation.

use std::sync::atomic::Ordering::Relaxed;

use super::chunking::Chunking;
use super::claim::{self, Front, MAX_UNITS, Next, Step};
use crate::error::Error;
use crate::peer::revocation::WRITERS;
use crate::rma::access::Access;
use crate::rma::key::rights;
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::span::{Buffer, Span, Transfer};
use crate::sync::Word;

#[test]
fn every_unit_is_copied_once_whoever_claims_or_hands_back() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (units, word) = (random.u32(2..60), Word::new(0));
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
fn a_closed_table_does_not_read_as_finished() {
    let word = Word::new(0);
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
        let first = cut.bytes(&(0..cut.first())).unwrap().end;
        assert_eq!(cut.bytes(&(cut.first()..cut.units())), Some(first..len));
        assert_eq!(cut.bytes(&(0..cut.units() + 1)), None);
    }
}

#[test]
#[allow(unsafe_code)]
fn a_put_through_a_revocable_key_announces_itself_before_it_writes() {
    let runtime = Runtime::start(&Settings::default()).unwrap();
    let (context, header) = (&runtime.context, &runtime.context.local.header);
    let memory = context.registry.allocate(8).unwrap();
    // SAFETY: the allocation outlasts it.
    let target = unsafe {
        context
            .registry
            .register((memory.span().as_ptr(), 8), rights::ALL)
    };
    let target = target.unwrap();
    let mut key = RemoteKey::open(context, target.key(None, true), ErrorMode::None).unwrap();
    key.allow_direct();
    assert!(key.direct(key.wire.start, 8, rights::PUT).is_none());

    // With every place taken, a writer that announces itself has to wait.
    let announce = |_| (header.writers).announce(key.wire.slot, key.peer.us, key.peer.id.token);
    let announcements = Vec::from_iter((0..WRITERS).map(announce));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let put = Transfer {
                local: Buffer::Put(Span::of(&[7; 8])),
                remote: key.wire.start,
            };
            Access::new(context).copy_alone(&key, put)
        });
        std::thread::sleep(std::time::Duration::from_millis(50));
        header.generations[key.wire.slot as usize].store(0, Relaxed);
        drop(announcements);
        assert_eq!(writer.join().unwrap(), Err(Error::StaleKey));
    });
}
