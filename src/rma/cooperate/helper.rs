//! The end that owns the remote memory, and helps if it happens to be polling.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::chunking::Chunking;
use super::claim::{self, Next};
use super::table::{Description, JOBS, Job, JobTable};
use crate::error::{Error, Result};
use crate::os::datagram::Name;
use crate::report::counters::Counter;
use crate::rma::access::Access;
use crate::rma::key::{Key, rights};
use crate::rma::path::{Path, Shape};
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::shm::layout::Shared;
use crate::span::{Direction, Transfer};

/// A table has one helper at a time.
#[repr(C)]
pub struct Helper {
    table: Shared<JobTable>,
    last_ring: Cell<u64>,
    mode: ErrorMode,
    pub access: Access,
}

impl Helper {
    pub fn new(table: Shared<JobTable>, mode: ErrorMode, access: Access) -> Self {
        Self {
            table,
            mode,
            last_ring: Cell::new(0),
            access,
        }
    }

    /// Helps with the jobs that were posted since the last call, and counts them.
    #[inline(always)]
    pub fn poll(&self) -> usize {
        let ring = self.table.doorbell.load(Acquire);
        if self.last_ring.replace(ring) == ring || !self.access.context.local.settings.cooperate {
            return 0;
        }
        self.help_all(ring as usize % JOBS)
    }

    #[inline(always)]
    pub fn was_rung(&self) -> bool {
        self.table.doorbell.load(Relaxed) != self.last_ring.get()
    }

    /// Acts as if it had been rung.
    pub fn look_again(&self) {
        self.last_ring.set(!self.last_ring.get());
    }

    /// Returns whether the table must outlast us. An initiator whose bytes have all arrived may have
    /// yet to see that its job is done.
    pub fn close(&self) -> bool {
        self.table.close()
    }

    /// Frees what dead peers have left. Costs system calls if there are jobs.
    pub fn tidy(&self) {
        self.table.sweep(self.access.context.local.id.token);
        self.access.tidy();
    }

    /// Counts the jobs that it took part in.
    #[inline(never)]
    pub(super) fn help_all(&self, first: usize) -> usize {
        let jobs = (0..JOBS).map(|step| &self.table.jobs[(first + step) % JOBS]);
        jobs.filter(|job| self.help(job)).count()
    }

    fn help(&self, job: &Job) -> bool {
        // The description may be changing until a chunk is held. It only sizes that chunk here.
        let size = |_| Chunking::new(job.description().lent.len as usize).first();
        let Some(mut chunk) = claim::take_back(&job.claim, size) else {
            return false;
        };
        let description = job.description();
        let must_wake = (self.copy_chunks(job, description, &mut chunk)).unwrap_or_else(|error| {
            tracing::debug!(%error, "handed back a chunk");
            claim::hand_back(&job.claim, &chunk)
        });
        if must_wake {
            let (context, owner) = (&self.access.context, description.lent.owner);
            let (token, number) = (owner.token, description.wakeup);
            match context.directory.find(owner) {
                Ok(initiator) => initiator.wake(number),
                // That may be why the chunk went back. Its socket can still be within reach.
                Err(_) => context.local.wakeups.wake(Name { token, number }),
            }
        }
        true
    }

    /// Returns whether the initiator must be woken. On an error, `chunk` is still held.
    fn copy_chunks(&self, job: &Job, about: Description, chunk: &mut Range<u32>) -> Result<bool> {
        let (access, lent, malformed) = (&self.access, about.lent, Error::Malformed("job"));
        if lent.slot != Key::NO_SLOT {
            return Err(malformed);
        }
        let direction = match lent.flags & rights::PUT {
            0 => Direction::Get,
            _ => Direction::Put,
        };
        let key = RemoteKey::open_lent(&access.context, lent, self.mode)?;
        let (chunking, mut chosen) = (Chunking::new(lent.len as usize), None::<Path>);
        loop {
            let range = chunking.bytes(chunk).ok_or(malformed)?;
            let (registration, memory) =
                ((about.slot, about.generation), (about.address, lent.len));
            let pin = (access.context.registry).pin(registration, memory, direction)?;
            let transfer = Transfer {
                local: pin.buffer(),
                remote: lent.start,
            };
            let path = *chosen.get_or_insert_with(|| access.choose(&key, Shape::Long(transfer)));
            access.copy(&key, path, transfer, range.clone())?;
            access.counters.add(Counter::Helped, range.len());
            match claim::finish(&job.claim, |left| chunking.later(left, true)) {
                Next::Copy(next) => *chunk = next,
                Next::Leave { must_wake } => return Ok(must_wake),
            }
        }
    }
}

/// What tells a peer's helper to make its end of `transfer`, which the key covers.
pub(super) fn describe(
    access: &Access,
    key: &RemoteKey,
    transfer: Transfer,
    wakeup: u64,
) -> Description {
    let (local, right) = (
        transfer.local.span(),
        transfer.direction().reversed().right(),
    );
    Description {
        lent: (access.context.registry).describe(local.address(), local.len() as u64, right),
        address: transfer.remote,
        slot: key.wire.slot,
        generation: key.wire.generation,
        wakeup,
    }
}
