//! The guarded routines for x86-64.
#![allow(unsafe_code)]

use std::arch::x86_64::{__cpuid, _mm_lfence, _rdtsc};
use std::arch::{asm, global_asm};

use super::routines::{CopyRoutine, Routines, ZEN_5};

global_asm!(include_str!("x86_64.s"), options(raw));

unsafe extern "C" {
    fn xpshm_copy_string(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_copy_sse2(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_sse2(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_lines_sse2(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_copy_avx(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_avx(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_lines_avx(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_copy_avx512(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_stream_avx512(target: *mut u8, source: *const u8, len: usize) -> usize;
    fn xpshm_lines_avx512(target: *mut u8, source: *const u8, len: usize) -> usize;
}

/// The sets that this CPU can run, best first.
pub(super) fn routines() -> impl Iterator<Item = Routines> {
    // CPUs from before VBMI2 lower their clock for 512-bit stores.
    let avx512 = is_x86_feature_detected!("avx512vbmi2");
    let sets: [(bool, [CopyRoutine; 3]); 3] = [
        (
            avx512,
            [xpshm_copy_avx512, xpshm_stream_avx512, xpshm_lines_avx512],
        ),
        (
            is_x86_feature_detected!("avx"),
            [xpshm_copy_avx, xpshm_stream_avx, xpshm_lines_avx],
        ),
        (true, [xpshm_copy_sse2, xpshm_stream_sse2, xpshm_lines_sse2]),
    ];
    // Before Zen 5 they lose to vectors, and are many times slower between some addresses.
    let fast_strings =
        is_x86_feature_detected!("ermsb") && amd_family().is_none_or(|family| family >= ZEN_5);
    sets.into_iter()
        .filter(|set| set.0)
        .map(move |(_, [vector, streaming, lines])| Routines {
            vector,
            long: if fast_strings {
                xpshm_copy_string
            } else {
                vector
            },
            streaming,
            lines,
        })
}

/// The family, if this is one of AMD's processors.
pub(super) fn amd_family() -> Option<u32> {
    #[allow(unused_unsafe, reason = "safe only in later releases of Rust")]
    // SAFETY: every x86-64 processor has these two leaves.
    let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
    (vendor == u32::from_le_bytes(*b"Auth"))
        .then_some((version >> 8 & 0xf) + (version >> 20 & 0xff))
}

pub(super) fn is_intel() -> bool {
    #[allow(unused_unsafe, reason = "safe only in later releases of Rust")]
    // SAFETY: every x86-64 processor has this leaf.
    let vendor = unsafe { __cpuid(0).ebx };
    vendor == u32::from_le_bytes(*b"Genu")
}

/// Whether some cores may read memory sooner than each other's caches.
pub fn has_distant_caches() -> bool {
    amd_family().is_some()
}

/// How many ticks of the processor's clock `work` takes, beyond those of the clock itself.
#[inline(always)]
pub fn ticks_of<T>(work: impl FnOnce() -> T) -> (u64, T) {
    // SAFETY: every x86-64 processor has these instructions, and they touch no memory.
    let now = || unsafe {
        _mm_lfence();
        let ticks = _rdtsc();
        _mm_lfence();
        ticks
    };
    let (first, second) = (now(), now());
    let outcome = work();
    let taken = now().saturating_sub(second);
    (taken.saturating_sub(second.saturating_sub(first)), outcome)
}

pub fn program_counter(context: &mut libc::ucontext_t) -> &mut i64 {
    &mut context.uc_mcontext.gregs[libc::REG_RIP as usize]
}

/// Puts the stores of [`Routines::lines`] before any later store.
#[inline(always)]
pub fn fence_lines() {
    // SAFETY: it only orders stores.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) };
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

/// Makes a client request of valgrind. A real processor does nothing.
#[inline]
pub fn valgrind_request(request: &[usize; 6]) {
    // SAFETY: the rotations add up to two full turns, and valgrind only reads the request.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request, inout("rdx") 0usize => _, options(nostack),
        )
    };
}
