//! UCX's callbacks, and its table of interface operations.

use std::ffi::{c_uint, c_void};

use super::Status;

/// The start of `uct_pending_req_t`. The transport owns the bytes after `func`.
#[repr(C)]
pub struct PendingReq {
    pub func: unsafe extern "C" fn(*mut PendingReq) -> Status,
    pub next: *mut PendingReq,
}

/// A function in one of UCX's tables, whatever its signature.
pub type Function = *const ();

pub type AmCallback = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, c_uint) -> Status;
pub type PackCallback = unsafe extern "C" fn(*mut c_void, *mut c_void) -> usize;
pub type UnpackCallback = unsafe extern "C" fn(*mut c_void, *const c_void, usize);
pub type PurgeCallback = unsafe extern "C" fn(*mut PendingReq, *mut c_void);

macro_rules! iface_ops {
    ($($name:ident)*) => {
        /// `uct_iface_ops_t`
        #[repr(C)]
        pub struct IfaceOps {
            $(pub $name: Function,)*
        }

        impl IfaceOps {
            pub fn all(function: Function) -> Self {
                Self { $($name: function,)* }
            }
        }
    };
}

iface_ops! {
    ep_put_short ep_put_bcopy ep_put_zcopy ep_get_short ep_get_bcopy ep_get_zcopy
    ep_am_short ep_am_short_iov ep_am_bcopy ep_am_zcopy
    ep_atomic_cswap64 ep_atomic_cswap32 ep_atomic32_post ep_atomic64_post
    ep_atomic32_fetch ep_atomic64_fetch
    ep_tag_eager_short ep_tag_eager_bcopy ep_tag_eager_zcopy ep_tag_rndv_zcopy ep_tag_rndv_cancel
    ep_tag_rndv_request iface_tag_recv_zcopy iface_tag_recv_cancel
    ep_pending_add ep_pending_purge ep_flush ep_fence ep_check
    ep_create ep_connect ep_disconnect cm_ep_conn_notify ep_destroy ep_get_address ep_connect_to_ep
    iface_accept iface_reject iface_flush iface_fence
    iface_progress_enable iface_progress_disable iface_progress iface_event_fd_get iface_event_arm
    iface_close iface_query iface_get_device_address iface_get_address iface_is_reachable
}
