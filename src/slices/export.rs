//! The side that owns the buffer.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::session::{KEY_LEN, Session};
use crate::cpu::copy;
use crate::os::guard::{self, Cover};
use crate::peer::wire::Record;
use crate::rma::key::{Key, rights};
use crate::rma::registry::{Allocation, Registration};
use crate::span::{Buffer, Span, SpanMut, covers};
use crate::{Error, Result};

/// What the holder of a key may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Gather.
    Read,
    /// Gather and scatter.
    ReadWrite,
}

impl Rights {
    fn bits(self) -> u32 {
        match self {
            Self::Read => rights::GET,
            Self::ReadWrite => rights::GET | rights::PUT,
        }
    }
}

/// A buffer that peers can reach through its [key](Self::key).
///
/// Peers may write it at any time, so it lends no reference to its bytes. Dropping it revokes the
/// key, and waits for scatters that are under way.
pub struct Export {
    /// `None` once revoked.
    registration: Option<Registration>,
    owner: Owner,
    memory: SpanMut<'static>,
    key: [u8; KEY_LEN],
    _session: Arc<Session>,
}

/// The export owns its memory where it can, so that one that is forgotten leaks the bytes that its key
/// still reaches.
enum Owner {
    Arena(#[expect(dead_code, reason = "it is only kept")] Allocation),
    Heap(Vec<u8>),
    Caller,
}

impl Export {
    /// Allocates `len` zeroed bytes that peers map. This is the fastest kind.
    pub fn allocate(len: usize, rights: Rights) -> Result<Self> {
        let session = Session::join()?;
        let allocation = session.runtime.context.registry.allocate(len)?;
        let start = allocation.span().as_ptr();
        // SAFETY: the export keeps the allocation.
        unsafe { Self::publish(session, (start, len), rights, Owner::Arena(allocation)) }
    }

    /// Exports a vector where it is. [`Self::into_vec`] gives it back; an error drops it.
    pub fn new(mut bytes: Vec<u8>, rights: Rights) -> Result<Self> {
        // SAFETY: the export keeps the vector, and leaves it alone until the key is revoked.
        let mut export = unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len(), rights) }?;
        if !bytes.is_empty() {
            export.owner = Owner::Heap(bytes);
        }
        Ok(export)
    }

    /// Exports any memory where it is.
    ///
    /// # Safety
    /// Until the export has been dropped, the range stays allocated and no mutable reference points
    /// into it. With [`Rights::ReadWrite`], or if [`Self::write`] is called, it is writable, any
    /// bytes are valid in it, and no shared reference points into it either.
    pub unsafe fn from_raw(start: *mut u8, len: usize, rights: Rights) -> Result<Self> {
        if len == 0 {
            return Self::allocate(0, rights);
        }
        // SAFETY: by the contract.
        unsafe { Self::publish(Session::join()?, (start, len), rights, Owner::Caller) }
    }

    /// # Safety
    /// As for [`Self::from_raw`].
    unsafe fn publish(
        session: Arc<Session>,
        (start, len): (*mut u8, usize),
        rights: Rights,
        owner: Owner,
    ) -> Result<Self> {
        let runtime = &session.runtime;
        runtime.admit_peers();
        // SAFETY: by the contract.
        let (registration, memory) = unsafe {
            (
                runtime
                    .context
                    .registry
                    .register((start, len), rights.bits())?,
                SpanMut::new(start, len),
            )
        };
        registration.check_has_key()?;
        let (mut wire, mut key) = (registration.key(None, true), [0; KEY_LEN]);
        if wire.flags & Key::IN_SEGMENT != 0 {
            wire.check_pages();
        }
        wire.pack(&mut key);
        if rights == Rights::ReadWrite {
            copy::note_written_by_peer(*memory);
        }
        Ok(Self {
            registration: Some(registration),
            owner,
            memory,
            key,
            _session: session,
        })
    }

    /// What a peer passes to [`Remote::open`](super::Remote::open).
    pub fn key(&self) -> [u8; KEY_LEN] {
        self.key
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first byte, for code that knows when peers keep away. Allocations are page-aligned.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// Fills `target` from the bytes at `offset`.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        self.transfer(offset, Buffer::Get(SpanMut::of(target)))
    }

    /// Puts `source` at `offset`, whatever the rights of peers.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        self.transfer(offset, Buffer::Put(Span::of(source)))
    }

    /// Revokes the key, and returns the vector that was exported, or else a copy of the bytes.
    pub fn into_vec(mut self) -> Result<Vec<u8>> {
        self.revoke();
        if let Owner::Heap(bytes) = &mut self.owner {
            return Ok(std::mem::take(bytes));
        }
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes).map(|()| bytes)
    }

    fn transfer(&self, offset: usize, local: Buffer) -> Result<()> {
        if !covers(0, self.len() as u64, offset as u64, local.len() as u64) {
            return Err(Error::OutOfRange);
        }
        let exported = self.memory.part(offset, local.len());
        let copy = || {
            let _cover = Cover::renew();
            copy::try_transfer(local, exported, local.len())
        };
        let other_end = Buffer::new(local.direction().reversed(), exported);
        copy().or_else(|fault| {
            if guard::let_program_open(other_end) {
                copy()
            } else {
                Err(fault)
            }
        })
    }

    fn revoke(&mut self) {
        if let Some(registration) = self.registration.take() {
            registration.revoke();
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Leaves out the key, which holds this process's secret.
impl fmt::Debug for Export {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Export({} bytes at {:p})", self.len(), self.as_ptr())
    }
}
