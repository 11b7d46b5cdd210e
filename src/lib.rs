//! A UCX transport for the processes of one node: zero-copy over any XPMEM, and fast without one.
//!
//! Built as `libuct_xpshm.so`, this is the plugin. A Rust program that uses UCX or MPI can depend on
//! the crate instead, and call [`register`]. `docs/install.md` says what else an MPI program needs.

pub mod diagnose;
pub mod launch;
pub mod rank;
pub mod settings;
pub mod slices;

#[cfg(all(any(test, fuzzing), not(loom)))]
pub mod fuzzing;

mod am;
mod boundary;
mod cpu;
mod entry;
mod error;
mod hash;
mod log;
mod os;
mod peer;
mod report;
mod rma;
mod runtime;
mod shm;
mod span;
mod sync;
mod ucx;

pub use entry::register;
pub use error::{Error, Result};
