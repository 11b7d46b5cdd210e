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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use zerocopy::FromZeros;

    use super::*;
    use crate::shm::arena::Arena;
    use crate::shm::layout::Shared;
    use crate::sync::Word;

    #[test]
    fn a_mailbox_is_mapped_once_and_kept_until_its_last_holder_lets_go() {
        let (arena, mailboxes) = (Arena::new().unwrap(), Mailboxes::default());
        let block = arena.allocate(4096).unwrap();
        let map = || arena.store().map_and_hold(block.offset(), 4096);
        let address = Address::new_zeroed();
        let first = mailboxes.get_or_map(address, map).unwrap();
        let second = mailboxes.get_or_map(address, || unreachable!()).unwrap();
        let later = Address {
            serial: 1,
            ..address
        };
        assert!(!Arc::ptr_eq(
            &first,
            &mailboxes.get_or_map(later, map).unwrap()
        ));

        let [theirs, ours] =
            [block.mapping(), &first.0].map(|it| Shared::<Word>::at(it, 0).unwrap());
        theirs.store(7, Relaxed);
        drop(first);
        assert_eq!(ours.load(Relaxed), 7);
        drop(second);
        assert_eq!([&ours, &theirs].map(|word| word.load(Relaxed)), [0, 7]);
    }
}
