//! What every function that UCX calls has in common.
#![allow(unsafe_code)]

use super::abi::{Function, Iov, Status};
use crate::boundary::enter;
use crate::error::Error;
use crate::peer::wire::Record;
use crate::span::{Buffer, Span, SpanMut};

/// Runs the body of an entry point that returns a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<(), Status>) -> Status {
    enter(body).err().unwrap_or(Status::OK)
}

/// The same for one that returns a length or a status.
#[inline(always)]
pub fn length(body: impl FnOnce() -> Result<usize, Status>) -> isize {
    enter(body).map_or_else(|status| status.0.into(), |len| len as isize)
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
#[inline(always)]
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

/// The buffers of an iov. As in UCX's own shared memory, the items of an entry are contiguous.
///
/// # Safety
/// `count` entries at `iov` describe memory that UCX lends us for `'a`.
#[inline(always)]
pub unsafe fn spans<'a>(iov: *const Iov, count: usize) -> impl Iterator<Item = Span<'a>> + Clone {
    // SAFETY: by the contract.
    (0..count).map(move |index| unsafe {
        let entry = &*iov.add(index);
        Span::new(
            entry.buffer.cast(),
            entry.length.saturating_mul(entry.count as usize),
        )
    })
}

/// # Safety
/// UCX lends us the range for `'a`, as the source of a put or else as the target of a get.
#[inline(always)]
pub unsafe fn lent<'a, const PUTS: bool>(start: *mut u8, len: usize) -> Buffer<'a> {
    // SAFETY: by the contract.
    unsafe {
        match PUTS {
            true => Buffer::Put(Span::new(start, len)),
            false => Buffer::Get(SpanMut::new(start, len)),
        }
    }
}
