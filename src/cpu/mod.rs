//! The processor: copies and atomics that can fail in place of a fault, cache hints, and tuning.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
pub mod atomic;
pub mod copy;
pub mod routines;
pub mod tuning;

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("xpshm supports Linux on x86-64 and aarch64");

pub use arch::{
    has_distant_caches, prefetch_to_read, prefetch_to_write, program_counter, ticks_of,
};
pub use routines::CACHE_LINE;
