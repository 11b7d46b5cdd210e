//! loom's models of the mailbox and its wake-up.
//!
//! Payloads are plain memory, which loom does not see. So each has a loom cell beside it, found by
//! its address, and loom reports any two accesses that the protocol has not ordered.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::pace::TrafficPattern;
use super::*;
use crate::peer::owner::OwnerId;
use crate::shm::area::{Area, CACHE_LINE};
use crate::shm::arena::Arena;
use crate::span::Span;

const SMALL: usize = 8;
const LARGE: usize = 100;

#[derive(Clone)]
struct World {
    area: Area,
    shadows: Arc<Vec<UnsafeCell<u8>>>,
}

struct Talker {
    world: World,
    sender: Sender,
    pace: TrafficPattern,
}

fn model(bound: usize, geometry: Geometry, run: impl Fn(World, Receiver) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(bound), 100_000);
    builder.check(move || {
        let area = Area::from(Arena::new().unwrap().allocate(geometry.bytes()).unwrap().1);
        let shadows = Arc::new(
            (0..geometry.bytes() / CACHE_LINE)
                .map(|_| UnsafeCell::new(0))
                .collect(),
        );
        run(
            World {
                area: area.clone(),
                shadows,
            },
            Receiver::new(area, geometry, 0, u64::MAX),
        );
    });
}

impl World {
    fn shadow(&self, payload: Span) -> &UnsafeCell<u8> {
        &self.shadows[(payload.address() - self.area.span().address()) as usize / CACHE_LINE]
    }

    fn talker(&self, witness: u64) -> Talker {
        Talker {
            world: self.clone(),
            sender: Sender::new(self.area.clone(), OwnerId(witness), Some(false)).unwrap(),
            pace: TrafficPattern::default(),
        }
    }

    /// The labels of the messages that one poll finds.
    fn poll(&self, receiver: &Receiver) -> Vec<u8> {
        self.labels(|handle| _ = receiver.poll(&handle))
    }

    /// The same by the short way, where that leads anywhere.
    fn glance(&self, receiver: &Receiver) -> Vec<u8> {
        receiver.focus();
        self.labels(|handle| {
            receiver
                .poll_watched(handle)
                .unwrap_or_else(|| receiver.poll(&handle));
        })
    }

    fn labels(&self, poll: impl FnOnce(&dyn Fn(Message))) -> Vec<u8> {
        let labels = RefCell::new(Vec::new());
        poll(&|Message { label, payload }| {
            // SAFETY: loom checks the access.
            assert_eq!(self.shadow(payload).with(|value| unsafe { *value }), label);
            labels.borrow_mut().push(label);
        });
        labels.into_inner()
    }

    /// Polls beside the senders, and then until all that they managed to send is there.
    fn collect(&self, receiver: &Receiver, senders: Vec<thread::JoinHandle<Vec<u8>>>) {
        let mut received = Vec::new();
        for look in [Self::poll, Self::glance, Self::poll] {
            // loom would otherwise move a sender ahead of only the last of these polls.
            thread::yield_now();
            received.extend(look(self, receiver));
        }
        let sent: Vec<_> = senders
            .into_iter()
            .map(|sender| sender.join().unwrap())
            .collect();
        (0..4).for_each(|_| received.extend(self.poll(receiver)));
        assert_eq!(received.len(), sent.concat().len());
        for labels in sent {
            assert_eq!(
                received
                    .iter()
                    .copied()
                    .filter(|label| labels.contains(label))
                    .collect::<Vec<_>>(),
                labels
            );
        }
    }
}

impl Talker {
    /// Whether the receiver must be woken, if there was room.
    fn send(&self, label: u8, len: usize) -> Option<bool> {
        let sent = self.sender.send(
            &self.pace,
            SendParams {
                label,
                capacity: len,
                origin: 0,
            },
            |payload: Span| {
                // SAFETY: loom checks the access.
                self.world
                    .shadow(payload)
                    .with_mut(|value| unsafe { *value = label });
                Ok(len)
            },
        );
        sent.ok().map(|sent| sent.unwrap().must_wake)
    }

    /// The labels for which there was room.
    fn send_all(&self, labels: std::ops::Range<u8>, len: usize) -> Vec<u8> {
        labels
            .filter(|&label| self.send(label, len).is_some())
            .collect()
    }
}

const ONE_LANE: Geometry = Geometry {
    lanes: 1,
    slots: 2,
    large_cells: 1,
};

#[test]
fn loom_two_senders_share_the_cells() {
    for len in [SMALL, LARGE] {
        model(
            2,
            Geometry {
                lanes: 0,
                ..ONE_LANE
            },
            move |world, receiver| {
                let spawn = |first: u8| {
                    let talker = world.talker(first.into());
                    thread::spawn(move || talker.send_all(first..first + 2, len))
                };
                world.collect(&receiver, vec![spawn(10), spawn(20)]);
            },
        );
    }
}

#[test]
fn loom_a_sender_moves_to_a_lane_and_laps_it() {
    for (len, slots) in [(SMALL, 2), (LARGE, 8)] {
        model(3, Geometry { slots, ..ONE_LANE }, move |world, receiver| {
            let talker = world.talker(10);
            world.collect(
                &receiver,
                vec![thread::spawn(move || talker.send_all(1..7, len))],
            );
        });
    }
}

#[test]
fn loom_a_lane_changes_hands() {
    model(2, ONE_LANE, |world, receiver| {
        let (first, second) = (world.talker(10), world.talker(20));
        let leaves = thread::spawn(move || {
            let sent = first.send_all(10..12, SMALL);
            first.sender.return_lane();
            sent
        });
        world.collect(
            &receiver,
            vec![
                leaves,
                thread::spawn(move || second.send_all(20..22, SMALL)),
            ],
        );
    });
}

#[test]
fn loom_a_receiver_that_sleeps_is_woken() {
    for in_lane in [false, true] {
        model(4, ONE_LANE, move |world, receiver| {
            let talker = world.talker(10);
            if in_lane {
                // The wait for unfenced stores at a first nap is outside the memory model.
                assert!(receiver.arm());
                assert_eq!(talker.send(1, SMALL), Some(true));
                assert_eq!(world.poll(&receiver), [1]);
            }
            let sender = thread::spawn(move || talker.send(2, SMALL).unwrap());
            let sleeps = world.poll(&receiver).is_empty() && receiver.arm();
            // Another thread of the receiver's may go on polling.
            world.poll(&receiver);
            let wakes_itself = receiver.cool();
            assert!(
                sender.join().unwrap() || wakes_itself || !sleeps,
                "the wake-up was lost"
            );
        });
    }
}
