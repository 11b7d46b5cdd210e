//! XPMEM's own calls, unowned and unchecked, with one meaning on every variant.
//!
//! This is what the drop-in C library is built on. Rust programs want [`Xpmem`](crate::Xpmem).
#![allow(unsafe_code)]

#[cfg(any(feature = "hjelmn", feature = "hpe"))]
mod calls;
#[cfg(feature = "device")]
mod device;
#[cfg(feature = "hjelmn")]
mod hjelmn;
#[cfg(feature = "hpe")]
mod hpe;

use std::ffi::c_int;

use crate::library::Library;
pub use crate::origin::Origin;
use crate::{Error, Unusable};

/// The module's device.
pub const DEVICE: &str = "/dev/xpmem";
/// The major version of the open modules.
pub const MAJOR_VERSION: u32 = 2;
/// `XPMEM_RDWR`.
pub const READ_WRITE: c_int = 2;
/// `XPMEM_PERMIT_MODE`: the permit's value is a Unix mode.
pub const PERMIT_MODE: c_int = 1;
/// `XPMEM_MAXADDR_SIZE`: from address 0, the whole address space.
pub const WHOLE_SPACE: usize = usize::MAX;
/// `XPMEM_ERRNO_NOPROC`: this process has not opened the device.
pub const ERRNO_NOPROC: c_int = 2004;

/// `struct xpmem_addr`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Address {
    /// The permit.
    pub apid: i64,
    /// The offset in its segment.
    pub offset: libc::off_t,
}

/// One variant's calls.
pub trait Backend: Send + Sync {
    /// The module's version, where the variant can tell. The major one is `version >> 16`.
    fn version(&self) -> Option<u32>;

    /// Exports a page-aligned range with a Unix mode, and gives the segment's id.
    fn make(&self, address: usize, len: usize, mode: usize) -> Result<i64, Error>;

    /// Withdraws an export.
    fn remove(&self, segment: i64) -> Result<(), Error>;

    /// Gives the id of a new permit for a segment.
    fn get(&self, segment: i64, flags: c_int) -> Result<i64, Error>;

    /// Gives up a permit.
    ///
    /// # Safety
    ///
    /// Its attachments are unmapped, so nothing may use them again.
    unsafe fn release(&self, permit: i64) -> Result<(), Error>;

    /// Maps part of a segment at `at`, or anywhere if that is 0, and gives the address.
    ///
    /// # Safety
    ///
    /// Whatever was mapped at `at` is replaced, so it must be the caller's and unused.
    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error>;

    /// Unmaps an attachment.
    ///
    /// # Safety
    ///
    /// `address` and `len` are those of a live attachment, which nothing uses again.
    unsafe fn detach(&self, address: usize, len: usize) -> Result<(), Error>;
}

/// Whether `library` is the drop-in libxpmem. It is loaded to find out.
pub fn is_drop_in(library: &std::path::Path) -> bool {
    Library::open(library).is_ok_and(|library| library.is_drop_in())
}

/// Opens a library's back end, or with none the device's.
pub(crate) fn open(library: Option<&Library>) -> Result<Box<dyn Backend>, Unusable> {
    match library.map(|library| (library.variant(), library)) {
        #[cfg(feature = "hjelmn")]
        Some((crate::Variant::Hjelmn, library)) => hjelmn::open(library),
        #[cfg(feature = "hpe")]
        Some((crate::Variant::Hpe, library)) => hpe::open(library),
        Some((variant, _)) => Err(Unusable::NotCompiledIn(variant)),
        #[cfg(feature = "device")]
        None => device::open(),
        #[cfg(not(feature = "device"))]
        None => Err(Unusable::NotCompiledIn(crate::Variant::Device)),
    }
}

/// Makes a C call that fails with -1 and `errno`.
#[cfg(any(feature = "hjelmn", feature = "hpe", feature = "device"))]
fn checked<T: Into<i64>>(call: &'static str, make_call: impl FnOnce() -> T) -> Result<i64, Error> {
    use nix::errno::Errno;

    Errno::clear();
    match (make_call().into(), Errno::last_raw()) {
        (result @ 0.., _) => Ok(result),
        (_, 0) => Err(Error::Call {
            call,
            errno: libc::EIO,
        }),
        (_, errno) => Err(Error::Call { call, errno }),
    }
}

/// Refuses a module whose ioctls may mean something else.
#[cfg(any(feature = "hjelmn", feature = "device"))]
fn check_version(version: u32) -> Result<(), Unusable> {
    (version >> 16 == MAJOR_VERSION)
        .then_some(())
        .ok_or(Unusable::ModuleVersion(version))
}
