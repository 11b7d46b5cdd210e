//! What all of a process's transfers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::registry::Registry;
use super::staging::Stager;
use crate::peer::directory::Directory;
use crate::peer::local::Local;

pub struct Context {
    pub local: Arc<Local>,
    pub directory: Directory,
    pub registry: Arc<Registry>,
    pub outgoing: Outgoing,
    pub stager: Stager,
}

/// About how many of our buffers peers have been asked to fetch, and have not yet. Only speed depends on it.
#[derive(Default)]
pub struct Outgoing(AtomicU32);

impl Outgoing {
    pub fn add(&self, change: i32) {
        (self.0).store(self.0.load(Relaxed).saturating_add_signed(change), Relaxed);
    }

    pub fn any(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// Call it now and then: a request may have been cancelled, or may wait for long.
    pub fn forget(&self) {
        self.0.store(0, Relaxed);
    }
}

impl Context {
    pub fn new(local: Local) -> Arc<Self> {
        let local = Arc::new(local);
        Arc::new(Self {
            directory: Directory::new(&local),
            registry: Registry::new(&local),
            outgoing: Outgoing::default(),
            stager: Stager::default(),
            local,
        })
    }
}
