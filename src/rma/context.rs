//! What all of a process's transfers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::registry::Registry;
use super::staging::Stager;
use crate::cpu::tuning::STREAM_OFFERS;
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
pub struct Outgoing {
    open: AtomicU32,
    /// The token of the peer that the last offer was for, and how many in a row were.
    reader: AtomicU64,
    in_a_row: AtomicU32,
}

impl Outgoing {
    pub fn add(&self, change: i32) {
        (self.open).store(
            self.open.load(Relaxed).saturating_add_signed(change),
            Relaxed,
        );
    }

    pub fn any(&self) -> bool {
        self.open.load(Relaxed) != 0
    }

    /// Notes whom the next offer is for, and says whether it is one of a stream.
    #[inline(always)]
    pub fn streams_to(&self, reader: u64) -> bool {
        let before = match self.reader.load(Relaxed) == reader {
            true => self.in_a_row.load(Relaxed).min(self.open.load(Relaxed)),
            false => 0,
        };
        self.reader.store(reader, Relaxed);
        self.in_a_row.store(before.saturating_add(1), Relaxed);
        before >= STREAM_OFFERS
    }

    /// Call it now and then: a request may have been cancelled, or may wait for long.
    pub fn forget(&self) {
        self.open.store(0, Relaxed);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_several_open_offers_to_one_peer() {
        let outgoing = Outgoing::default();
        let offer = |reader| {
            let is_stream = outgoing.streams_to(reader);
            outgoing.add(1);
            is_stream
        };
        assert_eq!(
            [1, 2, 1, 1, 1, 1].map(offer),
            [false, false, false, false, true, true]
        );
        outgoing.add(-5);
        assert_eq!([1, 1].map(offer), [false, true]);
    }
}
