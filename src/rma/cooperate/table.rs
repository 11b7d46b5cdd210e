//! Where initiators post jobs for one interface, and how a job is cut into chunks.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::claim::MAX_UNITS;
use crate::error::{Error, Result};
use crate::peer::owner::OwnerId;
use crate::peer::wire::{Key, VERSION};
use crate::shm::area::{APART, Area, AtomicU64};

pub const JOBS: usize = 8;

const MAGIC: u64 = u64::from_le_bytes(*b"xpshm-b\0") | (VERSION as u64) << 56;
const BELL: usize = APART;
/// A job's owner is a line apart from its claim word and description, which the helper reads.
const JOB: usize = 3 * APART;
const WORDS: usize = size_of::<Description>() / 8;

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
    pub alarm: u64,
}

pub struct JobTable(Area);

impl JobTable {
    pub const BYTES: usize = 2 * APART + JOBS * JOB;

    pub fn create(area: Area) -> Self {
        area.word(0).store(MAGIC, Release);
        Self(area)
    }

    pub fn open(area: Area) -> Result<Self> {
        match (area.span().len() >= Self::BYTES).then(|| area.word(0).load(Acquire)) {
            Some(MAGIC) => Ok(Self(area)),
            Some(0) => Err(Error::PeerGone),
            _ => Err(Error::Malformed("job board")),
        }
    }

    /// Returns whether a job is still on it.
    pub(super) fn close(&self) -> bool {
        self.0.word(0).store(0, Relaxed);
        (0..JOBS).any(|job| self.0.word(Self::offset(job)).load(Relaxed) != 0)
    }

    pub fn is_open(&self) -> bool {
        self.0.word(0).load(Relaxed) == MAGIC
    }

    /// Changes with each posting. On an interface's board it ends in that job's index, as a hint.
    #[inline(always)]
    pub(super) fn bell(&self) -> &AtomicU64 {
        self.0.word(BELL)
    }

    pub(super) fn ring_again(&self) {
        self.bell().fetch_add(1, Release);
    }

    pub(super) fn claim_word(&self, job: usize) -> &AtomicU64 {
        self.0.word(Self::offset(job) + APART)
    }

    /// Takes a free place, trying `first` first. Its last job is finished, so it is closed to help.
    pub(super) fn reserve(&self, first: usize, witness: OwnerId) -> Option<usize> {
        (0..JOBS).map(|step| (first + step) % JOBS).find(|&job| {
            // Pairs with the release in `vacate`.
            self.0
                .word(Self::offset(job))
                .compare_exchange(0, witness.0, Acquire, Relaxed)
                .is_ok()
        })
    }

    pub(super) fn is_full(&self) -> bool {
        (0..JOBS).all(|job| self.0.word(Self::offset(job)).load(Relaxed) != 0)
    }

    pub(super) fn vacate(&self, job: usize) {
        self.0.word(Self::offset(job)).store(0, Release);
    }

    /// Frees the places of initiators that died. Only the helper calls this, and it holds no chunk.
    pub(super) fn sweep(&self, own_token: u64) {
        for job in 0..JOBS {
            let owner = self.0.word(Self::offset(job));
            let holder = owner.load(Relaxed);
            // The second look is for an initiator that finished, and exited, since the first.
            if holder != 0 && OwnerId(holder).has_exited(own_token) && owner.load(Relaxed) == holder
            {
                self.claim_word(job).store(0, Relaxed);
                self.vacate(job);
            }
        }
    }

    pub(super) fn describe(&self, job: usize, description: Description) {
        let words: [u64; WORDS] = zerocopy::transmute!(description);
        for (index, word) in words.into_iter().enumerate() {
            self.0
                .word(Self::offset(job) + APART + 8 + 8 * index)
                .store(word, Relaxed);
        }
    }

    /// Stable only while the caller holds a chunk of the job.
    pub(super) fn description(&self, job: usize) -> Description {
        let words: [u64; WORDS] = std::array::from_fn(|index| {
            self.0
                .word(Self::offset(job) + APART + 8 + 8 * index)
                .load(Relaxed)
        });
        zerocopy::transmute!(words)
    }

    fn offset(job: usize) -> usize {
        2 * APART + job * JOB
    }
}

/// How a transfer of some length is cut. Both ends work it out alike.
#[derive(Clone, Copy)]
pub struct Chunking {
    len: usize,
    unit: usize,
}

impl Chunking {
    /// Up to here a transfer is two halves: a system call costs as much as copying 10 KiB.
    pub const HALVES_MAX: usize = 1 << 20;
    /// The longest that one end can keep the other waiting.
    const LARGEST: usize = 4 << 20;
    const SMALLEST: usize = 64 << 10;

    pub fn new(len: usize) -> Self {
        Self {
            len,
            unit: len
                .div_ceil(MAX_UNITS as usize)
                .next_power_of_two()
                .max(1024),
        }
    }

    pub fn units(self) -> u32 {
        self.len.div_ceil(self.unit) as u32
    }

    /// Each end's first chunk. Nearly half, so that repeated transfers find their lines in the same
    /// caches, and the rest evens out a difference in speed.
    pub fn first(self) -> u32 {
        if self.len <= Self::HALVES_MAX {
            self.units().div_ceil(2)
        } else {
            self.in_units((self.len / 32 * 15).min(Self::LARGEST))
        }
    }

    /// A later chunk, of `left` unclaimed units.
    pub fn later(self, left: u32, shared: bool) -> u32 {
        let largest = self.in_units(Self::LARGEST);
        if shared {
            (left / 2).clamp(self.in_units(Self::SMALLEST), largest)
        } else {
            largest
        }
    }

    /// A chunk's offset and length, if it is within the transfer.
    pub fn bytes(self, chunk: &Range<u32>) -> Option<(usize, usize)> {
        let start = chunk.start as usize * self.unit;
        let end = (chunk.end as usize * self.unit).min(self.len);
        (start < end && chunk.end <= self.units()).then(|| (start, end - start))
    }

    fn in_units(self, bytes: usize) -> u32 {
        bytes.div_ceil(self.unit) as u32
    }
}
