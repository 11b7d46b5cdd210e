//! What a process has once, however many workers it runs.

pub mod service;

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

use nix::sys::stat::fstat;
use xpmem_shim::{Choice, Unusable, Xpmem};

use crate::error::{During, Error, Result};
use crate::os::cma;
use crate::os::datagram::{self, Name};
use crate::os::guard;
use crate::os::hooks::{self, StaticSlot};
use crate::os::host;
use crate::peer::directory::Directory;
use crate::peer::header::{self, Facts, Header};
use crate::peer::owner::OwnerId;
use crate::peer::wakeup::Doorbell;
use crate::peer::wire::{Address, ProcessId};
use crate::report::counters::Ledger;
use crate::rma::cooperate::{JobTable, PutServer};
use crate::rma::registry::Registry;
use crate::runtime::service::Service;
use crate::shm::arena::{Arena, Store};
use crate::shm::mapping::Mapping;

use crate::settings::Settings;

static CURRENT: StaticSlot<Process> = StaticSlot::empty();

pub struct Process {
    pub id: ProcessId,
    pub settings: Settings,
    pub xpmem: std::result::Result<Xpmem, Unusable>,
    /// Whether a peer may be using XPMEM, even if we are not.
    pub node_has_xpmem: bool,
    pub directory: Directory,
    pub ledger: Ledger,
    pub porter: PutServer,
    /// The release of the UCX that uses the transport, for the report.
    pub ucx_release: OnceLock<String>,
    pub(crate) arena: Arena,
    pub(crate) bell: Doorbell,
    pub(crate) header: Header,
    pub(crate) registry: Registry,
    pub(crate) service: Service,
}

impl Process {
    /// This process's state, if it has been started. A forked child has none at first.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// This process's state. The first call's settings are the ones that count.
    pub fn start(settings: &Settings) -> Result<&'static Self> {
        // Holds the pid of whoever is starting, so that a child forked just then is not locked out.
        static STARTING: AtomicU32 = AtomicU32::new(0);
        let pid = std::process::id();
        while STARTING.swap(pid, Relaxed) == pid {
            std::thread::yield_now();
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        let process = Self::current().map_or_else(|| Self::create(settings), Ok);
        STARTING.store(0, std::sync::atomic::Ordering::Release);
        process
    }

    fn create(settings: &Settings) -> Result<&'static Self> {
        let token = OwnerId::token_from(host::random());
        let secret: &'static u64 = Box::leak(Box::new(host::random().max(1)));
        datagram::probe()?;
        let (arena, witness_by_segment) = new_arena(settings)?;
        let (arena_fd, arena_number) = match &arena.store {
            Store::File(file) => {
                let inode = fstat(file).during("inspecting shared memory")?.st_ino;
                (file.as_raw_fd(), inode as u32)
            }
            Store::Segment(segment) => (ProcessId::NO_FILE, segment.0 as u32),
        };
        let service = Service::bind(token)?;
        let (relay_fd, relay_inode) = service.relay()?;
        let xpmem = xpmem_shim::detect(&settings.xpmem).xpmem;
        let (_, header) = arena.allocate(header::LEN)?;
        let (porter_offset, porter) = arena.allocate(JobTable::BYTES)?;
        let facts = Facts {
            token,
            secret_address: std::ptr::from_ref(secret) as u64,
            proc_view: host::proc_view(),
            witness_by_pid: OwnerId::own_by_pid().map_or(0, |witness| witness.0),
            witness_by_segment: witness_by_segment.map_or(0, |witness| witness.0),
            ipc_view: host::ipc_view(),
            relay_fd: relay_fd as u64,
            relay_inode,
            porter_offset,
            uses_xpmem: xpmem.is_ok().into(),
        };
        let process: &'static Self = Box::leak(Box::new(Self {
            id: ProcessId {
                token,
                secret: *secret,
                pid: std::process::id() as i32,
                arena_fd,
                arena_number,
            },
            header: Header::create(header, facts),
            porter: PutServer::new(JobTable::create(porter.into())),
            settings: settings.clone(),
            node_has_xpmem: xpmem.is_ok() || host::has_xpmem_module(),
            xpmem,
            directory: Directory::default(),
            ledger: Ledger::default(),
            ucx_release: OnceLock::new(),
            registry: Registry::default(),
            arena,
            service,
            bell: Doorbell::default(),
        }));
        if witness_by_segment.is_some() {
            Doorbell::start(process)?;
        }
        Service::start(process)?;

        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            hooks::in_forked_child(disown);
            hooks::at_exit(crate::report::file::write);
        });
        match &process.xpmem {
            Ok(xpmem) => tracing::info!(variant = xpmem.variant().name(), "using XPMEM"),
            Err(reason) => tracing::info!(%reason, "not using XPMEM"),
        }
        CURRENT.set(Some(process));
        Ok(process)
    }

    /// What stands in the way of the variant that the settings force, if anything.
    pub fn forced_variant_failure(&self) -> Option<String> {
        let (Choice::Only(variant), Err(reason)) = (&self.settings.xpmem.choice, &self.xpmem)
        else {
            return None;
        };
        Some(format!(
            "UCX_XPSHM_VARIANT={variant} cannot work: {reason}. {}",
            reason.remedy()
        ))
    }

    /// Gets ready to copy, and to be copied from. Until this, signals and Yama are untouched.
    pub fn open_for_transfers(&self) {
        guard::install();
        if self.settings.cma && self.settings.ptracer {
            cma::allow_peers();
        }
    }

    /// Whether this is the parent's state, seen from a forked child. Dropping such a thing must
    /// leave shared memory as it is.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !Self::current().is_some_and(|current| std::ptr::eq(current, self))
    }

    pub(crate) fn check_not_inherited(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::Invalid(
                "this object belongs to the process that forked this one",
            ));
        }
        Ok(())
    }

    /// Zeroed memory that peers can map. It lasts until the block is dropped.
    pub fn share(&'static self, len: usize) -> Result<(Block, Mapping)> {
        self.check_not_inherited()?;
        let (offset, mapping) = self.arena.allocate(len)?;
        Ok((
            Block {
                process: self,
                offset,
                len: mapping.span().len(),
            },
            mapping,
        ))
    }
}

/// With a witness for the same IPC namespace, if the arena is a segment.
fn new_arena(settings: &Settings) -> Result<(Arena, Option<OwnerId>)> {
    let in_file = || Ok((Arena::new()?, None));
    let in_segment = || Ok((Arena::in_segment()?, Some(OwnerId::own_by_segment()?)));
    match settings.sysv {
        Some(true) => in_segment(),
        None if host::shares_only_ipc() => in_segment().or_else(|error: Error| {
            tracing::info!(%error, "not using System V memory");
            in_file()
        }),
        _ => in_file(),
    }
}

extern "C" fn disown() {
    if let Some(parent) = CURRENT.get() {
        parent.service.disown();
        CURRENT.set(None);
    }
}

/// A range of this process's arena.
pub struct Block {
    process: &'static Process,
    pub offset: u64,
    len: usize,
}

impl Block {
    /// Wakes whoever sleeps on this block's interface.
    pub fn wake(&self) {
        self.process.service.wake(Name {
            token: self.process.id.token,
            number: self.offset,
        });
    }

    /// Leaves the first `len` bytes in place when the block is dropped.
    pub fn spare(&mut self, len: usize) {
        let len = len.next_multiple_of(host::page_size()).min(self.len);
        (self.offset, self.len) = (self.offset + len as u64, self.len - len);
    }

    pub fn address(&self, kind: u32) -> Address {
        Address {
            process: self.process.id,
            offset: self.offset,
            len: self.len as u32,
            kind,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            self.process.arena.discard(self.offset, self.len);
        }
    }
}

/// Every update under these locks leaves the data whole, so a panic elsewhere does not matter.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
