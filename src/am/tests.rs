//! Seeded runs of the mailbox, with every message checked for order and content.

mod streams;

use std::cell::RefCell;

use super::layout::{MAX_INLINE, WIDE_LANES};
use super::pace::TrafficPattern;
use super::*;
use crate::Error;
use crate::cpu::copy::copy;
use crate::peer::owner::OwnerId;
use crate::shm::arena::Arena;
use crate::span::Span;

const SMALLEST: Geometry = Geometry {
    lanes: 2,
    slots: 2,
    large_cells: 1,
};
const USUAL: Geometry = Geometry {
    lanes: 32,
    slots: 128,
    large_cells: 32,
};

/// A receiver that checks that message `n` of sender `s` is `content(s, n, its length)`.
struct Checker {
    arena: Arena,
    geometry: Geometry,
    receiver: Receiver,
    received: RefCell<Vec<u64>>,
}

/// A sender, and how many messages it has sent.
struct Talker {
    sender: Sender,
    pace: TrafficPattern,
    index: u8,
    sent: u64,
    past_caches: u64,
}

fn content(sender: u8, number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number << 8 | u64::from(sender)).fill(&mut bytes);
    bytes
}

fn witness(index: u8) -> OwnerId {
    OwnerId(100 + u64::from(index))
}

impl Checker {
    fn new(geometry: Geometry, start: u64) -> Self {
        let arena = Arena::new().unwrap();
        let receiver = Receiver::new(
            arena.allocate(geometry.bytes()).unwrap().1.into(),
            geometry,
            0,
            start,
        );
        Self {
            arena,
            geometry,
            receiver,
            received: RefCell::new(vec![0; 256]),
        }
    }

    /// Those with an odd index take the receiver to be distant.
    fn talker(&self, index: u8) -> Talker {
        let mapping = self.arena.store.map(0, self.geometry.bytes()).unwrap();
        Talker {
            sender: Sender::new(mapping.into(), witness(index), Some(index % 2 == 1)).unwrap(),
            pace: TrafficPattern::default(),
            index,
            sent: 0,
            past_caches: 0,
        }
    }

    fn check(&self, Message { label, payload }: Message) {
        let mut bytes = vec![0; payload.len()];
        copy(Span::of_mut(&mut bytes), payload).unwrap();
        let number = &mut self.received.borrow_mut()[usize::from(label)];
        assert!(
            bytes == content(label, *number, bytes.len()),
            "message {number} of sender {label}"
        );
        *number += 1;
    }

    fn poll(&self) -> usize {
        self.receiver.poll(&|message| self.check(message))
    }

    /// The short way, as far as it leads.
    fn glance(&self) -> usize {
        if self.receiver.looks_idle() {
            return 0;
        }
        let count = self.receiver.poll_watched(|message| self.check(message));
        count.unwrap_or_else(|| self.poll())
    }

    fn drain(&self) {
        while self.drain_once() > 0 {}
    }

    /// Polls until something is found, or every lane has had its turn.
    fn drain_once(&self) -> usize {
        let mut counts = (0..=self.geometry.lanes).map(|_| self.poll());
        counts.find(|&count| count > 0).unwrap_or(0)
    }

    fn has_all_of(&self, talker: &Talker) -> bool {
        self.received.borrow()[usize::from(talker.index)] == talker.sent
    }
}

impl Talker {
    fn try_send(&mut self, len: usize, capacity: usize, origin: u64) -> bool {
        let mut bytes = content(self.index, self.sent, len);
        let (head, rest) = bytes.split_at_mut((origin >> 8) as usize % (len + 1));
        let parts = Parts([head, rest].into_iter().map(Span::of_mut));
        let draft = SendParams {
            label: self.index,
            capacity,
            origin,
        };
        let Ok(sent) = self.sender.send(&self.pace, draft, parts) else {
            return false;
        };
        self.sent += 1;
        self.past_caches += u64::from(sent.unwrap().past_caches);
        true
    }

    fn try_send_any(&mut self, random: &mut fastrand::Rng) -> bool {
        let longest = [MAX_INLINE + 8, 700, MAX_MESSAGE][random.usize(..3)];
        let len = random.usize(8..=longest);
        self.try_send(
            len,
            if random.bool() { len } else { MAX_MESSAGE },
            random.u64(..),
        )
    }

    fn take_a_lane(&mut self, checker: &Checker) {
        for _ in 0..16 {
            assert!(self.try_send(8, 8, 0));
            checker.drain();
        }
    }
}

#[test]
fn nothing_is_lost_or_reordered_as_counters_and_rings_wrap() {
    let starts = [0, 1 << 16, 1 << 31, 1 << 32, 1 << 63].map(|edge: u64| edge.wrapping_sub(5));
    for (seed, start) in (0..).zip(starts) {
        for geometry in [
            SMALLEST,
            Geometry {
                lanes: 0,
                ..SMALLEST
            },
            Geometry {
                lanes: WIDE_LANES + 2,
                slots: 16,
                large_cells: 2,
            },
            USUAL,
        ] {
            let mut random = fastrand::Rng::with_seed(seed);
            let checker = Checker::new(geometry, start);
            let mut talkers: Vec<_> = (0..8).map(|index| checker.talker(index)).collect();
            for _ in 0..4000 {
                let talker = &mut talkers[random.usize(..8)];
                match random.usize(..20) {
                    0..=2 => _ = checker.poll(),
                    3 => _ = talker.sender.review(),
                    4 | 6 => (0..random.usize(..40)).for_each(|_| _ = talker.sender.prepare()),
                    7 => _ = talker.pace.receive(),
                    8 => _ = checker.receiver.focus(),
                    9 => _ = checker.glance(),
                    5 => _ = checker.receiver.cool(),
                    _ => {
                        let had_room = talker.sender.has_room();
                        assert!(
                            talker.try_send_any(&mut random) || !had_room,
                            "room was promised"
                        );
                    }
                }
            }
            talkers
                .iter()
                .for_each(|talker| talker.sender.return_lane());
            checker.drain();
            assert!(
                talkers
                    .iter()
                    .all(|talker| talker.sent > 50 && checker.has_all_of(talker)),
                "{geometry:?} from {start}"
            );
        }
    }
}

#[test]
fn rings_of_each_length_are_lapped_while_nearly_full() {
    let checker = Checker::new(
        Geometry {
            slots: 1024,
            ..USUAL
        },
        0,
    );
    let mut random = fastrand::Rng::with_seed(9);
    for mut talker in (0..WIDE_LANES as u8).map(|index| checker.talker(index)) {
        talker.take_a_lane(&checker);
        while talker.sent < 3000 {
            while talker.try_send_any(&mut random) {}
            (0..random.usize(..400)).for_each(|_| _ = talker.sender.prepare());
            checker.drain_once();
        }
        while !checker.has_all_of(&talker) {
            assert!(checker.drain_once() > 0);
        }
    }
}

#[test]
fn many_threads_get_through_the_smallest_mailbox() {
    const MESSAGES: u64 = 500;
    let checker = Checker::new(SMALLEST, u64::from(u32::MAX) - 9);
    std::thread::scope(|scope| {
        for mut talker in (0..6).map(|index| checker.talker(index)) {
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(talker.index.into());
                while talker.sent < MESSAGES {
                    if !talker.try_send_any(&mut random) {
                        talker.sender.review();
                        std::thread::sleep(std::time::Duration::from_micros(20));
                    }
                }
                talker.sender.return_lane();
            });
        }
        while checker.received.borrow()[..6] != [MESSAGES; 6] {
            if checker.poll() == 0 {
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        }
    });
}

#[test]
fn a_sender_that_stops_in_a_message_holds_up_nobody() {
    let checker = Checker::new(
        Geometry {
            large_cells: 2,
            ..SMALLEST
        },
        0,
    );
    let (stopped, mut other) = (checker.talker(0), checker.talker(1));
    let draft = SendParams {
        label: 0,
        capacity: MAX_MESSAGE,
        origin: 0,
    };
    let meanwhile = |_: Span| {
        for _ in 0..40 {
            assert!(other.try_send(100, MAX_MESSAGE, 0));
            checker.drain();
            assert!(checker.has_all_of(&other));
        }
        Err(Error::Fault)
    };
    assert!(matches!(
        stopped.sender.send(&stopped.pace, draft, meanwhile),
        Ok(Err(Error::Fault))
    ));
    assert_eq!(checker.poll(), 0, "a message that failed is not sent");
}

#[test]
fn what_the_dead_hold_is_taken_back_after_what_they_sent() {
    let checker = Checker::new(
        Geometry {
            lanes: 1,
            ..SMALLEST
        },
        0,
    );
    let [mut in_lane, in_cell, mut survivor] = [0, 1, 2].map(|index| checker.talker(index));
    in_lane.take_a_lane(&checker);
    assert!(in_lane.try_send(1000, 1000, 0));
    let dies = || {
        in_cell.sender.send(
            &in_cell.pace,
            SendParams {
                label: 1,
                capacity: MAX_MESSAGE,
                origin: 0,
            },
            |_: Span| std::panic::resume_unwind(Box::new(())),
        )
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(dies)).is_err());
    assert!(!survivor.sender.has_room());

    checker
        .receiver
        .take_back(&[witness(0).0, witness(1).0], &|message| {
            checker.check(message)
        });
    assert!(checker.has_all_of(&in_lane) && survivor.sender.has_room());
    survivor.take_a_lane(&checker);
    assert!(survivor.sender.has_slot_at_hand() && checker.has_all_of(&survivor));
}

#[test]
fn an_idle_sender_gives_up_a_lane_that_another_needs() {
    let checker = Checker::new(
        Geometry {
            lanes: 1,
            ..SMALLEST
        },
        0,
    );
    let [mut first, mut second] = [0, 1].map(|index| checker.talker(index));
    first.take_a_lane(&checker);
    second.take_a_lane(&checker);
    assert!(first.sender.has_slot_at_hand() && !second.sender.has_slot_at_hand());
    first.sender.review();
    assert!(!first.sender.review());
    checker.drain();
    second.take_a_lane(&checker);
    assert!(second.sender.has_slot_at_hand());
}

#[test]
fn a_glance_sees_cells_and_the_watched_lane() {
    let checker = Checker::new(USUAL, 0);
    let [mut in_lane, mut in_cell] = [0, 1].map(|index| checker.talker(index));
    in_lane.take_a_lane(&checker);
    for talker in [&mut in_lane, &mut in_cell] {
        assert!(checker.receiver.focus() > 0 && checker.receiver.looks_idle());
        assert!(talker.try_send(8, 8, 0) && !checker.receiver.looks_idle());
        checker.drain();
    }
}

#[test]
fn a_glance_does_not_pass_the_cell_that_opens_a_lane() {
    let checker = Checker::new(Geometry { lanes: 1, ..USUAL }, 0);
    let [mut first, mut second] = [0, 1].map(|index| checker.talker(index));
    first.take_a_lane(&checker);
    checker.receiver.focus();
    first.sender.return_lane();
    checker.drain();
    (0..20).for_each(|_| assert!(second.try_send(8, 8, 0)));
    assert_eq!(checker.receiver.poll_watched(|_| panic!("too soon")), None);
    checker.drain();
    assert!(checker.has_all_of(&second));
}

#[test]
fn preparing_a_ring_spares_what_is_unread_and_keeps_room() {
    let mut random = fastrand::Rng::with_seed(7);
    let checker = Checker::new(USUAL, 0);
    let mut talker = checker.talker(0);
    talker.take_a_lane(&checker);
    let (mut pieces, mut blocked) = (0, 0);
    for _ in 0..150 {
        talker.pace.receive();
        let len = random.usize(MAX_INLINE + 1..=MAX_MESSAGE);
        for _ in 0..random.usize(1..150) {
            talker.try_send(len, len, random.u64(..));
        }
        let last = std::iter::repeat_with(|| talker.sender.prepare())
            .inspect(|_| pieces += 1)
            .find(|step| *step != Preparation::GoesOn);
        blocked += usize::from(last == Some(Preparation::Blocked));
        if random.bool() {
            checker.drain();
            assert!(checker.has_all_of(&talker) && talker.sender.has_room());
        }
    }
    assert!(pieces > 1000 && blocked > 10, "{pieces}, {blocked}");
}

#[test]
fn a_peer_that_streams_to_us_is_no_crowd() {
    let checker = Checker::new(USUAL, 0);
    let mut talker = checker.talker(0);
    for _ in 0..16 {
        (0..64).for_each(|_| _ = talker.pace.receive());
        assert!(talker.try_send(8, 8, 0));
    }
    assert!(talker.sender.has_slot_at_hand());
}
