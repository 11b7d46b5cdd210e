//! The side that owns the buffer.
#![allow(unsafe_code)]

use std::fmt;

use super::KEY_LEN;
use crate::cpu::copy::copy;
use crate::peer::wire::{Record, covers, rights};
use crate::rma::registry::{NO_SLOT, Registration};
use crate::span::Span;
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
    /// Owned, so that a forgotten export leaks the bytes that its key still reaches.
    heap: Option<Vec<u8>>,
    memory: Span<'static>,
    key: [u8; KEY_LEN],
}

// SAFETY: the memory belongs to no thread, and only guarded copies touch it.
unsafe impl Send for Export {}
// SAFETY: as above. Those copies are opaque to the compiler, and already race with peers.
unsafe impl Sync for Export {}

impl Export {
    /// Allocates `len` zeroed bytes that peers map. This is the fastest kind.
    pub fn allocate(len: usize, rights: Rights) -> Result<Self> {
        let registration = Registration::allocate(ready()?, len.max(1), rights.bits())?;
        let start = registration.allocated().expect("just allocated").as_ptr();
        // SAFETY: the registration keeps the mapping until the export ends.
        Self::publish(registration, unsafe { Span::new(start, len) })
    }

    /// Exports a vector where it is. [`Self::into_vec`] gives it back; an error drops it.
    pub fn new(mut bytes: Vec<u8>, rights: Rights) -> Result<Self> {
        // SAFETY: the export keeps the vector, and leaves it alone until the key is revoked.
        let mut export = unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len(), rights) }?;
        export.heap = Some(bytes);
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
        let memory = unsafe { Span::new(start, len) };
        Self::publish(Registration::new(ready()?, memory, rights.bits())?, memory)
    }

    fn publish(registration: Registration, memory: Span<'static>) -> Result<Self> {
        let mut wire = registration.key(None, true);
        if wire.slot == NO_SLOT {
            return Err(Error::Invalid("this process has too many exports"));
        }
        // An allocation is whole pages.
        wire.len = memory.len() as u64;
        let mut key = [0; KEY_LEN];
        wire.pack(&mut key);
        Ok(Self {
            registration: Some(registration),
            heap: None,
            memory,
            key,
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
        let source = self.part(offset, target.len())?;
        copy(Span::of_mut(target), source)
    }

    /// Puts `source` at `offset`, whatever the rights of peers.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        // SAFETY: borrowed for the call, and only read.
        let source = unsafe { Span::new(source.as_ptr(), source.len()) };
        copy(self.part(offset, source.len())?, source)
    }

    /// Revokes the key, and returns the vector that was exported, or else a copy of the bytes.
    pub fn into_vec(mut self) -> Result<Vec<u8>> {
        if self.heap.is_none() {
            let mut bytes = vec![0; self.len()];
            self.read(0, &mut bytes)?;
            return Ok(bytes);
        }
        self.revoke();
        Ok(self.heap.take().unwrap_or_default())
    }

    fn part(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        covers(0, self.len() as u64, offset as u64, len as u64)
            .then(|| self.memory.part(offset, len))
            .ok_or(Error::OutOfRange)
    }

    fn revoke(&mut self) {
        if let Some(registration) = self.registration.take() {
            registration.revoke();
        }
    }
}

fn ready() -> Result<&'static crate::runtime::Process> {
    let process = super::process()?;
    process.open_for_transfers();
    Ok(process)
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
