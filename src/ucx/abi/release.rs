//! What differs between UCX's minor releases, in one table. Patch releases do not differ.

use std::ffi::CStr;

/// An operation of `uct_md_ops`, named for the release that brought its signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MdOp {
    Close,
    Query,
    MemAlloc13,
    MemAlloc19,
    MemFree,
    MemReg13,
    MemReg14,
    MemDereg,
    MkeyPack13,
    MkeyPack16,
    /// `is_sockaddr_accessible`
    No,
    Unsupported,
}

/// An operation of `uct_iface_internal_ops_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InternalOp {
    QueryV2For20,
    QueryV2For22,
    QueryV2For23,
    EstimatePerf,
    VfsRefresh,
    EpInvalidate,
    IsReachableV2,
    EpIsConnected,
    EpPutSglZcopy,
    EpGetSglZcopy,
    Unsupported,
}

/// Offsets in `uct_component_t`. The name, and the functions up to `rkey_release`, never moved.
#[derive(Clone, Copy, Debug)]
pub struct ComponentLayout {
    pub rkey_compare: Option<usize>,
    pub md_config: usize,
    pub cm_config: usize,
    pub tl_list: usize,
    pub list: usize,
    pub flags: usize,
    pub md_vfs_init: usize,
}

/// Offsets in what a domain's `query` fills: `uct_md_attr_t` in 1.13, then `uct_md_attr_v2_t`.
#[derive(Clone, Copy, Debug)]
pub struct MdAttrLayout {
    pub max_alloc: usize,
    pub max_reg: usize,
    pub flags: usize,
    pub reg_mem_types: usize,
    pub reg_nonblock_mem_types: Option<usize>,
    pub cache_mem_types: Option<usize>,
    pub alloc_mem_types: usize,
    pub access_mem_types: usize,
    pub reg_cost: usize,
    pub rkey_packed_size: usize,
    pub local_cpus: usize,
    pub reg_alignment: Option<usize>,
    /// What we have to zero first. From 1.14 libuct does that, and the size is its own affair.
    pub unzeroed_size: Option<usize>,
}

impl MdAttrLayout {
    /// Where the last field that we write ends.
    pub fn end(self) -> usize {
        self.reg_alignment
            .map_or(self.local_cpus + 128, |at| at + 8)
    }
}

/// A field of `uct_perf_attr_t`: its bit in the field mask, and its offset.
#[derive(Clone, Copy, Debug)]
pub struct PerfField {
    pub bit: u32,
    pub offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct PerfLayout {
    pub path_bandwidth: Option<PerfField>,
    pub latency: PerfField,
    pub max_inflight_eps: PerfField,
    pub flags: Option<PerfField>,
}

/// Symbols of libuct or libucs that show where in UCX's history a library stands.
#[derive(Clone, Copy, Debug)]
pub struct Signs {
    /// No earlier release has it. Later ones may have dropped it.
    pub marker: &'static CStr,
    /// It came with, or soon after, a change to this release's ABI that is later than the marker.
    pub completed_by: Option<&'static CStr>,
    /// It came with, or just before, a change that is earlier than the next release's marker.
    pub outgrown_by: Option<&'static CStr>,
}

#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub minor: u32,
    pub signs: Signs,
    pub component: ComponentLayout,
    /// The offset of `list` in `uct_tl_t`.
    pub tl_list: usize,
    /// Whether `ucs_config_parser_t` has a `doc` function before its `arg`.
    pub parser_has_doc: bool,
    /// Whether `rkey_unpack` takes parameters after the buffer.
    pub rkey_unpack_has_params: bool,
    pub has_invalidate_rma: bool,
    /// Whether UCP reuses a cached registration for an operation that its rights do not cover.
    pub cache_ignores_rights: bool,
    pub md_attr: MdAttrLayout,
    pub md_ops: &'static [MdOp],
    pub internal_ops: &'static [InternalOp],
    pub perf: PerfLayout,
}

/// Oldest first.
pub const RELEASES: [Release; 11] = [V13, V14, V15, V16, V17, V18, V19, V20, V21, V22, V23];

use table::*;

#[rustfmt::skip]
mod table {
    use super::InternalOp::{self as I, *};
    use super::MdOp::{self as M, *};
    use super::{CStr, ComponentLayout, MdAttrLayout, PerfField, PerfLayout, Release, Signs};

    type Symbol = &'static CStr;

    const fn signs(marker: Symbol, completed_by: Option<Symbol>, outgrown_by: Option<Symbol>) -> Signs {
        Signs { marker, completed_by, outgrown_by }
    }

    const fn field(bit: u32, offset: usize) -> PerfField {
        PerfField { bit, offset }
    }

    pub const V13: Release = Release {
        minor: 13,
        signs: signs(
            c"uct_tl_register", Some(c"uct_md_mkey_pack_v2"), Some(c"uct_md_mem_reg_v2"),
        ),
        component: ComponentLayout {
            rkey_compare: None, md_config: 64, cm_config: 112, tl_list: 160, list: 176,
            flags: 192, md_vfs_init: 200,
        },
        tl_list: 80,
        parser_has_doc: false,
        rkey_unpack_has_params: false,
        has_invalidate_rma: false,
        cache_ignores_rights: false,
        md_attr: MdAttrLayout {
            max_alloc: 0, max_reg: 8, flags: 16, reg_mem_types: 24, reg_nonblock_mem_types: None,
            cache_mem_types: None, alloc_mem_types: 40, access_mem_types: 48, reg_cost: 56,
            rkey_packed_size: 88, local_cpus: 96, reg_alignment: None, unzeroed_size: Some(224),
        },
        md_ops: &[
            Close, Query, MemAlloc13, MemFree, M::Unsupported, MemReg13, MemDereg, M::Unsupported,
            MkeyPack13, No, M::Unsupported,
        ],
        internal_ops: &[EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate],
        perf: PerfLayout {
            path_bandwidth: None, latency: field(9, 64), max_inflight_eps: field(10, 80), flags: None,
        },
    };

    pub const V14: Release = Release {
        minor: 14,
        signs: signs(c"uct_md_query_v2", Some(c"uct_base_ep_connect_to_ep"), None),
        cache_ignores_rights: true,
        md_attr: MdAttrLayout {
            max_alloc: 8, max_reg: 16, flags: 24, reg_mem_types: 32, reg_nonblock_mem_types: None,
            cache_mem_types: Some(40), alloc_mem_types: 56, access_mem_types: 64, reg_cost: 80,
            rkey_packed_size: 112, local_cpus: 120, reg_alignment: None, unzeroed_size: None,
        },
        md_ops: &[
            Close, Query, MemAlloc13, MemFree, M::Unsupported, MemReg14, MemDereg, M::Unsupported,
            MkeyPack13, M::Unsupported, No, M::Unsupported,
        ],
        internal_ops: &[EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate, I::Unsupported],
        ..V13
    };

    pub const V15: Release = Release {
        minor: 15,
        signs: signs(c"uct_base_iface_is_reachable_v2", None, Some(c"ucs_config_parser_get_env_vars")),
        component: ComponentLayout {
            rkey_compare: None, md_config: 64, cm_config: 120, tl_list: 176, list: 192,
            flags: 208, md_vfs_init: 216,
        },
        tl_list: 88,
        has_invalidate_rma: true,
        md_attr: MdAttrLayout {
            reg_nonblock_mem_types: Some(40), cache_mem_types: Some(48), alloc_mem_types: 64,
            access_mem_types: 72, reg_cost: 88, rkey_packed_size: 120, local_cpus: 128,
            ..V14.md_attr
        },
        internal_ops: &[
            EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate, I::Unsupported, IsReachableV2,
        ],
        ..V14
    };

    pub const V16: Release = Release {
        minor: 16,
        signs: signs(c"uct_rkey_compare", None, Some(c"ucs_config_doc_nop")),
        component: ComponentLayout {
            rkey_compare: Some(64), md_config: 72, cm_config: 128, tl_list: 184, list: 200,
            flags: 216, md_vfs_init: 224,
        },
        md_attr: MdAttrLayout { reg_alignment: Some(520), ..V15.md_attr },
        md_ops: &[
            Close, Query, MemAlloc13, MemFree, M::Unsupported, MemReg14, MemDereg, M::Unsupported,
            MkeyPack16, M::Unsupported, M::Unsupported,
        ],
        internal_ops: &[
            EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate, I::Unsupported, IsReachableV2,
            EpIsConnected,
        ],
        ..V15
    };

    pub const V17: Release = Release {
        minor: 17,
        signs: signs(c"uct_md_base_md_query", None, None),
        parser_has_doc: true,
        cache_ignores_rights: false,
        perf: PerfLayout { flags: Some(field(11, 88)), ..V16.perf },
        ..V16
    };

    pub const V18: Release = Release {
        minor: 18,
        signs: signs(c"uct_iface_fill_info_str_buf", None, Some(c"uct_iface_vfs_set_dirty")),
        md_attr: MdAttrLayout {
            alloc_mem_types: 72, access_mem_types: 80, reg_cost: 96, rkey_packed_size: 128,
            local_cpus: 136, reg_alignment: Some(528),
            ..V17.md_attr
        },
        ..V17
    };

    pub const V19: Release = Release {
        minor: 19,
        signs: signs(c"uct_rkey_unpack_v2", None, None),
        rkey_unpack_has_params: true,
        md_ops: &[
            Close, Query, MemAlloc19, MemFree, M::Unsupported, MemReg14, MemDereg, M::Unsupported,
            MkeyPack16, M::Unsupported, M::Unsupported,
        ],
        perf: PerfLayout {
            path_bandwidth: Some(field(9, 64)), latency: field(10, 80),
            max_inflight_eps: field(11, 96), flags: Some(field(12, 104)),
        },
        ..V18
    };

    pub const V20: Release = Release {
        minor: 20,
        signs: signs(c"uct_iface_mem_element_pack", None, None),
        internal_ops: &[
            QueryV2For20, EstimatePerf, VfsRefresh, I::Unsupported, I::Unsupported, EpInvalidate,
            I::Unsupported, IsReachableV2, EpIsConnected, I::Unsupported,
        ],
        ..V19
    };

    pub const V21: Release = Release {
        minor: 21,
        signs: signs(c"uct_md_mem_elem_pack", None, Some(c"uct_iface_query_v2")),
        md_ops: &[
            Close, Query, MemAlloc19, MemFree, M::Unsupported, MemReg14, MemDereg, M::Unsupported,
            MkeyPack16, M::Unsupported, M::Unsupported, M::Unsupported,
        ],
        internal_ops: &[
            EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate, I::Unsupported, IsReachableV2,
            EpIsConnected, I::Unsupported,
        ],
        ..V20
    };

    pub const V22: Release = Release {
        minor: 22,
        signs: signs(
            c"uct_ep_put_sgl_zcopy", Some(c"uct_md_mem_query_v2"), Some(c"uct_ep_outstanding_purge"),
        ),
        internal_ops: &[
            QueryV2For22, EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate, I::Unsupported,
            IsReachableV2, EpIsConnected, I::Unsupported, EpPutSglZcopy,
        ],
        ..V21
    };

    /// UCX's master, as of commit 9466d104a3.
    pub const V23: Release = Release {
        minor: 23,
        signs: signs(c"uct_ep_get_sgl_zcopy", None, None),
        md_ops: &[
            Close, Query, MemAlloc19, MemFree, M::Unsupported, MemReg14, MemDereg, M::Unsupported,
            MkeyPack16, M::Unsupported, M::Unsupported, M::Unsupported, M::Unsupported,
        ],
        internal_ops: &[
            QueryV2For23, EstimatePerf, VfsRefresh, I::Unsupported, EpInvalidate, I::Unsupported,
            IsReachableV2, EpIsConnected, I::Unsupported, EpPutSglZcopy, EpGetSglZcopy, I::Unsupported,
        ],
        ..V22
    };
}
