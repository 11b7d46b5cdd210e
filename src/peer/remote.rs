//! Another process of this node, and what works towards it.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::stat::{FileStat, SFlag};
use nix::unistd::Pid;
use xpmem_shim::{Permit, SegmentId};

use super::allocations::{AllocationId, Allocations};
use super::header::{Facts, Header};
use super::liveness;
use super::local::Local;
use super::mailboxes::{Mailboxes, MappedMailbox};
use super::open::{Opened, SharedBy, open_through_proc};
use super::owner::OwnerId;
use super::page_query::{Question, Reply};
use super::wakeup::ring_doorbell;
use super::wire::{Address, ProcessId};
use crate::error::{Error, Result};
use crate::os::cma::AddressSpace;
use crate::os::datagram::{self, Name};
use crate::os::descriptor::{Descriptor, with_spare};
use crate::os::pages::Pages;
use crate::report::counters::Counter;
use crate::report::file::{ASK_DOCTOR, note_obstacle};
use crate::shm::layout::Shared;
use crate::shm::mapping::Mapping;
use crate::shm::store::Store;
use crate::sync::lock;

/// A peer that has not described its pages by then is taken to be stopped.
const PAGE_QUERY_PATIENCE: Duration = Duration::from_secs(1);
/// HPE's module allows a process only so many requests for a permit in its life.
const PERMIT_RETRY: Duration = Duration::from_secs(10);

pub struct Peer {
    pub id: ProcessId,
    pub facts: Facts,
    /// This process, in the form that the peer can check.
    pub us: OwnerId,
    pub shared_by: SharedBy,
    pub header: Shared<Header>,
    local: Arc<Local>,
    owner_id: OwnerId,
    shares_network: bool,
    pid: Option<Pid>,
    /// Kept unless it came through `/proc`, where it can be had again without holding a descriptor.
    arena: Mutex<Option<Arc<Store>>>,
    cma: OnceLock<Result<AddressSpace>>,
    cma_withdrawn: AtomicBool,
    /// For each XPMEM segment: its permit, or when that was refused.
    permits: Mutex<Vec<(u64, std::result::Result<Permit, Instant>)>>,
    allocations: Allocations,
    mailboxes: Mailboxes,
    unanswered: Mutex<Option<Question>>,
    had_closed: AtomicBool,
}

impl Peer {
    pub(super) fn open(local: &Arc<Local>, id: ProcessId) -> Result<Self> {
        let (header, shared_by, pid, arena) = with_spare(|| {
            let Opened {
                store,
                shared_by,
                pid,
            } = local.opener.open(id)?;
            let header = Header::open(&store.map_and_hold(0, Header::BYTES)?, id.token)?;
            let arena = (shared_by != SharedBy::Proc).then(|| Arc::new(store));
            Ok((header, shared_by, pid, arena))
        })?;
        let shares_network =
            shared_by == SharedBy::Socket || datagram::is_bound(Name::service(id.token))?;
        let (ours, theirs) = (local.header.facts(), header.facts());
        // UCP cannot cope with a peer that is reachable one way only.
        let reaches_us = if ours.owner_by_segment != 0 {
            shared_by == SharedBy::Sysv || theirs.ipc_view == ours.ipc_view
        } else {
            shared_by != SharedBy::Sysv || shares_network || open_relay(id, theirs)?.is_some()
        };
        if !reaches_us {
            return Err(Error::Unreachable(
                "only one of us uses System V memory, and it could not get at ours",
            ));
        }
        let [us, owner_id] = if shares_network {
            [ours.token, theirs.token]
        } else if ours.owner_by_segment != 0 && shared_by == SharedBy::Sysv {
            [ours.owner_by_segment, theirs.owner_by_segment]
        } else if ours.proc_view != 0 && ours.proc_view == theirs.proc_view {
            [&local.header, &header].map(|header| header.owner_by_pid.load(Acquire))
        } else {
            return Err(Error::Unreachable(
                "it shares with us neither a network nor a PID namespace",
            ));
        }
        .map(OwnerId);
        tracing::debug!(pid = { id.pid }, ?shared_by, shares_network, "found a peer");
        Ok(Self {
            id,
            facts: theirs,
            us,
            shared_by,
            header,
            local: Arc::clone(local),
            owner_id,
            shares_network,
            pid,
            arena: Mutex::new(arena),
            cma: OnceLock::new(),
            cma_withdrawn: AtomicBool::new(false),
            permits: Mutex::default(),
            allocations: Allocations::new(),
            mailboxes: Mailboxes::default(),
            unanswered: Mutex::default(),
            had_closed: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.header.is_alive()
    }

    /// Whether it stopped using the transport, as opposed to dying.
    pub fn has_closed(&self) -> bool {
        liveness::is_closed(&self.header.liveness) || self.had_closed.load(Relaxed)
    }

    /// Whether even its last thread has ended, so that it cannot touch our memory any more.
    pub fn has_exited(&self) -> bool {
        !self.is_alive() && (self.has_closed() || self.owner_id.has_exited(self.local.id.token))
    }

    /// Unmaps the allocations that it has freed, and once it is dead all that no key refers to.
    pub fn trim(&self) {
        if self.local.is_inherited() {
            return;
        }
        if self.is_alive() {
            self.allocations.trim(&self.header);
        } else {
            self.allocations.clear();
        }
    }

    /// Once it is dead: keeps nothing of its memory, however long endpoints to it stay open.
    pub(super) fn let_go(&self) {
        self.had_closed.store(self.has_closed(), Relaxed);
        self.header.mapping().let_go();
        self.allocations.clear();
        lock(&self.permits).clear();
        lock(&self.arena).take();
    }

    /// Maps a range of its arena.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        let is_whole = |store: &Arc<Store>| store.file().is_none_or(|file| file.get().is_ok());
        let kept = lock(&self.arena).clone().filter(is_whole);
        with_spare(|| {
            let store = match &kept {
                Some(store) => Arc::clone(store),
                None => match self.local.opener.open(self.id)? {
                    opened if opened.shared_by == SharedBy::Proc => {
                        return opened.store.map_and_hold(offset, len);
                    }
                    opened => Arc::clone(lock(&self.arena).insert(Arc::new(opened.store))),
                },
            };
            // A hold through the description that we share with the owner would never end.
            (store.reopened().as_ref().unwrap_or(&store)).map_and_hold(offset, len)
        })
    }

    /// Maps one of its mailboxes, or finds it mapped.
    pub fn map_mailbox(&self, address: Address) -> Result<Arc<MappedMailbox>> {
        (self.mailboxes).get_or_map(address, || self.map(address.offset, address.len as usize))
    }

    /// This process's token when it found the peer.
    #[inline(always)]
    pub fn our_token(&self) -> u64 {
        self.local.id.token
    }

    /// Maps one of its allocations, or finds it mapped.
    pub fn map_allocation(&self, id: AllocationId, len: usize) -> Result<Mapping> {
        (self.allocations).get_or_map((id, len), &self.header, || self.map(id.offset(), len))
    }

    /// Its address space, if `process_vm_*` may be used on it. The first call finds out.
    #[inline(always)]
    pub fn cma(&self) -> Result<AddressSpace> {
        if self.cma_withdrawn.load(Relaxed) {
            return Err(Error::Unreachable("process_vm_readv is no longer allowed"));
        }
        self.cma.get().copied().unwrap_or_else(|| self.learn_cma())
    }

    #[cold]
    fn learn_cma(&self) -> Result<AddressSpace> {
        let outcome = self.probe_cma();
        tracing::debug!(pid = { self.id.pid }, ?outcome, "probed process_vm_readv");
        if !outcome.is_err_and(Error::may_pass) {
            let _ = self.cma.set(outcome);
            if let Err(cause) = outcome
                && self.is_alive()
            {
                note_obstacle(Counter::Cma, cause, ASK_DOCTOR);
            }
        }
        outcome
    }

    /// After a refusal: a process can become non-dumpable, or get a seccomp filter, at any time.
    pub fn withdraw_cma(&self) {
        self.cma_withdrawn.store(true, Relaxed);
        let remedy = "Keep the ranks dumpable, and let seccomp filters allow process_vm_readv.";
        note_obstacle(
            Counter::Cma,
            "the kernel withdrew it during the job",
            remedy,
        );
    }

    fn probe_cma(&self) -> Result<AddressSpace> {
        if !self.local.settings.cma {
            return Err(Error::Unreachable("UCX_XPSHM_CMA is off"));
        }
        let hidden = Error::Unreachable("it is in a PID namespace that we cannot see into");
        let through = |pid| {
            let canary = self.facts.canary;
            let space = AddressSpace { pid, canary };
            (space.probe(self.id.secret)? && self.is_alive())
                .then_some(space)
                .ok_or(hidden)
        };
        // Each call counts a reference in the thread that it names. That takes a cache line from a busy
        // thread, and none from the sleeping one.
        let pid = self.pid.ok_or(hidden)?;
        let sleeper =
            liveness::holder(&self.header.liveness).filter(|_| pid.as_raw() == self.id.pid);
        (sleeper.and_then(|thread| through(thread).ok())).map_or_else(|| through(pid), Ok)
    }

    /// Access to one of its XPMEM segments.
    pub fn permit(&self, segment: u64) -> Option<Permit> {
        let xpmem = self.local.xpmem.as_ref()?;
        let mut permits = lock(&self.permits);
        permits.retain(|(_, it)| !it.as_ref().is_err_and(|when| when.elapsed() > PERMIT_RETRY));
        if let Some((_, permit)) = permits.iter().find(|(id, _)| *id == segment) {
            return permit.clone().ok();
        }
        let permit = xpmem.permit(SegmentId(segment as i64));
        tracing::debug!(pid = { self.id.pid }, error = ?permit.as_ref().err(), "asked for an XPMEM permit");
        if let Err(cause) = &permit
            && self.is_alive()
        {
            note_obstacle(Counter::Xpmem, cause, ASK_DOCTOR);
        }
        // Segment ids are reused with pids. If the peer still lives, this one was its own.
        let permit = permit.ok().filter(|_| self.is_alive());
        permits.push((segment, permit.clone().ok_or_else(Instant::now)));
        permit
    }

    /// Tells our own peers that from now on our death can harm them: see `ErrorMode`.
    pub fn before_attaching(&self) {
        self.local.header.has_attached.store(1, Relaxed);
    }

    /// What kind of memory a range of its addresses is, at some moment during the call.
    pub fn describe_pages(&self, range: &Range<u64>) -> Result<Pages> {
        let queries = &self.header.page_queries;
        let is_open = |question| matches!(queries.reply_to(question), Reply::NotYet);
        if self.is_alive() && lock(&self.unanswered).is_some_and(is_open) {
            return Err(Error::NoAnswer);
        }
        let deadline = Instant::now() + PAGE_QUERY_PATIENCE;
        loop {
            let question = queries.ask(range);
            self.wake_service();
            while is_open(question) && self.is_alive() {
                if Instant::now() > deadline {
                    *lock(&self.unanswered) = Some(question);
                    return Err(Error::NoAnswer);
                }
                // Two service threads may be asking each other.
                self.local.answer_page_queries();
                std::thread::sleep(Duration::from_micros(20));
            }
            match queries.reply_to(question) {
                Reply::Answer(pages) if pages.hold(range) => return Ok(pages),
                _ if !self.is_alive() => return Err(Error::PeerGone),
                _ => {}
            }
        }
    }

    /// Wakes its service thread, whose socket has the number that no interface has.
    pub fn wake_service(&self) {
        self.wake(Name::service(self.id.token).number);
    }

    /// Wakes its interface at an arena offset.
    #[cold]
    pub fn wake(&self, number: u64) {
        let token = self.id.token;
        if self.shares_network {
            self.local.wakeups.wake(Name { token, number });
        } else if self.shared_by == SharedBy::Sysv {
            ring_doorbell(&self.header.doorbell, number);
        } else {
            let _ = with_spare(|| {
                if let Some(relay) = open_relay(self.id, self.facts)? {
                    let _ = nix::unistd::write(relay.get()?, &number.to_ne_bytes());
                }
                Ok(())
            });
        }
    }
}

fn open_relay(id: ProcessId, facts: Facts) -> Result<Option<Descriptor>> {
    let is_relay = |file: &FileStat| file.st_ino == facts.relay_inode;
    open_through_proc(id.pid, facts.relay_fd as i32, SFlag::S_IFIFO, is_relay)
}
