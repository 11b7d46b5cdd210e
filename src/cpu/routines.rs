//! The assembly routines that the fault guard knows by their addresses. A fault in one makes it
//! return an error, so an access that succeeds pays nothing.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::span::Span;

pub const CACHE_LINE: usize = 64;
/// The first of AMD's families with fast string instructions.
pub(super) const ZEN_5: u32 = 0x1a;

/// Takes a target, a source and a length. Returns 0, or 1 after a fault.
pub(super) type CopyRoutine = unsafe extern "C" fn(*mut u8, *const u8, usize) -> usize;

/// The shortest length that the first three of [`Routines`] take.
pub const VECTOR_MIN: usize = 256;

/// Copies for one kind of CPU.
#[derive(Clone, Copy)]
pub(super) struct Routines {
    pub vector: CopyRoutine,
    /// Slower to start, and faster on lines that another core has.
    pub long: CopyRoutine,
    /// Non-temporal. A release store afterwards orders its stores as it does any other.
    pub streaming: CopyRoutine,
    /// The same for whole cache lines of the target, which `fence_lines` must follow.
    pub lines: CopyRoutine,
}

unsafe extern "C" {
    pub(super) fn xpshm_copy_short(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_touch(byte: *mut u8, writes: usize) -> usize;
    fn xpshm_guard_begin();
    fn xpshm_guard_end();
    fn xpshm_guard_failed();
}

/// The addresses of all guarded instructions.
pub fn guarded() -> Range<usize> {
    xpshm_guard_begin as *const () as usize..xpshm_guard_end as *const () as usize
}

/// Those of [`touch`], whose faults the program's handler sees first.
pub fn touching() -> Range<usize> {
    xpshm_touch as *const () as usize..guarded().end
}

/// Where a routine goes on after a fault.
pub fn failure_exit() -> usize {
    xpshm_guard_failed as *const () as usize
}

/// Reads a span's first byte, or writes it without changing it. Returns whether that faulted.
pub fn touch(byte: Span, writes: bool) -> bool {
    // SAFETY: the byte may be read. The write is atomic, and nobody can see it.
    unsafe { xpshm_touch(byte.part(0, 1).as_ptr(), writes.into()) != 0 }
}
