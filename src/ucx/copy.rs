//! The `xpshm_copy` domain: zero-copy put and get on any host memory, shared with the peer.
//!
//! With XPMEM, `process_vm_*` cannot promise to outlive a peer: see [`ErrorMode`]. A transport is not
//! told whether an endpoint is in UCP's peer-failure mode. So there the domain withdraws that promise,
//! and a twin, `xpshm_safe`, makes it. UCP takes the twin only where it needs the promise.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::CStr;
use std::rc::Rc;
use std::sync::Arc;

use super::cost::{self, Cost};
use super::domain::Domain;
use super::ep::Ep;
use super::iface::Iface;
use super::neighbours::Neighbours;
use super::sys::flags::{iface, md};
use super::sys::{Completion, Function, IfaceAttr, IfaceOps, IfaceParams, Status};
use super::wireup::may_connect_later;
use super::zcopy::{self, Notice};
use crate::error::{Error, Result};
use crate::peer::remote::Peer;
use crate::peer::wire::Address;
use crate::rma::access::Access;
use crate::rma::cooperate::{Helper, Initiator, JobTable, Outstanding};
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::runtime::{Block, Process};

pub struct CopyDomain<const TWIN: bool> {
    helper: Helper,
    pub access: Access,
    block: Block,
}

pub struct Link {
    pub initiator: Initiator,
    /// Empty while a peer that has to be asked for its memory does not answer.
    peer: RefCell<Option<Arc<Peer>>>,
    /// Completions fire in order, each once the jobs before it have ended.
    in_progress: RefCell<VecDeque<Entry>>,
    /// The first error since the last completion.
    outcome: Cell<Status>,
    fenced: Cell<bool>,
}

pub enum Entry {
    Running(Box<Outstanding>),
    Ended(Result<()>),
    Notify(Notice),
}

impl<const TWIN: bool> Ep<CopyDomain<TWIN>> {
    pub fn queue(&self, entry: Entry) {
        self.link.in_progress.borrow_mut().push_back(entry);
        self.enlist();
    }

    /// Ends the jobs that can end, which frees their places on the board. Calls nobody back.
    /// Returns whether all have ended.
    pub fn settle(&self) -> bool {
        let mut all_ended = true;
        for entry in self.link.in_progress.borrow_mut().iter_mut() {
            if let Entry::Running(job) = entry {
                match job.poll(&self.iface().state.access) {
                    Some(outcome) => *entry = Entry::Ended(outcome),
                    None => all_ended = false,
                }
            }
        }
        all_ended
    }
}

/// It goes by the node, and not by settings: UCP aborts if two ends pick lanes that do not match.
fn needs_twin(process: &Process) -> bool {
    process.node_has_xpmem
}

impl<const TWIN: bool> Drop for CopyDomain<TWIN> {
    fn drop(&mut self) {
        if !self.access.process.is_inherited() && self.helper.close() {
            self.block.spare(JobTable::BYTES);
        }
    }
}

impl<const TWIN: bool> Domain for CopyDomain<TWIN> {
    const NAME: &'static str = if TWIN { "xpshm_safe" } else { "xpshm_copy" };
    const CONFIG_PREFIX: &'static CStr = if TWIN { c"XPSHM_SAFE_" } else { c"XPSHM_COPY_" };
    const KIND: u32 = if TWIN { 3 } else { 2 };
    const HOLDS_SETTINGS: bool = false;
    const PREFERS_WINDOWS: bool = TWIN;
    const SGL: Option<[Function; 2]> = Some([
        zcopy::sgl::<TWIN, true> as Function,
        zcopy::sgl::<TWIN, false> as Function,
    ]);

    type Link = Link;

    fn is_offered(process: &Process, _: Neighbours) -> bool {
        !TWIN || needs_twin(process)
    }

    fn caution(process: &Process) -> ErrorMode {
        if !TWIN && needs_twin(process) {
            ErrorMode::None
        } else {
            ErrorMode::PeerFailure
        }
    }

    fn memory_flags(_: &Process) -> u64 {
        md::REG | md::NEED_RKEY | md::INVALIDATE | md::INVALIDATE_RMA
    }

    /// The twin has only windows, and for a new buffer messages are faster. Revocable keys are those
    /// of a rendezvous, which can still take either way.
    fn serves(process: &'static Process, key: &RemoteKey) -> bool {
        !(key.has_only_windows(process) && key.is_revocable())
            || process.porter.window_pays(process, key)
    }

    fn describe(attr: &mut IfaceAttr) {
        attr.flags |= iface::PUT_ZCOPY | iface::GET_ZCOPY;
        for caps in [&mut attr.put, &mut attr.get] {
            (caps.max_zcopy, caps.max_iov) = (usize::MAX, zcopy::MAX_IOV);
        }
    }

    fn cost(process: &Process, operation: Option<u32>) -> Cost {
        let cost = cost::of_zcopy(process.xpmem.is_ok(), operation);
        if TWIN { cost.runner_up() } else { cost }
    }

    fn add_operations(ops: &mut IfaceOps) {
        ops.ep_put_zcopy = zcopy::put::<TWIN> as Function;
        ops.ep_get_zcopy = zcopy::get::<TWIN> as Function;
    }

    fn open(process: &'static Process, _: &IfaceParams) -> Result<Self> {
        let (block, mapping) = process.share(JobTable::BYTES)?;
        Ok(Self {
            helper: Helper::new(JobTable::create(mapping.into()), Self::caution(process)),
            access: Access::new(process),
            block,
        })
    }

    fn block(&self) -> &Block {
        &self.block
    }

    #[inline(always)]
    fn poll(iface: &Iface<Self>) -> usize {
        iface.state.helper.poll(&iface.state.access)
    }

    fn glances(&self) -> u32 {
        u32::MAX
    }

    #[inline(always)]
    fn looks_idle(&self) -> bool {
        !self.helper.was_rung()
    }

    fn tick(&self) {
        self.helper.sweep(&self.access);
    }

    /// Nobody wakes a sleeper to help.
    fn arm(&self) -> bool {
        true
    }

    fn connect(&self, process: &'static Process, address: Address) -> Result<Link> {
        let peer = match process.directory.find(process, address.process) {
            Err(error) if may_connect_later(error) => None,
            peer => Some(peer?),
        };
        Ok(Link {
            initiator: Initiator::new(address, self.block.offset),
            peer: RefCell::new(peer),
            in_progress: RefCell::default(),
            outcome: Cell::new(Status::OK),
            fenced: Cell::new(false),
        })
    }

    fn check(ep: &Ep<Self>) -> Result<()> {
        let (process, mut known) = (ep.iface().process, ep.link.peer.borrow_mut());
        let peer = match known
            .take()
            .map_or_else(|| process.directory.find(process, ep.address.process), Ok)
        {
            Err(Error::NoAnswer) => return Ok(()),
            peer => known.insert(peer.map_err(|_| Error::PeerGone)?),
        };
        if peer.is_alive() && ep.link.initiator.board_is_open(peer) {
            Ok(())
        } else {
            Err(Error::PeerGone)
        }
    }

    fn has_room(ep: &Ep<Self>) -> bool {
        if ep.settle() {
            ep.link.fenced.set(false);
        }
        !ep.link.fenced.get()
    }

    /// The caller frees the buffers next, so this waits for a helper that is still in a chunk.
    fn disconnect(ep: &Rc<Ep<Self>>) {
        Self::cancel(ep);
        while !ep.settle() {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        ep.link.in_progress.borrow_mut().clear();
    }

    fn is_busy(ep: &Ep<Self>) -> bool {
        !ep.link.in_progress.borrow().is_empty()
    }

    #[inline(always)]
    fn is_flushed(ep: &Ep<Self>) -> bool {
        !ep.is_enlisted() && ep.link.outcome.get() == Status::OK
    }

    fn advance(ep: &Ep<Self>) -> usize {
        ep.settle();
        let link = &ep.link;
        let next_finished = || {
            let mut entries = link.in_progress.borrow_mut();
            if matches!(entries.front()?, Entry::Running(_)) {
                None
            } else {
                entries.pop_front()
            }
        };
        let mut count = 0;
        while let Some(entry) = next_finished() {
            count += 1;
            match entry {
                Entry::Ended(Err(error)) if link.outcome.get() == Status::OK => {
                    link.outcome.set(ep.status_of(error))
                }
                Entry::Notify(notice) => notice.fire(link.outcome.replace(Status::OK)),
                _ => {}
            }
        }
        count
    }

    fn arm_completions(ep: &Ep<Self>) -> bool {
        match ep.link.in_progress.borrow().front() {
            Some(Entry::Running(job)) => job.arm(),
            finished => finished.is_none(),
        }
    }

    fn cancel(ep: &Ep<Self>) {
        for entry in ep.link.in_progress.borrow_mut().iter_mut() {
            if let Entry::Running(job) = entry {
                job.cancel();
            }
        }
    }

    fn fence(ep: &Ep<Self>) {
        ep.link.fenced.set(true);
    }

    fn take_unreported(ep: &Ep<Self>) -> Status {
        ep.link.outcome.replace(Status::OK)
    }

    fn notify_when_idle(ep: &Ep<Self>, completion: *mut Completion) -> Status {
        if let Some(notice) = Notice::new(completion) {
            ep.queue(Entry::Notify(notice));
        }
        Status::INPROGRESS
    }
}
