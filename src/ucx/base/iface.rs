//! The entry points of an interface that every component has: opening, flushing, sleeping and closing.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use super::md::Md;
use super::objects::Iface;
use super::pending::Notice;
use super::transport::Transport;
use super::{address, ep, progress, query};
use crate::boundary::enter;
use crate::os::datagram;
use crate::os::descriptor::Descriptor;
use crate::ucx::abi::release::InternalOp;
use crate::ucx::abi::{Function, IfaceOps, IfaceParams, Status, flags};
use crate::ucx::calls::{operations, status, unsupported, zero};

/// An interface that cannot be set up would fail the whole worker. So where other transports can take our
/// place, a `StandIn` that offers nothing is opened instead.
pub unsafe extern "C" fn open<T: Transport, StandIn: Transport>(
    md: &Md,
    worker: *mut c_void,
    params: &IfaceParams,
    config: *const c_void,
    opened: *mut *mut c_void,
) -> Status {
    // SAFETY: these are UCX's arguments, and it passes a place for the answer.
    status(|| unsafe {
        let from_ucx = (md, worker, params, config);
        *opened = match T::open(&md.runtime, md.node, params) {
            Ok(state) => initialise(state, from_ucx, false)?,
            Err(error @ crate::Error::System(..)) if md.node.neighbours.can_replace_us => {
                md.plugin.explain_absence(error);
                initialise(StandIn::open(&md.runtime, md.node, params)?, from_ucx, true)?
            }
            Err(error) => {
                md.plugin.libuct.report(&error);
                return Err(error.into());
            }
        };
        Ok(())
    })
}

/// # Safety
/// The worker and the configuration are those that UCX has passed to [`open`].
unsafe fn initialise<T: Transport>(
    state: T,
    (md, worker, params, config): (&Md, *mut c_void, &IfaceParams, *const c_void),
    is_stand_in: bool,
) -> Result<*mut c_void, Status> {
    let (libuct, imports) = (&md.plugin.libuct, &md.plugin.libuct.imports);
    let mut ops = IfaceOps {
        iface_flush: flush::<T> as Function,
        iface_fence: order::<T> as Function,
        iface_progress_enable: imports.uct_base_iface_progress_enable as Function,
        iface_progress_disable: imports.uct_base_iface_progress_disable as Function,
        iface_progress: progress::progress::<T> as Function,
        iface_event_fd_get: event_fd_get::<T> as Function,
        iface_event_arm: event_arm::<T> as Function,
        iface_close: close::<T> as Function,
        iface_query: query::attributes::<T> as Function,
        iface_get_device_address: address::get_device_address::<T> as Function,
        iface_get_address: address::get_address::<T> as Function,
        iface_is_reachable: address::is_reachable_13::<T> as Function,
        ..IfaceOps::all(unsupported as Function)
    };
    ep::add_operations::<T>(&mut ops);
    T::add_operations(&mut ops);
    let internal_ops = operations(
        libuct
            .release
            .internal_ops
            .iter()
            .map(|&op| internal::<T>(op)),
    );
    let has_stats = params.field_mask & flags::iface_param_field::STATS_ROOT != 0;
    // SAFETY: the base has room for the class, as was checked at registration. Only a statistics build
    // takes the last two arguments.
    unsafe {
        let owners = (md.plugin, md.node, &md.runtime);
        let iface = Box::into_raw(Box::new(Iface::new(
            state,
            owners,
            internal_ops,
            is_stand_in,
        )));
        let status = (imports.uct_base_iface_t_init)(
            iface.cast(),
            imports.uct_base_iface_t_class,
            &mut 1,
            &ops,
            (*iface).internal_ops.as_ptr().cast(),
            ptr::from_ref(md).cast_mut().cast(),
            worker,
            params,
            config,
            if has_stats {
                params.stats_root
            } else {
                ptr::null_mut()
            },
            c"xpshm".as_ptr(),
        );
        status
            .into_result()
            .inspect_err(|_| drop(Box::from_raw(iface)))?;
        Ok(iface.cast())
    }
}

fn internal<T: Transport>(op: InternalOp) -> Function {
    match op {
        InternalOp::QueryV2For20 => query::v2_20 as Function,
        InternalOp::QueryV2For22 => query::v2_22::<T> as Function,
        InternalOp::QueryV2For23 => query::v2_23::<T> as Function,
        InternalOp::EstimatePerf => query::estimate_perf::<T> as Function,
        InternalOp::VfsRefresh => zero as Function,
        InternalOp::EpInvalidate => ep::invalidate::<T> as Function,
        InternalOp::IsReachableV2 => address::is_reachable_15::<T> as Function,
        InternalOp::EpIsConnected => address::is_connected::<T> as Function,
        InternalOp::EpPutSglZcopy => T::SGL.map_or(unsupported as Function, |[put, _]| put),
        InternalOp::EpGetSglZcopy => T::SGL.map_or(unsupported as Function, |[_, get]| get),
        InternalOp::Unsupported => unsupported as Function,
    }
}

unsafe extern "C" fn close<T: Transport>(iface: *mut Iface<T>) {
    // SAFETY: `initialise` boxed it, and UCX closes it once, after its endpoints.
    enter(|| unsafe {
        let imports = &(*iface).plugin.libuct.imports;
        let both = flags::UCT_PROGRESS_SEND | flags::UCT_PROGRESS_RECV;
        (imports.uct_base_iface_progress_disable)(iface.cast(), both);
        (imports.ucs_class_call_cleanup_chain)(imports.uct_base_iface_t_class, iface.cast(), -1);
        let iface = Box::from_raw(iface);
        if iface.wakeup_fd.get().is_some() && !iface.is_inherited() {
            iface
                .runtime
                .local()
                .wakeups
                .forget(iface.state.address().offset);
        }
    });
}

extern "C" fn flush<T: Transport>(
    iface: &Iface<T>,
    _flags: c_uint,
    notice: Option<Notice>,
) -> Status {
    status(|| {
        if notice.is_some() {
            return Err(Status::UNSUPPORTED);
        }
        iface.state.make_deferred();
        fence(Release);
        let waiting = iface.waiting.borrow();
        waiting.iter().for_each(|ep| T::hurry(ep));
        match waiting.iter().any(|ep| T::is_busy(ep)) {
            true => Err(Status::INPROGRESS),
            false => Ok(()),
        }
    })
}

extern "C" fn order<T: Transport>(iface: &Iface<T>, _flags: c_uint) -> Status {
    status(|| {
        iface.state.make_deferred();
        fence(SeqCst);
        iface.waiting.borrow().iter().for_each(|ep| T::fence(ep));
        Ok(())
    })
}

/// A socket that becomes readable when a peer wakes the interface.
fn wakeup_fd<T: Transport>(iface: &Iface<T>) -> Result<&Descriptor, Status> {
    if let Some(socket) = iface.wakeup_fd.get() {
        return Ok(socket);
    }
    let local = iface.runtime.local();
    let socket = (local.check_not_inherited())
        .and_then(|()| local.wakeups.listen(iface.state.address().offset))
        .inspect_err(|error| iface.plugin.libuct.report(error))?;
    Ok(iface.wakeup_fd.get_or_init(|| socket))
}

extern "C" fn event_fd_get<T: Transport>(
    iface: &Iface<T>,
    number: &mut MaybeUninit<c_int>,
) -> Status {
    status(|| wakeup_fd(iface).map(|socket| _ = number.write(socket.number())))
}

extern "C" fn event_arm<T: Transport>(iface: &Iface<T>, events: c_uint) -> Status {
    status(|| {
        if iface.is_inherited() {
            return Ok(());
        }
        // If the program has closed it, nobody could wake us.
        datagram::drain(wakeup_fd(iface)?.get().map_err(|_| Status::BUSY)?);
        // A program that sleeps may never poll often enough for this.
        progress::tick_if_due(iface);
        iface.end_quick_polls();
        let sends_allow = || {
            iface
                .waiting
                .borrow()
                .iter()
                .all(|ep| progress::lets_us_sleep(ep))
        };
        // A get is part of a receive.
        let heeds_sends = events & flags::UCT_EVENT_SEND_COMP != 0 || !T::HAS_MESSAGES;
        let may_sleep = !iface.state.any_deferred()
            && (!heeds_sends || sends_allow())
            && (events & flags::UCT_EVENT_RECV == 0 || iface.state.arm());
        if may_sleep { Ok(()) } else { Err(Status::BUSY) }
    })
}
