//! UCX's structs. Where a release has added fields at the end, the longest form is given, and the
//! later fields are touched only if the struct's field mask names them.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::flags::UCT_AM_ID_MAX;
use super::{AmCallback, IfaceOps, Status};

/// `ucs_list_link_t`
#[repr(C)]
pub struct ListLink {
    pub prev: *mut ListLink,
    pub next: *mut ListLink,
}

/// The start of `ucs_class_t`.
#[repr(C)]
pub struct Class {
    pub name: *const c_char,
    pub size: usize,
}

/// The start of `ucs_config_global_list_entry_t`.
#[repr(C)]
pub struct ConfigEntry {
    pub name: *const c_char,
    pub prefix: *const c_char,
    pub table: *const c_void,
    pub size: usize,
}

/// `sizeof(uct_iface_config_t)`
pub const IFACE_CONFIG_SIZE: usize = 32;

/// The start of `uct_component_attr_t`.
#[derive(Default)]
#[repr(C)]
pub struct ComponentAttr {
    pub field_mask: u64,
    pub name: [c_char; 16],
    pub md_resource_count: c_uint,
}

/// `uct_md_t`
#[repr(C)]
pub struct MdBase {
    pub ops: *const c_void,
    pub component: *const c_void,
}

/// `uct_am_handler_t`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AmHandler {
    pub cb: AmCallback,
    pub arg: *mut c_void,
    pub flags: u32,
}

/// `uct_base_iface_t`, with room for what a statistics build adds.
#[repr(C)]
pub struct BaseIface {
    pub ops: IfaceOps,
    pub internal_ops: *const c_void,
    pub md: *mut c_void,
    pub worker: *mut c_void,
    pub am: [AmHandler; UCT_AM_ID_MAX],
    pub am_tracer: *const c_void,
    pub am_tracer_arg: *mut c_void,
    pub err_handler: *const c_void,
    pub rest: [u64; 16],
}

/// `uct_base_ep_t`, with the pointer that a statistics build adds.
#[repr(C)]
pub struct BaseEp {
    pub iface: *const c_void,
    pub stats: *const c_void,
}

/// `uct_iov_t`
#[repr(C)]
pub struct Iov {
    pub buffer: *mut c_void,
    pub length: usize,
    pub memh: *mut c_void,
    pub stride: usize,
    pub count: c_uint,
}

/// `uct_completion_t`
#[repr(C)]
pub struct Completion {
    pub func: unsafe extern "C" fn(*mut Completion),
    pub count: c_int,
    pub status: Status,
}

/// `uct_recv_desc_t`
#[repr(C)]
pub struct RecvDesc {
    pub cb: unsafe extern "C" fn(*mut RecvDesc, *mut c_void),
}

/// `uct_iface_params_t`
#[repr(C)]
pub struct IfaceParams {
    pub field_mask: u64,
    pub cpu_mask_to_mode: [u64; 22],
    pub stats_root: *mut c_void,
    pub rx_headroom: usize,
    pub err_handler_arg: *mut c_void,
    pub err_handler: *const c_void,
    pub flags_to_keepalive: [u64; 8],
    pub am_alignment: usize,
    pub am_align_offset: usize,
    pub features: u64,
}

/// `uct_ep_params_t`
#[repr(C)]
pub struct EpParams {
    pub field_mask: u64,
    pub iface: *mut c_void,
    pub user_data: *mut c_void,
    pub dev_addr: *const u8,
    pub iface_addr: *const u8,
    pub sockaddr_fields: [u64; 13],
    pub dev_addr_length: usize,
    pub iface_addr_length: usize,
}

/// `uct_iface_is_reachable_params_t`
#[repr(C)]
pub struct IsReachableParams {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
    pub info_string: *mut c_char,
    pub info_string_length: usize,
    pub scope: c_uint,
    pub device_addr_length: usize,
    pub iface_addr_length: usize,
}

/// The start of `uct_ep_is_connected_params_t`.
#[repr(C)]
pub struct IsConnectedParams {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
}

/// The start of `uct_md_mem_reg_params_t`.
#[repr(C)]
pub struct MemRegParams {
    pub field_mask: u64,
    pub flags: u64,
}

/// `uct_md_mem_dereg_params_t`
#[repr(C)]
pub struct MemDeregParams {
    pub field_mask: u64,
    pub flags: c_uint,
    pub memh: *mut c_void,
    pub comp: *mut Completion,
}

/// `uct_md_mkey_pack_params_t`
#[repr(C)]
pub struct MkeyPackParams {
    pub field_mask: u64,
    pub flags: c_uint,
}

/// `cap.put` and `cap.get` of `uct_iface_attr_t`.
#[repr(C)]
pub struct RmaCaps {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_iov: usize,
}

/// `cap.am` of `uct_iface_attr_t`.
#[repr(C)]
pub struct AmCaps {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

/// `cap.atomic32` and `cap.atomic64` of `uct_iface_attr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AtomicCaps {
    pub op_flags: u64,
    pub fop_flags: u64,
}

/// `uct_iface_attr_t`. Before 1.22, `ctl_device` is padding.
#[repr(C)]
pub struct IfaceAttr {
    pub put: RmaCaps,
    pub get: RmaCaps,
    pub am: AmCaps,
    pub tag: [usize; 11],
    pub atomic32: AtomicCaps,
    pub atomic64: AtomicCaps,
    pub flags: u64,
    pub event_flags: u64,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub ep_addr_len: usize,
    pub max_conn_priv: usize,
    pub listen_sockaddr: [u64; 16],
    pub overhead: f64,
    /// Dedicated, and shared.
    pub bandwidth: [f64; 2],
    /// A constant, and a factor for the number of endpoints.
    pub latency: [f64; 2],
    pub priority: u8,
    pub max_num_eps: usize,
    pub dev_num_paths: c_uint,
    pub ctl_device: u8,
}

/// The start of `uct_iface_attr_v2_t`, as of 1.23.
#[repr(C)]
pub struct IfaceAttrV2 {
    pub field_mask: u64,
    pub max_put_sgl_zcopy_count: usize,
    pub max_get_sgl_zcopy_count: usize,
    pub cap_flags: u64,
}

/// The start of `uct_perf_attr_t`.
#[repr(C)]
pub struct PerfAttr {
    pub field_mask: u64,
    pub operation: c_uint,
    pub memory_types: [c_uint; 2],
    pub sys_devices: [u8; 2],
    pub send_pre_overhead: f64,
    pub send_post_overhead: f64,
    pub recv_overhead: f64,
    pub bandwidth: [f64; 2],
}
