//! A put to revocable memory, which is left to that memory's owner.
//!
//! A writer can be stopped in the middle of a copy, and nothing can take the copy back. Its owner
//! could then not revoke the memory without waiting. So the owner's [server](super::put_server) fetches
//! the bytes, and a revocation waits only for the owner's own threads.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use super::claim::{self, Front, Step};
use super::helper::describe;
use super::table::JobTable;
use crate::cpu::tuning::PUT_WAKE_AFTER;
use crate::error::{Error, Result};
use crate::os::host::random;
use crate::peer::remote::Peer;
use crate::rma::access::Access;
use crate::rma::remote_key::RemoteKey;
use crate::shm::layout::Shared;
use crate::span::Transfer;

/// How long to wait for a place in the table, which a writer holds until it polls again.
const PATIENCE: Duration = Duration::from_secs(1);

/// One endpoint's way to its peer's server.
pub struct PutClient {
    table: Shared<JobTable>,
    /// An endpoint takes one place at most, so one that is stopped leaves room for the others.
    has_place: Cell<bool>,
}

impl PutClient {
    pub(super) fn connect(peer: &Peer) -> Result<Rc<Self>> {
        let mapping = peer.map(peer.header.put_table.load(Acquire), JobTable::BYTES)?;
        Ok(Rc::new(Self {
            table: JobTable::open(&mapping, peer.id.token)?,
            has_place: Cell::new(false),
        }))
    }
}

pub struct DelegatedPut {
    client: Rc<PutClient>,
    key: RemoteKey,
    put: Transfer<'static>,
    /// Our own interface, by which the server can wake us.
    wakeup: u64,
    posting: Option<Posting>,
    table_full_since: Option<Instant>,
    wake_at: Cell<Instant>,
    failure: Option<Error>,
}

struct Posting {
    place: usize,
    front: Front,
    /// We have taken some of it back.
    incomplete: bool,
}

impl DelegatedPut {
    /// The key is that of the client's peer, and covers the put.
    pub(super) fn new(
        client: Rc<PutClient>,
        key: &RemoteKey,
        put: Transfer<'static>,
        wakeup: u64,
    ) -> Self {
        Self {
            client,
            key: key.clone(),
            put,
            wakeup,
            posting: None,
            table_full_since: None,
            wake_at: Cell::new(Instant::now()),
            failure: None,
        }
    }

    /// The outcome, once nobody reads the local memory any more. Call it no more after that.
    pub fn poll(&mut self, access: &Access) -> Option<Result<()>> {
        if self.posting.is_some() {
            return Some(match self.collect()? {
                true => self.failure.map_or(Ok(()), Err),
                false => self.write_alone(access),
            });
        }
        if let Some(error) = self.failure.or(self.key.is_valid().err()) {
            return Some(Err(error));
        }
        let PutClient { table, has_place } = &*self.client;
        if has_place.get() {
            return None;
        }
        if let Some(place) = table.reserve(0, self.key.peer.us) {
            let description = describe(access, &self.key, self.put, self.wakeup);
            self.posting = Some(Posting {
                place,
                front: table.post(place, &description, 0, random()),
                incomplete: false,
            });
            has_place.set(true);
            self.wake_at.set(Instant::now() + PUT_WAKE_AFTER[0]);
            return None;
        }
        self.wake_server_if_due();
        let waited = self
            .table_full_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        (waited > PATIENCE).then(|| self.write_alone(access))
    }

    /// Makes it fail. It still ends only with the server's chunk, or with the server.
    pub fn cancel(&mut self) {
        self.failure.get_or_insert(Error::Cancelled);
    }

    /// Returns whether the caller may sleep until the server wakes it.
    pub fn arm(&self) -> bool {
        let Some(posting) = &self.posting else {
            return false;
        };
        self.key.peer.wake_service();
        self.failure.is_none()
            && self.key.peer.is_alive()
            && claim::request_wake_at_end(&self.client.table.jobs[posting.place].claim)
    }

    /// Once the server has left the posting, says whether it copied all of it.
    fn collect(&mut self) -> Option<bool> {
        let posting = self.posting.as_mut()?;
        let job = &self.client.table.jobs[posting.place];
        if self.failure.is_none() && self.key.peer.is_alive() && claim::is_open_to_help(&job.claim)
        {
            if !claim::is_held(&job.claim) {
                self.wake_server_if_due();
            }
            return None;
        }
        loop {
            match posting.front.step(&job.claim, |left, _| left) {
                Step::Copy(_) => posting.incomplete = true,
                Step::Wait if !self.key.peer.has_exited() => return None,
                Step::Done { .. } => break job.vacate(),
                Step::Wait | Step::Lost => break self.failure = Some(Error::PeerGone),
            }
        }
        self.client.has_place.set(false);
        Some(!self.posting.take()?.incomplete)
    }

    fn wake_server_if_due(&self) {
        if Instant::now() >= self.wake_at.get() {
            self.wake_at.set(Instant::now() + PUT_WAKE_AFTER[1]);
            self.key.peer.wake_service();
        }
    }

    /// The last resort, which also finds the right error. A revocation waits for it.
    fn write_alone(&self, access: &Access) -> Result<()> {
        (self.failure).map_or_else(|| access.copy_alone(&self.key, self.put), Err)
    }
}
