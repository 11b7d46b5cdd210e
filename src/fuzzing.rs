//! The bodies of the targets in `fuzz/`. The unit tests run them too, on seeded input.
//!
//! Random bytes would never pass a magic number or a checksum. So most bodies start from something
//! valid, and read their input as a list of changes to it and of things to do with it. They stop
//! short of whatever would look for another process, so this one is all that they touch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use zerocopy::{FromBytes, IntoBytes};

use crate::am::{Connect, Geometry, MAX_PAYLOAD, Message, Parts, Receiver, SendParams, Sender};
use crate::cpu::atomic::Operation;
use crate::cpu::copy::{copy, try_transfer};
use crate::peer::header::{self, Header};
use crate::peer::owner::OwnerId;
use crate::peer::wire::{Address, Record};
use crate::rma::access::Access;
use crate::rma::context::Context;
use crate::rma::cooperate::{Helper, JobTable, fuzzing as job};
use crate::rma::key::{BareKey, Key, rights};
use crate::rma::many;
use crate::rma::registry::{Allocation, Registration};
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::runtime::Runtime;
use crate::settings::{self, Settings};
use crate::shm::arena::Block;
use crate::shm::layout::Shared;
use crate::shm::mapping::Mapping;
use crate::span::{Buffer, Direction, Span, SpanMut, Transfer, covers};
use crate::sync::Word;

/// What payloads are made of.
const FILLER: u64 = 0x5555_5555_5555_5555;
/// Every structure keeps its controlling words before this offset.
const NEAR: usize = 4 << 10;

/// Reads as zeros once it is used up.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn take<T: FromBytes + IntoBytes>(&mut self) -> T {
        let mut value = T::new_zeroed();
        let (now, later) = self.0.split_at(self.0.len().min(size_of::<T>()));
        value.as_mut_bytes()[..now.len()].copy_from_slice(now);
        self.0 = later;
        value
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.take::<u16>()) % bound
    }

    /// Anything at all, or something close to `word`.
    fn changed(&mut self, word: u64) -> u64 {
        match self.take::<u8>() % 5 {
            0 => word ^ 1 << (self.take::<u8>() % 64),
            1 => word.wrapping_add_signed(self.take::<i8>().into()),
            2 => word.wrapping_add_signed(i64::from(self.take::<i8>()) << 12),
            3 => i64::from(self.take::<i8>()) as u64,
            _ => self.take(),
        }
    }

    /// The offset of one of the first `len` bytes' words: any, or more often one that is in use.
    fn place_in(&mut self, memory: &Mapping, len: usize) -> usize {
        let is_used = |&at: &usize| ![0, FILLER].contains(&word(memory, at).load(Relaxed));
        let used: Vec<_> = (0..len.min(NEAR)).step_by(8).filter(is_used).collect();
        let anywhere = 8 * self.below(len / 8);
        match self.below(4) {
            0 => anywhere,
            1 => (anywhere..len).step_by(8).find(is_used).unwrap_or(0),
            2 => anywhere % 1024,
            _ => used
                .get(anywhere / 8 % used.len().max(1))
                .map_or(0, |&at| at),
        }
    }

    fn damage_word(&mut self, memory: &Mapping, offset: usize) {
        let word = word(memory, offset);
        word.store(self.changed(word.load(Relaxed)), Relaxed);
    }

    /// The record after a few changes, and a journey under a valid checksum.
    fn damaged<R: Record>(&mut self, mut record: R) -> R {
        for _ in 0..self.below(4) {
            let at = 4 * self.below(size_of::<R>() / 4 - 1);
            let word = &mut record.as_mut_bytes()[at..at + 8];
            let changed = self.changed(u64::read_from_bytes(word).unwrap());
            word.copy_from_slice(changed.as_bytes());
        }
        let mut packed = vec![0; R::PACKED_LEN];
        record.pack(&mut packed);
        R::unpack(&packed).unwrap()
    }
}

fn context() -> &'static Arc<Context> {
    static RUNTIME: LazyLock<Arc<Runtime>> = LazyLock::new(|| {
        let settings = Settings {
            ptracer: false,
            ..Settings::default()
        };
        let runtime = Runtime::start(&settings).unwrap();
        // From now on, a damaged id with our token is refused without a search.
        runtime.context.directory.find(runtime.local().id).unwrap();
        runtime
    });
    &RUNTIME.context
}

fn share(len: usize) -> (Block, Address) {
    let block = context().local.arena.allocate(len).unwrap();
    let address = context().local.address_of(&block, 0);
    (block, address)
}

/// A second view of a block of this process's arena, as a peer has it.
fn view(address: Address) -> crate::Result<Mapping> {
    let peer = context().directory.find(address.process)?;
    peer.map(address.offset, address.len as usize)
}

fn word(memory: &Mapping, offset: usize) -> Shared<Word> {
    Shared::at(memory, offset & !7).unwrap()
}

fn receiver((block, address): &(Block, Address), geometry: Geometry, start: u64) -> Receiver {
    let names = (address.process.token, address.serial);
    Receiver::new(block.mapping(), geometry, names, usize::MAX, start)
}

fn connect(address: Address, distant: bool) -> crate::Result<Sender> {
    let connect = Connect {
        serial: address.serial,
        us: OwnerId(address.process.token),
        own_token: address.process.token,
        distant: Some(distant),
        writing: &crate::cpu::tuning::Writing::BY_VECTORS,
    };
    Sender::new(&view(address)?, connect)
}

/// Memory of which only the middle may change.
struct Fenced {
    registration: Registration,
    /// The arena's, if it is there. Otherwise the heap's.
    _allocation: Option<Allocation>,
    whole: SpanMut<'static>,
    _heap: Vec<u8>,
}

impl Fenced {
    const FENCE: usize = 4 << 10;
    const LEN: usize = 64 << 10;
    const WHOLE: usize = Self::LEN + 2 * Self::FENCE;

    #[allow(unsafe_code)]
    fn new(in_arena: bool, rights: u32) -> Self {
        let mut heap = vec![0; Self::WHOLE];
        let registry = &context().registry;
        let allocation = in_arena.then(|| registry.allocate(Self::WHOLE).unwrap());
        let start = (allocation.as_ref()).map_or(heap.as_mut_ptr(), |it| it.span().as_ptr());
        // SAFETY: both outlast the registration, and are reached through this span alone.
        let (whole, registration) = unsafe {
            let middle = (start.add(Self::FENCE), Self::LEN);
            (
                SpanMut::new(start, Self::WHOLE),
                registry.register(middle, rights).unwrap(),
            )
        };
        Self {
            registration,
            _allocation: allocation,
            whole,
            _heap: heap,
        }
    }

    fn middle(&self) -> SpanMut<'static> {
        self.whole.part(Self::FENCE, Self::LEN)
    }

    /// Checks that all is still zero, but for `len` bytes at `address`.
    fn assert_untouched_beside(&self, address: u64, len: u64) {
        static ZEROS: [u8; Fenced::WHOLE] = [0; Fenced::WHOLE];
        let mut bytes = vec![0; Self::WHOLE];
        copy(SpanMut::of(&mut bytes), *self.whole);
        if len > 0 {
            bytes[(address - self.whole.address()) as usize..][..len as usize].fill(0);
        }
        assert!(bytes == ZEROS, "a write went astray");
    }
}

/// A key is believed once its checksum holds. So one that was forged to name other memory of its
/// owner does reach that memory, and the bodies must not use it.
fn is_forged(key: Key, real: Key) -> bool {
    let kind = |key: Key| key.flags & (Key::IN_ARENA | Key::IN_SEGMENT);
    !covers(real.start, real.len, key.start, key.len)
        || kind(key) != 0 && (kind(key), key.backing) != (kind(real), real.backing)
}

/// Arbitrary bytes are refused, or are exactly what packing the record gives.
fn parse<R: Record>(bytes: &[u8]) {
    if let Ok(record) = R::unpack(bytes) {
        let mut packed = vec![0; R::PACKED_LEN];
        record.pack(&mut packed);
        assert!(bytes.starts_with(&packed));
    }
}

/// Parses an address, and connects to one with arbitrary fields. Returns whether that worked.
pub fn address(bytes: &[u8]) -> bool {
    parse::<Address>(bytes);
    let geometry = Geometry {
        fastboxes: 1,
        slots: 2,
        large_cells: 1,
    };
    let shared @ (_, real) = &share(geometry.bytes());
    let (_receiver, real) = (receiver(shared, geometry, 0), *real);
    let address = Input(bytes).damaged(real);
    if { address.process.token } != { real.process.token } {
        return false;
    }
    let _ = view(address).and_then(|mapping| JobTable::open(&mapping, address.serial));
    let connected = connect(address, false);
    assert!(connected.is_ok() || address != real);
    assert!(connected.is_err() || address.process == real.process);
    connected.is_ok()
}

/// Parses a key, and uses one with arbitrary fields on a live registration. Returns whether that
/// moved any bytes.
pub fn key(bytes: &[u8]) -> bool {
    parse::<Key>(bytes);
    parse::<BareKey>(bytes);
    let mut input = Input(bytes);
    let memory = Fenced::new(input.below(2) == 1, rights::ALL);
    let real = memory.registration.key(None, input.below(2) == 1);
    let wire = input.damaged(real);
    if { wire.owner.token } != { real.owner.token } {
        return false;
    }
    let Ok(mut key) = RemoteKey::open(context(), wire, ErrorMode::None) else {
        assert!(wire != real);
        return false;
    };
    if is_forged(wire, real) && key.is_valid().is_ok() {
        return false;
    }
    let edge = real.start + input.below(2) as u64 * real.len;
    let (remote, mut local) = (input.changed(edge), vec![1; input.below(9000)]);
    let direction = [Direction::Get, Direction::Put][input.below(2)];
    let (access, mut local) = (
        Access::new(context()),
        Buffer::new(direction, SpanMut::of(&mut local)),
    );
    let (transfer, mut right) = (Transfer { local, remote }, direction.right());
    key.allow_direct();
    let outcome = match input.below(5) {
        0 => access.copy_alone(&key, transfer),
        1 => many::copy(&access, &key, std::iter::once(transfer)),
        2 => {
            let byte = |at| Transfer {
                local: local.part(at, 1),
                remote: remote.wrapping_add(at as u64),
            };
            many::copy(&access, &key, (0..local.len()).rev().map(byte))
        }
        3 => match key.direct(remote, local.len(), right) {
            Some(mapped) => try_transfer(local, mapped, local.len()),
            None => return false,
        },
        _ if local.len() >= 8 => {
            (local, right) = (local.part(0, 8), rights::ATOMIC);
            access
                .atomic(&key, (remote, 8), Operation::Add, 1)
                .map(drop)
        }
        _ => return false,
    };
    let moved = if outcome.is_ok() {
        local.len() as u64
    } else {
        0
    };
    if moved > 0 {
        assert!(covers(key.wire.start, key.wire.len, remote, moved) && key.wire.flags & right != 0);
        assert!(key.wire.slot != real.slot || key.wire.generation == real.generation);
        assert!(key.wire.generation != 0, "that is what a free slot holds");
    }
    memory.assert_untouched_beside(remote, if right == rights::GET { 0 } else { moved });
    moved > 0
}

/// Opens a damaged copy of an arena's header, and uses it as a peer would.
/// Returns whether it was accepted.
pub fn header(bytes: &[u8]) -> bool {
    const DAMAGED: usize = 16 << 10;
    let (mut input, id) = (Input(bytes), context().local.id);
    let (block, address) = share(Header::BYTES);
    let (copied, peer) = (block.mapping(), context().directory.find(id).unwrap());
    let real = peer.header.mapping();
    copy(copied.span().part(0, 128), *real.span().part(0, 128));
    let slot = input.take::<u32>() % header::SLOTS;
    for _ in 0..input.below(64) {
        let reach = [128, DAMAGED][input.below(2)];
        let offset = input.below(reach);
        input.damage_word(copied, offset);
    }
    let same = |offset| word(copied, offset).load(Relaxed) == word(real, offset).load(Relaxed);
    let opened = Header::open(&view(address).unwrap(), id.token);
    assert_eq!(opened.is_ok(), same(0) && same(8));
    let Ok(header) = opened else { return false };
    let _ = (header.facts(), header.is_alive());
    assert_eq!(header.generations[slot as usize].load(Relaxed), 0);
    drop(header.writers.announce(slot, peer.us, id.token));
    true
}

/// A helper polls a job table in which a real job was posted and then damaged. Returns whether it
/// took up a job.
pub fn job_table(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let (block, address) = share(JobTable::BYTES);
    let table = JobTable::create(block.mapping(), address.serial);
    let helper = Helper::new(table.clone(), ErrorMode::None, Access::new(context()));
    let words = view(address).unwrap();
    let granted = [rights::ALL, rights::GET][input.below(2)];
    let own = Fenced::new(input.below(2) == 1, granted);
    let lender = Fenced::new(input.below(2) == 1, 0);
    let lent = lender.middle();
    copy(lent, Span::of(&vec![1; Fenced::LEN]));
    let right = [rights::GET, rights::PUT][input.below(2)];
    let real = context()
        .registry
        .describe(lent.address(), lent.len() as u64, right);
    job::post(&table, real, own.registration.key(None, false));
    for _ in 0..input.below(6) {
        let offset = input.place_in(&words, JobTable::BYTES);
        input.damage_word(&words, offset);
    }
    let leads_away =
        |key: Key| ({ key.owner.token }) != { real.owner.token } || is_forged(key, real);
    if job::offers(&table).any(leads_away) {
        return false;
    }
    let helped = helper.poll() > 0;
    let writable = if granted == rights::ALL {
        Fenced::LEN
    } else {
        0
    };
    own.assert_untouched_beside(own.middle().address(), writable as u64);
    lender.assert_untouched_beside(lent.address(), lent.len() as u64);
    helped
}

/// A receiver polls and two senders send, while the mailbox's words are damaged. Returns whether
/// any message was delivered.
pub fn mailbox(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let geometry = Geometry {
        fastboxes: input.below(6),
        slots: 2 << input.below(3),
        large_cells: 1 + input.below(2),
    };
    let shared @ (block, address) = &share(geometry.bytes());
    let (start, len) = (block.mapping().span().address(), block.mapping().len());
    let (receiver, words) = (
        receiver(shared, geometry, input.changed(0)),
        view(*address).unwrap(),
    );
    let connect = |distant| connect(*address, distant);
    let mut senders = [connect(false), connect(true)].map(Result::unwrap);

    // A receiver that is told of starvation looks for the processes that the claims name.
    let snapshot = || {
        Vec::from_iter(
            (0..NEAR)
                .step_by(8)
                .map(|at| word(&words, at).load(Relaxed)),
        )
    };
    let before = snapshot();
    senders[0].report_starvation();
    let changes = snapshot().into_iter().zip(before).map(|(a, b)| a ^ b);
    let (index, starved) = changes.enumerate().find(|(_, bits)| *bits != 0).unwrap();
    let mut scratch = [FILLER as u8; MAX_PAYLOAD];
    let (scratch, mut delivered) = (SpanMut::of(&mut scratch), 0);
    let handle = |Message { am_id, payload }: Message| {
        let is_within = covers(start, len as u64, payload.address(), payload.len() as u64);
        assert!(is_within || am_id == Message::CORRUPT);
        let len = payload.len().min(scratch.len());
        copy(scratch.part(0, len), payload.part(0, len));
    };
    let poll = || {
        word(&words, 8 * index).fetch_and(!starved, Relaxed);
        receiver.poll(&handle)
    };
    while !input.0.is_empty() {
        let choice = input.take::<u8>();
        let sender = &mut senders[usize::from(choice >> 7)];
        match choice % 16 {
            0..=4 => {
                let capacity = input.below(MAX_PAYLOAD + 1) >> input.below(12);
                let params = SendParams {
                    am_id: choice,
                    capacity,
                    origin: input.take::<u8>().into(),
                };
                // Enough to earn a fastbox.
                for _ in 0..=input.below(24) {
                    let parts = Parts(std::iter::once(*scratch.part(0, capacity)));
                    let _ = sender.send(&receiver.traffic, params, parts);
                    if choice & 64 != 0 {
                        delivered += poll();
                    }
                }
            }
            5 | 6 => delivered += poll(),
            7..=11 => {
                let offset = input.place_in(&words, len);
                input.damage_word(&words, offset);
            }
            12 => {
                let _ = (receiver.arm(), receiver.focus(), receiver.looks_idle());
                delivered += receiver.poll_watched(handle);
            }
            13 => {
                receiver.beat();
                sender.prepare();
                sender.has_room();
                sender.review();
            }
            14 => sender.give_back_fastbox(),
            _ => {
                if let Ok(another) = connect(choice & 64 != 0) {
                    *sender = another;
                }
            }
        }
    }
    receiver.close();
    delivered > 0
}

/// Gives one setting an arbitrary value. Returns whether it was accepted.
pub fn setting(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let setting = &settings::ALL[usize::from(input.take::<u8>()) % settings::ALL.len()];
    let mut settings = Settings::default();
    if let Err(bad) = setting.apply(&mut settings, &String::from_utf8_lossy(input.0)) {
        let message = bad.to_string();
        assert!(message.contains(setting.name) && message.ends_with(setting.accepts));
        return false;
    }
    assert!(settings.lanes <= 32 && settings.slots.is_power_of_two() && settings.cells > 0);
    assert!(settings.max_windows > 0 && settings.max_pinned >= 8 << 20);
    assert!((1..=9).contains(&settings.name.len()));
    true
}

#[cfg(test)]
mod tests {
    /// Fails unless some inputs get as far as the body's real work, and some do not.
    fn run(body: fn(&[u8]) -> bool, longest: usize, byte: fn(&mut fastrand::Rng) -> u8) {
        const RUNS: usize = 3000;
        let mut random = fastrand::Rng::with_seed(4);
        let deep = (0..RUNS).filter(|_| {
            let len = random.usize(..longest);
            body(&(0..len).map(|_| byte(&mut random)).collect::<Vec<_>>())
        });
        let deep = deep.count();
        assert!((RUNS / 100..RUNS).contains(&deep), "{deep}");
    }

    fn any(random: &mut fastrand::Rng) -> u8 {
        random.u8(..)
    }

    #[test]
    fn addresses() {
        run(super::address, 60, any);
    }

    #[test]
    fn keys() {
        run(super::key, 100, any);
    }

    #[test]
    fn headers() {
        run(super::header, 200, any);
    }

    #[test]
    fn job_tables() {
        run(super::job_table, 80, any);
    }

    #[test]
    fn mailboxes() {
        run(super::mailbox, 300, any);
    }

    #[test]
    fn settings() {
        run(super::setting, 8, |random| {
            *random.choice(b"0123456789kKmMgtiBynf '\"-.\xc3").unwrap()
        });
    }
}
