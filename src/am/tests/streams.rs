//! What is done for speed in streams and long messages, and that it loses nothing.

use super::*;
use crate::cpu::tuning::STREAM_PREFETCH_BYTES;

/// Senders that take a fastbox each, in this order, for as long as there are any.
fn taking_fastboxes<const N: usize>(checker: &Checker, indexes: [u8; N]) -> [Talker; N] {
    indexes.map(|index| {
        let mut talker = checker.talker(index);
        talker.take_a_fastbox(checker);
        talker
    })
}

/// Sends `count` messages of `len` bytes with no reply between them. Returns how many fitted.
fn burst(talker: &mut Talker, count: usize, len: usize, random: &mut fastrand::Rng) -> usize {
    talker.traffic.receive();
    (0..count)
        .filter(|_| talker.try_send(len, len, random.u64(..)))
        .count()
}

#[test]
fn a_stream_prewrites_only_what_has_been_read() {
    let mut random = fastrand::Rng::with_seed(11);
    for slots in [2, 8, 16, 1024] {
        let checker = Checker::new(Geometry { slots, ..USUAL }, u64::MAX - 100);
        let mut talkers = taking_fastboxes(&checker, [0, 1, 3, 5]);
        for _ in 0..300 {
            let longest = [56, MAX_INLINE, STREAM_PREFETCH_BYTES + 20][random.usize(..3)];
            let len = random.usize(8..=longest);
            burst(
                &mut talkers[random.usize(..4)],
                random.usize(..400),
                len,
                &mut random,
            );
            checker.poll();
        }
        while !talkers.iter().all(|talker| checker.has_all_of(talker)) {
            assert!(checker.drain_once() > 0);
        }
    }
}

#[test]
fn only_long_messages_to_a_distant_receiver_go_past_the_caches() {
    let mut random = fastrand::Rng::with_seed(12);
    // Of these senders, some have a ring, some only a fastbox, and some neither.
    let checker = Checker::new(
        Geometry {
            fastboxes: RINGS + 2,
            ..USUAL
        },
        0,
    );
    let mut talkers = taking_fastboxes(&checker, [0, 1, 2, 3, 4, 5, 6]);
    for (len, expected) in [(900, 0), (2000, 8), (4000, 10), (MAX_MESSAGE, 10)] {
        let non_temporal = talkers.each_mut().map(|talker| {
            assert_eq!(burst(talker, 10, len, &mut random), 10);
            checker.drain();
            assert!(checker.has_all_of(talker));
            std::mem::take(&mut talker.non_temporal)
        });
        assert_eq!(
            non_temporal,
            [0, expected, 0, expected, 0, expected, 0],
            "{len} bytes"
        );
    }
}

#[test]
fn a_stream_that_fills_its_ring_prewrites_no_unread_payload() {
    let mut random = fastrand::Rng::with_seed(13);
    let checker = Checker::new(
        Geometry {
            slots: 4096,
            ..USUAL
        },
        0,
    );
    let mut talker = checker.talker(1);
    talker.take_a_fastbox(&checker);
    for _ in 0..100 {
        let len = random.usize(MAX_INLINE + 1..900);
        while talker.try_send(len, len, random.u64(..)) {}
        assert!(talker.sender.has_slot_at_hand(), "the ring is what is full");
        assert!(checker.poll() > 0);
    }
    checker.drain();
    assert!(checker.has_all_of(&talker));
}

#[test]
fn a_poll_ends_with_the_last_fragment_of_a_message() {
    for (fragments, last) in (3..6).flat_map(|fragments| [(fragments, 8), (fragments, 500)]) {
        let checker = Checker::new(USUAL, 0);
        let mut talker = checker.talker(0);
        talker.take_a_fastbox(&checker);
        for _ in 0..2 {
            (1..fragments).for_each(|_| assert!(talker.try_send(MAX_MESSAGE, MAX_MESSAGE, 0)));
            assert!(talker.try_send(last, last, 0));
        }
        assert_eq!([checker.poll(), checker.poll()], [fragments; 2]);
    }
}

#[test]
fn a_poll_takes_one_stream_and_no_sender_starves() {
    let mut random = fastrand::Rng::with_seed(14);
    let checker = Checker::new(USUAL, 0);
    let mut talkers: [_; 12] = taking_fastboxes(&checker, std::array::from_fn(|index| index as u8));
    checker.receiver.beat();
    checker.receiver.beat();
    let (streams, quiet) = talkers.split_at_mut(3);
    for late in quiet {
        assert!(late.try_send(8, 8, 0));
        let before = checker.received.borrow().clone();
        for _ in 0..18 {
            for talker in &mut *streams {
                burst(talker, USUAL.slots, 8, &mut random);
            }
            assert!((1..=65).contains(&checker.poll()));
        }
        assert!(checker.has_all_of(late));
        for (now, before) in checker.received.borrow().iter().zip(before).take(3) {
            assert!(now - before >= 2 * 64, "a stream got {}", now - before);
        }
    }
}

#[test]
fn only_a_fastbox_or_a_stream_goes_round_the_cells() {
    let geometry = Geometry {
        fastboxes: RINGS + 1,
        ..USUAL
    };
    let checker = Checker::new(geometry, 0);
    let mut talkers = taking_fastboxes(&checker, [0, 2, 4, 6, 8]);
    let [.., with_fastbox, without] = &mut talkers;
    let places = |talker: &mut Talker, len: usize, has_replies: bool| {
        let places = RefCell::new(std::collections::HashSet::new());
        for _ in 0..200 {
            has_replies.then(|| talker.traffic.receive());
            assert!(talker.try_send(len, len, 0));
            while !checker.has_all_of(talker) {
                checker.receiver.poll(&|message| {
                    places.borrow_mut().insert(message.payload.address());
                    checker.check(message);
                });
            }
        }
        places.into_inner().len()
    };
    assert_eq!(
        [200, 2000].map(|len| places(with_fastbox, len, true)),
        [96, 32]
    );
    assert_eq!([200, 2000].map(|len| places(without, len, true)), [128, 1]);
    assert_eq!(places(without, 2000, false), 32);
}

/// One message from each.
fn crowd_in(checker: &Checker, others: &mut [Talker]) {
    for other in others {
        assert!(other.try_send(8, 8, 0));
        checker.drain();
    }
}

#[test]
fn a_sender_that_is_mostly_alone_gets_a_fastbox_whatever_its_period() {
    for period in [36, 48, 72, 144] {
        let checker = Checker::new(USUAL, 0);
        let mut others = Vec::from_iter((1..=200).map(|index| checker.talker(index)));
        let mut talker = checker.talker(0);
        for sent in 0..1200 {
            if talker.sender.has_fastbox() {
                break;
            }
            assert!(talker.try_send(8, 8, 0));
            checker.drain();
            if sent % period == 0 {
                crowd_in(&checker, &mut others);
            }
        }
        assert!(talker.sender.has_fastbox(), "{period}");
    }
}

#[test]
fn a_last_message_fits_once_the_receivers_memory_has_been_let_go() {
    let checker = Checker::new(USUAL, 1 << 20);
    let (mut talker, mapping) = (checker.talker(0), checker.block.mapping());
    assert!(talker.try_send(8, 8, 0));
    talker.sender.forget_last();
    mapping.discard_range(0..mapping.len());
    assert!(!talker.sender.is_open() && !talker.sender.is_unheard());
    assert!(talker.try_send(8, 8, 0) && talker.sender.is_unheard());
}

#[test]
fn a_second_lease_comes_as_soon_as_the_first() {
    let checker = Checker::new(USUAL, 0);
    let [mut talker] = taking_fastboxes(&checker, [0]);
    crowd_in(
        &checker,
        &mut Vec::from_iter((1..=200).map(|index| checker.talker(index))),
    );
    talker.sender.give_back_fastbox();
    talker.take_a_fastbox(&checker);
    assert!(talker.sender.has_fastbox());
}

#[test]
fn a_stream_through_the_fifo_is_trusted_until_soon_after_a_reply() {
    let geometry = Geometry {
        fastboxes: 0,
        ..USUAL
    };
    let checker = Checker::new(geometry, 0);
    let mut talker = checker.talker(0);
    let mut trusted_of = |count, has_replies: bool| {
        let is_trusted = |_: &u32| {
            has_replies.then(|| talker.traffic.receive());
            assert!(talker.try_send(8, 8, 0));
            checker.drain();
            talker.sender.trusts_stream()
        };
        (0..count).filter(is_trusted).count()
    };
    assert!(trusted_of(1000, false) > 900);
    assert!(trusted_of(1000, true) < 16);
}

#[test]
fn a_poll_of_the_fifo_ends_with_a_long_message() {
    let mut random = fastrand::Rng::with_seed(16);
    let checker = Checker::new(
        Geometry {
            fastboxes: 0,
            ..USUAL
        },
        0,
    );
    let mut talker = checker.talker(0);
    let mut polls_for = |len| {
        assert_eq!(burst(&mut talker, 20, len, &mut random), 20);
        std::iter::repeat_with(|| checker.poll())
            .take_while(|&count| count > 0)
            .count()
    };
    assert_eq!(
        [8, 8, 2000, 4000, MAX_MESSAGE].map(&mut polls_for),
        [3, 1, 1, 20, 1]
    );
}

#[test]
fn a_crowds_conversation_prewrites_no_unread_payload() {
    let mut random = fastrand::Rng::with_seed(17);
    let checker = Checker::new(USUAL, 0);
    let mut talker = checker.talker_writing(0, &Writing::BY_STRINGS);
    talker.traffic.note_peers(127);
    talker.take_a_fastbox(&checker);
    assert_eq!(talker.sender.longest(), (32 << 10) + 64);
    for _ in 0..200 {
        let len = random.usize(2500..=4096);
        while burst(&mut talker, 1, len, &mut random) == 1 {}
        assert!(checker.poll() > 0);
    }
    checker.drain();
    assert!(checker.has_all_of(&talker));
}

#[test]
fn one_senders_fragments_do_not_slow_the_next() {
    let mut random = fastrand::Rng::with_seed(15);
    let checker = Checker::new(USUAL, 0);
    let [mut long, mut short] = taking_fastboxes(&checker, [0, 2]);
    assert_eq!(burst(&mut long, 3, MAX_MESSAGE, &mut random), 3);
    checker.drain();
    assert_eq!(burst(&mut short, 20, 8, &mut random), 20);
    assert_eq!(checker.drain_once(), 20);
}

#[test]
fn a_short_payload_leaves_the_large_cell_while_a_small_one_is_free() {
    let geometry = Geometry {
        fastboxes: RINGS + 1,
        large_cells: 1,
        ..USUAL
    };
    for turn in 0..3 {
        let checker = Checker::new(geometry, 0);
        let mut talkers = taking_fastboxes(&checker, [0, 2, 4, 6, 8]);
        let [.., with_fastbox, without] = &mut talkers;
        for _ in 0..turn {
            assert!(with_fastbox.try_send(200, 200, 0));
            checker.drain();
        }
        assert!((0..3).all(|_| with_fastbox.try_send(200, 200, 0)));
        assert!(without.sender.has_room(), "after {turn}");
    }
}

#[test]
fn only_short_messages_keep_to_the_start_of_a_ring() {
    let furthest = |lens: [usize; 2]| {
        let checker = Checker::new(USUAL, 0);
        let mut talker = checker.talker_writing(0, &Writing::BY_STRINGS);
        talker.take_a_fastbox(&checker);
        let addresses = RefCell::new(Vec::new());
        for _ in 0..200 {
            talker.traffic.receive();
            assert!(lens.iter().all(|&len| talker.try_send(len, len, 0)));
            while !checker.has_all_of(&talker) {
                checker.receiver.poll(&|message| {
                    addresses.borrow_mut().push(message.payload.address());
                    checker.check(message);
                });
            }
        }
        let addresses = addresses.into_inner();
        addresses.iter().max().unwrap() - addresses.iter().min().unwrap()
    };
    assert!(furthest([1000, 200]) < 128 << 10);
    assert!(furthest([8192, 200]) > 1 << 20);
}
