//! Buffers that any sender can claim for one payload. The receiver frees each after its message.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::format::{MAX_SMALL, Mailbox, RETURNED, claim};
use crate::peer::owner::OwnerId;

/// The cells that are long enough, and no longer than they need be.
#[inline(always)]
pub fn suited_to(mailbox: &Mailbox, capacity: usize) -> Range<usize> {
    let geometry = mailbox.geometry;
    if capacity <= MAX_SMALL {
        0..geometry.small_cells()
    } else {
        geometry.small_cells()..geometry.cells()
    }
}

/// Claims a cell for `capacity` bytes, trying `first` first, which is a suited one.
pub fn take(mailbox: &Mailbox, capacity: usize, first: usize, us: OwnerId) -> Option<usize> {
    let Range { start, end } = suited_to(mailbox, capacity);
    let mut order = (first..end)
        .chain(start..first)
        .chain(end..mailbox.geometry.cells());
    order.find(|&cell| claim(&mailbox.cell_owners[cell], us.0))
}

#[inline(always)]
pub fn free(mailbox: &Mailbox, cell: usize) {
    mailbox.cell_owners[cell].store(0, Release);
}

pub fn has_large(mailbox: &Mailbox) -> bool {
    let large = &mailbox.cell_owners[mailbox.geometry.small_cells()..];
    large.iter().any(|owner| owner.load(Relaxed) == 0)
}

/// For the receiver: gives the large cells' memory back to the system, if all are free. Returns whether it did.
pub fn discard_large(mailbox: &Mailbox) -> bool {
    let large = suited_to(mailbox, usize::MAX);
    let claimed = (large.clone()).take_while(|&cell| claim(&mailbox.cell_owners[cell], RETURNED));
    let claimed = large.start..large.start + claimed.count();
    let has_all = claimed == large;
    if has_all {
        mailbox.discard_large_cells();
    }
    claimed.for_each(|cell| free(mailbox, cell));
    has_all
}
