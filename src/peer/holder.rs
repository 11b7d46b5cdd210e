//! A word of shared memory that names the one process that may use something.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::owner::OwnerId;
use crate::shm::layout::layout;
use crate::sync::Word;

layout! {
    pub struct Holder: 8 bytes {
        /// An [`OwnerId`], or 0.
        id: Word,
    }
}

impl Holder {
    /// Returns whether it was free.
    pub fn take(&self, us: OwnerId) -> bool {
        // Pairs with the releases below.
        self.id.compare_exchange(0, us.0, Acquire, Relaxed).is_ok()
    }

    pub fn get(&self) -> Option<OwnerId> {
        Some(OwnerId(self.id.load(Relaxed))).filter(|id| id.0 != 0)
    }

    /// The holder, if it has exited. That costs system calls.
    pub fn dead(&self, own_token: u64) -> Option<OwnerId> {
        // The second look is for one that finished, and exited, since the first.
        (self.get()).filter(|&id| id.has_exited(own_token) && self.get() == Some(id))
    }

    pub fn free(&self) {
        self.id.store(0, Release);
    }

    /// Frees it unless it has passed to another.
    pub fn free_from(&self, holder: OwnerId) {
        let _ = self.id.compare_exchange(holder.0, 0, Release, Relaxed);
    }
}
