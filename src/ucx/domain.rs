//! What the plugin's components do differently. The rest of `ucx` is generic over this.

use std::ffi::CStr;
use std::rc::Rc;

use super::cost::Cost;
use super::ep::Ep;
use super::iface::Iface;
use super::neighbours::Neighbours;
use super::sys::{Completion, Function, IfaceAttr, IfaceOps, IfaceParams, Status};
use crate::error::Result;
use crate::peer::wire::Address;
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::runtime::{Block, Process};

/// The type itself is the state of an interface.
pub trait Domain: Sized + 'static {
    /// The component's name, by which `UCX_ALLOC_PRIO` knows it.
    const NAME: &'static str;
    const CONFIG_PREFIX: &'static CStr;
    /// Tells them apart in an address.
    const KIND: u32;
    /// Whether its configuration table is the one with the plugin's settings.
    const HOLDS_SETTINGS: bool;
    /// Whether its peers write through a window without first finding the memory to be reused.
    const PREFERS_WINDOWS: bool;
    /// Whether it carries messages. A failure on any lane makes UCP purge them all, so the others
    /// report theirs one `progress` later: this one has requests to end first.
    const HAS_MESSAGES: bool = false;
    /// `ep_put_sgl_zcopy` and `ep_get_sgl_zcopy`, if it has them.
    const SGL: Option<[Function; 2]> = None;
    /// Whether it claims `rkey_ptr` and registration, for no kind of memory.
    const TAKES_RKEY_PTR_LANE: bool = false;

    /// The state of an endpoint.
    type Link;

    /// Whether this process has a use for it.
    fn is_offered(_: &Process, _: Neighbours) -> bool {
        true
    }
    /// Only an interface that outlives its peers is offered to UCP's peer-failure mode.
    fn caution(_: &Process) -> ErrorMode {
        ErrorMode::PeerFailure
    }
    /// `UCT_MD_FLAG_*`.
    fn memory_flags(process: &Process) -> u64;
    /// Whether every operation that the interface offers works with the key, and is worth using.
    fn serves(process: &'static Process, key: &RemoteKey) -> bool;
    fn describe(attr: &mut IfaceAttr);
    /// The cost of a `UCT_EP_OP_*`, or in general.
    fn cost(process: &Process, operation: Option<u32>) -> Cost;
    fn add_operations(ops: &mut IfaceOps);

    fn open(process: &'static Process, params: &IfaceParams) -> Result<Self>;
    /// The interface's shared memory.
    fn block(&self) -> &Block;
    /// Returns how much was done.
    fn poll(iface: &Iface<Self>) -> usize;
    /// Does what [`Self::looks_idle`] has seen, and counts it. `None` leaves that to [`Self::poll`].
    fn poll_briefly(_: &Iface<Self>) -> Option<usize> {
        None
    }
    /// After a poll: how many more may be left to [`Self::looks_idle`] and [`Self::poll_briefly`].
    fn glances(&self) -> u32;
    /// A quick look at the words where work is most likely to show.
    fn looks_idle(&self) -> bool;
    /// Called every thousand polls or so.
    fn beat(&self) {}
    /// Housekeeping, some ten times a second while the interface is polled.
    fn tick(&self);
    /// Returns whether the caller may sleep until the next message.
    fn arm(&self) -> bool;

    /// May be called from UCX's own thread, so it leaves the interface as it is.
    fn connect(&self, process: &'static Process, address: Address) -> Result<Self::Link>;
    /// Fails if the peer has gone.
    fn check(ep: &Ep<Self>) -> Result<()>;
    /// Whether any operation would be accepted now.
    fn has_room(ep: &Ep<Self>) -> bool;
    fn disconnect(ep: &Rc<Ep<Self>>);

    /// Whether operations are still to complete.
    fn is_busy(_: &Ep<Self>) -> bool {
        false
    }
    /// Whether a flush has nothing to wait for, and nothing to report.
    fn is_flushed(_: &Ep<Self>) -> bool {
        true
    }
    /// Completes what has finished, and counts it.
    fn advance(_: &Ep<Self>) -> usize {
        0
    }
    /// Returns whether the caller may sleep until this endpoint's next completion.
    fn arm_completions(_: &Ep<Self>) -> bool {
        true
    }
    /// Makes the operations in progress fail, as soon as they can.
    fn cancel(_: &Ep<Self>) {}
    /// Holds back later operations until those in progress are complete.
    fn fence(_: &Ep<Self>) {}
    /// The error of an operation that had no completion to report it to, or `OK`.
    fn take_unreported(_: &Ep<Self>) -> Status {
        Status::OK
    }
    /// Called only while [`Self::is_busy`]. UCX keeps `completion` valid until it is counted down.
    fn notify_when_idle(_: &Ep<Self>, _completion: *mut Completion) -> Status {
        Status::OK
    }
}
