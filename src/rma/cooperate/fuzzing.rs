//! What `crate::fuzzing` needs of a board's insides.

use std::sync::atomic::Ordering::Relaxed;

use super::claim::Front;
use super::table::{Chunking, Description, JOBS, JobTable};
use crate::peer::wire::Key;

/// Posts a job and leaves it to the helper, as an initiator that stalls would.
pub fn post(board: &JobTable, lent: Key, theirs: Key) {
    let description = Description {
        lent,
        address: theirs.start,
        slot: theirs.slot,
        generation: theirs.generation,
        alarm: 0,
    };
    board.describe(0, description);
    let cut = Chunking::new(lent.len as usize);
    Front::post(board.claim_word(0), cut.first(), cut.units());
    board.bell().store(JOBS as u64, Relaxed);
}

/// The buffers that are lent by whatever might pass for a job.
pub fn offers(board: &JobTable) -> impl Iterator<Item = Key> {
    (0..JOBS)
        .filter(|&job| board.claim_word(job).load(Relaxed) != 0)
        .map(|job| board.description(job).lent)
}
