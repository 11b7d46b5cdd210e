//! The C interface. `include/xpshm.h` states each function's contract.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use super::{Export, KEY_LEN, Remote, Rights};
use crate::boundary::catch;
use crate::span::{Buffer, Direction, SpanMut};
use crate::{Error, Result};

const _: () = assert!(KEY_LEN == 88, "XPSHM_KEY_SIZE");
const NULL: Error = Error::Invalid("a pointer is null");

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

#[repr(C)]
struct Extent {
    offset: usize,
    len: usize,
}

/// The header's `xpshm_status`.
fn code(error: Error) -> c_int {
    match error {
        Error::Invalid(_) => -1,
        Error::OutOfRange => -2,
        Error::Forbidden => -3,
        Error::Malformed(_) => -4,
        Error::StaleKey => -5,
        Error::PeerGone => -6,
        Error::Unreachable(_) => -7,
        Error::NoAnswer => -8,
        Error::Fault => -9,
        Error::System(..) | Error::Cancelled => -10,
    }
}

fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    let panicked = Error::System("an internal error", nix::Error::ENOTRECOVERABLE);
    let Err(error) = catch(body, || Err(panicked)) else {
        return 0;
    };
    let message = CString::new(error.to_string()).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    code(error)
}

/// Leaves a new object in `place`, or null.
fn create<T>(place: Option<&mut Handle<T>>, make: impl FnOnce() -> Result<T>) -> c_int {
    status(|| {
        let place = place.ok_or(NULL)?;
        place.write(None);
        place.write(Some(Box::new(make()?)));
        Ok(())
    })
}

/// Where the caller wants a pointer to a new object.
type Handle<T> = std::mem::MaybeUninit<Option<Box<T>>>;

fn rights(code: c_int) -> Result<Rights> {
    match code {
        1 => Ok(Rights::Read),
        3 => Ok(Rights::ReadWrite),
        _ => Err(Error::Invalid(
            "the rights must be XPSHM_READ or XPSHM_READ_WRITE",
        )),
    }
}

/// # Safety
/// `start` is null, or has `count` items for `'a`.
unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(NULL),
        // SAFETY: by the contract.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_last_error() -> *const c_char {
    LAST_ERROR
        .try_with(|last| last.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_export_allocate(
    len: usize,
    access: c_int,
    place: Option<&mut Handle<Export>>,
) -> c_int {
    create(place, || Export::allocate(len, rights(access)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn xpshm_export_memory(
    start: *mut u8,
    len: usize,
    access: c_int,
    place: Option<&mut Handle<Export>>,
) -> c_int {
    create(place, || {
        if start.is_null() && len > 0 {
            return Err(NULL);
        }
        // SAFETY: the caller keeps the memory until it closes the export.
        unsafe { Export::from_raw(start, len, rights(access)?) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_export_address(export: Option<&Export>) -> *mut u8 {
    export.map_or(std::ptr::null_mut(), Export::as_ptr)
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_export_key(
    export: Option<&Export>,
    key: Option<&mut std::mem::MaybeUninit<[u8; KEY_LEN]>>,
) -> c_int {
    status(|| {
        key.ok_or(NULL)?.write(export.ok_or(NULL)?.key());
        Ok(())
    })
}

fn close<T>(object: Option<Box<T>>) {
    catch(|| drop(object), || ());
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_export_close(export: Option<Box<Export>>) {
    close(export);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn xpshm_remote_open(
    key: *const u8,
    len: usize,
    place: Option<&mut Handle<Remote>>,
) -> c_int {
    // SAFETY: the caller passes `len` bytes.
    create(place, || Remote::open(unsafe { array(key, len) }?))
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_remote_size(remote: Option<&Remote>) -> usize {
    remote.map_or(0, Remote::len)
}

#[unsafe(no_mangle)]
extern "C" fn xpshm_remote_close(remote: Option<Box<Remote>>) {
    close(remote);
}

/// # Safety
/// `ranges` has `count` items, and `buffer` has `len` bytes that are the caller's to lend.
unsafe fn copy(
    direction: Direction,
    remote: Option<&Remote>,
    (ranges, count): (*const Extent, usize),
    (buffer, len): (*const u8, usize),
) -> c_int {
    status(|| {
        if buffer.is_null() && len > 0 {
            return Err(NULL);
        }
        // SAFETY: by the contract.
        let (ranges, packed) =
            unsafe { (array(ranges, count)?, SpanMut::new(buffer.cast_mut(), len)) };
        let extents = ranges.iter().map(|range| (range.offset, range.len));
        remote
            .ok_or(NULL)?
            .copy(extents, Buffer::new(direction, packed))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn xpshm_gather(
    remote: Option<&Remote>,
    ranges: *const Extent,
    count: usize,
    target: *mut u8,
    len: usize,
) -> c_int {
    // SAFETY: the header asks the same of the caller.
    unsafe { copy(Direction::Get, remote, (ranges, count), (target, len)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn xpshm_scatter(
    remote: Option<&Remote>,
    ranges: *const Extent,
    count: usize,
    source: *const u8,
    len: usize,
) -> c_int {
    // SAFETY: the header asks the same of the caller.
    unsafe { copy(Direction::Put, remote, (ranges, count), (source, len)) }
}
