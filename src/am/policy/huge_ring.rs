//! Has the first ring become one huge page, once a sender has touched all of it anyway.
//!
//! Each long message lies on pages that were last used a lap ago, and so have left the first TLB.

use std::cell::Cell;

use crate::am::format::Mailbox;
use crate::am::ring::Ring;
use crate::os::host::HUGE_PAGE_BYTES;

/// The kernel refuses while the receiver is in a page fault there.
const TRIES: u8 = 4;

#[derive(Default)]
pub struct HugeRing {
    tries: Cell<u8>,
    is_due: Cell<bool>,
}

impl HugeRing {
    /// After a payload. Returns whether to call [`Self::ask_if_due`], when there is time for a system call.
    #[inline(always)]
    pub fn note(&self, ring: &Ring) -> bool {
        let is_due =
            self.tries.get() < TRIES && ring.head() > HUGE_PAGE_BYTES - ring.room_of_longest();
        is_due.then(|| self.is_due.set(true));
        is_due
    }

    pub fn ask_if_due(&self, mailbox: &Mailbox) {
        if self.is_due.take() {
            let tries = self.tries.get() + 1;
            let is_huge = mailbox.make_first_ring_huge();
            self.tries.set(if is_huge { TRIES } else { tries });
        }
    }
}
