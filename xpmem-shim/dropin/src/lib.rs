//! `libxpmem.so.0`: the open XPMEM interface in C, served over any variant by `xpmem-shim`.
//!
//! `include/xpmem.h` documents the calls. This is a package of its own so that its symbols end up
//! in no other library.
#![allow(unsafe_code)]

mod attachments;
mod process;
mod settings;

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use xpmem_shim::backend::{Address, MAJOR_VERSION, PERMIT_MODE};

use process::{Outcome, Process};

/// Marks this library, so that detection passes over it and any copy of it.
#[unsafe(export_name = "xpmem_shim_drop_in")]
pub static DROP_IN: c_int = 1;

/// The boundary with C: a failure or a panic is -1 with `errno` set, and success keeps `errno`.
fn serve(call: impl FnOnce(&Process) -> Outcome<i64>) -> i64 {
    let before = Errno::last_raw();
    let outcome =
        catch_unwind(AssertUnwindSafe(|| call(Process::current()?))).unwrap_or(Err(libc::EIO));
    Errno::set_raw(outcome.err().unwrap_or(before));
    outcome.unwrap_or(-1)
}

fn status(call: impl FnOnce(&Process) -> Outcome<()>) -> c_int {
    serve(|process| call(process).map(|()| 0)) as c_int
}

fn check_permit_type(permit_type: c_int) -> Outcome<()> {
    (permit_type == PERMIT_MODE)
        .then_some(())
        .ok_or(libc::EINVAL)
}

/// Finds and tests the node's XPMEM.
#[unsafe(no_mangle)]
pub extern "C" fn xpmem_init() -> c_int {
    status(|_| Ok(()))
}

/// The module's version; or 2.0, that of this interface, over a library that cannot tell.
#[unsafe(no_mangle)]
pub extern "C" fn xpmem_version() -> c_int {
    serve(|process| {
        Ok(process
            .backend
            .version()
            .unwrap_or(MAJOR_VERSION << 16)
            .into())
    }) as c_int
}

/// Exports a range.
#[unsafe(no_mangle)]
pub extern "C" fn xpmem_make(
    vaddr: *mut c_void,
    size: usize,
    permit_type: c_int,
    permit_value: *mut c_void,
) -> i64 {
    serve(|process| {
        check_permit_type(permit_type)?;
        process.make(vaddr as usize, size, permit_value as usize)
    })
}

/// Withdraws an export.
#[unsafe(no_mangle)]
pub extern "C" fn xpmem_remove(segid: i64) -> c_int {
    status(|process| process.backend.remove(segid).map_err(|error| error.errno()))
}

/// Takes a permit.
#[unsafe(no_mangle)]
pub extern "C" fn xpmem_get(
    segid: i64,
    flags: c_int,
    permit_type: c_int,
    _permit_value: *mut c_void,
) -> i64 {
    serve(|process| {
        check_permit_type(permit_type)?;
        process
            .backend
            .get(segid, flags)
            .map_err(|error| error.errno())
    })
}

/// Gives up a permit.
///
/// # Safety
///
/// Nothing uses its attachments again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xpmem_release(apid: i64) -> c_int {
    // SAFETY: the contract is the same.
    status(|process| unsafe { process.release(apid) })
}

/// Maps part of an export.
///
/// # Safety
///
/// Unless `vaddr` is null, nothing uses what was mapped there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xpmem_attach(
    addr: Address,
    size: usize,
    vaddr: *mut c_void,
) -> *mut c_void {
    serve(|process| {
        // SAFETY: the contract is the same.
        unsafe { process.attach(addr, size, vaddr as usize) }.map(|address| address as i64)
    }) as *mut c_void
}

/// Unmaps an attachment.
///
/// # Safety
///
/// Nothing uses it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xpmem_detach(vaddr: *mut c_void) -> c_int {
    // SAFETY: the contract is the same.
    status(|process| unsafe { process.detach(vaddr as usize) })
}
