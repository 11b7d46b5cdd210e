//! What every function that UCX calls has in common.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::sys::{Completion, Function, Status};
use crate::error::Error;
use crate::peer::wire::Record;

/// Runs the body of an entry point. A panic becomes `on_panic`, and never unwinds into C.
#[inline(always)]
pub fn shield<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(on_panic)
}

/// As [`shield`], for the many that return a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<(), Status>) -> Status {
    shield(Status::IO_ERROR, || body().err().unwrap_or(Status::OK))
}

/// As [`shield`], for those that return a length or a status.
#[inline(always)]
pub fn length(body: impl FnOnce() -> Result<usize, Status>) -> isize {
    shield(Status::IO_ERROR.0.into(), || {
        body().map_or_else(|status| status.0.into(), |len| len as isize)
    })
}

pub extern "C" fn unsupported() -> isize {
    Status::UNSUPPORTED.0.into()
}

pub extern "C" fn zero() -> isize {
    0
}

/// A table of operations. A snapshot of UCX may have added some at its end, so it goes on.
pub fn operations(known: impl Iterator<Item = Function>) -> Vec<Function> {
    known.chain([unsupported as Function; 8]).collect()
}

/// Reads a packed record, of which `len` bytes are there if UCX says how many.
///
/// # Safety
/// `bytes` is null, or has `len` readable bytes. Without a length: a whole record if it starts like
/// one, and otherwise all bytes up to the first that differs.
pub unsafe fn read_record<R: Record>(bytes: *const u8, len: Option<usize>) -> Result<R, Error> {
    // SAFETY: stops at the first byte that differs, and is reached only if the length allows.
    let starts_right = || (0..4).all(|at| unsafe { *bytes.add(at) } == R::PREFIX[at]);
    if bytes.is_null() || len.is_some_and(|len| len < R::PACKED_LEN) || !starts_right() {
        return Err(Error::Malformed(R::NAME));
    }
    // The record may lie in a queue, so it is copied before anything refers to it.
    let mut copy = [0; 128];
    let copy = &mut copy[..R::PACKED_LEN];
    // SAFETY: it starts like a record, so it is whole.
    unsafe { bytes.copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()) };
    R::unpack(copy)
}

/// Counts down a completion, as `uct_invoke_completion` does.
///
/// # Safety
/// `completion` is valid, and this operation is among those that it counts.
pub unsafe fn complete(completion: *mut Completion, status: Status) {
    // SAFETY: by the contract. The callback may free it, and is the last to see it.
    unsafe {
        if (*completion).status == Status::OK {
            (*completion).status = status;
        }
        (*completion).count -= 1;
        if (*completion).count == 0 {
            ((*completion).func)(completion);
        }
    }
}

/// A C struct whose offsets come from the release table.
#[derive(Clone, Copy)]
pub struct Fields {
    start: *mut u8,
    len: usize,
}

impl Fields {
    /// # Safety
    /// `len` bytes at `start` may be written for as long as this is used.
    pub unsafe fn at(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// Zeroed, and never freed: UCX keeps it on its lists for good.
    pub fn leaked(len: usize) -> Self {
        Self {
            start: vec![0u64; len.div_ceil(8)].leak().as_mut_ptr().cast(),
            len,
        }
    }

    pub fn pointer(self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    pub fn set<T>(self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= self.len);
        // SAFETY: within the struct.
        unsafe { self.pointer(offset).cast::<T>().write_unaligned(value) };
    }

    /// The bytes after the text are still zero.
    pub fn set_text(self, offset: usize, text: &str) {
        text.bytes()
            .enumerate()
            .for_each(|(at, byte)| self.set(offset + at, byte));
    }
}
