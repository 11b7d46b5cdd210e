//! The memory that this process lets its peers use.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::key::{Backing, Key};
use crate::error::{Error, Result};
use crate::peer::allocations::AllocationId;
use crate::peer::header::SLOTS;
use crate::peer::local::Local;
use crate::shm::arena::Block;
use crate::span::{Buffer, Direction, SpanMut, covers};
use crate::sync::lock;

pub struct Registry {
    local: Arc<Local>,
    table: Mutex<Table>,
    /// Whether anything was ever allocated. Until then, a key is made without the lock.
    has_allocated: AtomicBool,
}

#[derive(Default)]
struct Table {
    entries: Vec<Entry>,
    free: Vec<u32>,
    /// What was allocated in the arena, by address.
    allocations: BTreeMap<u64, Backing>,
}

#[derive(Default)]
struct Entry {
    /// The memory and its rights.
    live: Option<(SpanMut<'static>, u32)>,
    generation: u32,
    /// Threads of this process that are copying within it for a peer.
    pins: u32,
}

/// Memory that peers may use until this is dropped.
pub struct Registration {
    registry: Arc<Registry>,
    start: u64,
    len: u64,
    rights: u32,
    slot: u32,
    generation: u32,
}

/// Zeroed memory that peers can map, once it is registered.
pub struct Allocation {
    /// By its end, peers learn that they can unmap the memory.
    life: Registration,
    block: Block,
}

/// Keeps part of a registration alive while this process copies within it for a peer.
pub struct Pin<'a> {
    registry: &'a Registry,
    slot: u32,
    buffer: Buffer<'static>,
}

impl Registry {
    pub fn new(local: &Arc<Local>) -> Arc<Self> {
        Arc::new(Self {
            local: Arc::clone(local),
            table: Mutex::default(),
            has_allocated: AtomicBool::new(false),
        })
    }

    /// # Safety
    /// Until the registration is dropped, peers may use the range within these rights.
    pub unsafe fn register(
        self: &Arc<Self>,
        (start, len): (*mut u8, usize),
        rights: u32,
    ) -> Result<Registration> {
        if (start as usize).checked_add(len).is_none() {
            return Err(Error::Invalid(
                "the range passes the end of the address space",
            ));
        }
        self.local.check_not_inherited()?;
        let mut table = lock(&self.table);
        let mut slot = table.free.pop().unwrap_or(table.entries.len() as u32);
        let mut generation = 0;
        if slot < SLOTS {
            if slot as usize == table.entries.len() {
                table.entries.push(Entry::default());
            }
            let entry = &mut table.entries[slot as usize];
            generation = entry.generation.checked_add(1).unwrap_or(1);
            *entry = Entry {
                // SAFETY: by the contract. Only a pin uses it, within the rights.
                live: Some((unsafe { SpanMut::new(start, len) }, rights)),
                generation,
                pins: 0,
            };
            self.local.header.generations[slot as usize].store(generation, Release);
        } else {
            slot = Key::NO_SLOT;
        }
        Ok(Registration {
            registry: Arc::clone(self),
            start: start as u64,
            len: len as u64,
            rights,
            slot,
            generation,
        })
    }

    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Allocation> {
        self.adopt(self.local.arena.allocate(len)?)
    }

    fn adopt(self: &Arc<Self>, block: Block) -> Result<Allocation> {
        let memory = block.mapping().span();
        // SAFETY: it grants no right.
        let life = unsafe { self.register((memory.as_ptr(), memory.len()), 0) }?;
        life.check_has_key()?;
        let backing = Backing {
            id: AllocationId::new(block.offset(), life.slot, life.generation).0,
            start: life.start,
            len: life.len,
        };
        self.has_allocated.store(true, Relaxed);
        lock(&self.table).allocations.insert(life.start, backing);
        Ok(Allocation { life, block })
    }

    /// A key to a range of this process that belongs to no registration. The backing is looked up each
    /// time, as UCX may keep a registration for longer than the memory under it.
    #[inline(always)]
    pub fn describe(&self, start: u64, len: u64, rights: u32) -> Key {
        let holds = |backing: &Backing| covers(backing.start, backing.len, start, len);
        let last_before = || Some(*lock(&self.table).allocations.range(..=start).next_back()?.1);
        let in_arena = (self.has_allocated.load(Relaxed).then(last_before).flatten()).filter(holds);
        let in_segment = || {
            let xpmem = self.local.xpmem.as_ref()?;
            let extent = xpmem.covering(start as usize, len as usize).ok()?;
            let backing = Backing {
                id: extent.id.0 as u64,
                start: extent.base as u64,
                len: extent.len as u64,
            };
            holds(&backing).then_some((Key::IN_SEGMENT, backing))
        };
        let (kind, backing) = in_arena
            .map(|backing| (Key::IN_ARENA, backing))
            .or_else(in_segment)
            .unwrap_or_default();
        Key {
            owner: self.local.id,
            slot: Key::NO_SLOT,
            generation: 0,
            flags: rights | kind,
            start,
            len,
            backing,
        }
    }

    /// A range for our own end of a transfer. Fails unless the registration is live, holds the range,
    /// and would let the peer make the same transfer.
    pub fn pin(
        &self,
        (slot, generation): (u32, u32),
        (start, len): (u64, u64),
        direction: Direction,
    ) -> Result<Pin<'_>> {
        let mut table = lock(&self.table);
        let entry = table.entries.get_mut(slot as usize);
        let entry =
            (entry.filter(|entry| entry.generation == generation)).ok_or(Error::StaleKey)?;
        let (whole, rights) = entry.live.ok_or(Error::StaleKey)?;
        if !covers(whole.address(), whole.len() as u64, start, len) {
            return Err(Error::OutOfRange);
        }
        if rights & direction.reversed().right() == 0 {
            return Err(Error::Forbidden);
        }
        entry.pins += 1;
        let memory = whole.part((start - whole.address()) as usize, len as usize);
        Ok(Pin {
            registry: self,
            slot,
            buffer: Buffer::new(direction, memory),
        })
    }
}

impl Registration {
    /// Fails if the table was full, so that its keys open nothing.
    pub fn check_has_key(&self) -> Result<()> {
        (self.slot != Key::NO_SLOT)
            .then_some(())
            .ok_or(Error::Invalid("this process has too many registrations"))
    }

    /// A key for `part` (a start and a length), or for everything if that is not within the range.
    #[inline(always)]
    pub fn key(&self, part: Option<(u64, u64)>, revocable: bool) -> Key {
        let (start, len) = part
            .filter(|&(start, len)| len > 0 && covers(self.start, self.len, start, len))
            .unwrap_or((self.start, self.len));
        let mut key = self.registry.describe(start, len, self.rights);
        (key.slot, key.generation) = (self.slot, self.generation);
        key.flags |= if revocable { Key::REVOCABLE } else { 0 };
        key
    }

    /// Ends the registration, and waits for peers that are writing through a revocable key. Peers
    /// that are reading find out afterwards, and fail.
    pub fn revoke(mut self) {
        self.withdraw(true);
    }

    fn withdraw(&mut self, wait_for_writers: bool) {
        let Registry { local, table, .. } = &*self.registry;
        let slot = std::mem::replace(&mut self.slot, Key::NO_SLOT);
        if slot == Key::NO_SLOT || local.is_inherited() {
            return;
        }
        local.header.generations[slot as usize].store(0, Release);
        if wait_for_writers {
            local.header.writers.wait_for(slot, |writer| {
                std::thread::sleep(Duration::from_micros(100));
                !writer.has_exited(local.id.token)
            });
        }
        loop {
            let mut table = lock(table);
            let entry = &mut table.entries[slot as usize];
            entry.live = None;
            if entry.pins == 0 {
                return table.free.push(slot);
            }
            drop(table);
            std::thread::yield_now();
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.withdraw(false);
    }
}

impl Allocation {
    /// Whole pages.
    pub fn span(&self) -> SpanMut<'_> {
        self.block.mapping().span()
    }

    /// Neither we nor a peer will ever clear or unmap it, even after the registry has gone.
    pub fn keep_for_good(mut self) {
        self.life.slot = Key::NO_SLOT;
        self.block.keep_for_good();
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let registry = &self.life.registry;
        if !registry.local.is_inherited() && self.life.slot != Key::NO_SLOT {
            lock(&registry.table).allocations.remove(&self.life.start);
        }
    }
}

impl Pin<'_> {
    pub fn buffer(&self) -> Buffer<'_> {
        self.buffer
    }
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        lock(&self.registry.table).entries[self.slot as usize].pins -= 1;
    }
}
