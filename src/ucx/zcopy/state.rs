//! An interface's state, and each endpoint's transfers in progress.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use crate::error::Result;
use crate::peer::remote::Peer;
use crate::peer::wire::Address;
use crate::rma::cooperate::{Helper, Initiator, JobTable, Outstanding};
use crate::rma::deferred::Deferred;
use crate::rma::relay::{Feeder, Paces};
use crate::shm::arena::Block;
use crate::ucx::base::objects::{Ep, State};
use crate::ucx::base::pending::Notice;

/// `SAFE` is for `xpshm_safe`.
#[repr(C)]
pub struct Zcopy<const SAFE: bool> {
    pub(super) deferred: Deferred<(Rc<Ep<Self>>, Notice)>,
    pub(super) helper: Helper,
    pub(super) feeder: Feeder,
    pub(super) address: Address,
    pub(super) block: Block,
}

pub struct EpState {
    pub(super) initiator: Initiator,
    pub(super) paces: Paces,
    /// Empty while a peer that has to be asked for its memory does not answer.
    pub(super) peer: RefCell<Option<Arc<Peer>>>,
    /// Completions fire in order, each once the jobs before it have ended.
    pub(super) in_progress: RefCell<VecDeque<Entry>>,
    /// Its share of the interface's.
    pub(super) deferred_gets: Cell<usize>,
    pub(super) fenced: Cell<bool>,
}

pub enum Entry {
    Running(Box<Outstanding>),
    Ended(Result<()>),
    Notify(Notice),
}

impl<const SAFE: bool> State for Zcopy<SAFE> {
    type EpState = EpState;
}

impl<const SAFE: bool> Zcopy<SAFE> {
    /// Does what peers have rung for, and counts it.
    #[inline(never)]
    pub(super) fn answer(&self) -> usize {
        let context = &self.helper.access.context;
        let count = self.helper.poll() + self.feeder.fill(context);
        if self.feeder.is_wanted(context) {
            self.helper.look_again();
        }
        count
    }
}

impl<const SAFE: bool> Ep<Zcopy<SAFE>> {
    pub(super) fn queue(&self, entry: Entry) {
        self.state.in_progress.borrow_mut().push_back(entry);
        self.enlist();
    }

    /// Ends the jobs that can end, which frees their places in the table. Calls nobody back. Returns
    /// whether all have ended.
    pub(super) fn settle(&self) -> bool {
        let mut all_ended = true;
        for entry in self.state.in_progress.borrow_mut().iter_mut() {
            if let Entry::Running(job) = entry {
                match job.poll(&self.iface().state.helper.access) {
                    Some(outcome) => *entry = Entry::Ended(outcome),
                    None => all_ended = false,
                }
            }
        }
        all_ended
    }

    /// False while a fence waits for earlier transfers.
    pub(super) fn is_past_fence(&self) -> bool {
        if self.settle() {
            self.state.fenced.set(false);
        }
        !self.state.fenced.get()
    }
}

impl<const SAFE: bool> Drop for Zcopy<SAFE> {
    fn drop(&mut self) {
        if !self.helper.access.context.local.is_inherited() && self.helper.close() {
            self.block.keep_for_peers(JobTable::BYTES);
        }
    }
}
