//! The end that owns the remote memory, and helps if it happens to be polling.

use std::cell::Cell;
use std::ops::Range;

use super::claim::{self, Next};
use super::table::{Chunking, Description, JOBS, JobTable};
use crate::error::{Error, Result};
use crate::os::datagram::Name;
use crate::peer::wire::{Key, rights};
use crate::report::counters::Counter;
use crate::rma::access::{Access, Direction, Transfer};
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::rma::registry::{NO_SLOT, Pin};

pub struct Helper {
    board: JobTable,
    caution: ErrorMode,
    last_bell: Cell<u64>,
}

impl Helper {
    pub fn new(board: JobTable, caution: ErrorMode) -> Self {
        Self {
            board,
            caution,
            last_bell: Cell::new(0),
        }
    }

    /// Helps with the jobs that were posted since the last call, and counts them.
    #[inline(always)]
    pub fn poll(&self, access: &Access) -> usize {
        // Acquire pairs with the release in `Initiator::post`.
        let bell = self.board.bell().load(std::sync::atomic::Ordering::Acquire);
        if bell == self.last_bell.get() {
            0
        } else {
            self.answer(access, bell)
        }
    }

    #[inline(always)]
    pub fn was_rung(&self) -> bool {
        self.board.bell().load(std::sync::atomic::Ordering::Relaxed) != self.last_bell.get()
    }

    /// Returns whether the board must outlast us. An initiator whose bytes have all arrived may have
    /// yet to see that its job is done.
    pub fn close(&self) -> bool {
        self.board.close()
    }

    /// Frees what dead initiators left on the board. Costs system calls if there are jobs on it.
    pub fn sweep(&self, access: &Access) {
        self.board.sweep(access.process.id.token);
    }

    #[inline(never)]
    fn answer(&self, access: &Access, bell: u64) -> usize {
        self.last_bell.set(bell);
        if !access.process.settings.cooperate {
            return 0;
        }
        let shift = HelperPass {
            board: &self.board,
            access,
            caution: self.caution,
        };
        shift.work_from(bell as usize % JOBS)
    }
}

/// One pass over a board. A board has one at a time.
pub(super) struct HelperPass<'a> {
    pub board: &'a JobTable,
    pub access: &'a Access,
    pub caution: ErrorMode,
}

impl HelperPass<'_> {
    /// Counts the jobs that it took part in.
    pub fn work_from(&self, first: usize) -> usize {
        (0..JOBS)
            .filter(|step| self.help((first + step) % JOBS))
            .count()
    }

    fn help(&self, job: usize) -> bool {
        let word = self.board.claim_word(job);
        // The description may be changing until a chunk is held. It only sizes that chunk here.
        let size = |_| Chunking::new(self.board.description(job).lent.len as usize).first();
        let Some(mut chunk) = claim::take_back(word, size) else {
            return false;
        };
        let description = self.board.description(job);
        let must_wake = self
            .copy_chunks(job, description, &mut chunk)
            .unwrap_or_else(|error| {
                tracing::debug!(%error, "handed back a chunk");
                if error == Error::Fault {
                    claim::note_fault(word);
                }
                claim::hand_back(word, &chunk)
            });
        let process = self.access.process;
        let (owner, number) = (description.lent.owner, description.alarm);
        if must_wake {
            match process.directory.find(process, owner) {
                Ok(initiator) => initiator.wake(number),
                // That may be why the chunk went back. Its socket can still be within reach.
                Err(_) => process.service.wake(Name {
                    token: owner.token,
                    number,
                }),
            }
        }
        true
    }

    /// A window can show a file's old pages, and writes even to read-only ones.
    fn window_is_safe(&self, key: &RemoteKey, direction: Direction) -> bool {
        let Key {
            start, len, flags, ..
        } = key.wire;
        match direction {
            Direction::Get => flags & Key::PRIVATE != 0,
            Direction::Put => self.access.window_pays(key, start, len as usize),
        }
    }

    /// Returns whether the initiator must be woken. On an error, `chunk` is still held.
    fn copy_chunks(
        &self,
        job: usize,
        description: Description,
        chunk: &mut Range<u32>,
    ) -> Result<bool> {
        let Description {
            lent,
            address,
            slot,
            generation,
            ..
        } = description;
        let (access, malformed) = (self.access, Error::Malformed("job"));
        if lent.slot != NO_SLOT {
            return Err(malformed);
        }
        let direction = if lent.flags & rights::PUT != 0 {
            Direction::Put
        } else {
            Direction::Get
        };
        let key = RemoteKey::open_lent(access.process, lent, self.caution)?;
        if key.has_only_windows(access.process) && !self.window_is_safe(&key, direction) {
            return Err(Error::Unreachable("a window may not show its pages truly"));
        }
        let cut = Chunking::new(lent.len as usize);
        let mut chosen = None;
        loop {
            let (offset, len) = cut.bytes(chunk).ok_or(malformed)?;
            let pin = Pin::new(
                access.process,
                slot,
                generation,
                address,
                lent.len,
                direction.reversed().right(),
            )?;
            let transfer = Transfer {
                direction,
                local: pin.memory(),
                remote: lent.start,
            };
            let path = *chosen.get_or_insert_with(|| access.choose(&key, transfer));
            access.copy(&key, path, transfer, offset, len)?;
            access.counters.add(Counter::Helped, len);
            match claim::finish(self.board.claim_word(job), |left| cut.later(left, true)) {
                Next::Copy(next) => *chunk = next,
                Next::Leave { must_wake } => return Ok(must_wake),
            }
        }
    }
}
