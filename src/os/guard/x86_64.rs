//! The guarded routines for x86-64.

use std::arch::{asm, global_asm};

use super::{CopyRoutine, Routines};

global_asm!(include_str!("x86_64.s"), options(raw));

unsafe extern "C" {
    fn xpshm_copy_string(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_copy_sse2(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_sse2(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_copy_avx(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_avx(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_copy_avx512(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_avx512(target: *mut u8, source: *const u8, len: usize) -> usize;
}

/// The sets that this CPU can run, best first.
pub fn routines() -> impl Iterator<Item = Routines> {
    // CPUs from before VBMI2 lower their clock for 512-bit stores.
    let avx512 = is_x86_feature_detected!("avx512vbmi2");
    let sets: [(bool, CopyRoutine, CopyRoutine); 3] = [
        (avx512, xpshm_copy_avx512, xpshm_stream_avx512),
        (
            is_x86_feature_detected!("avx"),
            xpshm_copy_avx,
            xpshm_stream_avx,
        ),
        (true, xpshm_copy_sse2, xpshm_stream_sse2),
    ];
    let fast_strings = is_x86_feature_detected!("ermsb");
    sets.into_iter()
        .filter(|set| set.0)
        .map(move |(_, vector, streaming)| Routines {
            vector,
            long: if fast_strings {
                xpshm_copy_string
            } else {
                vector
            },
            streaming,
        })
}

/// Writes whole cache lines without fetching their old contents.
///
/// # Safety
/// The range is mapped, and may be written.
pub unsafe fn overwrite(start: *mut u8, len: usize) {
    // SAFETY: by the contract.
    unsafe {
        asm!("rep stosb", inout("rdi") start => _, inout("rcx") len => _, in("al") 0u8, options(nostack, preserves_flags))
    };
}

pub fn program_counter(context: &mut libc::ucontext_t) -> &mut i64 {
    &mut context.uc_mcontext.gregs[libc::REG_RIP as usize]
}

#[inline(always)]
pub fn prefetch_to_read(address: *const u8) {
    // SAFETY: a prefetch has no effect that a program can see, and never faults.
    unsafe {
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
}

#[inline(always)]
pub fn prefetch_to_write(address: *const u8) {
    // SAFETY: as above. CPUs that lack the instruction treat it as a no-op.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly)) };
}
