//! The end that starts a transfer, and sees it through with or without help.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use super::chunking::Chunking;
use super::claim::{Front, Step};
use super::helper::describe;
use super::put_client::{DelegatedPut, PutClient};
use super::table::{JOBS, JobTable};
use crate::cpu::{copy, tuning};
use crate::error::{Error, Result};
use crate::hash::mix;
use crate::os::cma;
use crate::peer::remote::Peer;
use crate::peer::wire::Address;
use crate::rma::access::Access;
use crate::rma::key::Key;
use crate::rma::path::Path;
use crate::rma::remote_key::RemoteKey;
use crate::shm::layout::Shared;
use crate::span::{Buffer, Direction, Transfer};

/// One endpoint's dealings with its peer's job table.
pub struct Initiator {
    address: Address,
    /// Our own interface, by which the helper can wake us.
    wakeup: u64,
    /// Mapped at the first use, and tried again after an error that may pass.
    table: RefCell<Option<Result<Rc<Shared<JobTable>>>>>,
    put_client: RefCell<Option<Rc<PutClient>>>,
    postings: Cell<u64>,
    misses: Cell<u8>,
    pause: Cell<u8>,
}

impl Initiator {
    pub fn new(address: Address, wakeup: u64) -> Self {
        Self {
            address,
            wakeup,
            table: RefCell::default(),
            put_client: RefCell::default(),
            postings: Cell::new(0),
            misses: Cell::new(0),
            pause: Cell::new(0),
        }
    }

    /// Copies a transfer that the key covers, and counts our own share. If the helper is still at its last
    /// chunk, the local memory stays in use until the returned job has finished.
    pub fn copy(
        &self,
        access: &Access,
        key: &RemoteKey,
        path: Path,
        transfer: Transfer<'static>,
    ) -> Result<(usize, Option<Outstanding>)> {
        let Some(mut job) = self.post(access, key, path, transfer) else {
            let len = transfer.len();
            return (access.copy(key, path, transfer, 0..len)).map(|()| (len, None));
        };
        job.copy(access, key, 0..job.chunking.first());
        for _ in 0..tuning::HELPER_WAIT_LOOKS {
            if let Some(outcome) = job.advance(access, key) {
                self.note(outcome == Ok(true));
                return outcome.map(|_| (job.own_bytes, None));
            }
            std::hint::spin_loop();
        }
        self.note(true);
        Ok((job.own_bytes, Some(Outstanding::Shared(job, key.clone()))))
    }

    /// Begins a put that [is left to the owner](Self::leaves_to_owner).
    pub fn delegate(
        &self,
        access: &Access,
        key: &RemoteKey,
        transfer: Transfer<'static>,
    ) -> Result<Option<Outstanding>> {
        let Some(client) = self.put_client(&key.peer) else {
            return access.copy_alone(key, transfer).map(|()| None);
        };
        let mut put = DelegatedPut::new(client, key, transfer, self.wakeup);
        match put.poll(access) {
            Some(outcome) => outcome.map(|()| None),
            None => Ok(Some(Outstanding::Delegated(put))),
        }
    }

    /// The peer's table, if it is that of the key's owner.
    pub fn table_for(&self, key: &RemoteKey) -> Option<Rc<Shared<JobTable>>> {
        (key.peer.id == self.address.process).then(|| self.table(&key.peer).ok())?
    }

    /// Whether the peer's help could pay. With traffic both ways, it has a copy of its own to make.
    #[inline(always)]
    pub fn may_share(access: &Access, key: &RemoteKey, path: Path, len: usize) -> bool {
        let settings = &access.context.local.settings;
        let factor = match path {
            Path::Cma => 1,
            _ => tuning::MAPPED_SHARING_FACTOR,
        };
        settings.cooperate
            && len >= settings.smallest_shared_copy().saturating_mul(factor)
            && !access.context.outgoing.any()
            && key.wire.flags & Key::UNSHARED == 0
    }

    /// Whether such a transfer is a [`DelegatedPut`].
    pub fn leaves_to_owner(&self, key: &RemoteKey, direction: Direction) -> bool {
        direction == Direction::Put && key.is_revocable() && key.peer.id == self.address.process
    }

    /// False once the peer is known to have closed its interface.
    pub fn table_is_open(&self, peer: &Peer) -> bool {
        (self.table(peer)).map_or_else(|error| error != Error::PeerGone, |table| table.is_open())
    }

    /// Whether the peer's interface was open when we last looked, and is so no more.
    pub fn table_has_closed(&self) -> bool {
        matches!(&*self.table.borrow(), Some(Ok(table)) if !table.is_open())
    }

    /// Once the peer has gone: unmaps its memory, as soon as no job needs it.
    pub fn let_go(&self) {
        self.table.replace(Some(Err(Error::PeerGone)));
        self.put_client.take();
    }

    fn post(
        &self,
        access: &Access,
        key: &RemoteKey,
        path: Path,
        transfer: Transfer<'static>,
    ) -> Option<Job> {
        let (local, len) = (&access.context.local, transfer.len());
        if !Self::may_share(access, key, path, len) {
            return None;
        }
        if path == Path::Cma && cma::is_shifted(transfer) {
            return None;
        }
        // An offer that nobody takes costs a second system call, which matters only to small copies.
        if len <= tuning::HALVES_BYTES && self.pause.get() > 0 {
            self.pause.set(self.pause.get() - 1);
            return None;
        }
        key.is_valid().ok()?;
        let table = self.table_for(key)?;
        let us = mix(local.id.token ^ self.wakeup);
        let place = table.reserve(us as usize % JOBS, key.peer.us)?;
        let (chunking, description) = (
            Chunking::new(len),
            describe(access, key, transfer, self.wakeup),
        );
        let unique = us.wrapping_add(self.postings.replace(self.postings.get() + 1));
        Some(Job {
            front: table.post(place, &description, chunking.first(), unique),
            table,
            place,
            chunking,
            path,
            transfer,
            own_bytes: 0,
            failure: None,
        })
    }

    fn table(&self, peer: &Peer) -> Result<Rc<Shared<JobTable>>> {
        let mut known = self.table.borrow_mut();
        known.take_if(|table| table.as_ref().is_err_and(|error| error.may_pass()));
        let open = || {
            let mapping = peer.map(self.address.offset, self.address.len as usize)?;
            JobTable::open(&mapping, self.address.serial).map(Rc::new)
        };
        known.get_or_insert_with(open).clone()
    }

    fn put_client(&self, peer: &Peer) -> Option<Rc<PutClient>> {
        let mut client = self.put_client.borrow_mut();
        *client = client.take().or_else(|| PutClient::connect(peer).ok());
        client.clone()
    }

    fn note(&self, helped: bool) {
        let misses = match helped {
            true => 0,
            false => (self.misses.get() + 1).min(tuning::UNHELPED_TRANSFERS),
        };
        self.misses.set(misses);
        self.pause.set((1u8 << misses.saturating_sub(1)) - 1);
    }
}

pub struct Job {
    table: Rc<Shared<JobTable>>,
    place: usize,
    front: Front,
    chunking: Chunking,
    path: Path,
    transfer: Transfer<'static>,
    own_bytes: usize,
    /// Once set, chunks are claimed only to keep them from the helper.
    failure: Option<Error>,
}

impl Job {
    fn copy(&mut self, access: &Access, key: &RemoteKey, chunk: Range<u32>) {
        if let (None, Some(range)) = (self.failure, self.chunking.bytes(&chunk)) {
            self.own_bytes += range.len();
            self.failure = access.copy(key, self.path, self.transfer, range).err();
        }
    }

    /// Copies all that is unclaimed. Once the job is over, gives whether it was helped.
    fn advance(&mut self, access: &Access, key: &RemoteKey) -> Option<Result<bool>> {
        loop {
            let (chunking, failed) = (self.chunking, self.failure.is_some());
            let size = |left, shared| {
                if failed {
                    left
                } else {
                    chunking.later(left, shared)
                }
            };
            let posted = &self.table.jobs[self.place];
            match self.front.step(&posted.claim, size) {
                Step::Copy(chunk) => self.copy(access, key, chunk),
                Step::Wait if key.peer.has_exited() => return Some(Err(Error::PeerGone)),
                Step::Wait => return None,
                Step::Done { helped } => {
                    posted.vacate();
                    if let Buffer::Get(target) = self.transfer.local {
                        copy::note_written_by_peer(*target);
                    }
                    return Some(self.failure.map_or(Ok(helped), Err));
                }
                // A helper closes its table only between polls, so it holds no chunk.
                Step::Lost => return Some(Err(Error::PeerGone)),
            }
        }
    }
}

/// A transfer that waits for the peer.
pub enum Outstanding {
    /// The helper holds the last chunk.
    Shared(Job, RemoteKey),
    Delegated(DelegatedPut),
}

impl Outstanding {
    /// The outcome, once nobody touches the local memory any more. Call it no more after that.
    pub fn poll(&mut self, access: &Access) -> Option<Result<()>> {
        match self {
            Self::Shared(job, key) => job.advance(access, key).map(|outcome| outcome.map(drop)),
            Self::Delegated(put) => put.poll(access),
        }
    }

    /// Makes the transfer fail. It still ends only with the helper's chunk, or with the helper.
    pub fn cancel(&mut self) {
        match self {
            Self::Shared(job, _) => _ = job.failure.get_or_insert(Error::Cancelled),
            Self::Delegated(put) => put.cancel(),
        }
    }

    /// Returns whether the caller may sleep until the helper wakes it.
    pub fn arm(&self) -> bool {
        match self {
            // A job that has failed may be waiting for the helper's death, of which nobody would tell us.
            Self::Shared(job, key) => {
                job.failure.is_none()
                    && key.peer.is_alive()
                    && job.front.request_wake(&job.table.jobs[job.place].claim)
            }
            Self::Delegated(put) => put.arm(),
        }
    }
}
