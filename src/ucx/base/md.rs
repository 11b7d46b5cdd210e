//! Memory domains: allocation, registration and packed keys.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use std::sync::Arc;

use super::pending::Notice;
use super::transport::Offer;
use crate::boundary::{catch, enter};
use crate::peer::wire::Record;
use crate::rma::key::{Key, rights};
use crate::rma::registry::{Allocation, Registration};
use crate::rma::remote_key::ErrorMode;
use crate::runtime::Runtime;
use crate::ucx::abi::flags::{UCS_MEMORY_TYPE_HOST, md, md_mem, mkey_pack};
use crate::ucx::abi::release::MdOp;
use crate::ucx::abi::{
    Fields, Function, MdBase, MemDeregParams, MemRegParams, MkeyPackParams, Status,
};
use crate::ucx::calls::{operations, status, unsupported, zero};
use crate::ucx::plugin::{Component, Node, Plugin};

/// Seconds. Registering writes one word of shared memory, and touches no page.
const REGISTRATION_COST: f64 = 30e-9;

#[repr(C)]
pub struct Md {
    base: MdBase,
    pub plugin: &'static Plugin,
    pub node: Node,
    flags: u64,
    /// Whether its transports have been listed. UCP has then taken its copy of our attributes.
    pub is_listed: AtomicBool,
    registers_host_memory: bool,
    shuns_cma: bool,
    ops: Vec<Function>,
    pub runtime: Arc<Runtime>,
}

/// A `uct_mem_h`.
struct Memory(
    Registration,
    #[expect(dead_code, reason = "it is only kept")] Option<Allocation>,
);

type Handle = *mut Memory;

pub unsafe extern "C" fn open<T: Offer>(
    component: Component,
    _name: *const c_char,
    _config: *const c_void,
    opened: *mut *mut Md,
) -> Status {
    status(|| {
        let plugin = component.plugin();
        let runtime = catch(|| plugin.start(), || Err(Status::NO_DEVICE))?;
        let node = plugin.node_with(&runtime);
        let ops = operations(plugin.libuct.release.md_ops.iter().map(|&op| function(op)));
        let base = MdBase {
            ops: ops.as_ptr().cast(),
            component: component.as_ptr().cast(),
        };
        let unknown = if plugin.libuct.release.has_invalidate_rma {
            0
        } else {
            md::INVALIDATE_RMA
        };
        let flags = T::memory_flags(node) & !unknown;
        let md = Md {
            base,
            plugin,
            node,
            runtime,
            flags,
            registers_host_memory: flags & md::REG != 0 && !T::TAKES_RKEY_PTR_LANE,
            is_listed: AtomicBool::new(false),
            shuns_cma: T::error_mode(node) == ErrorMode::PeerFailure,
            ops,
        };
        // SAFETY: UCX passes a place for the answer.
        unsafe { *opened = Box::into_raw(Box::new(md)) };
        Ok(())
    })
}

fn function(op: MdOp) -> Function {
    match op {
        MdOp::Close => close as Function,
        MdOp::Query => query as Function,
        MdOp::MemAlloc13 => mem_alloc_13 as Function,
        MdOp::MemAlloc19 => mem_alloc_19 as Function,
        MdOp::MemFree => mem_free as Function,
        MdOp::MemReg13 => mem_reg_13 as Function,
        MdOp::MemReg14 => mem_reg_14 as Function,
        MdOp::MemDereg => mem_dereg as Function,
        MdOp::MkeyPack13 => mkey_pack_13 as Function,
        MdOp::MkeyPack16 => mkey_pack_16 as Function,
        MdOp::No => zero as Function,
        MdOp::Unsupported => unsupported as Function,
    }
}

impl Md {
    /// UCP hands out keys to memory for which it has asked neither right to read nor right to write:
    /// in a context without the RMA feature, and under its old protocols. That means "any".
    fn rights(&self, flags: c_uint) -> u32 {
        let right = |flag, right| {
            if u64::from(flags) & flag == 0 {
                0
            } else {
                right
            }
        };
        let transfers = right(md_mem::ACCESS_REMOTE_GET, rights::GET)
            | right(md_mem::ACCESS_REMOTE_PUT, rights::PUT);
        if transfers == 0 || self.plugin.libuct.release.cache_ignores_rights {
            rights::ALL
        } else {
            transfers | right(md_mem::ACCESS_REMOTE_ATOMIC, rights::ATOMIC)
        }
    }

    /// UCX asks again before each allocation, and passes over a domain that no longer offers it. To
    /// decline the call itself would draw an error message. UCP's copy always has the flag, as it
    /// picks lanes by that, and its older releases abort if two ends pick different ones.
    fn flags_now(&self) -> u64 {
        let may_withdraw = self.flags & md::ALLOC != 0 && self.is_listed.load(Relaxed);
        let arena = &self.runtime.local().arena;
        if may_withdraw && (self.node.neighbours.allocate_better() || !arena.can_allocate()) {
            self.flags & !md::ALLOC
        } else {
            self.flags
        }
    }

    fn require(&self, flag: u64) -> Result<(), Status> {
        if self.flags & flag == 0 {
            Err(Status::UNSUPPORTED)
        } else {
            Ok(())
        }
    }
}

extern "C" fn close(md: Box<Md>) {
    enter(|| drop(md));
}

unsafe extern "C" fn query(md: &Md, attr: *mut u8) -> Status {
    status(|| {
        let layout = md.plugin.libuct.release.md_attr;
        // SAFETY: UCX passes its release's struct, which is ours to fill.
        let attr = unsafe {
            attr.write_bytes(0, layout.unzeroed_size.unwrap_or(0));
            Fields::at(attr, layout.end())
        };
        let host = 1u64 << UCS_MEMORY_TYPE_HOST;
        let with = |flag, value: u64| if md.flags & flag == 0 { 0 } else { value };
        attr.set(layout.flags, md.flags_now());
        attr.set(layout.max_alloc, with(md::ALLOC, u64::MAX));
        attr.set(layout.alloc_mem_types, with(md::ALLOC, host));
        attr.set(layout.max_reg, with(md::REG, u64::MAX));
        for offset in [
            Some(layout.reg_mem_types),
            layout.reg_nonblock_mem_types,
            layout.cache_mem_types,
        ]
        .into_iter()
        .flatten()
        {
            attr.set(offset, if md.registers_host_memory { host } else { 0 });
        }
        attr.set(layout.access_mem_types, host);
        attr.set(layout.reg_cost, [REGISTRATION_COST, 0.0]);
        attr.set(layout.rkey_packed_size, Key::PACKED_LEN);
        attr.set(layout.local_cpus, [u64::MAX; 16]);
        layout
            .reg_alignment
            .inspect(|&offset| attr.set(offset, 1usize));
        Ok(())
    })
}

unsafe extern "C" fn mem_alloc_13(
    md: &Md,
    len: &mut usize,
    address: *mut *mut u8,
    memory_type: c_uint,
    flags: c_uint,
    _name: *const c_char,
    handle: *mut Handle,
) -> Status {
    status(|| {
        md.require(if memory_type == UCS_MEMORY_TYPE_HOST {
            md::ALLOC
        } else {
            0
        })?;
        let registry = &md.runtime.context.registry;
        // This status makes UCX try its next way to allocate.
        let allocation = registry.allocate(*len).map_err(|_| Status::NO_MEMORY)?;
        let range = (allocation.span().as_ptr(), allocation.span().len());
        // SAFETY: the allocation outlasts its registration, and UCX passes two places for the answer.
        unsafe {
            let registration = registry.register(range, md.rights(flags))?;
            (*address, *len) = range;
            *handle = Box::into_raw(Box::new(Memory(registration, Some(allocation))));
        }
        Ok(())
    })
}

unsafe extern "C" fn mem_alloc_19(
    md: &Md,
    len: &mut usize,
    address: *mut *mut u8,
    memory_type: c_uint,
    _device: u8,
    flags: c_uint,
    name: *const c_char,
    handle: *mut Handle,
) -> Status {
    // SAFETY: the same arguments.
    unsafe { mem_alloc_13(md, len, address, memory_type, flags, name, handle) }
}

extern "C" fn mem_free(_: &Md, memory: Option<Box<Memory>>) -> Status {
    status(|| memory.map(drop).ok_or(Status::INVALID_PARAM))
}

unsafe extern "C" fn mem_reg_13(
    md: &Md,
    address: *mut u8,
    len: usize,
    flags: c_uint,
    handle: *mut Handle,
) -> Status {
    status(|| {
        md.require(md::REG)?;
        if address.is_null() {
            return Err(Status::INVALID_PARAM);
        }
        // SAFETY: registering memory gives it over to peers, within these rights, until it is
        // deregistered. UCX passes a place for the answer.
        unsafe {
            let registration =
                (md.runtime.context.registry).register((address, len), md.rights(flags))?;
            *handle = Box::into_raw(Box::new(Memory(registration, None)));
        }
        Ok(())
    })
}

unsafe extern "C" fn mem_reg_14(
    md: &Md,
    address: *mut u8,
    len: usize,
    params: &MemRegParams,
    handle: *mut Handle,
) -> Status {
    let flags = if params.field_mask & md_mem::REG_FIELD_FLAGS == 0 {
        0
    } else {
        params.flags
    };
    // SAFETY: the same arguments.
    unsafe { mem_reg_13(md, address, len, flags as c_uint, handle) }
}

unsafe extern "C" fn mem_dereg(md: &Md, params: &MemDeregParams) -> Status {
    status(|| {
        let has = |field| params.field_mask & field != 0;
        let invalidate =
            has(md_mem::DEREG_FIELD_FLAGS) && params.flags & md_mem::DEREG_FLAG_INVALIDATE != 0;
        if invalidate {
            md.require(md::INVALIDATE)?;
        }
        let has_completion = has(md_mem::DEREG_FIELD_COMPLETION) && !params.comp.is_null();
        if !has(md_mem::DEREG_FIELD_MEMH) || params.memh.is_null() || invalidate && !has_completion
        {
            return Err(Status::INVALID_PARAM);
        }
        // SAFETY: `mem_reg` boxed it, and UCX deregisters it once.
        let Memory(registration, _) = *unsafe { Box::from_raw(params.memh.cast::<Memory>()) };
        if invalidate {
            // From 1.16, UCP keeps the completion on its stack, so this cannot finish later.
            registration.revoke();
            // SAFETY: it counts this deregistration.
            (unsafe { Notice::new(params.comp) }.into_iter()).for_each(|it| it.fire(Status::OK));
        }
        Ok(())
    })
}

unsafe extern "C" fn mkey_pack_13(
    md: &Md,
    memory: Option<&Memory>,
    params: &MkeyPackParams,
    packed: *mut u8,
) -> Status {
    // SAFETY: the same arguments.
    unsafe { mkey_pack_16(md, memory, std::ptr::null(), 0, params, packed) }
}

unsafe extern "C" fn mkey_pack_16(
    md: &Md,
    memory: Option<&Memory>,
    address: *const u8,
    len: usize,
    params: &MkeyPackParams,
    packed: *mut u8,
) -> Status {
    enter(|| {
        let flags = if params.field_mask & mkey_pack::FIELD_FLAGS == 0 {
            0
        } else {
            params.flags
        };
        let Some(Memory(registration, _)) = memory else {
            return Status::INVALID_PARAM;
        };
        if flags & mkey_pack::FLAG_EXPORT != 0 {
            return Status::UNSUPPORTED;
        }
        let mut key = registration.key(
            Some((address as u64, len as u64)),
            flags & mkey_pack::FLAG_INVALIDATE_RMA != 0,
        );
        // Without process_vm_*, peers need to know that XPMEM can serve. A put through a revocable key is
        // made by us, and a rendezvous has no time for this.
        let is_rendezvous = md.flags & md::INVALIDATE != 0 && key.flags & Key::REVOCABLE != 0;
        if md.shuns_cma && !is_rendezvous && key.flags & Key::IN_SEGMENT != 0 && !key.check_pages()
        {
            key.flags &= !Key::IN_SEGMENT;
        }
        let mut bytes = [0; Key::PACKED_LEN];
        key.pack(&mut bytes);
        // SAFETY: UCX passes a buffer of the size that `query` gave.
        unsafe { packed.cast::<[u8; Key::PACKED_LEN]>().write(bytes) };
        Status::OK
    })
}
