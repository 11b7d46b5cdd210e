//! A peer's key, checked and ready for use.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use xpmem_shim::{Attachment, Permit};

use super::context::Context;
use super::key::{Key, rights};
use crate::error::{Error, Result};
use crate::os::cma::AddressSpace;
use crate::os::host::page_size;
use crate::peer::allocations::AllocationId;
use crate::peer::header::SLOTS;
use crate::peer::liveness;
use crate::peer::remote::Peer;
use crate::report::counters::Counter;
use crate::report::file::{ASK_DOCTOR, note_obstacle};
use crate::shm::layout::{Region, Shared};
use crate::shm::mapping::Mapping;
use crate::span::{SpanMut, covers};

pub const UNMAPPABLE: Error = Error::Unreachable("its memory cannot be mapped");

/// How a key's memory can be mapped.
#[derive(Clone)]
pub enum Mappable {
    Arena(Mapping),
    Segment(Permit),
    No,
}

/// Whether this process must outlive the key's owner.
///
/// `process_vm_*` holds the owner's address space. If the owner dies meanwhile, it is the caller that
/// closes its XPMEM attachments, and most modules answer that with SIGKILL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorMode {
    /// Those calls are kept from owners that use XPMEM.
    PeerFailure,
    /// The same, but where nothing can be mapped they serve until the owner first attaches something.
    Slices,
    None,
}

#[derive(Clone)]
pub struct RemoteKey {
    direct: Option<Direct>,
    pub wire: Key,
    /// The position of a copy of the range in the owner's stage, if one was promised.
    pub staged_at: Option<u64>,
    pub peer: Arc<Peer>,
    pub mappable: Mappable,
    pub mode: ErrorMode,
    /// The attachment behind [`Self::pointer`].
    attached: OnceLock<Arc<Attachment>>,
    used: Flag,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Clone for Flag {
    fn clone(&self) -> Self {
        Self(self.0.load(Relaxed).into())
    }
}

/// The shortest way to a peer's allocation: all of a key's checks, in a few loads.
#[derive(Clone)]
struct Direct {
    memory: Region,
    generation: Shared<AtomicU32>,
    liveness: Shared<AtomicU32>,
}

impl RemoteKey {
    /// Fails with [`Error::Unreachable`] if no path serves the key.
    #[inline(always)]
    pub fn open(context: &Context, wire: Key, mode: ErrorMode) -> Result<Self> {
        if wire.slot == Key::NO_SLOT {
            return Err(Error::Unreachable("its table of registrations is full"));
        }
        // A free slot holds generation 0.
        if wire.slot >= SLOTS || wire.generation == 0 {
            return Err(Error::Malformed("key"));
        }
        Self::open_lent(context, wire, mode)
    }

    /// As [`Self::open`], for a buffer that its owner keeps alive without a registration.
    #[inline(always)]
    pub(super) fn open_lent(context: &Context, mut wire: Key, mode: ErrorMode) -> Result<Self> {
        let staged_at = wire.unstage();
        if !wire.is_consistent() {
            return Err(Error::Malformed("key"));
        }
        let peer = context.directory.find(wire.owner)?;
        let mut obstacle = None;
        let mappable = if wire.flags & Key::IN_ARENA != 0 {
            match peer.map_allocation(AllocationId(wire.backing.id), wire.backing.len as usize) {
                Ok(mapping) => Mappable::Arena(mapping),
                Err(malformed @ Error::Malformed(_)) => return Err(malformed),
                Err(error) => {
                    if peer.is_alive() && error != Error::StaleKey {
                        note_obstacle(Counter::Memfd, error, ASK_DOCTOR);
                    }
                    obstacle = Some(error);
                    Mappable::No
                }
            }
        } else if wire.flags & Key::IN_SEGMENT != 0 {
            (peer.permit(wire.backing.id)).map_or(Mappable::No, Mappable::Segment)
        } else {
            Mappable::No
        };
        let key = Self {
            direct: None,
            wire,
            staged_at,
            peer,
            mappable,
            mode,
            attached: OnceLock::new(),
            used: Flag::default(),
        };
        if matches!(key.mappable, Mappable::No) && key.cma().is_err() {
            let no_path = Error::Unreachable("neither a mapping nor process_vm_readv is allowed");
            return Err(key.is_valid().err().or(obstacle).unwrap_or(no_path));
        }
        Ok(key)
    }

    /// Whether it holds nothing but its peer, and perhaps the mapping of an allocation that lives on.
    #[inline(always)]
    pub(super) fn is_renewable(&self) -> bool {
        let is_freed = || AllocationId(self.wire.backing.id).is_freed(&self.peer.header);
        self.direct.is_none()
            && self.peer.is_alive()
            && match self.mappable {
                Mappable::Arena(_) => !is_freed(),
                Mappable::Segment(_) => false,
                Mappable::No => !self.wire.is_mappable(),
            }
    }

    /// Makes a renewable key what [`Self::open`] would make of `wire`. Returns false if it is unlike it.
    #[inline(always)]
    pub(super) fn renew(&mut self, mut wire: Key) -> bool {
        let staged_at = wire.unstage();
        let is_alike = match self.mappable {
            Mappable::Arena(_) => {
                wire.flags & Key::IN_ARENA != 0 && { wire.backing } == { self.wire.backing }
            }
            _ => !wire.is_mappable() && self.cma().is_ok(),
        };
        let is_sound = wire.slot < SLOTS && wire.generation != 0 && wire.is_consistent();
        let renews = is_alike && is_sound && wire.owner == self.wire.owner;
        if renews {
            (self.wire, self.staged_at, self.used) = (wire, staged_at, Flag::default());
        }
        renews
    }

    /// The owner's address space, if `process_vm_*` may be used on it.
    #[inline(always)]
    pub fn cma(&self) -> Result<AddressSpace> {
        if self.shuns_cma() {
            return Err(Error::Unreachable(
                "its death in process_vm_readv could be ours",
            ));
        }
        self.peer.cma()
    }

    #[inline(always)]
    pub fn shuns_cma(&self) -> bool {
        match (self.mode, &self.mappable) {
            (ErrorMode::None, _) => false,
            (ErrorMode::Slices, Mappable::No) => self.peer.header.has_attached.load(Relaxed) != 0,
            _ => self.peer.facts.uses_xpmem != 0,
        }
    }

    /// Returns whether it has been called before.
    #[inline(always)]
    pub fn note_use(&self) -> bool {
        let was_used = self.used.0.load(Relaxed);
        (!was_used).then(|| self.used.0.store(true, Relaxed));
        was_used
    }

    pub fn is_revocable(&self) -> bool {
        self.wire.flags & Key::REVOCABLE != 0
    }

    /// Whether the key covers a range, grants a right, and is still valid.
    #[inline(always)]
    pub fn allows(&self, address: u64, len: usize, right: u32) -> Result<()> {
        self.covers(address, len, right)?;
        self.is_valid()
    }

    #[inline(always)]
    pub fn covers(&self, address: u64, len: usize, right: u32) -> Result<()> {
        if !covers(self.wire.start, self.wire.len, address, len as u64) {
            return Err(Error::OutOfRange);
        }
        if self.wire.flags & right == 0 {
            return Err(Error::Forbidden);
        }
        Ok(())
    }

    /// Asked after a read, it says whether the bytes can be trusted.
    #[inline(always)]
    pub fn is_valid(&self) -> Result<()> {
        // Orders the reads of a copy before those below.
        std::sync::atomic::fence(Acquire);
        let slot = self.peer.header.generations.get(self.wire.slot as usize);
        let is_stale = slot.is_some_and(|slot| slot.load(Acquire) != self.wire.generation);
        // In this order, as a dead peer's header may turn to zeros.
        match (self.peer.is_alive(), is_stale) {
            (false, _) => Err(Error::PeerGone),
            (true, true) => Err(Error::StaleKey),
            (true, false) => Ok(()),
        }
    }

    /// Lets [`Self::direct`] find the key's memory, if that is in the peer's arena and no revocation
    /// needs to see who writes it.
    pub fn allow_direct(&mut self) {
        if let (Mappable::Arena(mapping), false) = (&self.mappable, self.is_revocable()) {
            let (header, wire) = (&self.peer.header, self.wire);
            let offset = (wire.start - wire.backing.start) as usize;
            self.direct = Some(Direct {
                memory: Region::of(mapping, offset, wire.len as usize),
                generation: header.project(|header| &header.generations[wire.slot as usize]),
                liveness: header.project(|header| &header.liveness),
            });
        }
    }

    pub fn forgo_direct(&mut self) {
        self.direct = None;
    }

    /// A range in our own address space, if the key covers it, grants the right and is valid.
    #[inline(always)]
    pub fn direct(&self, address: u64, len: usize, right: u32) -> Option<SpanMut<'_>> {
        let direct = self.direct.as_ref()?;
        let offset = address.wrapping_sub(self.wire.start) as usize;
        let memory = direct.memory.span();
        let allowed = offset
            .checked_add(len)
            .is_some_and(|end| end <= memory.len())
            && self.wire.flags & right != 0
            && direct.generation.load(Relaxed) == self.wire.generation
            && liveness::is_held(&direct.liveness);
        allowed.then(|| memory.part(offset, len))
    }

    /// A covered range in our own address space, if it is in the peer's arena.
    #[inline(always)]
    pub fn in_arena(&self, address: u64, len: usize) -> Option<SpanMut<'_>> {
        let Mappable::Arena(mapping) = &self.mappable else {
            return None;
        };
        let offset = (address - self.wire.backing.start) as usize;
        Some(mapping.span().part(offset, len))
    }

    /// A new XPMEM attachment for a covered range, and the range's offset in it.
    pub(super) fn attach(&self, address: u64, len: usize) -> Result<(Attachment, usize)> {
        let Mappable::Segment(permit) = &self.mappable else {
            return Err(UNMAPPABLE);
        };
        self.peer.before_attaching();
        let offset = (address - self.wire.backing.start) as usize;
        let before = offset % page_size();
        let len = (before + len).next_multiple_of(page_size());
        let attachment = permit
            .attach(offset - before, len)
            .map_err(|_| UNMAPPABLE)?;
        Ok((attachment, before))
    }

    /// A pointer for the application's own loads and stores, good for as long as the key.
    pub fn pointer(&self, address: u64) -> Result<*mut u8> {
        self.allows(address, 1, rights::ALL)?;
        if let Some(span) = self.in_arena(address, 1) {
            return Ok(span.as_ptr());
        }
        let attachment = match self.attached.get() {
            Some(attachment) => attachment,
            None => {
                let (attachment, _) = self.attach(self.wire.start, self.wire.len as usize)?;
                self.attached.get_or_init(|| Arc::new(attachment))
            }
        };
        let before = (self.wire.start - self.wire.backing.start) as usize % page_size();
        let place = before + (address - self.wire.start) as usize;
        Ok(SpanMut::of_attachment(attachment).part(place, 1).as_ptr())
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        if let Mappable::Arena(mapping) = std::mem::replace(&mut self.mappable, Mappable::No) {
            drop((mapping, self.direct.take()));
            self.peer.trim();
        }
    }
}
