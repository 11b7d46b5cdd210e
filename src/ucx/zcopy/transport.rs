//! How the zero-copy components appear to UCX.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::sync::Arc;

use super::state::{Entry, EpState, Zcopy};
use super::transfers;
use crate::error::{Error, Result};
use crate::peer::wire::Address;
use crate::rma::access::Access;
use crate::rma::cooperate::{Helper, Initiator, JobTable};
use crate::rma::deferred::Deferred;
use crate::rma::relay::{Channel, Feeder, Paces};
use crate::rma::remote_key::{ErrorMode, Mappable, RemoteKey};
use crate::runtime::Runtime;
use crate::ucx::abi::flags::{iface, md};
use crate::ucx::abi::{Function, IfaceAttr, IfaceOps, IfaceParams, Status};
use crate::ucx::base::cost::{self, Cost};
use crate::ucx::base::objects::{Ep, Iface};
use crate::ucx::base::pending::Notice;
use crate::ucx::base::transport::{Completions, Endpoints, Interface, Offer};
use crate::ucx::plugin::Node;
use crate::ucx::quirks;

impl<const SAFE: bool> Offer for Zcopy<SAFE> {
    const NAME: &'static str = if SAFE { "xpshm_safe" } else { "xpshm_copy" };
    const CONFIG_PREFIX: &'static CStr = if SAFE { c"XPSHM_SAFE_" } else { c"XPSHM_COPY_" };
    const KIND: u32 = if SAFE { 3 } else { 2 };
    const SGL: Option<[Function; 2]> = Some([
        transfers::sgl::<SAFE, true> as Function,
        transfers::sgl::<SAFE, false> as Function,
    ]);

    /// It goes by the node, and not by settings: UCP aborts if two ends pick lanes that do not match.
    fn is_offered(node: Node) -> bool {
        !SAFE || node.has_xpmem
    }

    fn error_mode(node: Node) -> ErrorMode {
        if !SAFE && node.has_xpmem {
            ErrorMode::None
        } else {
            ErrorMode::PeerFailure
        }
    }

    fn memory_flags(_: Node) -> u64 {
        md::REG | md::NEED_RKEY | md::INVALIDATE | md::INVALIDATE_RMA
    }

    /// Where only XPMEM is left, messages are faster for a new buffer. Revocable keys are those of a
    /// rendezvous, which can still take either way.
    fn accepts(runtime: &Runtime, key: &mut RemoteKey) -> bool {
        let forgoes_cma = key.shuns_cma() && runtime.local().settings.cma;
        let has_only_xpmem = forgoes_cma && matches!(key.mappable, Mappable::Segment(_));
        !(has_only_xpmem && key.is_revocable()) || runtime.put_server.is_reused(key)
    }

    fn describe(attr: &mut IfaceAttr) {
        attr.flags |= iface::PUT_ZCOPY | iface::GET_ZCOPY;
        for caps in [&mut attr.put, &mut attr.get] {
            (caps.max_zcopy, caps.max_iov) = (usize::MAX, quirks::MAX_IOV);
        }
    }

    fn cost(node: Node, operation: Option<u32>) -> Cost {
        let cost = cost::of_zcopy(
            node.switch_points,
            node.uses_xpmem || node.wants_heap,
            operation,
        );
        if SAFE { cost.runner_up() } else { cost }
    }

    fn add_operations(ops: &mut IfaceOps) {
        ops.ep_put_zcopy = transfers::zcopy::<SAFE, true> as Function;
        ops.ep_get_zcopy = transfers::zcopy::<SAFE, false> as Function;
    }
}

impl<const SAFE: bool> Interface for Zcopy<SAFE> {
    fn open(runtime: &Arc<Runtime>, node: Node, _: &IfaceParams) -> Result<Self> {
        let block = runtime.local().arena.allocate(Channel::END)?;
        let address = runtime.local().address_of(&block, Self::KIND);
        let table = JobTable::create(block.mapping(), address.serial);
        runtime.admit_peers();
        runtime.start_heap();
        Ok(Self {
            deferred: Deferred::default(),
            feeder: Feeder::new(Channel::after(&table).expect("it is long enough")),
            helper: Helper::new(table, Self::error_mode(node), Access::new(&runtime.context)),
            address,
            block,
        })
    }

    fn address(&self) -> Address {
        self.address
    }

    /// Nobody wakes a sleeper to help, so it needs no arming.
    #[inline(always)]
    fn poll(iface: &Iface<Self>) -> usize {
        let count = iface.state.complete_deferred();
        match iface.state.helper.was_rung() {
            true => count + iface.state.answer(),
            false => count,
        }
    }

    #[inline(always)]
    fn looks_idle(&self) -> bool {
        !self.helper.was_rung() && !self.any_deferred()
    }

    fn tick(&self) {
        self.helper.tidy();
        self.feeder.tidy(&self.helper.access.context);
    }
}

impl<const SAFE: bool> Endpoints for Zcopy<SAFE> {
    fn connect(&self, address: Address) -> Result<EpState> {
        let peer = match self.helper.access.context.directory.find(address.process) {
            Err(error) if quirks::may_connect_later(error) || error.may_pass() => None,
            peer => Some(peer?),
        };
        Ok(EpState {
            initiator: Initiator::new(address, self.address.offset),
            paces: Paces::default(),
            peer: RefCell::new(peer),
            in_progress: RefCell::default(),
            deferred_gets: Cell::new(0),
            fenced: Cell::new(false),
        })
    }

    fn check(ep: &Ep<Self>) -> Result<()> {
        let (directory, mut known) = (
            &ep.iface().runtime.context.directory,
            ep.state.peer.borrow_mut(),
        );
        let peer = match known
            .take()
            .map_or_else(|| directory.find(ep.address.process), Ok)
        {
            Err(error) if error.may_pass() => return Ok(()),
            peer => known.insert(peer.map_err(|_| Error::PeerGone)?),
        };
        (peer.is_alive() && ep.state.initiator.table_is_open(peer))
            .then_some(())
            .ok_or(Error::PeerGone)
    }

    fn has_room(ep: &Ep<Self>) -> bool {
        ep.is_past_fence()
    }

    fn review(ep: &Ep<Self>) {
        let EpState {
            initiator, peer, ..
        } = &ep.state;
        if peer.borrow().as_ref().is_some_and(|peer| !peer.is_alive())
            || initiator.table_has_closed()
        {
            initiator.let_go();
        }
    }

    /// The caller frees the buffers next, so this waits for a helper that is still in a chunk.
    fn disconnect(ep: &Ep<Self>) {
        Self::cancel(ep);
        while !ep.settle() {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        ep.state.in_progress.borrow_mut().clear();
    }
}

impl<const SAFE: bool> Completions for Zcopy<SAFE> {
    #[inline(always)]
    fn any_deferred(&self) -> bool {
        self.deferred.count() != 0
    }

    #[inline(always)]
    fn has_deferred(ep: &Ep<Self>) -> bool {
        ep.has_deferred()
    }

    fn make_deferred(&self) {
        self.hand_over_deferred();
    }

    fn is_busy(ep: &Ep<Self>) -> bool {
        !ep.state.in_progress.borrow().is_empty()
    }

    fn advance(ep: &Ep<Self>) -> usize {
        // The error handler comes next, and may destroy the endpoint.
        if ep.is_working().is_err() && ep.has_deferred() {
            ep.iface().state.hand_over_deferred();
        }
        ep.settle();
        let next_finished = || {
            let mut entries = ep.state.in_progress.borrow_mut();
            (!matches!(entries.front()?, Entry::Running(_))).then(|| entries.pop_front())?
        };
        let finish = |entry| match entry {
            Entry::Ended(Err(error)) if ep.unreported.get() == Status::OK => {
                ep.unreported.set(ep.status_of(error));
            }
            Entry::Notify(notice) => notice.fire(ep.unreported.replace(Status::OK)),
            _ => {}
        };
        // A callback may start another transfer, and that another, for ever.
        let most = ep.state.in_progress.borrow().len();
        (std::iter::from_fn(next_finished).take(most).map(finish)).count()
    }

    fn arm_completions(ep: &Ep<Self>) -> bool {
        match ep.state.in_progress.borrow().front() {
            Some(Entry::Running(job)) => job.arm(),
            finished => finished.is_none(),
        }
    }

    fn cancel(ep: &Ep<Self>) {
        ep.cancel_deferred();
        for entry in ep.state.in_progress.borrow_mut().iter_mut() {
            if let Entry::Running(job) = entry {
                job.cancel();
            }
        }
    }

    fn fence(ep: &Ep<Self>) {
        ep.state.fenced.set(true);
    }

    fn notify_when_idle(ep: &Ep<Self>, notice: Notice) {
        ep.queue(Entry::Notify(notice));
    }
}
