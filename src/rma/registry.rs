//! The memory that this process lets its peers use.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Release;

use crate::error::{Error, Result};
use crate::os::pages;
use crate::peer::header::SLOTS;
use crate::peer::wire::{Backing, Key, covers};
use crate::runtime::{Block, Process, lock};
use crate::shm::mapping::Mapping;
use crate::span::Span;

/// The slot of a registration that found the table full, and of a buffer that is only lent.
pub const NO_SLOT: u32 = u32::MAX;

#[derive(Default)]
pub struct Registry(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: Vec<Entry>,
    free: Vec<u32>,
    /// What was allocated in the arena, by address.
    allocations: BTreeMap<u64, Backing>,
}

#[derive(Default)]
struct Entry {
    live: Option<(Region, u32)>,
    generation: u32,
    /// Threads of this process that are copying within it for a peer.
    pins: u32,
}

#[derive(Clone, Copy)]
struct Region(Span<'static>);

// SAFETY: a span is only an address and a length, and its promise is made for the whole process.
#[allow(unsafe_code)]
unsafe impl Send for Region {}

/// Memory that peers may use until this is dropped.
pub struct Registration {
    process: &'static Process,
    start: u64,
    len: u64,
    rights: u32,
    slot: u32,
    generation: u32,
    allocation: Option<(Block, Mapping)>,
}

impl Registration {
    /// `memory` need last only as long as the registration.
    pub fn new(process: &'static Process, memory: Span<'static>, rights: u32) -> Result<Self> {
        let (start, len) = (memory.address(), memory.len() as u64);
        if start.checked_add(len).is_none() {
            return Err(Error::Invalid(
                "the range passes the end of the address space",
            ));
        }
        process.check_not_inherited()?;
        let mut table = lock(&process.registry.0);
        let mut slot = table.free.pop().unwrap_or(table.entries.len() as u32);
        let mut generation = 0;
        if slot < SLOTS {
            if slot as usize == table.entries.len() {
                table.entries.push(Entry::default());
            }
            let entry = &mut table.entries[slot as usize];
            generation = entry.generation.checked_add(1).unwrap_or(1);
            *entry = Entry {
                live: Some((Region(memory), rights)),
                generation,
                pins: 0,
            };
            process.header.generation(slot).store(generation, Release);
        } else {
            slot = NO_SLOT;
        }
        Ok(Self {
            process,
            start,
            len,
            rights,
            slot,
            generation,
            allocation: None,
        })
    }

    /// Allocates zeroed memory that peers can map, and registers it.
    #[allow(unsafe_code)]
    pub fn allocate(process: &'static Process, len: usize, rights: u32) -> Result<Self> {
        let (block, mapping) = process.share(len)?;
        // SAFETY: the registration owns the mapping, and withdraws the span before it unmaps it.
        let memory = unsafe { Span::new(mapping.span().as_ptr(), mapping.span().len()) };
        let mut registration = Self::new(process, memory, rights)?;
        let backing = Backing {
            id: block.offset,
            start: registration.start,
            len: registration.len,
        };
        lock(&process.registry.0)
            .allocations
            .insert(backing.start, backing);
        registration.allocation = Some((block, mapping));
        Ok(registration)
    }

    /// The memory, if it was allocated here.
    pub fn allocated(&self) -> Option<Span<'_>> {
        self.allocation.as_ref().map(|(_, mapping)| mapping.span())
    }

    /// A key for `part` (a start and a length), or for everything if that is not within the range.
    pub fn key(&self, part: Option<(u64, u64)>, revocable: bool) -> Key {
        let (start, len) = part
            .filter(|&(start, len)| len > 0 && covers(self.start, self.len, start, len))
            .unwrap_or((self.start, self.len));
        let mut key = describe(self.process, start, len, self.rights);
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
        let process = self.process;
        let slot = std::mem::replace(&mut self.slot, NO_SLOT);
        if slot == NO_SLOT || process.is_inherited() {
            return;
        }
        process.header.generation(slot).store(0, Release);
        if wait_for_writers {
            process.header.wait_for_writers(slot, process.id.token);
        }
        loop {
            let mut table = lock(&process.registry.0);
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
        if self.allocation.is_some() && !self.process.is_inherited() {
            lock(&self.process.registry.0)
                .allocations
                .remove(&self.start);
        }
    }
}

/// Sets [`Key::PRIVATE`] if that is true, for a peer that must outlive us and so cannot look.
pub fn vouch_for(key: &mut Key) {
    if key.flags & Key::IN_SEGMENT != 0 && pages::is_private("self", key.start + key.len / 2) {
        key.flags |= Key::PRIVATE;
    }
}

/// A key to a range of this process that belongs to no registration. The backing is looked up each
/// time, as UCX may keep a registration for longer than the memory under it.
pub fn describe(process: &Process, start: u64, len: u64, rights: u32) -> Key {
    let holds = |backing: &Backing| covers(backing.start, backing.len, start, len);
    let in_arena = {
        let table = lock(&process.registry.0);
        table
            .allocations
            .range(..=start)
            .next_back()
            .map(|(_, &backing)| backing)
            .filter(holds)
    };
    let in_segment = || {
        let extent = process
            .xpmem
            .as_ref()
            .ok()?
            .covering(start as usize, len as usize)
            .ok()?;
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
        owner: process.id,
        slot: NO_SLOT,
        generation: 0,
        flags: rights | kind,
        start,
        len,
        backing,
    }
}

/// Keeps part of a registration alive while this process copies within it for a peer.
pub struct Pin {
    process: &'static Process,
    slot: u32,
    memory: Span<'static>,
}

impl Pin {
    /// Fails unless the registration is live, holds the range and grants the right.
    pub fn new(
        process: &'static Process,
        slot: u32,
        generation: u32,
        start: u64,
        len: u64,
        right: u32,
    ) -> Result<Self> {
        let mut table = lock(&process.registry.0);
        let entry = table
            .entries
            .get_mut(slot as usize)
            .filter(|entry| entry.generation == generation);
        let entry = entry.ok_or(Error::StaleKey)?;
        let (Region(whole), rights) = entry.live.ok_or(Error::StaleKey)?;
        if !covers(whole.address(), whole.len() as u64, start, len) {
            return Err(Error::OutOfRange);
        }
        if rights & right == 0 {
            return Err(Error::Forbidden);
        }
        entry.pins += 1;
        Ok(Self {
            process,
            slot,
            memory: whole.part((start - whole.address()) as usize, len as usize),
        })
    }

    pub fn memory(&self) -> Span<'_> {
        self.memory
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        lock(&self.process.registry.0).entries[self.slot as usize].pins -= 1;
    }
}
