//! What a back end offers, and how it reports failure.

use std::ffi::c_int;

use crate::error::Error;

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

    /// False once the program has closed the device, which also unmaps every attachment.
    fn is_open(&self) -> bool {
        true
    }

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

/// Makes a C call that fails with -1 and `errno`.
#[cfg(any(feature = "hjelmn", feature = "hpe", feature = "device"))]
pub(super) fn checked<T: Into<i64>>(
    call: &'static str,
    make_call: impl FnOnce() -> T,
) -> Result<i64, Error> {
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
pub(super) fn check_version(version: u32) -> Result<(), crate::error::Unusable> {
    (version >> 16 == crate::constants::MAJOR_VERSION)
        .then_some(())
        .ok_or(crate::error::Unusable::ModuleVersion(version))
}
