//! The fault guard: copies and atomics that fail with an error where they would raise a signal.
//!
//! They are a few assembly routines. The signal handler knows them by their addresses alone, so an
//! access that succeeds pays nothing.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
pub mod atomic;
pub mod copy;

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("xpshm supports Linux on x86-64 and aarch64");

pub use arch::{
    fence_lines, has_distant_caches, prefetch_to_read, prefetch_to_write, program_counter,
    routines, ticks_of,
};

/// Takes a target, a source and a length. Returns 0, or 1 after a fault.
pub type CopyRoutine = unsafe extern "C" fn(*mut u8, *const u8, usize) -> usize;

/// The shortest length that the first three of [`Routines`] take.
pub const VECTOR_MIN: usize = 256;

/// Copies for one kind of CPU.
#[derive(Clone, Copy)]
pub struct Routines {
    pub vector: CopyRoutine,
    /// Slower to start, and faster on lines that another core has.
    pub long: CopyRoutine,
    /// Stores past the caches. A release store afterwards orders them as it does any other.
    pub streaming: CopyRoutine,
    /// The same for one or more whole cache lines of the target, which [`fence_lines`] must follow.
    pub lines: CopyRoutine,
}

unsafe extern "C" {
    pub fn xpshm_copy_short(target: *mut u8, source: *const u8, len: usize) -> usize;
}
