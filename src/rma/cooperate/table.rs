//! Where initiators post jobs for one helper.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::chunking::Chunking;
use super::claim::Front;
use crate::error::{Error, Result};
use crate::peer::holder::Holder;
use crate::peer::owner::OwnerId;
use crate::rma::key::Key;
use crate::shm::layout::{Shared, layout, load_record, store_record};
use crate::shm::mapping::Mapping;
use crate::sync::Word;

pub const JOBS: usize = 8;

/// All that the helper needs to know.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Description {
    /// The initiator's buffer. Its right says which way the helper copies.
    pub lent: Key,
    /// The helper's own buffer, and its registration.
    pub address: u64,
    pub slot: u32,
    pub generation: u32,
    /// The initiator's interface, for waking it.
    pub wakeup: u64,
}

// Words that different processes write are two cache lines apart, as CPUs fetch lines in pairs.
layout! {
    pub struct Job: 256 bytes {
        initiator: Holder,
        _apart: [Word; 15],
        pub(super) claim: Word,
        description: [Word; size_of::<Description>() / 8],
        _rest: [Word; 2],
    }

    pub struct JobTable: (256 + 256 * JOBS) bytes {
        /// As in the helper's address, and 0 once it is closed.
        serial: Word,
        _apart: [Word; 15],
        /// Changes with each posting, and ends in that job's index, as a hint.
        pub(super) doorbell: Word,
        _also_apart: [Word; 15],
        pub(super) jobs: [Job; JOBS],
    }
}

impl JobTable {
    pub const BYTES: usize = size_of::<Self>();

    /// # Panics
    /// Unless the mapping has [`Self::BYTES`].
    pub fn create(mapping: &Mapping, serial: u64) -> Shared<Self> {
        let table = Shared::<Self>::at(mapping, 0).expect("it is long enough");
        table.serial.store(serial, Release);
        table
    }

    pub fn open(mapping: &Mapping, serial: u64) -> Result<Shared<Self>> {
        let table = Shared::<Self>::at(mapping, 0).ok_or(Error::Malformed("job table"))?;
        let is_meant = table.is_open() && table.serial.load(Acquire) == serial;
        is_meant.then_some(table).ok_or(Error::PeerGone)
    }

    /// Returns whether a job is still in it.
    pub(super) fn close(&self) -> bool {
        self.serial.store(0, Relaxed);
        self.jobs.iter().any(Job::is_taken)
    }

    pub fn is_open(&self) -> bool {
        self.serial.load(Relaxed) != 0
    }

    /// Takes a free place, trying `first` first. Its last job is finished, so it is closed to help.
    pub(super) fn reserve(&self, first: usize, us: OwnerId) -> Option<usize> {
        let mut places = (0..JOBS).map(|step| (first + step) % JOBS);
        places.find(|&place| self.jobs[place].initiator.take(us))
    }

    /// Posts a job in a reserved place, with its first `claimed` units the initiator's.
    pub(super) fn post(&self, place: usize, job: &Description, claimed: u32, unique: u64) -> Front {
        store_record(&self.jobs[place].description, job);
        let units = Chunking::new(job.lent.len as usize).units();
        let front = Front::post(&self.jobs[place].claim, claimed, units);
        // Pairs with the acquire in `Helper::poll`.
        (self.doorbell).store(unique.wrapping_mul(JOBS as u64) | place as u64, Release);
        front
    }

    /// Has the helper look, although no job is new.
    pub fn ring(&self) {
        // Far from the value of any next posting.
        self.doorbell.fetch_add(1 << 40, Release);
    }

    pub(super) fn is_full(&self) -> bool {
        self.jobs.iter().all(Job::is_taken)
    }

    /// Frees the places of initiators that died. Only the helper calls this, and it holds no chunk.
    pub(super) fn sweep(&self, own_token: u64) {
        for job in &self.jobs {
            if job.initiator.dead(own_token).is_some() {
                job.claim.store(0, Relaxed);
                job.vacate();
            }
        }
    }
}

impl Job {
    fn is_taken(&self) -> bool {
        self.initiator.get().is_some()
    }

    pub(super) fn vacate(&self) {
        self.initiator.free();
    }

    /// Stable only while the caller holds a chunk of the job.
    pub(super) fn description(&self) -> Description {
        load_record(&self.description)
    }
}
