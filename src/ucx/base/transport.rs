//! What the components do differently, by capability. The implementing type is an interface's state.

use std::ffi::CStr;
use std::sync::Arc;

use super::cost::Cost;
use super::objects::{Ep, Iface, State};
use super::pending::{Notice, Request};
use crate::error::Result;
use crate::peer::wire::Address;
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::runtime::Runtime;
use crate::ucx::abi::{Function, IfaceAttr, IfaceOps, IfaceParams, Status};
use crate::ucx::plugin::Node;

pub trait Transport: Offer + Interface + Endpoints + Completions {}
impl<T: Offer + Interface + Endpoints + Completions> Transport for T {}

/// What UCX is told.
pub trait Offer: 'static {
    /// The component's name, by which `UCX_ALLOC_PRIO` knows it.
    const NAME: &'static str;
    const CONFIG_PREFIX: &'static CStr;
    /// Tells the components apart in an address.
    const KIND: u32;
    /// The one that carries messages also has the plugin's settings in its table.
    const HAS_MESSAGES: bool = false;
    /// `ep_put_sgl_zcopy` and `ep_get_sgl_zcopy`, if it has them.
    const SGL: Option<[Function; 2]> = None;
    /// Whether it claims `rkey_ptr` and registration, for no kind of memory.
    const TAKES_RKEY_PTR_LANE: bool = false;

    fn is_offered(_: Node) -> bool {
        true
    }
    /// Only an interface that outlives its peers is offered to UCP's peer-failure mode.
    fn error_mode(_: Node) -> ErrorMode {
        ErrorMode::PeerFailure
    }
    /// `UCT_MD_FLAG_*`.
    fn memory_flags(node: Node) -> u64;
    /// Whether every operation that the interface offers works with the key, and is worth using.
    fn accepts(runtime: &Runtime, key: &mut RemoteKey) -> bool;
    fn describe(attr: &mut IfaceAttr);
    /// The cost of a `UCT_EP_OP_*`, or in general.
    fn cost(node: Node, operation: Option<u32>) -> Cost;
    fn add_operations(ops: &mut IfaceOps);
}

/// An interface's life, and its polling.
pub trait Interface: State {
    fn open(runtime: &Arc<Runtime>, node: Node, params: &IfaceParams) -> Result<Self>;
    fn address(&self) -> Address;
    /// Returns how much was done.
    fn poll(iface: &Iface<Self>) -> usize;
    /// Whether pending requests have done so much since the last poll that they should wait for the next.
    fn is_poll_due(&self) -> bool {
        false
    }
    /// After a poll: how many more may be left to [`Self::looks_idle`] and [`Self::poll_quickly`].
    fn quick_polls(&self) -> u32 {
        u32::MAX
    }
    /// A look at the words where work is most likely to show.
    fn looks_idle(&self) -> bool;
    /// Does what that look has seen, and counts it.
    #[inline(always)]
    fn poll_quickly(iface: &Iface<Self>) -> usize {
        Self::poll(iface)
    }
    /// Called every thousand polls or so.
    fn beat(&self) {}
    /// Housekeeping, some ten times a second while the interface is polled.
    fn tick(&self) {}
    /// Returns whether the caller may sleep until the next message.
    fn arm(&self) -> bool {
        true
    }
}

/// An endpoint's life.
pub trait Endpoints: State {
    /// May be called from UCX's own thread, so it leaves the interface as it is.
    fn connect(&self, address: Address) -> Result<Self::EpState>;
    /// Fails if the peer has gone.
    fn check(ep: &Ep<Self>) -> Result<()>;
    /// Whether any operation would be accepted now.
    fn has_room(ep: &Ep<Self>) -> bool;
    /// Housekeeping, at each tick. It must call nobody back.
    fn review(_: &Ep<Self>) {}
    fn disconnect(_: &Ep<Self>) {}
}

/// Operations that outlast their call.
pub trait Completions: State {
    /// Whether some are left for the interface's next poll. They do not make their endpoints busy.
    #[inline(always)]
    fn any_deferred(&self) -> bool {
        false
    }
    /// The same for one endpoint. UCX's own thread may flush an idle one, and must leave the interface alone.
    #[inline(always)]
    fn has_deferred(_: &Ep<Self>) -> bool {
        false
    }
    /// Makes them all now, and leaves their completions to their endpoints.
    fn make_deferred(&self) {}
    fn is_busy(_: &Ep<Self>) -> bool {
        false
    }
    /// Completes what has finished, and counts it.
    fn advance(_: &Ep<Self>) -> usize {
        0
    }
    /// Returns whether the caller may sleep until this endpoint's next completion.
    fn arm_completions(_: &Ep<Self>) -> bool {
        true
    }
    /// Before a flush or a purge: ends any wait that is not needed for the data to arrive.
    fn hurry(_: &Ep<Self>) {}
    /// Makes the operations in progress fail, as soon as they can.
    fn cancel(_: &Ep<Self>) {}
    /// Holds back later operations until those in progress are complete.
    fn fence(_: &Ep<Self>) {}
    /// Called only while [`Self::is_busy`].
    fn notify_when_idle(_: &Ep<Self>, notice: Notice) {
        notice.fire(Status::OK);
    }
    /// Keeps a request that has just been refused, if others may overtake it. Otherwise gives it back.
    fn park(_: &Ep<Self>, request: Request) -> Option<Request> {
        Some(request)
    }
}
