//! An interface and its endpoints.
//!
//! UCX lets one thread at a time into an interface, but its callbacks come back in from inside our own
//! calls. So state is in cells, and no borrow is held across a callback.
#![allow(unsafe_code)]

use std::cell::{Cell, OnceCell, RefCell, UnsafeCell};
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::ptr;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::pending::Pending;
use crate::cpu;
use crate::error::Error;
use crate::os::descriptor::Descriptor;
use crate::os::fork::Birth;
use crate::peer::wire::Address;
use crate::runtime::Runtime;
use crate::sync::lock;
use crate::ucx::abi::flags::UCT_AM_ID_MAX;
use crate::ucx::abi::{AmHandler, BaseEp, BaseIface, Function, Status};
use crate::ucx::plugin::{Node, Plugin};

/// A component's own part of an interface.
pub trait State: Sized + 'static {
    type EpState;
}

/// Its fields are in order of need, as in [`Ep`].
#[repr(C, align(64))]
pub struct Iface<S: State> {
    base: UnsafeCell<MaybeUninit<BaseIface>>,
    /// How many more calls of `progress` may go by a quick look alone.
    pub(super) quick_polls: Cell<u32>,
    pub(super) polls: Cell<u32>,
    pub(super) birth: Birth,
    pub log_level: &'static AtomicU32,
    pub state: S,
    /// Counts the calls of `progress` that attended to endpoints, wrapping.
    pub(super) attendances: Cell<u32>,
    pub(super) has_waiting: Cell<bool>,
    /// Endpoints with requests to run, operations to complete or a failure to report.
    pub(super) waiting: RefCell<VecDeque<Rc<Ep<S>>>>,
    /// All of them, by address. UCX's own thread may add one.
    pub(super) endpoints: Mutex<BTreeMap<usize, Weak<Ep<S>>>>,
    pub(super) last_tick: Cell<Instant>,
    /// Made on demand, so that interfaces that never sleep need no descriptor.
    pub(super) wakeup_fd: OnceCell<Descriptor>,
    /// It stands in for one that could not be set up, and offers nothing.
    pub(super) is_stand_in: bool,
    pub(super) internal_ops: Vec<Function>,
    pub plugin: &'static Plugin,
    pub node: Node,
    pub runtime: Arc<Runtime>,
}

impl<S: State> Iface<S> {
    /// # Safety
    /// Nothing but [`Self::as_ptr`] is called until libuct has initialised the base.
    pub(super) unsafe fn new(
        state: S,
        (plugin, node, runtime): (&'static Plugin, Node, &Arc<Runtime>),
        internal_ops: Vec<Function>,
        is_stand_in: bool,
    ) -> Self {
        Self {
            base: UnsafeCell::new(MaybeUninit::zeroed()),
            quick_polls: Cell::new(0),
            polls: Cell::new(0),
            birth: Birth::now(),
            log_level: plugin.libuct.imports.ucs_global_opts,
            state,
            attendances: Cell::new(0),
            has_waiting: Cell::new(false),
            waiting: RefCell::new(VecDeque::with_capacity(16)),
            endpoints: Mutex::default(),
            last_tick: Cell::new(Instant::now()),
            wakeup_fd: OnceCell::new(),
            is_stand_in,
            internal_ops,
            plugin,
            node,
            runtime: Arc::clone(runtime),
        }
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.base.get().cast()
    }

    /// Whether it is the parent's, seen from a forked child.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    #[inline(always)]
    pub fn handler(&self, id: u8) -> AmHandler {
        // SAFETY: UCX filled the table when the interface was opened, and changes it in our thread.
        unsafe { (*self.base.get().cast::<BaseIface>()).am[usize::from(id) % UCT_AM_ID_MAX] }
    }

    #[inline(always)]
    pub fn prefetch_handler(&self, id: u8) {
        let offset = offset_of!(BaseIface, am) + usize::from(id) * size_of::<AmHandler>();
        cpu::prefetch_to_read(self.as_ptr().cast::<u8>().wrapping_add(offset));
    }

    pub(super) fn has_error_handler(&self) -> bool {
        // SAFETY: UCX set it when the interface was opened.
        !unsafe { (*self.base.get().cast::<BaseIface>()).err_handler }.is_null()
    }

    /// The next `progress` has work that a quick look would not see.
    #[inline(always)]
    pub fn end_quick_polls(&self) {
        (self.polls).set(self.polls.get().saturating_sub(self.quick_polls.replace(0)));
    }
}

/// Always in an `Rc`, as a callback may destroy an endpoint that we are in the middle of serving.
///
/// Here and in the structs within it, what a short message needs comes first, and so takes few cache lines.
#[repr(C, align(64))]
pub struct Ep<S: State> {
    base: BaseEp,
    /// `OK` until the endpoint fails, which is for good.
    pub(super) failure: Cell<Status>,
    pub pending: Pending,
    /// The interface's, which a short message then need not visit.
    pub(super) log_level: &'static AtomicU32,
    pub state: S::EpState,
    /// One of its pending requests is running, and may pass the others.
    pub(super) dispatching: Cell<bool>,
    pub(super) failure_reported: Cell<bool>,
    /// The call of `progress` that first came upon the failure.
    pub(super) failure_seen_in: Cell<Option<u32>>,
    pub(super) enlisted: Cell<bool>,
    pub(super) destroyed: Cell<bool>,
    /// The first error of an operation that had no completion to report it to.
    pub unreported: Cell<Status>,
    pub address: Address,
    this: Weak<Self>,
}

impl<S: State> Ep<S> {
    /// # Safety
    /// The interface outlives every use of the endpoint.
    pub(super) unsafe fn new(iface: &Iface<S>, state: S::EpState, address: Address) -> Rc<Self> {
        let ep = Rc::new_cyclic(|this| Self {
            base: BaseEp {
                iface: iface.as_ptr(),
                stats: ptr::null(),
            },
            failure: Cell::new(Status::OK),
            dispatching: Cell::new(false),
            failure_reported: Cell::new(false),
            failure_seen_in: Cell::new(None),
            enlisted: Cell::new(false),
            destroyed: Cell::new(false),
            unreported: Cell::new(Status::OK),
            pending: Pending::new(),
            log_level: iface.log_level,
            state,
            address,
            this: Weak::clone(this),
        });
        lock(&iface.endpoints).insert(Rc::as_ptr(&ep) as usize, Rc::downgrade(&ep));
        ep
    }

    #[inline(always)]
    pub fn iface(&self) -> &Iface<S> {
        // SAFETY: by the contract of `new`.
        unsafe { &*self.base.iface.cast() }
    }

    pub fn shared(&self) -> Rc<Self> {
        self.this.upgrade().expect("it is in use")
    }

    #[inline(always)]
    pub fn is_working(&self) -> Result<(), Status> {
        self.failure.get().into_result()
    }

    /// Whether it works, and has no pending requests to go first.
    #[inline(always)]
    pub fn is_unhindered(&self) -> bool {
        self.failure.get() == Status::OK && self.pending.is_empty()
    }

    pub(super) fn has_failure_to_report(&self) -> bool {
        self.is_working().is_err() && !self.failure_reported.get()
    }

    /// Whether the error handler is yet to be called. It will purge the pending requests.
    pub fn awaits_purge(&self) -> bool {
        self.has_failure_to_report() && self.iface().has_error_handler()
    }

    /// Whether an operation that keeps its place in line may go now. UCP aborts if one of its own
    /// replies fails, so until it has heard of a failure, operations are only told to wait.
    #[inline(always)]
    pub fn is_next(&self) -> Result<(), Status> {
        (self.is_working()).map_err(|it| {
            if self.awaits_purge() {
                Status::NO_RESOURCE
            } else {
                it
            }
        })?;
        (self.pending.is_empty() || self.dispatching.get())
            .then_some(())
            .ok_or(Status::NO_RESOURCE)
    }

    /// As [`Self::is_next`], but a message that fits is taken until the failure has been reported, as
    /// it would have been a moment earlier.
    #[inline(always)]
    pub fn takes_message(&self) -> Result<(), Status> {
        (self.is_next()).or_else(|no| {
            (self.awaits_purge() && self.pending.is_empty())
                .then_some(())
                .ok_or(no)
        })
    }

    /// The status for an operation's error. A peer that has gone takes the endpoint with it.
    #[cold]
    pub fn status_of(&self, error: Error) -> Status {
        if error == Error::PeerGone {
            self.fail(error);
        }
        error.into()
    }

    /// The error handler is called from the next `progress`, where it is free to do anything.
    #[cold]
    pub fn fail(&self, error: Error) {
        if self.failure.get() == Status::OK {
            self.failure.set(error.into());
            self.enlist();
        }
    }

    /// Has `progress` attend to it until it needs nothing more.
    pub fn enlist(&self) {
        if !self.enlisted.replace(true) {
            let iface = self.iface();
            iface.waiting.borrow_mut().push_back(self.shared());
            iface.has_waiting.set(true);
            iface.end_quick_polls();
        }
    }
}
