//! The little of UCP that the plugin uses.

use std::ffi::{c_char, c_uint, c_void};

use super::Status;

pub type TagSend =
    unsafe extern "C" fn(*mut c_void, *const u8, usize, u64, *const RequestParams) -> *mut c_void;
pub type EpQuery = unsafe extern "C" fn(*mut c_void, &mut EpAttr) -> Status;

pub const UCP_OP_ATTR_FIELD_REQUEST: u32 = 1 << 0;
pub const UCP_OP_ATTR_FLAG_FAST_CMPL: u32 = 1 << 17;
pub const UCP_OP_ATTR_FLAG_MULTI_SEND: u32 = 1 << 19;
pub const UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
/// From UCX 1.14. Earlier releases pass it over.
pub const UCP_EP_ATTR_FIELD_TRANSPORTS: u64 = 1 << 3;
/// A contiguous datatype has these bits clear, and its element's size above them.
pub const UCP_DATATYPE_CLASS_MASK: u64 = 7;
pub const UCP_DATATYPE_SHIFT: u32 = 3;

/// The start of `ucp_request_param_t`. UCP reads only the fields that the mask names.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RequestParams {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: *mut c_void,
    pub cb: *mut c_void,
    pub datatype: u64,
}

/// The start of `ucp_ep_attr_t`.
#[repr(C)]
pub struct EpAttr {
    pub field_mask: u64,
    pub name_and_sockaddrs: std::mem::MaybeUninit<[u64; 36]>,
    /// Of each entry, only its first field: the transport's name.
    pub entries: *mut *const c_char,
    pub num_entries: c_uint,
    pub entry_size: usize,
}

/// The size of `ucp_request_data_hdr_t` and of `ucp_eager_middle_hdr_t`, which are internal.
pub const FRAGMENT_HEADER_BYTES: usize = 16;

/// The start of `ucp_proto_multi_pack_ctx_t`, which is internal.
#[repr(C)]
pub struct PackContext {
    pub req: *mut c_void,
    pub max_payload: usize,
}
