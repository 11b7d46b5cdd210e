//! A peer's key, checked and ready for use.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock};

use nix::unistd::Pid;
use xpmem_shim::{Attachment, Permit};

use crate::error::{Error, Result};
use crate::os::host::page_size;
use crate::os::pages;
use crate::peer::header::{Notice, SLOTS};
use crate::peer::remote::Peer;
use crate::peer::wire::{Key, covers};
use crate::rma::direct::Direct;
use crate::rma::registry::NO_SLOT;
use crate::runtime::Process;
use crate::shm::mapping::Mapping;
use crate::span::Span;

/// How a key's memory can be mapped.
#[derive(Clone)]
pub enum Mappable {
    Arena(Arc<Mapping>),
    Segment(Permit),
    No,
}

/// Whether this process must outlive the key's owner.
///
/// `process_vm_*` holds the owner's address space. If the owner dies meanwhile, it is the caller that
/// closes its XPMEM windows, and most modules answer that with SIGKILL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorMode {
    /// Those calls are kept from owners that use XPMEM.
    PeerFailure,
    None,
}

#[derive(Clone)]
pub struct RemoteKey {
    direct: Option<Direct>,
    pub wire: Key,
    pub peer: Arc<Peer>,
    pub mappable: Mappable,
    caution: ErrorMode,
    /// The attachment behind [`Self::pointer`].
    attached: OnceLock<Arc<Attachment>>,
}

impl RemoteKey {
    /// Fails with [`Error::Unreachable`] if no path serves the key.
    pub fn open(process: &'static Process, wire: Key, caution: ErrorMode) -> Result<Self> {
        if wire.slot == NO_SLOT {
            return Err(Error::Unreachable("its table of registrations is full"));
        }
        // A free slot holds generation 0.
        if wire.slot >= SLOTS || wire.generation == 0 {
            return Err(Error::Malformed("key"));
        }
        let mut key = Self::open_lent(process, wire, caution)?;
        if let Mappable::Arena(mapping) = &key.mappable
            && !key.is_revocable()
        {
            key.direct = Some(Direct::new(&wire, mapping, &key.peer));
        }
        Ok(key)
    }

    /// As [`Self::open`], for a buffer that its owner keeps alive without a registration.
    pub(crate) fn open_lent(
        process: &'static Process,
        wire: Key,
        caution: ErrorMode,
    ) -> Result<Self> {
        if !wire.is_consistent() {
            return Err(Error::Malformed("key"));
        }
        let peer = process.directory.find(process, wire.owner)?;
        let mappable = if wire.flags & Key::IN_ARENA != 0 {
            match peer.map_allocation(wire.backing) {
                Err(malformed @ Error::Malformed(_)) => return Err(malformed),
                mapped => mapped.map_or(Mappable::No, Mappable::Arena),
            }
        } else if wire.flags & Key::IN_SEGMENT != 0 {
            peer.permit(wire.backing.id)
                .map_or(Mappable::No, Mappable::Segment)
        } else {
            Mappable::No
        };
        let key = Self {
            direct: None,
            wire,
            peer,
            mappable,
            caution,
            attached: OnceLock::new(),
        };
        if matches!(key.mappable, Mappable::No) && key.cma().is_err() {
            return Err(Error::Unreachable(
                "neither a mapping nor process_vm_readv is allowed",
            ));
        }
        Ok(key)
    }

    /// The owner's pid, if `process_vm_*` may be used on it.
    pub fn cma(&self) -> Result<Pid> {
        if self.shuns_cma() {
            return Err(Error::Unreachable(
                "its death in process_vm_readv could be ours",
            ));
        }
        self.peer.cma()
    }

    pub fn shuns_cma(&self) -> bool {
        self.caution == ErrorMode::PeerFailure && self.peer.uses_xpmem()
    }

    /// Whether it is [`ErrorMode`], and not a setting, that keeps us from `process_vm_*`.
    pub fn forgoes_cma(&self, process: &Process) -> bool {
        self.shuns_cma() && process.settings.cma
    }

    /// Whether that leaves windows as the one way to the memory.
    pub fn has_only_windows(&self, process: &Process) -> bool {
        matches!(self.mappable, Mappable::Segment(_)) && self.forgoes_cma(process)
    }

    pub fn is_revocable(&self) -> bool {
        self.wire.flags & Key::REVOCABLE != 0
    }

    /// Whether a page of the owner's is known to be anonymous, and its own.
    pub(crate) fn has_private_page(&self, process: &Process, address: u64) -> bool {
        // Asking /proc would hold its address space too.
        if self.shuns_cma() {
            return self.wire.flags & Key::PRIVATE != 0;
        }
        let proc_is_ours = process.header.facts().proc_view != 0;
        proc_is_ours && self.cma().is_ok_and(|pid| pages::is_private(pid, address))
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
        let Key {
            slot, generation, ..
        } = self.wire;
        if !self.peer.is_alive() {
            Err(Error::PeerGone)
        } else if slot != NO_SLOT && self.peer.header.generation(slot).load(Relaxed) != generation {
            Err(Error::StaleKey)
        } else {
            Ok(())
        }
    }

    /// Holds off the owner's revocation, if it may revoke. Check the key's validity afterwards.
    pub(crate) fn announce_write(&self, process: &Process) -> Option<Notice<'_>> {
        let header = &self.peer.header;
        self.is_revocable().then(|| {
            header.announce_write(self.wire.slot, self.peer.our_owner_id, process.id.token)
        })
    }

    /// Makes [`Self::direct`] find nothing.
    pub fn forgo_direct(&mut self) {
        self.direct = None;
    }

    /// A range in our own address space, if it is in the peer's arena and the key allows its use.
    #[inline(always)]
    pub fn direct(&self, address: u64, len: usize, right: u32) -> Option<Span<'_>> {
        self.direct.as_ref()?.reach(address, len, right)
    }

    /// A covered range in our own address space, if it is in the peer's arena.
    #[inline(always)]
    pub fn in_arena(&self, address: u64, len: usize) -> Option<Span<'_>> {
        let Mappable::Arena(mapping) = &self.mappable else {
            return None;
        };
        Some(
            mapping
                .span()
                .part((address - self.wire.backing.start) as usize, len),
        )
    }

    /// A pointer for the application's own loads and stores, good for as long as the key.
    pub fn pointer(&self, address: u64) -> Result<*mut u8> {
        self.allows(address, 1, crate::peer::wire::rights::ALL)?;
        if let Some(span) = self.in_arena(address, 1) {
            return Ok(span.as_ptr());
        }
        let unmappable = Error::Unreachable("its memory cannot be mapped");
        let Mappable::Segment(permit) = &self.mappable else {
            return Err(unmappable);
        };
        let offset = (self.wire.start - self.wire.backing.start) as usize;
        let first = offset - offset % page_size();
        let attachment = match self.attached.get() {
            Some(attachment) => attachment,
            None => {
                let len = (offset + self.wire.len as usize - first).next_multiple_of(page_size());
                let attachment = permit.attach(first, len).map_err(|_| unmappable)?;
                self.attached.get_or_init(|| Arc::new(attachment))
            }
        };
        let place = (address - self.wire.backing.start) as usize - first;
        Ok(Span::of_attachment(attachment).part(place, 1).as_ptr())
    }
}
