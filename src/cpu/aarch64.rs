//! The guarded routines for aarch64. They need nothing beyond ARMv8.0.

use std::arch::{asm, global_asm};

use super::Routines;

global_asm!(include_str!("aarch64.s"), options(raw));

unsafe extern "C" {
    fn xpshm_copy_neon(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_neon(target: *mut u8, source: *const u8, len: usize) -> usize;
}

/// The sets that this CPU can run, best first.
pub fn routines() -> impl Iterator<Item = Routines> {
    std::iter::once(Routines {
        vector: xpshm_copy_neon,
        long: xpshm_copy_neon,
        streaming: xpshm_stream_neon,
        lines: xpshm_stream_neon,
    })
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
