//! Another process of this node, and what works towards it.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use nix::sys::stat::{FileStat, SFlag};
use nix::unistd::Pid;
use xpmem_shim::{Permit, SegmentId};

use crate::error::{Error, Result};
use crate::os::cma::{self, Direction};
use crate::os::datagram::{self, Name};
use crate::peer::directory::{Opened, SharedBy, kind, open_arena_through_proc, open_through_proc};
use crate::peer::header::{self, Facts, Header};
use crate::peer::owner::OwnerId;
use crate::peer::wakeup::Doorbell;
use crate::peer::wire::{Backing, ProcessId};
use crate::runtime::{Process, lock};
use crate::shm::arena::Store;
use crate::shm::mapping::Mapping;
use crate::span::Span;

/// How many of a peer's allocations stay mapped while no key refers to them.
const KEPT_ALLOCATIONS: usize = 16;

pub struct Peer {
    pub id: ProcessId,
    /// This process, in the form that the peer can check.
    pub our_owner_id: OwnerId,
    pub shared_by: SharedBy,
    pub(crate) header: Header,
    process: &'static Process,
    witness: OwnerId,
    shares_network: bool,
    uses_xpmem: bool,
    pid: Option<Pid>,
    /// Kept unless it came through `/proc`, where it can be had again without holding a descriptor.
    arena: OnceLock<Store>,
    cma: OnceLock<Result<Pid>>,
    cma_withdrawn: AtomicBool,
    permits: Mutex<Vec<(u64, Option<Permit>)>>,
    /// Least recently used first.
    allocations: Mutex<Vec<(u64, Arc<Mapping>)>>,
}

impl Peer {
    pub(crate) fn new(process: &'static Process, id: ProcessId, opened: Opened) -> Result<Self> {
        let Opened {
            store,
            shared_by,
            pid,
        } = opened;
        let header = Header::open(store.map(0, header::LEN)?, id.token)?;
        let arena = match shared_by {
            SharedBy::Proc => OnceLock::new(),
            _ => OnceLock::from(store),
        };
        let shares_network =
            shared_by == SharedBy::Socket || datagram::is_bound(Name::service(id.token))?;
        let (ours, theirs) = (process.header.facts(), header.facts());
        // UCP cannot cope with a peer that is reachable one way only.
        let reaches_us = if ours.witness_by_segment != 0 {
            shared_by == SharedBy::Sysv || theirs.ipc_view == ours.ipc_view
        } else {
            shared_by != SharedBy::Sysv || shares_network || open_relay(id, theirs).is_some()
        };
        if !reaches_us {
            return Err(Error::Unreachable(
                "only one of us uses System V memory, and it could not get at ours",
            ));
        }
        let (our_owner_id, witness) = if shares_network {
            (
                OwnerId::by_socket(ours.token),
                OwnerId::by_socket(theirs.token),
            )
        } else if ours.witness_by_segment != 0 && shared_by == SharedBy::Sysv {
            (
                OwnerId(ours.witness_by_segment),
                OwnerId(theirs.witness_by_segment),
            )
        } else if ours.proc_view != 0 && ours.proc_view == theirs.proc_view {
            (OwnerId(ours.witness_by_pid), OwnerId(theirs.witness_by_pid))
        } else {
            return Err(Error::Unreachable(
                "it shares with us neither a network nor a PID namespace",
            ));
        };
        tracing::debug!(pid = { id.pid }, ?shared_by, shares_network, "found a peer");
        Ok(Self {
            id,
            our_owner_id,
            shared_by,
            header,
            process,
            witness,
            shares_network,
            uses_xpmem: theirs.uses_xpmem != 0,
            pid,
            arena,
            cma: OnceLock::new(),
            cma_withdrawn: AtomicBool::new(false),
            permits: Mutex::default(),
            allocations: Mutex::default(),
        })
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.header.is_alive()
    }

    /// Whether even its last thread has ended, so that it cannot touch our memory any more.
    pub fn has_exited(&self) -> bool {
        // A witness by pid holds the address space for a moment: see `ErrorMode`. So it is asked last.
        let shows_arena = || !self.shares_network && open_arena_through_proc(self.id).is_some();
        !self.is_alive() && !shows_arena() && self.witness.has_exited(self.process.id.token)
    }

    /// Maps a range of its arena.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        if let Some(store) = self.arena.get() {
            return store.map(offset, len);
        }
        let opened = self.process.directory.open_arena(self.id)?;
        match opened.shared_by {
            SharedBy::Proc => opened.store.map(offset, len),
            _ => self.arena.get_or_init(|| opened.store).map(offset, len),
        }
    }

    /// Maps one of its allocations, or finds it mapped.
    pub fn map_allocation(&self, backing: Backing) -> Result<Arc<Mapping>> {
        let mut kept = lock(&self.allocations);
        let matches = |(id, mapping): &(u64, Arc<Mapping>)| {
            *id == backing.id && mapping.span().len() as u64 == backing.len
        };
        if let Some(index) = kept.iter().rposition(matches) {
            kept[index..].rotate_left(1);
            return Ok(Arc::clone(&kept[kept.len() - 1].1));
        }
        drop(kept);
        let mapping = Arc::new(self.map(backing.id, backing.len as usize)?);
        let mut kept = lock(&self.allocations);
        let _evicted = (kept.len() >= KEPT_ALLOCATIONS).then(|| kept.remove(0));
        kept.push((backing.id, Arc::clone(&mapping)));
        drop(kept);
        Ok(mapping)
    }

    /// Its pid, if `process_vm_*` may be used on it. The first call finds out.
    pub fn cma(&self) -> Result<Pid> {
        if self.cma_withdrawn.load(Relaxed) {
            return Err(Error::Unreachable("process_vm_readv is no longer allowed"));
        }
        *self.cma.get_or_init(|| {
            let outcome = self.probe_cma();
            tracing::debug!(pid = { self.id.pid }, ?outcome, "probed process_vm_readv");
            outcome
        })
    }

    pub fn uses_xpmem(&self) -> bool {
        self.uses_xpmem
    }

    /// After a refusal: a process can become non-dumpable, or get a seccomp filter, at any time.
    pub fn withdraw_cma(&self) {
        self.cma_withdrawn.store(true, Relaxed);
    }

    fn probe_cma(&self) -> Result<Pid> {
        if !self.process.settings.cma {
            return Err(Error::Unreachable("UCX_XPSHM_CMA is off"));
        }
        let hidden = Error::Unreachable("it is in a PID namespace that we cannot see into");
        let pid = self.pid.ok_or(hidden)?;
        let address = self.header.facts().secret_address;
        let mut secret = [0; 8];
        cma::copy(pid, Direction::Get, Span::of_mut(&mut secret), address)?;
        if u64::from_ne_bytes(secret) != self.id.secret || !self.is_alive() {
            return Err(hidden);
        }
        // A seccomp filter can deny one call and allow the other.
        cma::copy(pid, Direction::Put, Span::of_mut(&mut secret), address)?;
        Ok(pid)
    }

    /// Access to one of its XPMEM segments. HPE's module allows a process only so many requests in
    /// its life, so each answer is kept.
    pub fn permit(&self, segment: u64) -> Option<Permit> {
        let xpmem = self.process.xpmem.as_ref().ok()?;
        let mut permits = lock(&self.permits);
        if let Some((_, permit)) = permits.iter().find(|(id, _)| *id == segment) {
            return permit.clone();
        }
        let permit = xpmem.permit(SegmentId(segment as i64));
        tracing::debug!(pid = { self.id.pid }, error = ?permit.as_ref().err(), "asked for an XPMEM permit");
        // Segment ids are reused with pids. If the peer still lives, this one was its own.
        let permit = permit.ok().filter(|_| self.is_alive());
        permits.push((segment, permit.clone()));
        permit
    }

    /// Wakes its service thread, whose socket has the number that no interface has.
    pub fn wake_service(&self) {
        self.wake(Name::service(self.id.token).number);
    }

    /// Wakes its interface at an arena offset.
    #[cold]
    pub fn wake(&self, offset: u64) {
        if self.shares_network {
            return self.process.service.wake(Name {
                token: self.id.token,
                number: offset,
            });
        }
        if self.shared_by == SharedBy::Sysv {
            return Doorbell::ring(self.header.bell(), offset);
        }
        if let Some(relay) = open_relay(self.id, self.header.facts()) {
            let _ = nix::unistd::write(relay, &offset.to_ne_bytes());
        }
    }
}

fn open_relay(id: ProcessId, facts: Facts) -> Option<OwnedFd> {
    let is_relay =
        |file: &FileStat| kind(file) == SFlag::S_IFIFO && file.st_ino == facts.relay_inode;
    open_through_proc(id.pid, facts.relay_fd as i32, is_relay)
}
