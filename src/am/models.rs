//! loom's models of the mailbox and its wake-up.
//!
//! Payloads are plain memory, which loom does not see. So each cache line has a loom cell beside it, and
//! loom reports any two accesses that the protocol has not ordered. A refused message is tried again until
//! it goes, so a model in which the mailbox stops taking messages fails.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use loom::cell::UnsafeCell;
use loom::thread;

use super::policy::traffic::TrafficPattern;
use super::*;
use crate::cpu::CACHE_LINE;
use crate::peer::owner::OwnerId;
use crate::shm::mapping::Mapping;
use crate::span::{Span, SpanMut};

const SMALL: usize = 8;
const LARGE: usize = 100;

#[derive(Clone)]
struct World {
    mapping: Mapping,
    shadows: Arc<Vec<UnsafeCell<u8>>>,
}

struct Talker {
    world: World,
    sender: Sender,
    traffic: TrafficPattern,
}

// loom runs all of a model's threads in one of the system's.
thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
    static PREWRITES: AtomicUsize = const { AtomicUsize::new(0) };
}

pub(super) fn note_prewrite(space: Span) {
    let world = WORLD.with_borrow(|world| world.clone().unwrap());
    for line in space.firsts(CACHE_LINE) {
        // SAFETY: loom checks the access.
        world.shadow(line).with_mut(|value| unsafe { *value = 0 });
    }
    PREWRITES.with(|count| count.fetch_add(1, Relaxed));
}

fn model(bound: usize, geometry: Geometry, run: impl Fn(World, Receiver) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(bound), 100_000);
    builder.check(move || {
        let lines = geometry.bytes() / CACHE_LINE;
        let world = World {
            mapping: Mapping::for_model(geometry.bytes()),
            shadows: Arc::new((0..lines).map(|_| UnsafeCell::new(0)).collect()),
        };
        WORLD.set(Some(world.clone()));
        let receiver = Receiver::new(&world.mapping, geometry, (0, 1), usize::MAX, u64::MAX);
        run(world, receiver);
    });
}

impl World {
    fn shadow(&self, payload: Span) -> &UnsafeCell<u8> {
        &self.shadows[(payload.address() - self.mapping.span().address()) as usize / CACHE_LINE]
    }

    fn talker(&self, owner: u64) -> Talker {
        let connect = Connect {
            serial: 1,
            us: OwnerId(owner),
            own_token: 0,
            distant: Some(false),
            writing: &crate::cpu::tuning::Writing::BY_VECTORS,
        };
        Talker {
            world: self.clone(),
            sender: Sender::new(&self.mapping, connect).unwrap(),
            traffic: TrafficPattern::default(),
        }
    }

    /// The ids of the messages that one poll finds.
    fn poll(&self, receiver: &Receiver) -> Vec<u8> {
        self.ids(|handle| _ = receiver.poll(&handle))
    }

    /// The same by the short way.
    fn poll_quickly(&self, receiver: &Receiver) -> Vec<u8> {
        receiver.focus();
        self.ids(|handle| _ = receiver.poll_watched(handle))
    }

    fn ids(&self, poll: impl FnOnce(&dyn Fn(Message))) -> Vec<u8> {
        let ids = RefCell::new(Vec::new());
        poll(&|Message { am_id, payload }| {
            // SAFETY: loom checks the access.
            assert_eq!(self.shadow(payload).with(|value| unsafe { *value }), am_id);
            ids.borrow_mut().push(am_id);
        });
        ids.into_inner()
    }

    /// Polls beside the senders. Each then sends what it had no room for, and all must arrive in order.
    fn collect(&self, receiver: &Receiver, len: usize, senders: Vec<(Range<u8>, Sending)>) {
        let mut received = Vec::new();
        for look in [Self::poll, Self::poll_quickly, Self::poll] {
            // loom would otherwise move a sender ahead of only the last of these polls.
            thread::yield_now();
            received.extend(look(self, receiver));
        }
        let ended = senders
            .into_iter()
            .map(|(ids, it)| (ids, it.join().unwrap()));
        let ended = Vec::from_iter(ended);
        let mut drain = || (0..6).for_each(|_| received.extend(self.poll(receiver)));
        drain();
        for (ids, (talker, unsent)) in &ended {
            for id in *unsent..ids.end {
                assert!(
                    talker.send(id, len).is_some(),
                    "an empty mailbox has no room"
                );
                drain();
            }
        }
        assert_eq!(
            received.len(),
            ended.iter().map(|(ids, _)| ids.len()).sum::<usize>()
        );
        for (ids, _) in ended {
            assert!(
                received
                    .iter()
                    .copied()
                    .filter(|id| ids.contains(id))
                    .eq(ids.clone())
            );
        }
    }
}

/// Gives the talker back, with the first id for which there was no room.
type Sending = thread::JoinHandle<(Talker, u8)>;

impl Talker {
    /// Whether the receiver must be woken, if there was room.
    fn send(&self, am_id: u8, len: usize) -> Option<bool> {
        let params = SendParams {
            am_id,
            capacity: len,
            origin: 0,
        };
        let sent = self.sender.send(&self.traffic, params, |payload: SpanMut| {
            // SAFETY: loom checks the access.
            (self.world.shadow(*payload)).with_mut(|value| unsafe { *value = am_id });
            len
        });
        (sent.ok()).map(|sent| sent.may_sleep && self.sender.must_wake())
    }

    /// Sends in a thread of its own until there is no room, calling `after` with each id that went.
    fn spawn(self, ids: Range<u8>, len: usize, after: fn(&Self, u8)) -> (Range<u8>, Sending) {
        let mut unsent = ids.clone();
        let sending = thread::spawn(move || {
            while !unsent.is_empty() && self.send(unsent.start, len).is_some() {
                after(&self, unsent.next().unwrap());
            }
            (self, unsent.start)
        });
        (ids, sending)
    }
}

const ONE_FASTBOX: Geometry = Geometry {
    fastboxes: 1,
    slots: 2,
    large_cells: 1,
};

/// With two slots, one sender laps the other while that is stopped in its slot.
#[test]
fn loom_two_senders_share_the_fifo() {
    for len in [SMALL, LARGE] {
        let geometry = Geometry {
            fastboxes: 0,
            large_cells: 2,
            ..ONE_FASTBOX
        };
        model(2, geometry, move |world, receiver| {
            let spawn = |ids: Range<u8>| world.talker(ids.start.into()).spawn(ids, len, |_, _| ());
            world.collect(&receiver, len, vec![spawn(10..12), spawn(20..23)]);
        });
    }
}

#[test]
fn loom_a_sender_moves_to_a_fastbox_and_laps_it() {
    for (len, slots) in [(SMALL, 2), (LARGE, 8)] {
        model(
            3,
            Geometry {
                slots,
                ..ONE_FASTBOX
            },
            move |world, receiver| {
                world.collect(
                    &receiver,
                    len,
                    vec![world.talker(10).spawn(1..7, len, |_, _| ())],
                );
            },
        );
    }
}

#[test]
fn loom_prewriting_touches_nothing_that_is_unread() {
    for len in [SMALL, LARGE] {
        model(2, ONE_FASTBOX, move |world, receiver| {
            let prepare = |talker: &Talker, id: u8| {
                // A conversation, and then a pair and a stream.
                if id < 4 {
                    talker.traffic.receive();
                }
                (0..4).for_each(|_| _ = talker.sender.prepare());
            };
            world.collect(
                &receiver,
                len,
                vec![world.talker(10).spawn(1..8, len, prepare)],
            );
        });
        assert!(PREWRITES.with(|count| count.swap(0, Relaxed)) > 0);
    }
}

#[test]
fn loom_a_fastbox_changes_hands() {
    model(2, ONE_FASTBOX, |world, receiver| {
        let leave = |talker: &Talker, id| {
            if id == 11 {
                talker.sender.give_back_fastbox();
            }
        };
        let first = world.talker(10).spawn(10..12, SMALL, leave);
        let second = world.talker(20).spawn(20..22, SMALL, |_, _| ());
        world.collect(&receiver, SMALL, vec![first, second]);
    });
}

#[test]
fn loom_a_receiver_that_sleeps_is_woken() {
    for in_fastbox in [false, true] {
        model(4, ONE_FASTBOX, move |world, receiver| {
            let talker = world.talker(10);
            if in_fastbox {
                assert!(receiver.arm());
                assert_eq!(talker.send(1, SMALL), Some(true));
                assert_eq!(world.poll(&receiver), [1]);
            }
            let sender = thread::spawn(move || talker.send(2, SMALL).unwrap());
            let mut received = world.poll(&receiver);
            let sleeps = received.is_empty() && receiver.arm();
            // Another thread of the receiver's may go on polling.
            received.extend(world.poll(&receiver));
            let wakes_itself = receiver.beat();
            assert!(
                sender.join().unwrap() || wakes_itself || !sleeps,
                "the wake-up was lost"
            );
            received.extend(world.poll(&receiver));
            assert_eq!(received, [2]);
        });
    }
}
