//! What an interface says that it can do, and at what cost.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::address;
use super::objects::Iface;
use super::transport::Transport;
use crate::os::cma::MAX_RANGES;
use crate::rma::remote_key::ErrorMode;
use crate::ucx::abi::flags::{self, iface, iface_attr_field, perf_attr_field as field};
use crate::ucx::abi::release::PerfField;
use crate::ucx::abi::{Fields, IfaceAttr, IfaceAttrV2, PerfAttr, Status};
use crate::ucx::calls::status;

pub unsafe extern "C" fn attributes<T: Transport>(
    iface: &Iface<T>,
    attr: *mut IfaceAttr,
) -> Status {
    status(|| {
        // SAFETY: UCX passes a place for the answer, which this call zeroes.
        let attr = unsafe {
            (iface.plugin.libuct.imports.uct_base_iface_query)(iface.as_ptr(), attr);
            &mut *attr
        };
        let cost = T::cost(iface.node, None);
        (attr.overhead, attr.latency, attr.bandwidth) =
            (cost.overhead, [cost.latency, 0.0], [cost.bandwidth, 0.0]);
        (attr.device_addr_len, attr.iface_addr_len) = (address::DEVICE_LEN, address::IFACE_LEN);
        attr.flags = iface::CONNECT_TO_IFACE | iface::PENDING | iface::EP_CHECK;
        if T::error_mode(iface.node) == ErrorMode::PeerFailure {
            attr.flags |= iface::ERRHANDLE_PEER_FAILURE;
        }
        attr.event_flags = iface::EVENT_SEND_COMP | iface::EVENT_RECV | iface::EVENT_FD;
        attr.ctl_device = flags::UCS_SYS_DEVICE_ID_UNKNOWN;
        for caps in [&mut attr.put, &mut attr.get] {
            (caps.opt_zcopy_align, caps.align_mtu, caps.max_iov) = (1, 1, 1);
        }
        (attr.am.opt_zcopy_align, attr.am.align_mtu) = (1, 1);
        T::describe(attr);
        if iface.is_stand_in {
            // UCP asserts that an interface can connect in some way.
            (attr.flags, attr.event_flags) = (iface::CONNECT_TO_IFACE, 0);
        }
        Ok(())
    })
}

/// In 1.20 the struct is a field mask, and a size that only GPU transports have.
pub extern "C" fn v2_20(_: *const c_void, attr: &mut [u64; 2]) -> Status {
    attr[1] = 0;
    Status::OK
}

/// Has libuct fill in its defaults.
///
/// # Safety
/// `attr` is its release's `uct_iface_attr_v2_t`.
unsafe fn query_v2_base<T: Transport>(iface: &Iface<T>, attr: *mut c_void) -> Result<(), Status> {
    type BaseQuery = unsafe extern "C" fn(*mut c_void, *mut c_void) -> Status;
    let base = iface
        .plugin
        .libuct
        .library
        .symbol(c"uct_iface_base_query_v2")
        .ok_or(Status::UNSUPPORTED)?;
    // SAFETY: it has this signature.
    match unsafe { std::mem::transmute::<*mut c_void, BaseQuery>(base)(iface.as_ptr(), attr) } {
        Status::OK => Ok(()),
        status => Err(status),
    }
}

/// In 1.22 the struct starts with a field mask, the longest put, and the flags: bits 0 and 1.
pub unsafe extern "C" fn v2_22<T: Transport>(iface: &Iface<T>, attr: *mut [u64; 3]) -> Status {
    status(|| {
        // SAFETY: UCX passes a struct that starts like this.
        let [wanted, max_put, flags] = unsafe {
            query_v2_base(iface, attr.cast())?;
            &mut *attr
        };
        if T::SGL.is_some() && *wanted & 1 << 0 != 0 {
            *max_put = MAX_RANGES as u64;
        }
        if T::SGL.is_some() && *wanted & 1 << 1 != 0 {
            *flags = iface::V2_PUT_SGL_ZCOPY;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn v2_23<T: Transport>(iface: &Iface<T>, attr: *mut IfaceAttrV2) -> Status {
    status(|| {
        // SAFETY: UCX passes a struct that starts like ours.
        let attr = unsafe {
            query_v2_base(iface, attr.cast())?;
            &mut *attr
        };
        let wanted = if T::SGL.is_some() { attr.field_mask } else { 0 };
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

pub unsafe extern "C" fn estimate_perf<T: Transport>(
    iface: &Iface<T>,
    attr: *mut PerfAttr,
) -> Status {
    status(|| {
        // SAFETY: UCX passes its release's struct, which starts like ours.
        let start = unsafe { &mut *attr };
        let wanted = start.field_mask;
        let cost = T::cost(
            iface.node,
            (wanted & field::OPERATION != 0).then_some(start.operation),
        );
        let bandwidth = [cost.bandwidth, 0.0];
        for (flag, place, value) in [
            (
                field::SEND_PRE_OVERHEAD,
                &mut start.send_pre_overhead,
                cost.overhead,
            ),
            (
                field::SEND_POST_OVERHEAD,
                &mut start.send_post_overhead,
                0.0,
            ),
            (
                field::RECV_OVERHEAD,
                &mut start.recv_overhead,
                cost.overhead,
            ),
        ] {
            if wanted & flag != 0 {
                *place = value;
            }
        }
        if wanted & field::BANDWIDTH != 0 {
            start.bandwidth = bandwidth;
        }

        let layout = iface.plugin.libuct.release.perf;
        let last = layout.flags.unwrap_or(layout.max_inflight_eps);
        // SAFETY: the release's struct ends with that field.
        let rest = unsafe { Fields::at(attr.cast(), last.offset + 8) };
        let offset = |field: Option<PerfField>| {
            field
                .filter(|field| wanted & 1 << field.bit != 0)
                .map(|field| field.offset)
        };
        offset(layout.path_bandwidth).inspect(|&at| rest.set(at, bandwidth));
        offset(Some(layout.latency)).inspect(|&at| rest.set(at, [cost.latency, 0.0]));
        offset(Some(layout.max_inflight_eps)).inspect(|&at| rest.set(at, usize::MAX));
        offset(layout.flags).inspect(|&at| rest.set(at, 0u64));
        Ok(())
    })
}
