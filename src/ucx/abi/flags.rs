//! UCX's flags and enumerators. Each module is named for the prefix that its members have there.

/// `UCT_IFACE_FLAG_*`
pub mod iface {
    pub const AM_SHORT: u64 = 1 << 0;
    pub const AM_BCOPY: u64 = 1 << 1;
    pub const AM_ZCOPY: u64 = 1 << 2;
    pub const PENDING: u64 = 1 << 3;
    pub const PUT_SHORT: u64 = 1 << 4;
    pub const PUT_BCOPY: u64 = 1 << 5;
    pub const PUT_ZCOPY: u64 = 1 << 6;
    pub const GET_SHORT: u64 = 1 << 8;
    pub const GET_BCOPY: u64 = 1 << 9;
    pub const GET_ZCOPY: u64 = 1 << 10;
    pub const ATOMIC_CPU: u64 = 1 << 30;
    pub const ERRHANDLE_PEER_FAILURE: u64 = 1 << 38;
    pub const EP_CHECK: u64 = 1 << 39;
    pub const CONNECT_TO_IFACE: u64 = 1 << 40;
    pub const CB_SYNC: u64 = 1 << 44;
    pub const EVENT_SEND_COMP: u64 = 1 << 0;
    pub const EVENT_RECV: u64 = 1 << 1;
    pub const EVENT_FD: u64 = 1 << 3;
    pub const V2_PUT_SGL_ZCOPY: u64 = 1 << 0;
    pub const V2_GET_SGL_ZCOPY: u64 = 1 << 1;
}

/// `UCT_IFACE_ATTR_FIELD_*`, as of 1.23.
pub mod iface_attr_field {
    pub const MAX_PUT_SGL_ZCOPY_COUNT: u64 = 1 << 0;
    pub const MAX_GET_SGL_ZCOPY_COUNT: u64 = 1 << 1;
    pub const CAP_FLAGS: u64 = 1 << 2;
}

/// `UCT_COMPONENT_ATTR_FIELD_*`
pub mod component_attr_field {
    pub const MD_RESOURCE_COUNT: u64 = 1 << 1;
}

/// `UCT_IFACE_PARAM_FIELD_*`
pub mod iface_param_field {
    pub const STATS_ROOT: u64 = 1 << 4;
    pub const RX_HEADROOM: u64 = 1 << 5;
    pub const ERR_HANDLER: u64 = 1 << 7;
    pub const AM_ALIGNMENT: u64 = 1 << 16;
    pub const AM_ALIGN_OFFSET: u64 = 1 << 17;
}

/// `UCT_IFACE_IS_REACHABLE_FIELD_*`
pub mod is_reachable_field {
    pub const DEVICE_ADDR: u64 = 1 << 0;
    pub const IFACE_ADDR: u64 = 1 << 1;
    pub const INFO_STRING: u64 = 1 << 2;
    pub const INFO_STRING_LENGTH: u64 = 1 << 3;
    pub const DEVICE_ADDR_LENGTH: u64 = 1 << 5;
    pub const IFACE_ADDR_LENGTH: u64 = 1 << 6;
}

/// `UCT_EP_PARAM_FIELD_*`
pub mod ep_param_field {
    pub const DEV_ADDR: u64 = 1 << 2;
    pub const IFACE_ADDR: u64 = 1 << 3;
    pub const DEV_ADDR_LENGTH: u64 = 1 << 17;
    pub const IFACE_ADDR_LENGTH: u64 = 1 << 18;
}

/// `UCT_EP_IS_CONNECTED_FIELD_*`
pub mod is_connected_field {
    pub const DEVICE_ADDR: u64 = 1 << 0;
    pub const IFACE_ADDR: u64 = 1 << 1;
}

/// `UCT_MD_FLAG_*`
pub mod md {
    pub const ALLOC: u64 = 1 << 0;
    pub const REG: u64 = 1 << 1;
    pub const NEED_RKEY: u64 = 1 << 3;
    pub const RKEY_PTR: u64 = 1 << 6;
    pub const INVALIDATE: u64 = 1 << 8;
    pub const INVALIDATE_RMA: u64 = 1 << 11;
}

/// `UCT_MD_MEM_*`
pub mod md_mem {
    pub const ACCESS_REMOTE_PUT: u64 = 1 << 5;
    pub const ACCESS_REMOTE_GET: u64 = 1 << 6;
    pub const ACCESS_REMOTE_ATOMIC: u64 = 1 << 7;
    pub const REG_FIELD_FLAGS: u64 = 1 << 0;
    pub const DEREG_FIELD_MEMH: u64 = 1 << 0;
    pub const DEREG_FIELD_FLAGS: u64 = 1 << 1;
    pub const DEREG_FIELD_COMPLETION: u64 = 1 << 2;
    pub const DEREG_FLAG_INVALIDATE: u32 = 1 << 0;
}

/// `UCT_MD_MKEY_PACK_*`
pub mod mkey_pack {
    pub const FIELD_FLAGS: u64 = 1 << 0;
    /// Before 1.15, `FLAG_INVALIDATE`.
    pub const FLAG_INVALIDATE_RMA: u32 = 1 << 0;
    pub const FLAG_EXPORT: u32 = 1 << 2;
}

/// `UCT_PERF_ATTR_FIELD_*`, as far as they never moved.
pub mod perf_attr_field {
    pub const OPERATION: u64 = 1 << 0;
    pub const SEND_PRE_OVERHEAD: u64 = 1 << 5;
    pub const SEND_POST_OVERHEAD: u64 = 1 << 6;
    pub const RECV_OVERHEAD: u64 = 1 << 7;
    pub const BANDWIDTH: u64 = 1 << 8;
}

/// `UCT_EP_OP_*`
pub mod ep_op {
    pub const AM_BCOPY: u32 = 1;
    pub const AM_ZCOPY: u32 = 2;
}

/// `UCT_ATOMIC_OP_*`
pub mod atomic_op {
    pub const ADD: u32 = 0;
    pub const AND: u32 = 1;
    pub const OR: u32 = 2;
    pub const XOR: u32 = 3;
    pub const SWAP: u32 = 4;
    pub const CSWAP: u32 = 5;
}

pub const UCT_AM_ID_MAX: usize = 32;
pub const UCT_AM_TRACE_TYPE_SEND: u32 = 0;
pub const UCT_AM_TRACE_TYPE_RECV: u32 = 1;
pub const UCT_CB_PARAM_FLAG_DESC: u32 = 1 << 0;
pub const UCT_COMPONENT_FLAG_RKEY_PTR: u64 = 1 << 1;
pub const UCT_DEVICE_TYPE_SHM: u32 = 1;
pub const UCT_EVENT_SEND_COMP: u32 = 1 << 0;
pub const UCT_EVENT_RECV: u32 = 1 << 1;
pub const UCT_FLUSH_FLAG_CANCEL: u32 = 1 << 0;
pub const UCT_INVALID_RKEY: usize = usize::MAX;
pub const UCT_PROGRESS_SEND: u32 = 1 << 0;
pub const UCT_PROGRESS_RECV: u32 = 1 << 1;
pub const UCT_SEND_FLAG_PEER_CHECK: u32 = 1 << 1;
pub const UCS_LOG_LEVEL_ERROR: u32 = 1;
pub const UCS_LOG_LEVEL_TRACE_DATA: u32 = 8;
pub const UCS_MEMORY_TYPE_HOST: u32 = 0;
pub const UCS_SYS_DEVICE_ID_UNKNOWN: u8 = 255;
