//! A peer's allocations that this process has mapped.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Acquire;

use nix::sys::resource::Resource;

use super::header::{Header, SLOTS};
use crate::error::{Error, Result};
use crate::os::limits;
use crate::shm::mapping::Mapping;
use crate::sync::lock;

/// How many stay mapped while no key refers to them.
const KEPT: usize = 16;
/// Together they take at most this share of a limited address space.
const ADDRESS_SPACE_SHARE: u64 = 16;

/// Where an allocation is in its arena, and the registration that lasts exactly as long.
///
/// | Bits | Hold |
/// |---|---|
/// | 0..34 | Its offset, in units of 4 KiB |
/// | 34..52 | The registration's slot |
/// | 52..64 | The low bits of its generation |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocationId(pub u64);

impl AllocationId {
    pub fn new(offset: u64, slot: u32, generation: u32) -> Self {
        Self(offset >> 12 | u64::from(slot) << 34 | u64::from(generation) << 52)
    }

    pub fn offset(self) -> u64 {
        (self.0 & ((1 << 34) - 1)) << 12
    }

    /// It can miss that an allocation was freed, but never says so of a live one.
    pub fn is_freed(self, header: &Header) -> bool {
        let generation = header.generations[(self.0 >> 34) as usize % SLOTS as usize].load(Acquire);
        generation == 0 || u64::from(generation) & 0xfff != self.0 >> 52
    }
}

/// Least recently used first. Mappings are dropped outside the lock, as UCX hooks `munmap`.
pub struct Allocations {
    kept: Mutex<Vec<(AllocationId, Mapping)>>,
    max_bytes: u64,
}

impl Allocations {
    pub fn new() -> Self {
        Self {
            kept: Mutex::default(),
            max_bytes: limits::limit(Resource::RLIMIT_AS) / ADDRESS_SPACE_SHARE,
        }
    }

    pub fn get_or_map(
        &self,
        (id, len): (AllocationId, usize),
        header: &Header,
        map: impl FnOnce() -> Result<Mapping>,
    ) -> Result<Mapping> {
        let mut kept = lock(&self.kept);
        if let Some(index) = kept.iter().rposition(|it| it.0 == id && it.1.len() == len) {
            kept[index..].rotate_left(1);
            return Ok(kept[kept.len() - 1].1.clone());
        }
        drop(kept);
        self.trim(header);
        let mapping = map()?;
        // Only from now on can the range not pass to another allocation.
        if id.is_freed(header) {
            return Err(Error::StaleKey);
        }
        lock(&self.kept).push((id, mapping.clone()));
        Ok(mapping)
    }

    /// Unmaps those that no key refers to, if they were freed or are too many.
    pub fn trim(&self, header: &Header) {
        let (mut unused, mut room, mut dropped) = (0, self.max_bytes, Vec::new());
        let mut kept = lock(&self.kept);
        for index in (0..kept.len()).rev() {
            let (id, mapping) = &kept[index];
            if !mapping.has_clones() {
                (unused, room) = (unused + 1, room.saturating_sub(mapping.len() as u64));
                if unused > KEPT || room == 0 || id.is_freed(header) {
                    dropped.push(kept.remove(index));
                }
            }
        }
        drop(kept);
    }

    pub fn clear(&self) {
        let _dropped = std::mem::take(&mut *lock(&self.kept));
    }
}

/// After a copy that the owner's freeing has overtaken: gives back the pages that it filled again.
pub fn clear_if_freed(id: AllocationId, mapping: &Mapping, header: &Header) {
    // The header of a dead owner may have been let go, while its forked child has the pages.
    if id.is_freed(header) && header.is_alive() && !limits::overcommit_is_strict() {
        mapping.discard_pages(0);
    }
}
