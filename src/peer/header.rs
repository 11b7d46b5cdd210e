//! The start of every arena: who owns it, whether that process lives, and which keys are valid.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::liveness;
use super::page_query::PageQueries;
use super::revocation::Writers;
use super::stage::Stage;
use super::wire::VERSION;
use crate::error::{Error, Result};
use crate::shm::layout::{Shared, layout, load_record, store_record};
use crate::shm::mapping::Mapping;
use crate::sync::Word;

/// How many registrations a process can have keys for.
pub const SLOTS: u32 = 1 << 18;

const MAGIC: u64 = u64::from_le_bytes(*b"xpshm-p\0") | (VERSION as u64) << 56;

/// What a process tells its peers once.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Facts {
    pub token: u64,
    /// The address of its [`Canary`](crate::os::cma::Canary).
    pub canary: u64,
    /// See [`proc_view`](crate::os::host::proc_view).
    pub proc_view: u64,
    /// 0 unless its arena is a segment.
    pub owner_by_segment: u64,
    /// Its IPC namespace, or 0 if it has too little address space to attach a segment.
    pub ipc_view: u64,
    /// The pipe through which peers in other network namespaces wake it.
    pub relay_fd: u64,
    pub relay_inode: u64,
    /// Not 0 if it may have XPMEM attachments.
    pub uses_xpmem: u64,
}

layout! {
    pub struct Header: (128 + 2048 + size_of::<Writers>() + (1 << 20) + size_of::<Stage>()) bytes {
        magic: Word,
        facts: [Word; size_of::<Facts>() / 8],
        pub liveness: AtomicU32,
        /// See [`ring_doorbell`](super::wakeup::ring_doorbell).
        pub doorbell: AtomicU32,
        /// Its [`OwnerId`](super::owner::OwnerId) for peers with the same view of `/proc`.
        pub owner_by_pid: Word,
        /// Where in the arena it takes delegated puts.
        pub put_table: Word,
        /// Not 0 from before its first XPMEM attachment.
        pub has_attached: Word,
        _line: [Word; 3],
        pub page_queries: PageQueries,
        pub writers: Writers,
        /// The generation of the registration in each slot; 0 if there is none.
        pub generations: [AtomicU32; SLOTS as usize],
        pub stage: Stage,
    }
}

impl Header {
    pub const BYTES: usize = size_of::<Self>();

    /// # Panics
    /// Unless the mapping has [`Self::BYTES`].
    pub fn create(mapping: &Mapping, facts: Facts) -> Shared<Self> {
        let header = Shared::<Self>::at(mapping, 0).expect("it is long enough");
        store_record(&header.facts, &facts);
        header.magic.store(MAGIC, Release);
        header
    }

    /// Fails unless it is the header of the process with this token.
    pub fn open(mapping: &Mapping, token: u64) -> Result<Shared<Self>> {
        let header = Shared::<Self>::at(mapping, 0).ok_or(Error::Malformed("shared header"))?;
        match header.magic.load(Acquire) {
            MAGIC if header.facts().token == token => Ok(header),
            0 => Err(Error::PeerGone),
            _ => Err(Error::Malformed("shared header")),
        }
    }

    pub fn facts(&self) -> Facts {
        load_record(&self.facts)
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        liveness::is_held(&self.liveness)
    }
}
