//! Refuses a job that this node has too little memory for, before it starts.

use anyhow::{Result, ensure};
use nix::sys::statvfs::statvfs;

use super::{Unavailable, footprint};

/// What a UCP worker takes with UCX's own transports open, generously. Half is in /dev/shm.
const WORKER_BYTES: usize = 6 << 20;
/// An endpoint, with the page tables for its peer's shared memory.
const ENDPOINT_BYTES: usize = 16 << 10;

/// What all of a job's processes on this node hold together.
#[derive(Default)]
pub struct Needs {
    pub workers: usize,
    pub endpoints: usize,
    pub buffer_bytes: usize,
}

impl Needs {
    /// `advice` says how to ask for less.
    pub fn check(&self, advice: &str) -> Result<()> {
        let in_shm = self.workers * WORKER_BYTES / 2;
        let in_all = 2 * in_shm + self.endpoints * ENDPOINT_BYTES + self.buffer_bytes;
        let memory = footprint::available_kib().map(|kib| kib << 10);
        let shm = statvfs("/dev/shm").map(|shm| shm.blocks_available() * shm.fragment_size());
        for (place, needed, free) in [("memory", in_all, memory), ("/dev/shm", in_shm, shm.ok())] {
            let (needed, free) = (needed as u64 >> 20, free.unwrap_or(u64::MAX) >> 20);
            let why = format!("this needs {needed} MiB of {place}, and {free} are free; {advice}");
            ensure!(needed <= free, Unavailable(why));
        }
        Ok(())
    }
}
