//! Interfaces: what all domains do alike.
//!
//! UCX lets one thread at a time into an interface, but its callbacks come back in from inside our
//! own calls. So state is in cells, and no borrow is held across a callback.
#![allow(unsafe_code)]

use std::cell::{Cell, OnceCell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use super::boundary::{operations, shield, status, unsupported, zero};
use super::domain::Domain;
use super::ep::{self, Ep};
use super::md::Md;
use super::plugin::Plugin;
use super::release::InternalOp;
use super::sys::flags::{self, iface, iface_attr_field};
use super::sys::{
    AmHandler, BaseIface, Completion, Function, IfaceAttr, IfaceAttrV2, IfaceOps, IfaceParams,
    Status,
};
use super::{address, cost};
use crate::os::cma::MAX_RANGES;
use crate::peer::wakeup::WakeupFd;
use crate::rma::key::ErrorMode;
use crate::runtime::Process;

const POLLS_PER_BEAT: u32 = 1024;
const TICK: Duration = Duration::from_millis(100);
/// The most turns that each waiting endpoint gets in one call.
const MAX_TURNS: usize = 256;

#[repr(C)]
pub struct Iface<D: Domain> {
    base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub state: D,
    /// How many more calls of `progress` may go by [`Domain::looks_idle`] alone.
    glances: Cell<u32>,
    polls: Cell<u32>,
    /// Counts the calls of `progress` that attended to endpoints, wrapping.
    attendances: Cell<u32>,
    has_waiting: Cell<bool>,
    /// Endpoints with requests to run, operations to complete or a failure to report.
    waiting: RefCell<VecDeque<Rc<Ep<D>>>>,
    pub log_level: &'static AtomicU32,
    pub plugin: &'static Plugin,
    pub process: &'static Process,
    last_tick: Cell<Instant>,
    alarm: OnceCell<WakeupFd>,
    internal_ops: Vec<Function>,
}

impl<D: Domain> Iface<D> {
    pub fn as_ptr(&self) -> *mut c_void {
        self.base.get().cast()
    }

    #[inline(always)]
    pub fn handler(&self, id: usize) -> AmHandler {
        // SAFETY: UCX filled the table when the interface was opened, and changes it in our thread.
        unsafe { (*self.base.get().cast::<BaseIface>()).am[id % flags::UCT_AM_ID_MAX] }
    }

    pub fn has_error_handler(&self) -> bool {
        // SAFETY: UCX set it when the interface was opened.
        !unsafe { (*self.base.get().cast::<BaseIface>()).err_handler }.is_null()
    }

    /// Has `progress` attend to an endpoint until it needs nothing more.
    pub fn enlist(&self, ep: Rc<Ep<D>>) {
        self.waiting.borrow_mut().push_back(ep);
        self.has_waiting.set(true);
        self.end_glances();
    }

    /// The next `progress` has work that a glance would not see.
    #[inline(always)]
    pub fn end_glances(&self) {
        self.polls
            .set(self.polls.get().saturating_sub(self.glances.replace(0)));
    }

    /// Round robin, so that no endpoint's requests crowd out another's.
    #[inline(never)]
    fn attend_to_endpoints(&self) -> usize {
        let (mut count, call) = (0, self.attendances.get().wrapping_add(1));
        self.attendances.set(call);
        for _ in 0..MAX_TURNS {
            let (before, turn) = (count, self.waiting.borrow().len());
            for _ in 0..turn {
                let Some(ep) = self.waiting.borrow().front().cloned() else {
                    break;
                };
                // It stays listed meanwhile: a flush from one of its callbacks must find it.
                self.waiting.borrow_mut().rotate_left(1);
                count += ep.attend(call);
                if !ep.stays_enlisted() {
                    let mut waiting = self.waiting.borrow_mut();
                    let place = waiting.iter().rposition(|other| Rc::ptr_eq(other, &ep));
                    place.and_then(|place| waiting.remove(place));
                }
            }
            if count == before {
                break;
            }
        }
        self.has_waiting.set(!self.waiting.borrow().is_empty());
        count
    }

    #[cold]
    fn tick_if_due(&self) {
        if self.last_tick.get().elapsed() >= TICK && !self.process.is_inherited() {
            self.last_tick.set(Instant::now());
            self.state.tick();
            self.process.directory.forget_dead();
            // The application may have put a handler of its own on top.
            crate::os::guard::install();
        }
    }

    /// Made on demand, so that interfaces that never sleep need no descriptor.
    fn alarm(&self) -> Result<&WakeupFd, Status> {
        if let Some(alarm) = self.alarm.get() {
            return Ok(alarm);
        }
        let alarm = WakeupFd::new(self.process, self.state.block().offset)
            .inspect_err(|error| self.plugin.report(error))?;
        Ok(self.alarm.get_or_init(|| alarm))
    }
}

pub unsafe extern "C" fn open<D: Domain>(
    md: &Md,
    worker: *mut c_void,
    params: &IfaceParams,
    config: *const c_void,
    opened: *mut *mut Iface<D>,
) -> Status {
    status(|| {
        let (plugin, process) = (md.plugin, md.process);
        let imports = &plugin.imports;
        let iface = Box::new(Iface {
            base: UnsafeCell::new(MaybeUninit::zeroed()),
            state: D::open(process, params).inspect_err(|error| plugin.report(error))?,
            glances: Cell::new(0),
            polls: Cell::new(0),
            attendances: Cell::new(0),
            has_waiting: Cell::new(false),
            waiting: RefCell::new(VecDeque::with_capacity(16)),
            log_level: imports.ucs_global_opts,
            plugin,
            process,
            last_tick: Cell::new(Instant::now()),
            alarm: OnceCell::new(),
            internal_ops: operations(
                plugin
                    .release
                    .internal_ops
                    .iter()
                    .map(|&op| internal_function::<D>(op)),
            ),
        });
        let mut ops = IfaceOps {
            iface_flush: flush::<D> as Function,
            iface_fence: fence_all::<D> as Function,
            iface_progress_enable: imports.uct_base_iface_progress_enable as Function,
            iface_progress_disable: imports.uct_base_iface_progress_disable as Function,
            iface_progress: progress::<D> as Function,
            iface_event_fd_get: event_fd_get::<D> as Function,
            iface_event_arm: event_arm::<D> as Function,
            iface_close: close::<D> as Function,
            iface_query: query::<D> as Function,
            iface_get_device_address: address::get_device_address as Function,
            iface_get_address: address::get_address::<D> as Function,
            iface_is_reachable: address::is_reachable_13::<D> as Function,
            ..IfaceOps::all(unsupported as Function)
        };
        ep::add_operations::<D>(&mut ops);
        D::add_operations(&mut ops);

        const STATS_ROOT: u64 = flags::iface_param_field::STATS_ROOT;
        let stats = if params.field_mask & STATS_ROOT == 0 {
            ptr::null_mut()
        } else {
            params.stats_root
        };
        let iface = Box::into_raw(iface);
        // SAFETY: the base has room for the class, as was checked at registration. Only a statistics
        // build takes the last two arguments. UCX passes a place for the answer.
        unsafe {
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
                stats,
                c"xpshm".as_ptr(),
            );
            if status != Status::OK {
                drop(Box::from_raw(iface));
                return Err(status);
            }
            *opened = iface;
        }
        Ok(())
    })
}

fn internal_function<D: Domain>(op: InternalOp) -> Function {
    match op {
        InternalOp::QueryV2For20 => query_v2_20 as Function,
        InternalOp::QueryV2For22 => query_v2_22::<D> as Function,
        InternalOp::QueryV2For23 => query_v2_23::<D> as Function,
        InternalOp::EstimatePerf => cost::estimate_perf::<D> as Function,
        InternalOp::VfsRefresh => zero as Function,
        InternalOp::EpInvalidate => ep::invalidate::<D> as Function,
        InternalOp::IsReachableV2 => address::is_reachable_15::<D> as Function,
        InternalOp::EpIsConnected => address::is_connected::<D> as Function,
        InternalOp::EpPutSglZcopy => D::SGL.map_or(unsupported as Function, |[put, _]| put),
        InternalOp::EpGetSglZcopy => D::SGL.map_or(unsupported as Function, |[_, get]| get),
        InternalOp::Unsupported => unsupported as Function,
    }
}

unsafe extern "C" fn close<D: Domain>(iface: *mut Iface<D>) {
    shield((), || {
        // SAFETY: `open` boxed it, and UCX closes it once, after its endpoints.
        unsafe {
            let imports = &(*iface).plugin.imports;
            (imports.uct_base_iface_progress_disable)(
                iface.cast(),
                flags::UCT_PROGRESS_SEND | flags::UCT_PROGRESS_RECV,
            );
            (imports.ucs_class_call_cleanup_chain)(
                imports.uct_base_iface_t_class,
                iface.cast(),
                -1,
            );
            drop(Box::from_raw(iface));
        }
    });
}

unsafe extern "C" fn query<D: Domain>(iface: &Iface<D>, attr: *mut IfaceAttr) -> Status {
    status(|| {
        // SAFETY: UCX passes a place for the answer, which this call zeroes.
        let attr = unsafe {
            (iface.plugin.imports.uct_base_iface_query)(iface.as_ptr(), attr);
            &mut *attr
        };
        let cost = cost::of(iface, None);
        (attr.overhead, attr.latency, attr.bandwidth) =
            (cost.overhead, [cost.latency, 0.0], [cost.bandwidth, 0.0]);
        (attr.device_addr_len, attr.iface_addr_len) = (address::DEVICE_LEN, address::IFACE_LEN);
        attr.flags = iface::CONNECT_TO_IFACE | iface::PENDING | iface::EP_CHECK;
        if D::caution(iface.process) == ErrorMode::PeerFailure {
            attr.flags |= iface::ERRHANDLE_PEER_FAILURE;
        }
        attr.event_flags = iface::EVENT_SEND_COMP | iface::EVENT_RECV | iface::EVENT_FD;
        attr.ctl_device = flags::UCS_SYS_DEVICE_ID_UNKNOWN;
        for caps in [&mut attr.put, &mut attr.get] {
            (caps.opt_zcopy_align, caps.align_mtu, caps.max_iov) = (1, 1, 1);
        }
        (attr.am.opt_zcopy_align, attr.am.align_mtu) = (1, 1);
        D::describe(attr);
        Ok(())
    })
}

/// In 1.20 the struct is a field mask, and a size that only GPU transports have.
extern "C" fn query_v2_20(_: *const c_void, attr: &mut [u64; 2]) -> Status {
    attr[1] = 0;
    Status::OK
}

/// Has libuct fill in its defaults.
///
/// # Safety
/// `attr` is its release's `uct_iface_attr_v2_t`.
unsafe fn query_v2_base<D: Domain>(iface: &Iface<D>, attr: *mut c_void) -> Result<(), Status> {
    type BaseQuery = unsafe extern "C" fn(*mut c_void, *mut c_void) -> Status;
    let base = iface
        .plugin
        .libuct
        .symbol(c"uct_iface_base_query_v2")
        .ok_or(Status::UNSUPPORTED)?;
    // SAFETY: it has this signature.
    match unsafe { std::mem::transmute::<*mut c_void, BaseQuery>(base)(iface.as_ptr(), attr) } {
        Status::OK => Ok(()),
        status => Err(status),
    }
}

/// In 1.22 the struct starts with a field mask, the longest put, and the flags: bits 0 and 1.
unsafe extern "C" fn query_v2_22<D: Domain>(iface: &Iface<D>, attr: *mut [u64; 3]) -> Status {
    status(|| {
        // SAFETY: UCX passes a struct that starts like this.
        let [wanted, max_put, flags] = unsafe {
            query_v2_base(iface, attr.cast())?;
            &mut *attr
        };
        if D::SGL.is_some() && *wanted & 1 << 0 != 0 {
            *max_put = MAX_RANGES as u64;
        }
        if D::SGL.is_some() && *wanted & 1 << 1 != 0 {
            *flags = iface::V2_PUT_SGL_ZCOPY;
        }
        Ok(())
    })
}

unsafe extern "C" fn query_v2_23<D: Domain>(iface: &Iface<D>, attr: *mut IfaceAttrV2) -> Status {
    status(|| {
        // SAFETY: UCX passes a struct that starts like ours.
        let attr = unsafe {
            query_v2_base(iface, attr.cast())?;
            &mut *attr
        };
        let wanted = if D::SGL.is_some() { attr.field_mask } else { 0 };
        if wanted & iface_attr_field::MAX_PUT_SGL_ZCOPY_COUNT != 0 {
            attr.max_put_sgl_zcopy_count = MAX_RANGES;
        }
        if wanted & iface_attr_field::MAX_GET_SGL_ZCOPY_COUNT != 0 {
            attr.max_get_sgl_zcopy_count = MAX_RANGES;
        }
        if wanted & iface_attr_field::CAP_FLAGS != 0 {
            attr.cap_flags = iface::V2_PUT_SGL_ZCOPY | iface::V2_GET_SGL_ZCOPY;
        }
        Ok(())
    })
}

/// Most calls find nothing, and only look at a word or two.
extern "C" fn progress<D: Domain>(iface: &Iface<D>) -> c_uint {
    let glances = iface.glances.get();
    if glances == 0 {
        return poll_thoroughly(iface);
    }
    iface.glances.set(glances - 1);
    if shield(false, || iface.state.looks_idle()) {
        0
    } else {
        poll_briefly(iface)
    }
}

#[inline(never)]
extern "C" fn poll_briefly<D: Domain>(iface: &Iface<D>) -> c_uint {
    if !iface.process.is_inherited()
        && let Some(count) = shield(
            Some(0),
            #[inline(always)]
            || D::poll_briefly(iface),
        )
    {
        return count as c_uint;
    }
    poll_thoroughly(iface)
}

#[inline(never)]
extern "C" fn poll_thoroughly<D: Domain>(iface: &Iface<D>) -> c_uint {
    shield(0, || {
        // A forked child would take its parent's messages, and help from its own old copy of memory.
        if iface.process.is_inherited() {
            return 0;
        }
        let mut count = D::poll(iface);
        if iface.has_waiting.get() {
            count += iface.attend_to_endpoints();
        }
        let mut polls = iface.polls.get() + 1;
        let glances = if iface.has_waiting.get() {
            0
        } else {
            iface.state.glances().min(POLLS_PER_BEAT / 4)
        };
        // Glances are counted when they are granted, and taken off again if they were not used.
        polls = (polls + glances).saturating_sub(iface.glances.replace(glances));
        if polls >= POLLS_PER_BEAT {
            polls = 0;
            iface.state.beat();
            iface.process.porter.serve_if_rung(iface.process);
            iface.tick_if_due();
        }
        iface.polls.set(polls);
        count as c_uint
    })
}

extern "C" fn flush<D: Domain>(
    iface: &Iface<D>,
    _flags: c_uint,
    completion: *mut Completion,
) -> Status {
    status(|| {
        if !completion.is_null() {
            return Err(Status::UNSUPPORTED);
        }
        ep::order_stores();
        let busy =
            iface.has_waiting.get() && iface.waiting.borrow().iter().any(|ep| D::is_busy(ep));
        if busy {
            Err(Status::INPROGRESS)
        } else {
            Ok(())
        }
    })
}

extern "C" fn fence_all<D: Domain>(iface: &Iface<D>, _flags: c_uint) -> Status {
    status(|| {
        fence(SeqCst);
        iface.waiting.borrow().iter().for_each(|ep| D::fence(ep));
        Ok(())
    })
}

extern "C" fn event_fd_get<D: Domain>(
    iface: &Iface<D>,
    descriptor: &mut MaybeUninit<c_int>,
) -> Status {
    status(|| {
        descriptor.write(iface.alarm()?.descriptor());
        Ok(())
    })
}

extern "C" fn event_arm<D: Domain>(iface: &Iface<D>, events: c_uint) -> Status {
    status(|| {
        if iface.process.is_inherited() {
            return Ok(());
        }
        iface.alarm()?.reset();
        // A program that sleeps may never poll often enough for this.
        iface.tick_if_due();
        iface.end_glances();
        let sends_allow = || iface.waiting.borrow().iter().all(|ep| ep.lets_us_sleep());
        let may_sleep = (events & flags::UCT_EVENT_SEND_COMP == 0 || sends_allow())
            && (events & flags::UCT_EVENT_RECV == 0 || iface.state.arm());
        if may_sleep { Ok(()) } else { Err(Status::BUSY) }
    })
}
