//! The Rust interface. This test program also plays the peer that holds the key.

use std::env;
use std::ops::Range;

use uct_xpshm::Error;
use uct_xpshm::slices::{Export, Remote, Rights};

use crate::support::{Job, Route, each, setting};

const KEY: &str = "XPSHM_TEST_KEY";
const ROUNDS: &str = "XPSHM_TEST_ROUNDS";
/// More than an XPMEM window, so that ranges cross from one to the next.
const LEN: usize = (33 << 20) + 11;

fn initial() -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Lists of any order: sparse, crowded, adjacent, repeated, empty and long ranges, and both ends.
fn draw(random: &mut fastrand::Rng) -> Vec<Range<usize>> {
    let count = random
        .choice([0, 1, 7, 60, 300, 1025, 2500, 17_000])
        .unwrap();
    let width = random.choice([100, 20_000, 2 << 20, LEN]).unwrap();
    let anywhere = random.usize(..=LEN - width);
    let base = random.choice([0, anywhere, LEN - width]).unwrap();
    // Crowded gathers of short ranges take a path of their own.
    let longest = match count {
        ..10 => 3 << 20,
        10..3000 => random.choice([600, 2500]).unwrap(),
        _ => 60,
    };
    let mut last = base..base;
    let next = |_| {
        let start = match random.u8(..6) {
            0 => last.start,
            1 => last.end,
            _ => base + random.usize(..=width),
        };
        let len = random.usize(..longest) >> random.u8(..8);
        last = start..(start + len).min(LEN);
        last.clone()
    };
    (0..count).map(next).collect()
}

/// Plays the seeded rounds on a model, and on `remote` too if given. Returns the bytes moved.
fn play(model: &mut [u8], rounds: u64, remote: Option<&Remote>) -> u64 {
    let mut moved = 0;
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        let ranges = draw(&mut random);
        let mut packed = vec![0; ranges.iter().map(Range::len).sum()];
        random.fill(&mut packed);
        moved += packed.len() as u64;
        if random.bool() {
            remote.inspect(|remote| remote.scatter(&ranges, &packed).unwrap());
            let mut rest = &packed[..];
            for range in ranges {
                let part = rest.split_off(..range.len()).unwrap();
                model[range].copy_from_slice(part);
            }
        } else if let Some(remote) = remote {
            remote.gather(&ranges, &mut packed).unwrap();
            let parts: Vec<_> = ranges.into_iter().map(|range| &model[range]).collect();
            assert!(packed == parts.concat(), "seed {seed}");
        }
    }
    moved
}

pub fn check_against_model(route: Route, rounds: u64) {
    let mut model = initial();
    let export = if route == Route::Memfd {
        let export = Export::allocate(LEN, Rights::ReadWrite).unwrap();
        export.write(0, &model).unwrap();
        export
    } else {
        Export::new(model.clone(), Rights::ReadWrite).unwrap()
    };
    let peer = Job::new(env::current_exe().unwrap())
        .args(["--exact", "rust::any_list_agrees_with_a_model", "--"])
        .env(KEY, serde_json::to_string(&export.key()[..]).unwrap())
        .env(ROUNDS, rounds.to_string());
    let outcome = route.force(peer.unisolated()).run();
    let moved = play(&mut model, rounds, None);
    route.assert_carried(&outcome, moved);
    assert_eq!(outcome.bytes().total(), moved);
    assert!(export.into_vec().unwrap() == model);
}

#[test]
fn any_list_agrees_with_a_model() {
    let rounds = setting(ROUNDS, 300);
    if let Ok(key) = env::var(KEY) {
        let remote = Remote::open(&serde_json::from_str::<Vec<u8>>(&key).unwrap()).unwrap();
        play(&mut initial(), rounds, Some(&remote));
    } else {
        each(Route::HOST_ZERO_COPY, |&route| {
            check_against_model(route, rounds);
        });
    }
}

fn both_kinds(len: usize) -> [Export; 2] {
    let rights = Rights::ReadWrite;
    [
        Export::new(vec![0; len], rights),
        Export::allocate(len, rights),
    ]
    .map(Result::unwrap)
}

#[test]
fn bounds_are_the_exports_own_and_not_its_pages() {
    for (len, export) in [0, 100]
        .into_iter()
        .flat_map(|len| both_kinds(len).map(|e| (len, e)))
    {
        let remote = Remote::open(&export.key()).unwrap();
        assert_eq!((export.len(), remote.len()), (len, len));
        assert_eq!(remote.gather(&[0..0, len..len], &mut []), Ok(()));
        let backwards = Range { start: 9, end: 8 };
        for bad in [len..len + 1, len + 1..len + 1, backwards] {
            assert_eq!(
                remote.scatter(&[0..len, bad], &vec![1; len + 1]),
                Err(Error::OutOfRange)
            );
        }
        assert_eq!(export.write(len, &[1]), Err(Error::OutOfRange));
        assert_eq!(export.read(usize::MAX, &mut [0; 2]), Err(Error::OutOfRange));
        assert_eq!(export.into_vec().unwrap(), vec![0; len]);
        assert_eq!(remote.gather(&[], &mut []), Err(Error::StaleKey));
    }
}

#[test]
fn a_forgotten_export_keeps_its_bytes_and_threads_share_a_key() {
    for export in both_kinds(64) {
        let remote = &Remote::open(&export.key()).unwrap();
        std::mem::forget(export);
        let neighbour = vec![7u8; 64];
        std::thread::scope(|scope| {
            for at in 0..4 {
                scope.spawn(move || remote.scatter(&[at..at + 1, 60..60], &[at as u8]).unwrap());
            }
        });
        let mut found = [9; 4];
        remote.gather(&[2..4, 0..2], &mut found).unwrap();
        assert_eq!((found, neighbour), ([2, 3, 0, 1], vec![7; 64]));
    }
}
