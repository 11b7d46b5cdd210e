//! A peer's mailboxes, each mapped once however many of this process's workers send to it.

use std::sync::{Arc, Mutex, Weak};

use super::wire::Address;
use crate::error::Result;
use crate::shm::mapping::Mapping;
use crate::sync::lock;

/// When its last holder drops it, whatever still refers to the mapping reads zeros, and keeps nothing of the peer.
pub struct MappedMailbox(pub Mapping);

impl Drop for MappedMailbox {
    fn drop(&mut self) {
        if self.0.has_clones() {
            self.0.let_go();
        }
    }
}

#[derive(Default)]
pub struct Mailboxes(Mutex<Vec<(Address, Weak<MappedMailbox>)>>);

impl Mailboxes {
    /// Mappings are made and dropped outside the lock, as UCX hooks those calls.
    pub fn get_or_map(
        &self,
        address: Address,
        map: impl FnOnce() -> Result<Mapping>,
    ) -> Result<Arc<MappedMailbox>> {
        let mut known = lock(&self.0);
        known.retain(|(_, mailbox)| mailbox.strong_count() > 0);
        let mut same = known.iter().filter(|(other, _)| *other == address);
        if let Some(mailbox) = same.find_map(|(_, mailbox)| mailbox.upgrade()) {
            return Ok(mailbox);
        }
        drop(known);
        let mailbox = Arc::new(MappedMailbox(map()?));
        lock(&self.0).push((address, Arc::downgrade(&mailbox)));
        Ok(mailbox)
    }
}
