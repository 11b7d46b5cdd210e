//! What the end-to-end tests share: the UCX and MPI installs, C fixtures, jobs with a
//! deadline, the plugin's reports, and the VM.

// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports)]

pub mod cases;
mod fixture;
mod installs;
mod job;
mod report;
mod route;
pub mod vm;

pub use fixture::{Fixture, fixtures};
pub use installs::{Mpi, Ucx, heap, plugin, prefix};
pub use job::{Job, Outcome};
pub use report::{Bytes, Report};
pub use route::{Library, Route};

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A number that the environment may set.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

/// Checks every row of a table, even after one fails, and then names all that failed.
pub fn each<T: std::fmt::Debug>(rows: impl IntoIterator<Item = T>, check: impl Fn(&T)) {
    let failed: Vec<T> = rows
        .into_iter()
        .filter(|row| catch_unwind(AssertUnwindSafe(|| check(row))).is_err())
        .collect();
    assert!(failed.is_empty(), "failed rows: {failed:?}");
}

/// Whether a job that is not isolated shares the node's own IPC namespace.
pub fn is_in_nodes_ipc_namespace() -> bool {
    std::fs::read_link("/proc/self/ns/ipc").unwrap().as_os_str() == "ipc:[4026531839]"
}
