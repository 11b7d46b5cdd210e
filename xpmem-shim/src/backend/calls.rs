//! What the back ends that call a library have in common.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::interface::{Address, Backend, checked};
use crate::constants::PERMIT_MODE;
use crate::error::{Error, Unusable};
use crate::library::Library;

/// The calls whose `_2` forms have the same signatures.
pub(super) struct Common {
    version: Option<unsafe extern "C" fn() -> c_int>,
    make: unsafe extern "C" fn(*mut c_void, usize, c_int, *mut c_void) -> i64,
    remove: Option<unsafe extern "C" fn(i64) -> c_int>,
    get: unsafe extern "C" fn(i64, c_int, c_int, *mut c_void) -> i64,
    release: unsafe extern "C" fn(i64) -> c_int,
}

impl Common {
    pub(super) fn load(library: &Library, suffix: &str) -> Result<Self, Unusable> {
        // SAFETY: the fields have the types that XPMEM's headers give these functions.
        unsafe {
            Ok(Self {
                version: library.function("xpmem_version").ok(),
                make: library.function(&format!("xpmem_make{suffix}"))?,
                remove: library.function(&format!("xpmem_remove{suffix}")).ok(),
                get: library.function(&format!("xpmem_get{suffix}"))?,
                release: library.function(&format!("xpmem_release{suffix}"))?,
            })
        }
    }
}

/// A library's calls, of which only attach and detach differ between the interfaces.
pub(super) struct Calls<M> {
    pub(super) common: Common,
    pub(super) mapper: M,
}

/// One interface's attach and detach, under the contracts of [`Backend`]'s.
pub(super) trait Mapper: Send + Sync {
    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error>;
    unsafe fn detach(&self, address: usize, len: usize) -> Result<(), Error>;
}

impl<M: Mapper> Backend for Calls<M> {
    fn version(&self) -> Option<u32> {
        // SAFETY: the call takes nothing.
        u32::try_from(unsafe { self.common.version?() }).ok()
    }

    fn make(&self, address: usize, len: usize, mode: usize) -> Result<i64, Error> {
        // SAFETY: neither pointer is followed.
        checked("xpmem_make", || unsafe {
            (self.common.make)(address as _, len, PERMIT_MODE, mode as _)
        })
    }

    fn remove(&self, segment: i64) -> Result<(), Error> {
        let call = "xpmem_remove";
        let remove = self.common.remove.ok_or(Error::Call {
            call,
            errno: libc::ENOSYS,
        })?;
        // SAFETY: the module checks the id.
        checked(call, || unsafe { remove(segment) }).map(drop)
    }

    fn get(&self, segment: i64, flags: c_int) -> Result<i64, Error> {
        let get = || {
            // SAFETY: the module checks the id.
            checked("xpmem_get", || unsafe {
                (self.common.get)(segment, flags, PERMIT_MODE, null_mut())
            })
        };
        // HPE's module reports a signal as EFAULT.
        (0..RETRIES)
            .map(|_| get())
            .find(|result| {
                !matches!(
                    result,
                    Err(Error::Call {
                        errno: libc::EFAULT | libc::EINTR,
                        ..
                    })
                )
            })
            .unwrap_or_else(get)
    }

    unsafe fn release(&self, permit: i64) -> Result<(), Error> {
        // SAFETY: the caller is done with the permit's attachments.
        checked("xpmem_release", || unsafe { (self.common.release)(permit) }).map(drop)
    }

    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error> {
        // SAFETY: the contract is the same.
        unsafe { self.mapper.attach(from, len, at) }
    }

    unsafe fn detach(&self, address: usize, len: usize) -> Result<(), Error> {
        // SAFETY: the contract is the same.
        unsafe { self.mapper.detach(address, len) }
    }
}

const RETRIES: usize = 5;

/// `xpmem_attach` and `xpmem_detach`.
pub(super) struct Plain {
    attach: unsafe extern "C" fn(Address, usize, *mut c_void) -> *mut c_void,
    detach: unsafe extern "C" fn(*mut c_void) -> c_int,
}

impl Plain {
    pub(super) fn load(library: &Library) -> Result<Self, Unusable> {
        // SAFETY: the fields have the types that xpmem.h gives these functions.
        unsafe {
            Ok(Self {
                attach: library.function("xpmem_attach")?,
                detach: library.function("xpmem_detach")?,
            })
        }
    }
}

impl Mapper for Plain {
    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error> {
        // SAFETY: the caller gives up whatever is at `at`.
        checked(
            "xpmem_attach",
            || unsafe { (self.attach)(from, len, at as _) } as i64,
        )
        .map(|address| address as usize)
    }

    unsafe fn detach(&self, address: usize, _len: usize) -> Result<(), Error> {
        // SAFETY: the caller is done with the attachment.
        checked("xpmem_detach", || unsafe { (self.detach)(address as _) }).map(drop)
    }
}

#[cfg(test)]
#[path = "header_tests.rs"]
mod header_tests;
