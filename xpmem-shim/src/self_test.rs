//! Proves a back end on this process's own memory, trusting nothing that it returns.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;

use nix::sys::mman::ProtFlags;

use crate::error::{Error, Unusable};
use crate::export::Xpmem;
use crate::memory::{Mapping, page_size};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Call(#[from] Error),
    #[error("its pipe failed: {0}")]
    Pipe(#[from] io::Error),
    #[error("attach returned {0:#x}, which {1}")]
    Attachment(usize, &'static str),
}

/// How much of the process a self-test may leave exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// What [`Xpmem::covering`] gives, which is how the caller will go on to use it.
    Covering,
    /// Only the test's own page. Some libraries cannot withdraw an export, and hpc/xpmem's makes
    /// each one twice and tells only of the second.
    OnePage,
}

/// What keeps the process from having the descriptors that detection needs, if anything does.
///
/// This is asked first because a library that fails to load does not give its `errno`, and a
/// descriptor of the device cannot be given back.
pub(crate) fn shortage() -> Option<Unusable> {
    let three = io::pipe().and_then(|(reader, _writer)| reader.try_clone());
    Unusable::shortage(three.err()?.raw_os_error()?)
}

/// Exports a page, attaches it, and checks that both addresses show the same memory.
pub(crate) fn run(xpmem: &Xpmem, scope: Scope) -> Result<(), Failure> {
    let pipe = Pipe::new()?;
    let page = Mapping::new(page_size(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
    let address = page.address();
    let source = address as *mut u64;
    // SAFETY: the page is ours.
    unsafe { pipe.store(source, nonce()) }?;

    let segment;
    let extent = match scope {
        Scope::Covering => xpmem.covering(address, page_size())?,
        Scope::OnePage => {
            segment = xpmem.export(address, page_size())?;
            // An export follows its addresses, so the program must never get these.
            std::mem::forget(page);
            segment.extent()
        }
    };
    let attachment = xpmem
        .permit(extent.id)?
        .attach(address - extent.base, page_size())?;
    let alias = attachment.as_ptr().cast();
    if let Err(failure) = check_alias(&pipe, source, alias) {
        attachment.abandon();
        return Err(Failure::Attachment(alias as usize, failure));
    }
    Ok(())
}

fn check_alias(pipe: &Pipe, source: *mut u64, alias: *mut u64) -> Result<(), &'static str> {
    let agree = || match (pipe.load(source), pipe.load(alias)) {
        (Ok(exported), Ok(seen)) if exported == seen => Ok(()),
        (Ok(_), Ok(_)) => Err("does not show the exported bytes"),
        _ => Err("cannot be read"),
    };
    if alias == source {
        return Err("is the exported address itself");
    }
    agree()?;
    // A copy would pass the first look, but not one after a change.
    for target in [source, alias] {
        // SAFETY: `source` is our page. By its turn, `alias` has been seen to follow that page.
        unsafe { pipe.store(target, nonce()) }.map_err(|_| "cannot be written")?;
        agree()?;
    }
    Ok(())
}

fn nonce() -> u64 {
    RandomState::new().hash_one(0)
}

/// Loads and stores by way of the kernel, which gives an error where the CPU would raise a signal.
struct Pipe(PipeReader, PipeWriter);

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        Ok(Self(reader, writer))
    }

    fn load(&self, from: *const u64) -> io::Result<u64> {
        let mut word = 0;
        // SAFETY: the target is a local.
        unsafe { self.copy(from, &raw mut word) }.map(|()| word)
    }

    /// # Safety
    ///
    /// Nothing relies on the word at `to`.
    unsafe fn store(&self, to: *mut u64, word: u64) -> io::Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.copy(&raw const word, to) }
    }

    /// # Safety
    ///
    /// Nothing relies on the word at `to`.
    unsafe fn copy(&self, from: *const u64, to: *mut u64) -> io::Result<()> {
        const LEN: usize = size_of::<u64>();
        // SAFETY: the kernel checks both addresses, and the caller allows the write.
        let copied = unsafe {
            libc::write(self.1.as_raw_fd(), from.cast(), LEN) == LEN as isize
                && libc::read(self.0.as_raw_fd(), to.cast(), LEN) == LEN as isize
        };
        copied.then_some(()).ok_or_else(io::Error::last_os_error)
    }
}
