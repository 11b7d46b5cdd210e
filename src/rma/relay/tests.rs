//! Seeded interleavings of the protocol, whole gets within one process, and the choice of a way.
#![allow(unsafe_code)]

use std::sync::{LazyLock, Mutex};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::channel::{Channel, PIECE_BYTES, Segment};
use super::pace::{Pace, Work};
use super::protocol::{Reading, SLOTS, Wanted, wanted, withdraw};
use super::{Feeder, Fetcher};
use crate::cpu::tuning::{RELAY_TRUST_SEGMENTS, SwitchPoints, TIMED_GETS};
use crate::os::host::page_size;
use crate::peer::owner::OwnerId;
use crate::report::counters::{Counter, total};
use crate::rma::access::Access;
use crate::rma::context::Context;
use crate::rma::cooperate::JobTable;
use crate::rma::key::rights;
use crate::rma::registry::Registration;
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::shm::arena::Block;
use crate::shm::layout::{Shared, store_record};
use crate::span::SpanMut;
use crate::sync::{Word, lock};

const MIB: usize = 1 << 20;
const SOURCE_BYTES: usize = 34 * MIB;

/// The process's own runtime has the settings of whichever test came first.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let settings = Settings {
        switch_points: SwitchPoints::Zen,
        ..Settings::default()
    };
    Runtime::new(&settings).unwrap()
});

#[test]
fn every_piece_arrives_once_however_late_the_feeder_is() {
    let mut from_ring = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (wish, answer) = (Word::new(0), Word::new(0));
        let (mut slots, mut held) = ([(0, 0); SLOTS as usize], None);
        for ticket in 1..=6 {
            let (pieces, mut arrived) = (random.u8(1..40), Vec::new());
            let mut reading = Reading::begin(&wish, &answer, pieces);
            while !reading.is_done() {
                match (random.u8(..12), held.take()) {
                    (..7, None) => {
                        if let Wanted::Now(order) = wanted(&wish, &answer) {
                            held = Some((order, false));
                        }
                    }
                    (..7, Some((order, false))) => {
                        slots[usize::from(order.piece % SLOTS)] = (order.ticket, order.piece);
                        held = Some((order, true));
                    }
                    (..7, Some((order, true))) => order.publish(&answer),
                    (step, order) => {
                        held = order;
                        if step == 7 {
                            arrived.extend(reading.take_last(random.u8(1..3)).unwrap());
                        } else if let Some(piece) = reading.first_ready() {
                            assert_eq!(slots[usize::from(piece % SLOTS)], (ticket, piece));
                            reading.take_first().unwrap();
                            arrived.push(piece);
                            from_ring += 1;
                        }
                    }
                }
            }
            arrived.sort_unstable();
            assert!(arrived.into_iter().eq(0..pieces), "seed {seed}");
        }
    }
    assert!(from_ring > 5_000, "{from_ring}");
}

#[test]
fn a_reader_that_gives_up_leaves_no_wish() {
    let (wish, answer) = (Word::new(0), Word::new(0));
    let reading = Reading::begin(&wish, &answer, 5);
    assert!(matches!(wanted(&wish, &answer), Wanted::Now(_)));
    drop(reading);
    assert!(matches!(wanted(&wish, &answer), Wanted::Nothing));
}

#[test]
fn a_reader_that_was_taken_for_dead_neither_trusts_the_ring_nor_disturbs_the_next() {
    let (wish, answer) = (Word::new(0), Word::new(0));
    let mut first = Reading::begin(&wish, &answer, 5);
    withdraw(&wish);
    let mut next = Reading::begin(&wish, &answer, 5);
    assert!(first.take_first().is_err() && first.take_last(1).is_err());
    drop(first);
    assert_eq!(next.take_last(1), Ok(4..5));
}

/// An interface's shared memory.
struct End {
    feeder: Feeder,
    table: Shared<JobTable>,
    _block: Block,
}

impl End {
    fn new(context: &Context) -> Self {
        let block = context.local.arena.allocate(Channel::END).unwrap();
        let table = JobTable::create(block.mapping(), 1);
        Self {
            feeder: Feeder::new(Channel::after(&table).unwrap()),
            table,
            _block: block,
        }
    }
}

/// A process that gets from itself. If its own feeder is the owner's, the two take turns in one thread.
struct Rig {
    owner: End,
    key: RemoteKey,
    registration: Option<Registration>,
    source: Vec<u8>,
}

impl Rig {
    fn new(granted: u32) -> Self {
        let (context, mut source) = (&RUNTIME.context, vec![0; SOURCE_BYTES]);
        fastrand::Rng::with_seed(1).fill(&mut source);
        let memory = (source.as_mut_ptr(), source.len());
        // SAFETY: it is dropped before the source.
        let registration = unsafe { context.registry.register(memory, granted) }.unwrap();
        Self {
            owner: End::new(context),
            key: RemoteKey::open(context, registration.key(None, false), ErrorMode::None).unwrap(),
            registration: Some(registration),
            source,
        }
    }

    fn channel(&self) -> Shared<Channel> {
        Channel::after(&self.owner.table).unwrap()
    }

    fn first_segment(&self) -> Segment {
        Segment {
            address: self.key.wire.start,
            len: MIB as u64,
            slot: self.key.wire.slot,
            generation: self.key.wire.generation,
        }
    }

    /// With a ring that has won all trust, so that its segments are the longest.
    fn fetch(&self, own_feeder: &Feeder, target: SpanMut, offset: usize) -> usize {
        let fetcher = Fetcher {
            access: &Access::new(&RUNTIME.context),
            own_feeder,
            key: &self.key,
            table: &self.owner.table,
        };
        let pace = Pace::new(target.len());
        (0..TIMED_GETS).for_each(|_| pace.note_unrelayed(u64::MAX, 1));
        (0..RELAY_TRUST_SEGMENTS.1).for_each(|_| _ = pace.note_relayed(1, ONE_WAY));
        fetcher.fetch(&pace, target, self.key.wire.start + offset as u64)
    }

    /// Checks what has arrived, and counts it and the ring's share.
    fn get(&self, own_feeder: &Feeder, offset: usize, len: usize) -> (usize, usize) {
        static COUNTING: Mutex<()> = Mutex::new(());
        let (_alone, mut target) = (lock(&COUNTING), vec![0; len + 1]);
        let before = total(Counter::Staged);
        let fetched = self.fetch(own_feeder, SpanMut::of(&mut target[..len]), offset);
        let relayed = (total(Counter::Staged) - before) as usize;
        assert!(target[..fetched] == self.source[offset..][..fetched]);
        assert_eq!(target[len], 0);
        (fetched, relayed)
    }
}

#[test]
fn a_get_of_any_length_and_alignment_arrives_with_or_without_a_feeder() {
    let (rig, mut random) = (Rig::new(rights::GET), fastrand::Rng::with_seed(2));
    let other = End::new(&RUNTIME.context);
    let edges = [
        MIB - 1,
        MIB,
        MIB + 1,
        8 * MIB,
        8 * MIB + 1,
        17 * MIB + 5,
        33 * MIB + 5,
    ];
    for len in Vec::from_iter((0..20).map(|_| random.usize(MIB / 2..3 * MIB)).chain(edges)) {
        let offset = random.usize(..5000);
        assert_eq!(rig.get(&rig.owner.feeder, offset, len), (len, len));
        assert_eq!(rig.get(&other.feeder, offset, len), (len, 0));
    }
}

#[test]
fn a_feeder_gives_only_what_a_live_registration_allows() {
    let feeds = |rig: &Rig, change: fn(&mut Segment)| {
        let (channel, mut segment) = (rig.channel(), rig.first_segment());
        change(&mut segment);
        store_record(&channel.segment, &segment);
        let _reading = Reading::begin(&channel.wish, &channel.answer, 2);
        rig.owner.feeder.fill(&RUNTIME.context)
    };
    let mut rig = Rig::new(rights::GET);
    assert_eq!(feeds(&rig, |_| {}), 2);
    assert_eq!(
        feeds(&rig, |it| it.address += (SOURCE_BYTES - PIECE_BYTES) as u64),
        1
    );
    assert_eq!(feeds(&rig, |it| it.address -= 1), 0);
    assert_eq!(feeds(&rig, |it| it.address = u64::MAX), 0);
    assert_eq!(feeds(&rig, |it| it.generation += 1), 0);
    assert_eq!(feeds(&rig, |it| it.slot = u32::MAX), 0);
    assert_eq!(feeds(&Rig::new(rights::PUT), |_| {}), 0);
    rig.registration.take();
    assert_eq!(feeds(&rig, |_| {}), 0);
}

#[test]
fn a_bad_page_at_either_end_ends_the_relay() {
    // Its end would take away the guard.
    let _runtime = Runtime::start(&Settings::default());
    let (rig, mut target) = (Rig::new(rights::GET), vec![0; MIB]);
    let (source, target) = (rig.key.wire.start, SpanMut::of(&mut target));
    for start in [source, target.address()] {
        let page = (start + 100_000).next_multiple_of(page_size() as u64);
        // SAFETY: the page is within a buffer that only the get touches meanwhile.
        let protect = |access| unsafe { libc::mprotect(page as *mut _, 1, access) };
        assert_eq!(protect(libc::PROT_NONE), 0);
        let fetched = rig.fetch(&rig.owner.feeder, target, 0);
        assert_eq!(protect(libc::PROT_READ | libc::PROT_WRITE), 0);
        assert_eq!(fetched, 0);
    }
    assert_eq!(rig.get(&rig.owner.feeder, 0, MIB), (MIB, MIB));
}

#[test]
fn a_reader_that_has_stopped_is_left_alone_and_one_that_has_died_loses_the_ring() {
    let rig = Rig::new(rights::GET);
    let (channel, feeder, context) = (rig.channel(), &rig.owner.feeder, &RUNTIME.context);
    for (reader, lives) in [
        (rig.key.peer.us, true),
        (OwnerId(OwnerId::new_token()), false),
    ] {
        let lease = channel.lease(reader).unwrap();
        store_record(&channel.segment, &rig.first_segment());
        let _reading = Reading::begin(&channel.wish, &channel.answer, 16);
        assert!(feeder.fill(context) == usize::from(SLOTS) && feeder.is_wanted(context));
        feeder.tidy(context);
        assert_eq!((feeder.is_wanted(context), lease.is_held()), (lives, lives));
        feeder.tidy(context);
        assert_eq!((feeder.is_wanted(context), lease.is_held()), (false, lives));
    }
}

#[test]
fn nothing_counts_that_came_through_a_closed_ring_or_one_in_use() {
    let rig = Rig::new(rights::GET);
    let channel = rig.channel();
    let lease = channel.lease(rig.key.peer.us);
    assert_eq!(rig.get(&rig.owner.feeder, 0, MIB), (0, 0));
    drop(lease);
    assert_eq!(rig.get(&rig.owner.feeder, 0, MIB), (MIB, MIB));
    JobTable::create(rig.owner.table.mapping(), 0);
    assert_eq!(rig.get(&rig.owner.feeder, 0, MIB), (0, 0));
}

#[test]
fn nothing_counts_after_another_reader_has_had_the_ring_or_described_a_segment() {
    let rig = Rig::new(rights::GET);
    let (channel, ours) = (rig.channel(), rig.first_segment());
    let lease = channel.lease(OwnerId(OwnerId::new_token())).unwrap();
    store_record(&channel.segment, &Segment { len: 1, ..ours });
    assert!(!lease.was_for(ours));
    store_record(&channel.segment, &ours);
    assert!(lease.was_for(ours));
    rig.owner.feeder.tidy(&RUNTIME.context);
    assert!(!lease.was_for(ours));
}

#[test]
fn a_forked_child_relays_nothing() {
    let (rig, mut target) = (Rig::new(rights::GET), vec![0; MIB]);
    // SAFETY: the child takes no lock that it has inherited, and runs no destructor.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let fetched = rig.fetch(&rig.owner.feeder, SpanMut::of(&mut target), 0);
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit((fetched != 0).into()) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
    }
}

const ONE_WAY: Work = Work {
    by_kernel: 0,
    out_of_ring: MIB,
    into_ring: 0,
};

/// The numbers of the gets that are relayed, of 2,000, given each one's ticks for a byte. The kernel takes 100.
fn relayed(len: usize, work: Work, cost_of: impl Fn(u64) -> u64) -> Vec<u64> {
    let pace = Pace::new(len);
    let is_relayed = |&number: &u64| {
        let relays = pace.begin();
        match relays {
            true => _ = pace.note_relayed(cost_of(number) * MIB as u64, work),
            false => pace.note_unrelayed(100 * len as u64, len),
        }
        relays
    };
    (0..2000).filter(is_relayed).collect()
}

#[test]
fn a_ring_that_wins_is_kept_between_timings_of_the_kernel() {
    let both_ways = Work {
        into_ring: MIB,
        ..ONE_WAY
    };
    let most = Vec::from_iter((0..2000).filter(|number| number % 512 >= 16));
    assert_eq!(relayed(MIB, both_ways, |_| 90), most);
    let sometimes_slow = |number| if number % 5 == 1 { 900 } else { 45 };
    assert_eq!(relayed(MIB, ONE_WAY, sometimes_slow), most);
    assert_eq!(relayed(16 * MIB, ONE_WAY, |_| 45)[0], 3);
}

#[test]
fn a_ring_that_loses_is_tried_ever_less_and_at_round_numbers() {
    assert_eq!(
        relayed(MIB, ONE_WAY, |_| 55),
        [
            16, 17, 18, 32, 33, 128, 129, 528, 529, 1040, 1041, 1552, 1553
        ]
    );
    let loses_from = |first| relayed(MIB, ONE_WAY, move |it| if it < first { 45 } else { 55 });
    for first in [70, 81] {
        let expected =
            (16..=first + u64::from(RELAY_TRUST_SEGMENTS.1)).chain([96, 97, 128, 129, 528]);
        assert!(loses_from(first).starts_with(&Vec::from_iter(expected)));
    }
}
