//! The end that starts a transfer, and sees it through with or without help.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::Release;

use super::claim::{Front, Step};
use super::put_client::{DelegatedPut, PutClient};
use super::table::{Chunking, Description, JOBS, JobTable};
use crate::error::{Error, Result};
use crate::hash::mix;
use crate::peer::remote::Peer;
use crate::peer::wire::Address;
use crate::rma::access::{Access, Direction, Path, Transfer};
use crate::rma::key::RemoteKey;
use crate::rma::registry;

/// How often to look for the helper's last chunk before leaving that to later polls.
const BRIEF_SPIN: usize = 100;
/// After so many unhelped transfers in a row, the pause before the next offer stops doubling.
const MAX_MISSES: u8 = 6;

/// One endpoint's dealings with its peer's board.
pub struct Initiator {
    address: Address,
    /// Our own interface, by which the helper can wake us.
    alarm: u64,
    board: OnceCell<Result<Rc<JobTable>>>,
    client: OnceCell<Rc<PutClient>>,
    postings: Cell<u64>,
    misses: Cell<u8>,
    pause: Cell<u8>,
}

impl Initiator {
    pub fn new(address: Address, alarm: u64) -> Self {
        Self {
            address,
            alarm,
            board: OnceCell::new(),
            client: OnceCell::new(),
            postings: Cell::new(0),
            misses: Cell::new(0),
            pause: Cell::new(0),
        }
    }

    /// Copies a transfer that the key covers. If the helper is still at its last chunk, the local
    /// memory stays in use until the returned job has finished.
    pub fn copy(
        &self,
        access: &Access,
        key: &RemoteKey,
        transfer: Transfer<'static>,
    ) -> Result<Option<Outstanding>> {
        if self.leaves_to_owner(key, transfer.direction) {
            let client = self.client.get_or_init(Rc::default);
            let mut errand = DelegatedPut::new(client, key, transfer, self.alarm);
            return match errand.poll(access) {
                Some(outcome) => outcome.map(|()| None),
                None => Ok(Some(Outstanding::DelegatedPut(errand))),
            };
        }
        let path = access.choose(key, transfer);
        let Some(mut job) = self.post(access, key, path, transfer) else {
            return access
                .copy(key, path, transfer, 0, transfer.local.len())
                .map(|()| None);
        };
        job.copy(access, key, 0..job.cut.first());
        for _ in 0..BRIEF_SPIN {
            if let Some(outcome) = job.advance(access, key) {
                self.note(outcome == Ok(true));
                return outcome.map(|_| None);
            }
            std::hint::spin_loop();
        }
        self.note(true);
        Ok(Some(Outstanding::Shared(job, key.clone())))
    }

    /// Whether such a transfer is an [`DelegatedPut`].
    pub fn leaves_to_owner(&self, key: &RemoteKey, direction: Direction) -> bool {
        direction == Direction::Put && key.is_revocable() && key.peer.id == self.address.process
    }

    fn post(
        &self,
        access: &Access,
        key: &RemoteKey,
        path: Path,
        transfer: Transfer<'static>,
    ) -> Option<Job> {
        let (process, len) = (access.process, transfer.local.len());
        let least = process
            .settings
            .cooperate_min
            .saturating_mul(if path == Path::Mapped { 4 } else { 1 });
        if !process.settings.cooperate || len < least || key.peer.id != self.address.process {
            return None;
        }
        // An offer that nobody takes costs a second system call, which matters only to small copies.
        if len <= Chunking::HALVES_MAX && self.pause.get() > 0 {
            self.pause.set(self.pause.get() - 1);
            return None;
        }
        key.is_valid().ok()?;
        let board = self.board(&key.peer).as_ref().ok()?;
        let us = mix(process.id.token ^ self.alarm);
        let place = board.reserve(us as usize % JOBS, key.peer.our_owner_id)?;
        let right = transfer.direction.reversed().right();
        let mut lent = registry::describe(process, transfer.local.address(), len as u64, right);
        if key.forgoes_cma(process) {
            registry::vouch_for(&mut lent);
        }
        board.describe(
            place,
            Description {
                lent,
                address: transfer.remote,
                slot: key.wire.slot,
                generation: key.wire.generation,
                alarm: self.alarm,
            },
        );
        let cut = Chunking::new(len);
        let front = Front::post(board.claim_word(place), cut.first(), cut.units());
        self.postings.set(self.postings.get() + 1);
        let ring = us
            .wrapping_add(self.postings.get())
            .wrapping_mul(JOBS as u64)
            | place as u64;
        board.bell().store(ring, Release);
        Some(Job {
            board: Rc::clone(board),
            place,
            front,
            cut,
            path,
            transfer,
            failure: None,
        })
    }

    /// False once the peer is known to have closed its interface.
    pub fn board_is_open(&self, peer: &Peer) -> bool {
        self.board(peer)
            .as_ref()
            .map_or_else(|&error| error != Error::PeerGone, |board| board.is_open())
    }

    fn board(&self, peer: &Peer) -> &Result<Rc<JobTable>> {
        self.board.get_or_init(|| {
            JobTable::open(
                peer.map(self.address.offset, self.address.len as usize)?
                    .into(),
            )
            .map(Rc::new)
        })
    }

    fn note(&self, helped: bool) {
        let misses = if helped {
            0
        } else {
            (self.misses.get() + 1).min(MAX_MISSES)
        };
        self.misses.set(misses);
        self.pause.set((1u8 << misses.saturating_sub(1)) - 1);
    }
}

pub struct Job {
    board: Rc<JobTable>,
    place: usize,
    front: Front,
    cut: Chunking,
    path: Path,
    transfer: Transfer<'static>,
    /// Once set, chunks are claimed only to keep them from the helper.
    failure: Option<Error>,
}

impl Job {
    fn copy(&mut self, access: &Access, key: &RemoteKey, chunk: Range<u32>) {
        if let (None, Some((offset, len))) = (self.failure, self.cut.bytes(&chunk)) {
            self.failure = access
                .copy(key, self.path, self.transfer, offset, len)
                .err();
        }
    }

    /// Copies all that is unclaimed. Once the job is over, gives whether it was helped.
    fn advance(&mut self, access: &Access, key: &RemoteKey) -> Option<Result<bool>> {
        loop {
            let (cut, failed) = (self.cut, self.failure.is_some());
            let size = |left, shared| {
                if failed {
                    left
                } else {
                    cut.later(left, shared)
                }
            };
            match self.front.step(self.board.claim_word(self.place), size) {
                Step::Copy(chunk) => self.copy(access, key, chunk),
                Step::Wait if key.peer.has_exited() => return Some(Err(Error::PeerGone)),
                Step::Wait => return None,
                Step::Done { helped } => {
                    self.board.vacate(self.place);
                    return Some(self.failure.map_or(Ok(helped), Err));
                }
                // A helper closes its board only between polls, so it holds no chunk.
                Step::Lost => return Some(Err(Error::PeerGone)),
            }
        }
    }
}

/// A transfer that waits for the peer.
pub enum Outstanding {
    /// The helper holds the last chunk.
    Shared(Job, RemoteKey),
    DelegatedPut(DelegatedPut),
}

impl Outstanding {
    /// The outcome, once nobody touches the local memory any more. Call it no more after that.
    pub fn poll(&mut self, access: &Access) -> Option<Result<()>> {
        match self {
            Self::Shared(job, key) => job.advance(access, key).map(|outcome| outcome.map(drop)),
            Self::DelegatedPut(errand) => errand.poll(access),
        }
    }

    /// Makes the transfer fail. It still ends only with the helper's chunk, or with the helper.
    pub fn cancel(&mut self) {
        match self {
            Self::Shared(job, _) => _ = job.failure.get_or_insert(Error::Cancelled),
            Self::DelegatedPut(errand) => errand.cancel(),
        }
    }

    /// Returns whether the caller may sleep until the helper wakes it.
    pub fn arm(&self) -> bool {
        match self {
            // A job that has failed may be waiting for the helper's death, of which nobody would tell us.
            Self::Shared(job, key) => {
                job.failure.is_none()
                    && key.peer.is_alive()
                    && job.front.request_wake(job.board.claim_word(job.place))
            }
            Self::DelegatedPut(errand) => errand.arm(),
        }
    }
}
