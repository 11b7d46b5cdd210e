//! The entry points of an endpoint that every component has.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use super::address::{self, Packed};
use super::objects::{Ep, Iface};
use super::pending::{Notice, Request};
use super::transport::Transport;
use crate::boundary::enter;
use crate::error::Error;
use crate::sync::lock;
use crate::ucx::abi::flags::{UCT_FLUSH_FLAG_CANCEL, ep_param_field as field};
use crate::ucx::abi::{EpParams, Function, IfaceOps, PurgeCallback, Status};
use crate::ucx::calls::status;

pub fn add_operations<T: Transport>(ops: &mut IfaceOps) {
    ops.ep_create = create::<T> as Function;
    ops.ep_destroy = destroy::<T> as Function;
    ops.ep_pending_add = pending_add::<T> as Function;
    ops.ep_pending_purge = pending_purge::<T> as Function;
    ops.ep_flush = flush::<T> as Function;
    ops.ep_fence = order::<T> as Function;
    ops.ep_check = check::<T> as Function;
}

unsafe extern "C" fn create<T: Transport>(
    params: *const EpParams,
    created: *mut *const Ep<T>,
) -> Status {
    // SAFETY: each field is read only if the mask names it. UCX calls this through the interface in the
    // parameters, closes that after its endpoints, and passes a place for the answer.
    status(|| unsafe {
        let has = |fields| (*params).field_mask & fields == fields;
        if !has(field::DEV_ADDR | field::IFACE_ADDR) {
            return Err(Status::INVALID_PARAM);
        }
        let iface = &*(*params).iface.cast::<Iface<T>>();
        let device_len = has(field::DEV_ADDR_LENGTH).then(|| (*params).dev_addr_length);
        let len = has(field::IFACE_ADDR_LENGTH).then(|| (*params).iface_addr_length);
        let packed = (
            Packed((*params).dev_addr, device_len),
            Packed((*params).iface_addr, len),
        );
        let address = address::unpack(iface, packed)?;
        let state = iface.state.connect(address).inspect_err(|error| {
            if matches!(error, Error::System(..)) {
                iface.plugin.libuct.report(error);
            }
        })?;
        *created = Rc::into_raw(Ep::new(iface, state, address));
        Ok(())
    })
}

unsafe extern "C" fn destroy<T: Transport>(ep: *const Ep<T>) {
    enter(|| {
        // SAFETY: this is the count that `create` gave to UCX.
        let ep = unsafe { Rc::from_raw(ep) };
        ep.destroyed.set(true);
        let iface = ep.iface();
        if !iface.is_inherited() {
            lock(&iface.endpoints).remove(&(Rc::as_ptr(&ep) as usize));
            T::disconnect(&ep);
            if ep.is_working().is_err() {
                iface.runtime.tidy();
            }
        }
    });
}

extern "C" fn pending_add<T: Transport>(ep: &Ep<T>, request: Request, _flags: c_uint) -> Status {
    status(|| {
        if let Some(request) = T::park(ep, request) {
            // Once its failure is known, an operation that is tried again gets its error at once.
            let may_try_again =
                || (T::has_room(ep) || ep.is_working().is_err()) && !ep.awaits_purge();
            if ep.pending.is_empty() && may_try_again() {
                return Err(Status::BUSY);
            }
            ep.pending.push_back(request);
        }
        ep.enlist();
        Ok(())
    })
}

unsafe extern "C" fn pending_purge<T: Transport>(
    ep: &Ep<T>,
    callback: Option<PurgeCallback>,
    argument: *mut c_void,
) {
    enter(|| {
        let ep = ep.shared();
        T::hurry(&ep);
        while let Some(request) = ep.pending.pop() {
            if let Some(callback) = callback {
                // SAFETY: UCX has just passed them.
                unsafe { request.hand_back(callback, argument) };
            }
        }
    });
}

extern "C" fn flush<T: Transport>(ep: &Ep<T>, flags: c_uint, notice: Option<Notice>) -> Status {
    let is_idle = !ep.enlisted.get() && !T::has_deferred(ep);
    if flags == 0 && ep.is_unhindered() && is_idle && ep.unreported.get() == Status::OK {
        // All operations are done on return, and later stores must not pass them.
        fence(Release);
        return Status::OK;
    }
    flush_thoroughly(ep, flags, notice)
}

#[inline(never)]
extern "C" fn flush_thoroughly<T: Transport>(
    ep: &Ep<T>,
    flags: c_uint,
    notice: Option<Notice>,
) -> Status {
    status(|| {
        let cancels = flags & UCT_FLUSH_FLAG_CANCEL != 0;
        if !cancels && T::has_deferred(ep) {
            ep.iface().state.make_deferred();
        }
        T::hurry(ep);
        if cancels {
            T::cancel(ep);
            // Another transport may have been the one to report the peer's death.
            if !ep.iface().is_inherited() {
                ep.iface().runtime.put_server.wait_for_chunk();
            }
        } else if !T::is_busy(ep) || ep.is_working().is_ok() {
            ep.is_next()?;
        }
        fence(Release);
        if T::is_busy(ep) {
            notice
                .into_iter()
                .for_each(|notice| T::notify_when_idle(ep, notice));
            return Err(Status::INPROGRESS);
        }
        let unreported = ep.unreported.replace(Status::OK);
        if cancels {
            Ok(())
        } else {
            unreported.into_result()
        }
    })
}

extern "C" fn order<T: Transport>(ep: &Ep<T>, _flags: c_uint) -> Status {
    status(|| {
        T::has_deferred(ep).then(|| ep.iface().state.make_deferred());
        fence(SeqCst);
        T::fence(ep);
        Ok(())
    })
}

extern "C" fn check<T: Transport>(ep: &Ep<T>, flags: c_uint, _: Option<Notice>) -> Status {
    status(|| {
        if flags != 0 {
            return Err(Status::INVALID_PARAM);
        }
        T::check(ep).unwrap_or_else(|error| ep.fail(error));
        Ok(())
    })
}

/// From 1.21 it also gets parameters, of which none is defined.
pub extern "C" fn invalidate<T: Transport>(ep: &Ep<T>) -> Status {
    status(|| {
        T::cancel(ep);
        ep.fail(Error::PeerGone);
        Ok(())
    })
}
