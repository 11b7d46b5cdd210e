//! What `crate::fuzzing` needs of a job table's insides.

use std::sync::atomic::Ordering::Relaxed;

use super::chunking::Chunking;
use super::table::{Description, JobTable};
use crate::rma::key::Key;

/// Posts a job and leaves it to the helper, as an initiator that stalls would.
pub fn post(table: &JobTable, lent: Key, theirs: Key) {
    let description = Description {
        lent,
        address: theirs.start,
        slot: theirs.slot,
        generation: theirs.generation,
        wakeup: 0,
    };
    table.post(0, &description, Chunking::new(lent.len as usize).first(), 1);
}

/// The buffers that are lent by whatever might pass for a job.
pub fn offers(table: &JobTable) -> impl Iterator<Item = Key> {
    let posted = table.jobs.iter().filter(|job| job.claim.load(Relaxed) != 0);
    posted.map(|job| job.description().lent)
}
