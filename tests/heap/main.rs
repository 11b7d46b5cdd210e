//! The shared heap.

mod command;
mod contract;
#[path = "../support/mod.rs"]
mod support;

const XPSHM: &str = env!("CARGO_BIN_EXE_xpshm");

/// The allocator that Cargo built for these tests.
fn library() -> String {
    let path = support::plugin().with_file_name("libxpshm_heap.so");
    path.display().to_string()
}
