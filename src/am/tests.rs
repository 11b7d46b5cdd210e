//! Seeded runs of the mailbox, with every message checked for order and content.

mod streams;

use std::cell::RefCell;

use super::format::{MAX_MESSAGE, Mailbox, RINGS};
use super::policy::traffic::TrafficPattern;
use super::*;
use crate::cpu::copy::copy;
use crate::cpu::tuning::Writing;
use crate::os::host::HUGE_PAGE_BYTES;
use crate::peer::owner::OwnerId;
use crate::shm::arena::{Arena, Block};
use crate::span::{Span, SpanMut};

const SMALLEST: Geometry = Geometry {
    fastboxes: 2,
    slots: 2,
    large_cells: 1,
};
const USUAL: Geometry = Geometry {
    fastboxes: 32,
    slots: 128,
    large_cells: 32,
};

/// A receiver that checks that message `n` of sender `s` is `content(s, n, its length)`.
struct Checker {
    block: Block,
    geometry: Geometry,
    receiver: Receiver,
    received: RefCell<Vec<u64>>,
}

/// A sender, and how many messages it has sent.
struct Talker {
    sender: Sender,
    traffic: TrafficPattern,
    index: u8,
    sent: u64,
    non_temporal: u64,
}

fn content(sender: u8, number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number << 8 | u64::from(sender)).fill(&mut bytes);
    bytes
}

fn owner(index: u8) -> OwnerId {
    OwnerId(100 + u64::from(index))
}

impl Checker {
    fn new(geometry: Geometry, start: u64) -> Self {
        let block = Arena::new().unwrap().allocate(geometry.bytes()).unwrap();
        let receiver = Receiver::new(block.mapping(), geometry, (0, 1), 1 << 20, start);
        Self {
            block,
            geometry,
            receiver,
            received: RefCell::new(vec![0; 256]),
        }
    }

    /// Those with an odd index take the receiver to be distant.
    fn talker(&self, index: u8) -> Talker {
        self.talker_writing(index, &Writing::BY_VECTORS)
    }

    fn talker_writing(&self, index: u8, writing: &'static Writing) -> Talker {
        let connect = Connect {
            serial: 1,
            us: owner(index),
            own_token: 0,
            distant: Some(index % 2 == 1),
            writing,
        };
        Talker {
            sender: Sender::new(self.block.mapping(), connect).unwrap(),
            traffic: TrafficPattern::default(),
            index,
            sent: 0,
            non_temporal: 0,
        }
    }

    fn check(&self, Message { am_id, payload }: Message) {
        let mut bytes = vec![0; payload.len()];
        copy(SpanMut::of(&mut bytes), payload);
        let number = &mut self.received.borrow_mut()[usize::from(am_id)];
        assert!(
            bytes == content(am_id, *number, bytes.len()),
            "message {number} of sender {am_id}"
        );
        *number += 1;
    }

    fn poll(&self) -> usize {
        self.receiver.poll(&|message| self.check(message))
    }

    /// The short way, as far as it leads.
    fn quick_poll(&self) -> usize {
        if self.receiver.looks_idle() {
            return 0;
        }
        self.receiver.poll_watched(|message| self.check(message))
    }

    fn drain(&self) {
        while self.drain_once() > 0 {}
    }

    /// Polls until something is found, or every fastbox has had its turn.
    fn drain_once(&self) -> usize {
        let mut counts = (0..=self.geometry.fastboxes).map(|_| self.poll());
        counts.find(|&count| count > 0).unwrap_or(0)
    }

    fn has_all_of(&self, talker: &Talker) -> bool {
        self.received.borrow()[usize::from(talker.index)] == talker.sent
    }
}

impl Talker {
    fn try_send(&mut self, len: usize, capacity: usize, origin: u64) -> bool {
        let bytes = content(self.index, self.sent, len);
        let (head, rest) = bytes.split_at((origin >> 8) as usize % (len + 1));
        let parts = || Parts([head, rest].into_iter().map(Span::of));
        let params = SendParams {
            am_id: self.index,
            capacity,
            origin,
        };
        // The short ways, as a tagged message tries them.
        let (sender, traffic) = (&self.sender, &self.traffic);
        let at_once = match capacity <= MAX_INLINE && !sender.has_fastbox() && origin & 1 == 0 {
            true if sender.trusts_stream() => {
                sender.send_in_fifo_slot::<true>(traffic, params, parts())
            }
            true => sender.send_in_fifo_slot::<false>(traffic, params, parts()),
            false => None,
        };
        let Some(sent) = at_once.or_else(|| sender.send(traffic, params, parts()).ok()) else {
            return false;
        };
        self.sent += 1;
        self.non_temporal += u64::from(sent.non_temporal);
        true
    }

    fn try_send_any(&mut self, random: &mut fastrand::Rng) -> bool {
        let most = self.sender.longest();
        let longest = [MAX_INLINE + 8, 700, MAX_MESSAGE, most][random.usize(..4)];
        let len = random.usize(8..=longest);
        self.try_send(len, if random.bool() { len } else { most }, random.u64(..))
    }

    fn take_a_fastbox(&mut self, checker: &Checker) {
        for _ in 0..16 {
            assert!(self.try_send(8, 8, 0));
            checker.drain();
        }
    }
}

#[test]
fn nothing_is_lost_or_reordered_as_counters_and_rings_wrap() {
    let starts = [0, 1 << 14, 1 << 31, 1 << 32, 1 << 63].map(|edge: u64| edge.wrapping_sub(5));
    for (seed, start) in (0..).zip(starts) {
        for geometry in [
            SMALLEST,
            Geometry {
                fastboxes: 0,
                ..SMALLEST
            },
            Geometry {
                fastboxes: RINGS + 2,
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
                    3 => talker.sender.review(),
                    4 | 6 => (0..random.usize(..40)).for_each(|_| _ = talker.sender.prepare()),
                    7 => _ = talker.traffic.receive(),
                    8 => _ = checker.receiver.focus(),
                    9 => _ = checker.quick_poll(),
                    5 => _ = checker.receiver.beat(),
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
                .for_each(|talker| talker.sender.give_back_fastbox());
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
    for mut talker in (0..RINGS as u8).map(|index| checker.talker(index)) {
        talker.take_a_fastbox(&checker);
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
                talker.sender.give_back_fastbox();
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
    for (fastboxes, capacity) in [(0, 100), (0, MAX_MESSAGE), (2, MAX_MESSAGE)] {
        let geometry = Geometry {
            fastboxes,
            large_cells: 2,
            ..SMALLEST
        };
        let checker = Checker::new(geometry, 0);
        let (mut stopped, mut other) = (checker.talker(0), checker.talker(1));
        let params = SendParams {
            am_id: 0,
            capacity,
            origin: 0,
        };
        // So many laps that the stopped message's number comes round again.
        let mut talk = |count| {
            for _ in 0..count {
                assert!(other.try_send(100, capacity, 0));
                assert!(!checker.receiver.arm());
                checker.drain();
                assert!(checker.has_all_of(&other) && checker.receiver.arm());
            }
        };
        let meanwhile = |buffer: SpanMut| {
            talk(if capacity == 100 { 70_000 } else { 40 });
            copy(buffer.part(0, 100), Span::of(&content(0, 0, 100)));
            100
        };
        assert!(
            stopped
                .sender
                .send(&stopped.traffic, params, meanwhile)
                .is_ok()
        );
        stopped.sent += 1;
        assert!(stopped.try_send(8, 8, 0));
        talk(100);
        assert!(checker.has_all_of(&stopped) && checker.receiver.focus() > 0);
    }
}

#[test]
fn a_congested_receiver_says_so_and_redeems_each_ticket_alone() {
    let checker = Checker::new(USUAL, 0);
    let (sender, backlog) = (checker.talker(0).sender, &checker.receiver.backlog);
    backlog.keep(1 << 20);
    assert!(!sender.is_congested());
    backlog.keep(1);
    assert!(sender.is_congested());
    let [first, second] = [(); 2].map(|()| sender.take_ticket(0).unwrap());
    backlog.redeem(first.number);
    let third = sender.take_ticket(0).unwrap();
    assert_eq!(third.number, first.number);
    assert_eq!(
        [first, second, third].map(|it| it.is_redeemed()),
        [true, false, false]
    );
    backlog.let_go(1 << 20);
    assert!(!sender.is_congested());
}

#[test]
fn what_the_dead_hold_is_taken_back_after_what_they_sent() {
    let checker = Checker::new(
        Geometry {
            fastboxes: 1,
            ..SMALLEST
        },
        0,
    );
    let [mut in_fastbox, in_cell, mut survivor] = [0, 1, 2].map(|index| checker.talker(index));
    in_fastbox.take_a_fastbox(&checker);
    assert!(in_fastbox.try_send(1000, 1000, 0));
    let dies = || {
        in_cell.sender.send(
            &in_cell.traffic,
            SendParams {
                am_id: 1,
                capacity: MAX_MESSAGE,
                origin: 0,
            },
            |_: SpanMut| std::panic::resume_unwind(Box::new(())),
        )
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(dies)).is_err());
    assert!(!survivor.sender.has_room());

    checker
        .receiver
        .take_back(&[owner(0).0, owner(1).0], &|message| checker.check(message));
    assert!(checker.has_all_of(&in_fastbox) && survivor.sender.has_room());
    survivor.take_a_fastbox(&checker);
    assert!(survivor.sender.has_slot_at_hand() && checker.has_all_of(&survivor));
}

#[test]
fn an_idle_sender_gives_up_a_fastbox_that_another_needs() {
    let checker = Checker::new(
        Geometry {
            fastboxes: 1,
            ..SMALLEST
        },
        0,
    );
    let [mut first, mut second] = [0, 1].map(|index| checker.talker(index));
    first.take_a_fastbox(&checker);
    second.take_a_fastbox(&checker);
    assert!(first.sender.has_slot_at_hand() && !second.sender.has_slot_at_hand());
    first.sender.review();
    first.sender.review();
    assert!(!first.sender.has_slot_at_hand());
    checker.drain();
    second.take_a_fastbox(&checker);
    assert!(second.sender.has_slot_at_hand());
}

#[test]
fn a_quick_poll_sees_the_fifo_and_the_watched_fastbox() {
    let checker = Checker::new(USUAL, 0);
    let [mut in_fastbox, mut in_cell] = [0, 1].map(|index| checker.talker(index));
    in_fastbox.take_a_fastbox(&checker);
    for talker in [&mut in_fastbox, &mut in_cell] {
        assert!(checker.receiver.focus() > 0 && checker.receiver.looks_idle());
        assert!(talker.try_send(8, 8, 0) && !checker.receiver.looks_idle());
        checker.drain();
    }
}

#[test]
fn a_quick_poll_sees_each_of_several_busy_fastboxes_even_once_they_have_aged() {
    let checker = Checker::new(USUAL, 0);
    let mut talkers = [0, 1].map(|index| checker.talker(index));
    (talkers.iter_mut()).for_each(|talker| talker.take_a_fastbox(&checker));
    for talker in &mut talkers {
        assert!(talker.try_send(8, 8, 0));
    }
    checker.drain();
    assert!(checker.receiver.focus() > 100 && checker.receiver.scans_several());
    for talker in &mut talkers {
        (0..2).for_each(|_| _ = checker.receiver.beat());
        assert!(checker.receiver.looks_idle());
        assert!(talker.try_send(8, 8, 0) && !checker.receiver.looks_idle());
        checker.drain();
    }
}

#[test]
fn a_quick_poll_does_not_pass_the_message_that_opens_a_fastbox() {
    let checker = Checker::new(
        Geometry {
            fastboxes: 1,
            ..USUAL
        },
        0,
    );
    let [mut first, mut second] = [0, 1].map(|index| checker.talker(index));
    first.take_a_fastbox(&checker);
    checker.receiver.focus();
    first.sender.give_back_fastbox();
    checker.drain();
    (0..20).for_each(|_| assert!(second.try_send(8, 8, 0)));
    assert!(checker.quick_poll() > 0);
    checker.drain();
    assert!(checker.has_all_of(&second));
}

#[test]
fn preparing_a_ring_spares_what_is_unread_and_keeps_room() {
    let mut random = fastrand::Rng::with_seed(7);
    let checker = Checker::new(USUAL, 0);
    let mut talker = checker.talker(0);
    talker.take_a_fastbox(&checker);
    let (mut pieces, mut blocked) = (0, 0);
    for _ in 0..150 {
        talker.traffic.receive();
        let len = random.usize(MAX_INLINE + 1..=MAX_MESSAGE);
        for _ in 0..random.usize(1..150) {
            talker.try_send(len, len, random.u64(..));
        }
        // The first step after a long burst only waits.
        talker.sender.prepare();
        let last = std::iter::repeat_with(|| talker.sender.prepare())
            .inspect(|_| pieces += 1)
            .find(|step| *step != Preparation::GoesOn);
        blocked += usize::from(last == Some(Preparation::Later));
        if random.bool() {
            checker.drain();
            assert!(checker.has_all_of(&talker) && talker.sender.has_room());
        }
    }
    assert!(pieces > 1000 && blocked > 10, "{pieces}, {blocked}");
}

#[test]
fn the_first_ring_can_be_a_huge_page_and_loses_nothing_when_it_becomes_one() {
    let checker = Checker::new(USUAL, 0);
    let (block, huge) = (&checker.block, HUGE_PAGE_BYTES as u64);
    let mailbox = Mailbox::over(block.mapping(), USUAL);
    let within = mailbox.ring(0).address() - block.mapping().span().address();
    assert_eq!(mailbox.ring(0).len(), HUGE_PAGE_BYTES);
    assert_eq!(mailbox.ring(0).address() % huge, 0);
    assert_eq!((block.offset() + within) % huge, 0);

    let mut talker = checker.talker(0);
    talker.take_a_fastbox(&checker);
    for _ in 0..3 {
        while talker.try_send(MAX_MESSAGE, MAX_MESSAGE, 0) {
            talker.sender.prepare();
        }
        checker.drain();
        assert!(checker.has_all_of(&talker));
    }
}

#[test]
fn a_peer_that_streams_to_us_is_no_crowd() {
    let checker = Checker::new(USUAL, 0);
    let mut talker = checker.talker(0);
    for _ in 0..16 {
        (0..64).for_each(|_| _ = talker.traffic.receive());
        assert!(talker.try_send(8, 8, 0));
    }
    assert!(talker.sender.has_slot_at_hand());
}

#[test]
fn a_crowd_gives_back_its_large_cells_only_while_none_is_in_use() {
    let checker = Checker::new(USUAL, 0);
    let mut talker = checker.talker(0);
    let mailbox = Mailbox::open(checker.block.mapping(), 1).unwrap();
    let is_zero_after_lull = || {
        (0..20).for_each(|_| checker.receiver.tick());
        let mut word = [0; 8];
        let cell = mailbox.cell(USUAL.small_cells() + 5);
        copy(SpanMut::of(&mut word), *cell.part(0, 8));
        word == [0; 8]
    };
    let mut send = |count| (0..count).all(|_| talker.try_send(MAX_MESSAGE, MAX_MESSAGE, 0));
    assert!(send(8));
    checker.drain();
    assert!(!is_zero_after_lull());
    checker.receiver.traffic.note_peers(128);
    assert!(send(1) && !is_zero_after_lull());
    checker.drain();
    assert!(is_zero_after_lull() && send(6));
    checker.drain();
    assert!(checker.has_all_of(&talker));
}
