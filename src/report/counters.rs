//! How many bytes went by each path.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::os::fork::PerProcess;
use crate::sync::lock;

#[derive(Clone, Copy, Debug)]
pub enum Counter {
    Xpmem,
    Memfd,
    Cma,
    Queue,
    /// The part of the first three that was copied for a peer's transfer.
    Helped,
    /// The part of `Queue` that was written past the caches.
    Uncached,
}

/// One interface's counts. One thread at a time adds to them, and any may read.
#[derive(Default)]
#[repr(align(64))]
pub struct Counters([AtomicU64; 6]);

/// The counts of all interfaces, open or closed.
static ALL: PerProcess<Mutex<Vec<Arc<Counters>>>> = PerProcess::new();

impl Counters {
    /// Counters that nobody else adds to. They may go on from those of a closed interface.
    pub fn open() -> Arc<Self> {
        let mut all = lock(ALL.get());
        let idle = (all.iter_mut()).position(|counters| Arc::get_mut(counters).is_some());
        let index = idle.unwrap_or_else(|| {
            all.push(Arc::default());
            all.len() - 1
        });
        Arc::clone(&all[index])
    }

    #[inline]
    pub fn add(&self, counter: Counter, bytes: usize) {
        let count = &self.0[counter as usize];
        count.store(count.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
    }
}

pub fn total(counter: Counter) -> u64 {
    let all = lock(ALL.get());
    (all.iter()
        .map(|counters| counters.0[counter as usize].load(Relaxed)))
    .sum()
}
