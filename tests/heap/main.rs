//! The shared heap.

mod command;
mod contract;
mod jobs;
#[path = "../support/mod.rs"]
mod support;

const XPSHM: &str = env!("CARGO_BIN_EXE_xpshm");
