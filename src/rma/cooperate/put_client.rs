//! A put to revocable memory, which is left to that memory's owner.
//!
//! A writer can be stopped in the middle of a copy, and nothing can take the copy back. Its owner
//! could then not revoke the memory without waiting. So the owner's [porter](super::PutServer) fetches
//! the bytes, and a revocation waits only for the owner's own threads.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::claim::{self, Front, Step};
use super::table::{Chunking, Description, JobTable};
use crate::error::{Error, Result};
use crate::peer::remote::Peer;
use crate::peer::wire::rights;
use crate::rma::access::{Access, Transfer};
use crate::rma::key::RemoteKey;
use crate::rma::registry;

/// An owner that polls has started by then. Any other has its service thread woken.
const WAKE_AFTER: Duration = Duration::from_micros(100);
const WAKE_AGAIN_AFTER: Duration = Duration::from_millis(20);
/// How long to wait for a place on the board, which a writer holds until it polls again.
const PATIENCE: Duration = Duration::from_secs(1);

/// One endpoint's way to its peer's porter.
#[derive(Default)]
pub struct PutClient {
    board: OnceCell<JobTable>,
    /// An endpoint takes one place at most, so one that is stopped leaves room for the others.
    has_place: Cell<bool>,
}

impl PutClient {
    fn board(&self, peer: &Peer) -> Result<&JobTable> {
        if let Some(board) = self.board.get() {
            return Ok(board);
        }
        let mapping = peer.map(peer.header.facts().porter_offset, JobTable::BYTES)?;
        let board = JobTable::open(mapping.into())?;
        Ok(self.board.get_or_init(|| board))
    }
}

pub struct DelegatedPut {
    client: Rc<PutClient>,
    key: RemoteKey,
    put: Transfer<'static>,
    /// Our own interface, by which the porter can wake us.
    alarm: u64,
    posting: Option<Posting>,
    board_full_since: Option<Instant>,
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
        client: &Rc<PutClient>,
        key: &RemoteKey,
        put: Transfer<'static>,
        alarm: u64,
    ) -> Self {
        Self {
            client: Rc::clone(client),
            key: key.clone(),
            put,
            alarm,
            posting: None,
            board_full_since: None,
            wake_at: Cell::new(Instant::now()),
            failure: None,
        }
    }

    /// The outcome, once nobody reads the local memory any more. Call it no more after that.
    pub fn poll(&mut self, access: &Access) -> Option<Result<()>> {
        let client = Rc::clone(&self.client);
        let Ok(board) = client.board(&self.key.peer) else {
            return Some(self.write_alone(access));
        };
        if self.posting.is_some() {
            let is_complete = self.collect(access, board)?;
            return Some(if is_complete {
                self.failure.map_or(Ok(()), Err)
            } else {
                self.write_alone(access)
            });
        }
        if let Some(error) = self.failure.or(self.key.is_valid().err()) {
            return Some(Err(error));
        }
        if self.client.has_place.get() {
            return None;
        }
        if let Some(place) = board.reserve(0, self.key.peer.our_owner_id) {
            self.post(access, board, place);
            return None;
        }
        self.wake_porter_if_due();
        let waited = self
            .board_full_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        (waited > PATIENCE).then(|| self.write_alone(access))
    }

    /// Makes it fail. It still ends only with the porter's chunk, or with the porter.
    pub fn cancel(&mut self) {
        self.failure.get_or_insert(Error::Cancelled);
    }

    /// Returns whether the caller may sleep until the porter wakes it.
    pub fn arm(&self) -> bool {
        let (Some(posting), Some(board)) = (&self.posting, self.client.board.get()) else {
            return false;
        };
        self.key.peer.wake_service();
        self.failure.is_none()
            && self.key.peer.is_alive()
            && claim::request_wake_at_end(board.claim_word(posting.place))
    }

    fn post(&mut self, access: &Access, board: &JobTable, place: usize) {
        let source = self.put.local;
        let mut lent = registry::describe(
            access.process,
            source.address(),
            source.len() as u64,
            rights::GET,
        );
        registry::vouch_for(&mut lent);
        let description = Description {
            lent,
            address: self.put.remote,
            slot: self.key.wire.slot,
            generation: self.key.wire.generation,
            alarm: self.alarm,
        };
        board.describe(place, description);
        self.posting = Some(Posting {
            place,
            front: Front::post(
                board.claim_word(place),
                0,
                Chunking::new(source.len()).units(),
            ),
            incomplete: false,
        });
        board.ring_again();
        self.client.has_place.set(true);
        self.wake_at.set(Instant::now() + WAKE_AFTER);
    }

    /// Once the porter has left the posting, says whether it copied all of it.
    fn collect(&mut self, access: &Access, board: &JobTable) -> Option<bool> {
        let posting = self.posting.as_mut()?;
        let word = board.claim_word(posting.place);
        if self.failure.is_none() && self.key.peer.is_alive() && claim::is_open_to_help(word) {
            if !claim::is_held(word) {
                self.wake_porter_if_due();
            }
            return None;
        }
        loop {
            match posting.front.step(word, |left, _| left) {
                Step::Copy(_) => posting.incomplete = true,
                Step::Wait if !self.key.peer.has_exited() => return None,
                Step::Done { .. } => {
                    // A window would write even where the owner could not.
                    if claim::has_faulted(word) && self.key.has_only_windows(access.process) {
                        self.failure.get_or_insert(Error::Fault);
                    }
                    break board.vacate(posting.place);
                }
                Step::Wait | Step::Lost => break self.failure = Some(Error::PeerGone),
            }
        }
        self.client.has_place.set(false);
        Some(!self.posting.take()?.incomplete)
    }

    fn wake_porter_if_due(&self) {
        if Instant::now() >= self.wake_at.get() {
            self.wake_at.set(Instant::now() + WAKE_AGAIN_AFTER);
            self.key.peer.wake_service();
        }
    }

    /// The last resort, which also finds the right error. A revocation waits for it.
    fn write_alone(&self, access: &Access) -> Result<()> {
        self.failure
            .map_or_else(|| access.copy_alone(&self.key, self.put), Err)
    }
}
