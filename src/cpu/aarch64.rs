//! The guarded routines for aarch64. They need nothing beyond ARMv8.0.
#![allow(unsafe_code)]

use std::arch::{asm, global_asm};

use super::routines::Routines;

global_asm!(include_str!("aarch64.s"), options(raw));

unsafe extern "C" {
    fn xpshm_copy_neon(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_neon(target: *mut u8, source: *const u8, len: usize) -> usize;
}

/// The sets that this CPU can run, best first.
pub(super) fn routines() -> impl Iterator<Item = Routines> {
    std::iter::once(Routines {
        vector: xpshm_copy_neon,
        long: xpshm_copy_neon,
        streaming: xpshm_stream_neon,
        lines: xpshm_stream_neon,
    })
}

pub(super) fn amd_family() -> Option<u32> {
    None
}

pub(super) fn is_intel() -> bool {
    false
}

/// Whether some cores may read memory sooner than each other's caches.
pub fn has_distant_caches() -> bool {
    false
}

/// Nothing is timed where [`has_distant_caches`] is false.
#[inline(always)]
pub fn ticks_of<T>(work: impl FnOnce() -> T) -> (u64, T) {
    (0, work())
}

pub fn program_counter(context: &mut libc::ucontext_t) -> &mut u64 {
    &mut context.uc_mcontext.pc
}

/// A release store orders the stores of [`Routines::lines`] as it does any other.
#[inline(always)]
pub fn fence_lines() {}

#[inline(always)]
pub fn prefetch_to_read(address: *const u8) {
    // SAFETY: a prefetch has no effect that a program can see, and never faults.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
}

#[inline(always)]
pub fn prefetch_to_write(address: *const u8) {
    // SAFETY: as above.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
}

/// Makes a client request of valgrind. A real processor does nothing.
#[inline]
pub fn valgrind_request(request: &[usize; 6]) {
    // SAFETY: the rotations add up to two full turns, and valgrind only reads the request.
    unsafe {
        asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") request, inout("x3") 0usize => _, options(nostack),
        )
    };
}
