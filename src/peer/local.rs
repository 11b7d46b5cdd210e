//! This process, as its peers know it.

use std::sync::{Arc, Mutex};

use nix::sys::resource::Resource;
use xpmem_shim::Xpmem;

use super::header::{Facts, Header};
use super::open::Opener;
use super::owner::OwnerId;
use super::wakeup::Wakeups;
use super::wire::{Address, ProcessId};
use crate::error::{Error, Result};
use crate::hash::digest;
use crate::os::cma::Canary;
use crate::os::descriptor::Spare;
use crate::os::fork::Birth;
use crate::os::{host, limits};
use crate::settings::Settings;
use crate::shm::arena::{Arena, Block};
use crate::shm::layout::Shared;
use crate::shm::segment::{SEGMENT_BYTES, Segment};
use crate::shm::store::Store;

pub struct Local {
    pub id: ProcessId,
    /// The same in every container of this node, and on no other node.
    pub node: u64,
    pub settings: Settings,
    pub xpmem: Option<Xpmem>,
    pub arena: Arc<Arena>,
    pub header: Shared<Header>,
    pub wakeups: Wakeups,
    pub(super) opener: Opener,
    answering: Mutex<()>,
    birth: Birth,
    _held: (Block, Canary, Spare),
}

impl Local {
    /// It counts as alive only once a thread holds its liveness word.
    pub fn new(settings: &Settings, xpmem: Option<Xpmem>) -> Result<Self> {
        let (token, secret) = (OwnerId::new_token(), host::random().max(1));
        let node = digest(&host::node_name()?);
        let (arena, owner_by_segment) = new_arena(settings)?;
        let (arena_fd, arena_number) = match arena.store() {
            Store::File(file) => (file.number(), file.inode() as u32),
            Store::Segment(segment) => (ProcessId::NO_FILE, segment.0 as u32),
        };
        let (wakeups, canary) = (Wakeups::new(token)?, Canary::new(secret)?);
        let can_attach = limits::limit(Resource::RLIMIT_AS) > SEGMENT_BYTES;
        let facts = Facts {
            token,
            canary: canary.address(),
            proc_view: host::proc_view(),
            owner_by_segment: owner_by_segment.map_or(0, |owner| owner.0),
            ipc_view: u64::from(can_attach) * host::namespace("ipc").max(1),
            relay_fd: wakeups.relay[0].number() as u64,
            relay_inode: wakeups.relay[0].inode(),
            uses_xpmem: xpmem.is_some().into(),
        };
        let mut first = arena.allocate(Header::BYTES)?;
        // Peers read there that we have closed.
        first.keep_for_peers(1);
        Ok(Self {
            id: ProcessId {
                token,
                secret,
                pid: std::process::id() as i32,
                arena_fd,
                arena_number,
            },
            node,
            settings: settings.clone(),
            xpmem,
            arena,
            header: Header::create(first.mapping(), facts),
            wakeups,
            opener: Opener::default(),
            answering: Mutex::new(()),
            birth: Birth::now(),
            _held: (first, canary, Spare::set_aside()),
        })
    }

    /// Whether this is the parent's state, seen from a forked child. Dropping such a thing must leave
    /// shared memory as it is, and take no lock.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    pub fn check_not_inherited(&self) -> Result<()> {
        (!self.is_inherited()).then_some(()).ok_or(Error::INHERITED)
    }

    /// A new address for an interface whose shared memory is `block`.
    pub fn address_of(&self, block: &Block, kind: u32) -> Address {
        Address {
            offset: block.offset(),
            len: block.mapping().len() as u32,
            ..self.address_without_memory(kind)
        }
    }

    pub fn address_without_memory(&self, kind: u32) -> Address {
        Address {
            process: self.id,
            // It also names the interface's socket, so it is odd, as no block's offset is.
            offset: host::random() | 1,
            len: 0,
            kind,
            serial: host::random().max(1),
        }
    }

    pub fn answer_page_queries(&self) {
        if let Ok(_only) = self.answering.try_lock() {
            self.header.page_queries.answer_all();
        }
    }
}

/// With an id for the same IPC namespace, if the arena is a segment.
fn new_arena(settings: &Settings) -> Result<(Arc<Arena>, Option<OwnerId>)> {
    let in_file = || Ok((Arena::new()?, None));
    let in_segment = || Ok((Arena::in_segment()?, Some(OwnerId::own_by_segment()?)));
    Segment::remove_leftovers();
    match settings.sysv {
        Some(true) => in_segment(),
        None if host::shares_only_ipc() => in_segment().or_else(|error: Error| {
            tracing::info!(%error, "not using System V memory");
            in_file()
        }),
        _ => in_file(),
    }
}
