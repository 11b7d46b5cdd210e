//! Endpoints: what all domains do alike.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::address::{self, Packed};
use super::boundary::{shield, status};
use super::domain::Domain;
use super::iface::Iface;
use super::pending::{Pending, Request};
use super::sys::flags::{UCT_FLUSH_FLAG_CANCEL, ep_param_field as field};
use super::sys::{BaseEp, Completion, EpParams, Function, IfaceOps, PurgeCallback, Status};
use crate::error::Error;
use crate::peer::wire::Address;

/// Always in an `Rc`, as a callback may destroy an endpoint that we are in the middle of serving.
#[repr(C)]
pub struct Ep<D: Domain> {
    base: BaseEp,
    /// `OK` until the endpoint fails, which is for good.
    failure: Cell<Status>,
    /// One of its pending requests is running, and may pass the others.
    dispatching: Cell<bool>,
    failure_reported: Cell<bool>,
    /// The call of `progress` that first came upon the failure.
    failure_seen_in: Cell<Option<u32>>,
    enlisted: Cell<bool>,
    destroyed: Cell<bool>,
    pending: Pending,
    pub link: D::Link,
    pub address: Address,
}

impl<D: Domain> Ep<D> {
    #[inline(always)]
    pub fn iface(&self) -> &Iface<D> {
        // SAFETY: an interface outlives its endpoints.
        unsafe { &*self.base.iface.cast() }
    }

    pub fn shared(&self) -> Rc<Self> {
        // SAFETY: `create` is the only maker of endpoints, and puts each in an `Rc`.
        unsafe {
            Rc::increment_strong_count(self);
            Rc::from_raw(self)
        }
    }

    #[inline(always)]
    pub fn is_working(&self) -> Result<(), Status> {
        if self.failure.get() == Status::OK {
            Ok(())
        } else {
            Err(self.failure.get())
        }
    }

    /// Whether it works, and has no pending requests to go first.
    #[inline(always)]
    pub fn is_unhindered(&self) -> bool {
        self.failure.get() == Status::OK && self.pending.is_empty()
    }

    /// Whether the error handler is yet to be called. It will purge the pending requests.
    pub fn awaits_purge(&self) -> bool {
        self.has_failure_to_report() && self.iface().has_error_handler()
    }

    /// Whether an operation that keeps its place in line may go now. UCP aborts if one of its own
    /// replies fails, so until it has heard of a failure, operations are only told to wait.
    #[inline(always)]
    pub fn is_next(&self) -> Result<(), Status> {
        self.is_working().map_err(|failure| {
            if self.awaits_purge() {
                Status::NO_RESOURCE
            } else {
                failure
            }
        })?;
        if self.pending.is_empty() || self.dispatching.get() {
            Ok(())
        } else {
            Err(Status::NO_RESOURCE)
        }
    }

    /// As [`Self::is_next`], but a message that fits is taken until the failure has been reported, as
    /// it would have been a moment earlier.
    #[inline(always)]
    pub fn takes_message(&self) -> Result<(), Status> {
        self.is_next().or_else(|refusal| {
            if self.awaits_purge() && self.pending.is_empty() {
                Ok(())
            } else {
                Err(refusal)
            }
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

    /// It is while operations are in progress.
    #[inline(always)]
    pub fn is_enlisted(&self) -> bool {
        self.enlisted.get()
    }

    pub fn enlist(&self) {
        if !self.enlisted.replace(true) {
            self.iface().enlist(self.shared());
        }
    }

    /// One turn: completions, then a failure or one pending request. Returns how much was done.
    pub fn attend(&self, call: u32) -> usize {
        let completed = if self.destroyed.get() {
            0
        } else {
            D::advance(self)
        };
        if self.destroyed.get() || self.holds_back_failure(call) {
            return completed;
        }
        if self.awaits_purge() {
            self.run_each_request();
        }
        if self.is_working().is_err() && !self.failure_reported.replace(true) {
            let iface = self.iface();
            iface.process.porter.wait_for_chunk();
            // SAFETY: both are open.
            unsafe {
                (iface.plugin.imports.uct_iface_handle_ep_err)(
                    iface.as_ptr(),
                    ptr::from_ref(self).cast_mut().cast(),
                    self.failure.get(),
                );
            }
            return completed + 1;
        }
        let ran = self.runs_requests() && self.run_request();
        // A failure that this has found gets its turn in the same call.
        completed + usize::from(ran || self.has_failure_to_report())
    }

    /// See [`Domain::HAS_MESSAGES`].
    fn holds_back_failure(&self, call: u32) -> bool {
        if D::HAS_MESSAGES || !self.has_failure_to_report() {
            return false;
        }
        self.failure_seen_in
            .replace(Some(call))
            .is_none_or(|seen_in| seen_in == call)
    }

    /// After a failure, an error handler purges the requests. Without one they are run, to fail.
    fn runs_requests(&self) -> bool {
        !self.pending.is_empty() && (self.is_working().is_ok() || !self.iface().has_error_handler())
    }

    /// Before a purge, ends those that `messages::discard_unpurgeable` takes. The rest are refused.
    #[cold]
    fn run_each_request(&self) {
        let refused = Pending::new();
        while let Some(request) = self.pending.pop() {
            match request.run() {
                Ok(()) => {}
                Err((request, Status::INPROGRESS)) => self.pending.push_front(request),
                Err((request, _)) => refused.push_back(request),
            }
        }
        while let Some(request) = refused.pop() {
            self.pending.push_back(request);
        }
    }

    fn run_request(&self) -> bool {
        if self.dispatching.get() || self.is_working().is_ok() && !D::has_room(self) {
            return false;
        }
        let Some(request) = self.pending.pop() else {
            return false;
        };
        self.dispatching.set(true);
        let outcome = request.run();
        self.dispatching.set(false);
        let Err((request, status)) = outcome else {
            return true;
        };
        self.pending.push_front(request);
        status == Status::INPROGRESS
    }

    fn has_failure_to_report(&self) -> bool {
        self.is_working().is_err() && !self.failure_reported.get()
    }

    pub fn stays_enlisted(&self) -> bool {
        self.enlisted.set(
            !self.destroyed.get()
                && (self.has_failure_to_report() || self.runs_requests() || D::is_busy(self)),
        );
        self.enlisted.get()
    }

    /// Nobody wakes us when a queue has room again, so pending requests keep us polling.
    pub fn lets_us_sleep(&self) -> bool {
        self.destroyed.get()
            || !self.has_failure_to_report() && !self.runs_requests() && D::arm_completions(self)
    }
}

/// What a flush needs where all operations are done on return: later stores must not pass them.
#[inline(always)]
pub fn order_stores() {
    std::sync::atomic::fence(Release);
}

pub fn add_operations<D: Domain>(ops: &mut IfaceOps) {
    ops.ep_create = create::<D> as Function;
    ops.ep_destroy = destroy::<D> as Function;
    ops.ep_pending_add = pending_add::<D> as Function;
    ops.ep_pending_purge = pending_purge::<D> as Function;
    ops.ep_flush = flush::<D> as Function;
    ops.ep_fence = fence::<D> as Function;
    ops.ep_check = check::<D> as Function;
}

unsafe extern "C" fn create<D: Domain>(
    params: *const EpParams,
    created: *mut *const Ep<D>,
) -> Status {
    status(|| {
        // SAFETY: each field is read only if the mask names it, and UCX calls this through the
        // interface in the parameters.
        let (iface, address) = unsafe {
            let has = |fields| (*params).field_mask & fields == fields;
            if !has(field::DEV_ADDR | field::IFACE_ADDR) {
                return Err(Status::INVALID_PARAM);
            }
            let device = Packed(
                (*params).dev_addr,
                has(field::DEV_ADDR_LENGTH).then(|| (*params).dev_addr_length),
            );
            let packed = Packed(
                (*params).iface_addr,
                has(field::IFACE_ADDR_LENGTH).then(|| (*params).iface_addr_length),
            );
            (
                &*(*params).iface.cast::<Iface<D>>(),
                address::unpack::<D>(device, packed)?,
            )
        };
        let link = iface
            .state
            .connect(iface.process, address)
            .inspect_err(|error| {
                if matches!(error, Error::System(..)) {
                    iface.plugin.report(error);
                }
            })?;
        let ep = Rc::new(Ep::<D> {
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
            pending: Pending::new(),
            link,
            address,
        });
        // SAFETY: UCX passes a place for the answer.
        unsafe { *created = Rc::into_raw(ep) };
        Ok(())
    })
}

unsafe extern "C" fn destroy<D: Domain>(ep: *const Ep<D>) {
    shield((), || {
        // SAFETY: this is the count that `create` gave to UCX.
        let ep = unsafe { Rc::from_raw(ep) };
        ep.destroyed.set(true);
        let process = ep.iface().process;
        if !process.is_inherited() {
            D::disconnect(&ep);
            if ep.is_working().is_err() {
                process.directory.forget_dead();
            }
        }
    });
}

extern "C" fn pending_add<D: Domain>(ep: &Ep<D>, request: Request, _flags: c_uint) -> Status {
    status(|| {
        // Once its failure is known, an operation that is tried again gets its error at once.
        if ep.pending.is_empty()
            && (D::has_room(ep) || ep.is_working().is_err())
            && !ep.awaits_purge()
        {
            return Err(Status::BUSY);
        }
        ep.pending.push_back(request);
        ep.enlist();
        Ok(())
    })
}

unsafe extern "C" fn pending_purge<D: Domain>(
    ep: &Ep<D>,
    callback: Option<PurgeCallback>,
    argument: *mut c_void,
) {
    shield((), || {
        let ep = ep.shared();
        while let Some(request) = ep.pending.pop() {
            if let Some(callback) = callback {
                // SAFETY: UCX has just passed them.
                unsafe { request.hand_back(callback, argument) };
            }
        }
    });
}

extern "C" fn flush<D: Domain>(ep: &Ep<D>, flags: c_uint, completion: *mut Completion) -> Status {
    if flags == 0 && ep.is_unhindered() && shield(false, || D::is_flushed(ep)) {
        order_stores();
        return Status::OK;
    }
    flush_thoroughly(ep, flags, completion)
}

#[inline(never)]
extern "C" fn flush_thoroughly<D: Domain>(
    ep: &Ep<D>,
    flags: c_uint,
    completion: *mut Completion,
) -> Status {
    status(|| {
        if flags & UCT_FLUSH_FLAG_CANCEL != 0 {
            D::cancel(ep);
            // Another transport may have been the one to report the peer's death.
            let process = ep.iface().process;
            if !process.is_inherited() {
                process.porter.wait_for_chunk();
            }
        } else if !D::is_busy(ep) || ep.is_working().is_ok() {
            ep.is_next()?;
        }
        order_stores();
        if D::is_busy(ep) {
            return Err(D::notify_when_idle(ep, completion));
        }
        match D::take_unreported(ep) {
            error if error != Status::OK && flags & UCT_FLUSH_FLAG_CANCEL == 0 => Err(error),
            _ => Ok(()),
        }
    })
}

extern "C" fn fence<D: Domain>(ep: &Ep<D>, _flags: c_uint) -> Status {
    status(|| {
        std::sync::atomic::fence(SeqCst);
        D::fence(ep);
        Ok(())
    })
}

extern "C" fn check<D: Domain>(ep: &Ep<D>, flags: c_uint, _completion: *mut Completion) -> Status {
    status(|| {
        if flags != 0 {
            return Err(Status::INVALID_PARAM);
        }
        D::check(ep).unwrap_or_else(|error| ep.fail(error));
        Ok(())
    })
}

/// From 1.21 it also gets parameters, of which none is defined.
pub extern "C" fn invalidate<D: Domain>(ep: &Ep<D>) -> Status {
    status(|| {
        D::cancel(ep);
        ep.fail(Error::PeerGone);
        Ok(())
    })
}
