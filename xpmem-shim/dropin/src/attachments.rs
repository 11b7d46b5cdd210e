//! The live attachments. HPE's detach wants a size, which the open interface does not pass.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attached {
    pub address: usize,
    pub len: usize,
    pub permit: i64,
}

/// An entry is taken out before it is unmapped, as another thread may get its address at once.
#[derive(Default)]
pub struct Attachments(Mutex<BTreeMap<usize, Attached>>);

impl Attachments {
    pub fn add(&self, attached: Attached) {
        self.lock().insert(attached.address, attached);
    }

    pub fn take_holding(&self, address: usize) -> Option<Attached> {
        let mut all = self.lock();
        let (&start, below) = all.range(..=address).next_back()?;
        if address - start < below.len {
            all.remove(&start)
        } else {
            None
        }
    }

    pub fn take_all_of(&self, permit: i64) -> Vec<Attached> {
        let mut all = self.lock();
        let taken = all
            .values()
            .filter(|attached| attached.permit == permit)
            .copied()
            .collect();
        all.retain(|_, attached| attached.permit != permit);
        taken
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<usize, Attached>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(address: usize, permit: i64) -> Attached {
        Attached {
            address,
            len: 0x1000,
            permit,
        }
    }

    #[test]
    fn any_address_in_an_attachment_finds_it_once() {
        let all = Attachments::default();
        all.add(page(0x4000, 1));
        assert_eq!(all.take_holding(0x3fff), None);
        assert_eq!(all.take_holding(0x5000), None);
        assert_eq!(all.take_holding(0x4fff), Some(page(0x4000, 1)));
        assert_eq!(all.take_holding(0x4000), None);
    }

    #[test]
    fn a_permit_takes_only_its_own_attachments() {
        let all = Attachments::default();
        all.add(page(0x4000, 1));
        all.add(page(0x5000, 2));
        assert_eq!(all.take_all_of(1), [page(0x4000, 1)]);
        assert_eq!(all.take_holding(0x4000), None);
        assert_eq!(all.take_holding(0x5000), Some(page(0x5000, 2)));
    }
}
