//! The shortest way to a peer's allocation: all of a key's checks, in a few loads.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::peer::liveness;
use crate::peer::remote::Peer;
use crate::peer::wire::{Key, covers};
use crate::shm::mapping::Mapping;
use crate::span::Span;

#[derive(Clone)]
pub struct Direct {
    start: u64,
    len: u64,
    /// What turns the peer's addresses into ours.
    shift: u64,
    rights: u32,
    generation: u32,
    generation_word: *const AtomicU32,
    life_word: *const AtomicU32,
    /// What the addresses above point into.
    _owners: (Arc<Mapping>, Arc<Peer>),
}

// SAFETY: the pointers are to atomics that the struct keeps alive.
unsafe impl Send for Direct {}
// SAFETY: as above.
unsafe impl Sync for Direct {}

impl Direct {
    /// # Panics
    /// Unless the key has a slot, and `mapping` is its backing.
    pub fn new(key: &Key, mapping: &Arc<Mapping>, peer: &Arc<Peer>) -> Self {
        let local = mapping
            .span()
            .part((key.start - key.backing.start) as usize, key.len as usize);
        Self {
            start: key.start,
            len: key.len,
            shift: local.address().wrapping_sub(key.start),
            rights: key.flags,
            generation: key.generation,
            generation_word: peer.header.generation(key.slot),
            life_word: peer.header.life(),
            _owners: (Arc::clone(mapping), Arc::clone(peer)),
        }
    }

    /// The range in our own address space, if the key covers it, grants the right and is valid.
    #[inline(always)]
    pub fn reach(&self, address: u64, len: usize, right: u32) -> Option<Span<'_>> {
        // SAFETY: the words are in the peer's header, and a covered range is in the mapping.
        unsafe {
            let allowed = covers(self.start, self.len, address, len as u64)
                && self.rights & right != 0
                && (*self.generation_word).load(Relaxed) == self.generation
                && liveness::is_held(&*self.life_word);
            allowed.then(|| Span::new(address.wrapping_add(self.shift) as *const u8, len))
        }
    }
}
