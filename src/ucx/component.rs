//! `uct_component_t` and `uct_tl_t`, and the keys that a component unpacks.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::boundary::{Fields, read_record, status, unsupported, zero};
use super::domain::Domain;
use super::plugin::Plugin;
use super::sys::flags::{
    UCS_SYS_DEVICE_ID_UNKNOWN, UCT_COMPONENT_FLAG_RKEY_PTR, UCT_DEVICE_TYPE_SHM, UCT_INVALID_RKEY,
};
use super::sys::{ConfigEntry, Function, IFACE_CONFIG_SIZE, ListLink, Status};
use super::{config, iface, md, trace};
use crate::error::Error;
use crate::peer::wire::Key;
use crate::rma::key::RemoteKey;
use crate::runtime::Process;
use crate::settings;

/// Where a component keeps its plugin: after the longest `uct_component_t`.
const PLUGIN: usize = 256;
const TL_SIZE: usize = 104;

/// One of our `uct_component_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Component(*const u8);

impl Component {
    pub fn as_ptr(self) -> *const u8 {
        self.0
    }

    pub fn plugin(self) -> &'static Plugin {
        // SAFETY: UCX hands us only components that `register` made.
        unsafe { *self.0.add(PLUGIN).cast() }
    }
}

pub fn register<D: Domain>(plugin: &'static Plugin, transport_name: &str) {
    let (release, layout) = (plugin.release, plugin.release.component);
    let component = Fields::leaked(PLUGIN + 8);
    component.set(PLUGIN, plugin);
    component.set_text(0, D::NAME);
    let unpack = if release.rkey_unpack_has_params {
        rkey_unpack_19::<D> as Function
    } else {
        rkey_unpack_13::<D> as Function
    };
    component.set(
        16,
        [
            query_md_resources::<D> as Function,
            md::open::<D> as Function,
            unsupported as Function,
            unpack,
            rkey_ptr as Function,
            rkey_release as Function,
        ],
    );
    if let Some(offset) = layout.rkey_compare {
        component.set(offset, rkey_compare as Function);
    }
    if D::TAKES_RKEY_PTR_LANE {
        component.set(layout.flags, UCT_COMPONENT_FLAG_RKEY_PTR);
    }
    component.set(layout.md_vfs_init, zero as Function);
    let list = component.pointer(layout.tl_list).cast();
    component.set(
        layout.tl_list,
        ListLink {
            prev: list,
            next: list,
        },
    );

    let entry = |name: &'static std::ffi::CStr, table, size| ConfigEntry {
        name: name.as_ptr(),
        prefix: D::CONFIG_PREFIX.as_ptr(),
        table,
        size,
    };
    let table = config::settings_table(
        release,
        if D::HOLDS_SETTINGS {
            settings::ALL
        } else {
            &[]
        },
    );
    component.set(layout.md_config, entry(c"xpshm", table, config::SIZE));
    component.set(layout.cm_config, entry(c"", ptr::null(), 0));
    if D::HOLDS_SETTINGS {
        plugin
            .settings_component
            .get_or_init(|| component.pointer(0) as usize);
    }

    let transport = Fields::leaked(TL_SIZE);
    transport.set_text(0, transport_name);
    transport.set(
        16,
        [query_devices as Function, iface::open::<D> as Function],
    );
    transport.set(
        32,
        entry(
            c"xpshm interface",
            config::iface_table(plugin),
            IFACE_CONFIG_SIZE,
        ),
    );
    // SAFETY: both are complete, laid out for this release, and never freed.
    unsafe {
        (plugin.imports.uct_component_register)(component.pointer(0));
        (plugin.imports.uct_tl_register)(component.pointer(0), transport.pointer(0));
    }
}

unsafe extern "C" fn query_md_resources<D: Domain>(
    component: Component,
    resources: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    super::boundary::shield(Status::IO_ERROR, || {
        let plugin = component.plugin();
        // SAFETY: UCX passes two places for the answer.
        unsafe {
            (*resources, *count) = (ptr::null_mut(), 0);
            match plugin.start() {
                Ok(Some(process)) if D::is_offered(process, plugin.neighbours()) => {
                    (plugin.imports.uct_md_query_single_md_resource)(component.0, resources, count)
                }
                Ok(_) => Status::OK,
                Err(status) => status,
            }
        }
    })
}

unsafe extern "C" fn query_devices(
    md: *mut md::Md,
    devices: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    // UCX's own shared memory has this name. With another, UCP would split each message with cma.
    let name: *const c_char = c"memory".as_ptr();
    // SAFETY: UCX passes one of our domains, and two places for the answer.
    unsafe {
        (*md).is_listed.store(true, Relaxed);
        let describe = (*md).plugin.imports.uct_single_device_resource;
        describe(
            md.cast(),
            name,
            UCT_DEVICE_TYPE_SHM,
            UCS_SYS_DEVICE_ID_UNKNOWN,
            devices,
            count,
        )
    }
}

/// An unpacked `uct_rkey_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Rkey(*mut RemoteKey);

impl Rkey {
    #[inline(always)]
    pub fn get(&self) -> Result<&RemoteKey, Status> {
        if self.0.is_null() || self.0 as usize == UCT_INVALID_RKEY {
            return Err(Status::INVALID_PARAM);
        }
        // SAFETY: UCX hands us only keys that `rkey_unpack` made, and has not yet released.
        Ok(unsafe { &*self.0 })
    }
}

unsafe extern "C" fn rkey_unpack_13<D: Domain>(
    component: Component,
    packed: *const u8,
    rkey: *mut Rkey,
    handle: *mut *mut c_void,
) -> Status {
    status(|| {
        // SAFETY: UCX passes what a peer's `mkey_pack` wrote.
        let wire = unsafe { read_record::<Key>(packed, None) }?;
        let process = Process::current().ok_or(Status::UNREACHABLE)?;
        let mut key = match RemoteKey::open(process, wire, D::caution(process)) {
            Ok(key) if D::serves(process, &key) => key,
            Err(malformed @ Error::Malformed(_)) => return Err(malformed.into()),
            // UCP then sends the bytes as messages. Any other status can make it abort.
            _ => return Err(Status::UNREACHABLE),
        };
        // The shortest path does not ask whether to trace.
        if trace::is_on(component.plugin().imports.ucs_global_opts) {
            key.forgo_direct();
        }
        // SAFETY: UCX passes two places for the answer.
        unsafe { (*rkey, *handle) = (Rkey(Box::into_raw(Box::new(key))), ptr::null_mut()) };
        Ok(())
    })
}

unsafe extern "C" fn rkey_unpack_19<D: Domain>(
    component: Component,
    packed: *const u8,
    _params: *const c_void,
    rkey: *mut Rkey,
    handle: *mut *mut c_void,
) -> Status {
    // SAFETY: the same arguments.
    unsafe { rkey_unpack_13::<D>(component, packed, rkey, handle) }
}

/// `ucp_rkey_ptr` gets here without the `RKEY_PTR` flags. With them, UCP would do large copies by
/// itself, alone and unguarded.
unsafe extern "C" fn rkey_ptr(
    _: Component,
    rkey: Rkey,
    _handle: *mut c_void,
    remote: u64,
    local: *mut *mut u8,
) -> Status {
    status(|| {
        let pointer = rkey.get()?.pointer(remote)?;
        // SAFETY: UCX passes a place for the answer.
        unsafe { *local = pointer };
        Ok(())
    })
}

unsafe extern "C" fn rkey_release(_: Component, rkey: Rkey, _handle: *mut c_void) -> Status {
    status(|| {
        rkey.get()?;
        // SAFETY: `rkey_unpack` boxed it, and UCX releases it once.
        drop(unsafe { Box::from_raw(rkey.0) });
        Ok(())
    })
}

unsafe extern "C" fn rkey_compare(
    _: Component,
    first: Rkey,
    second: Rkey,
    field_mask: &u64,
    order: Option<&mut c_int>,
) -> Status {
    status(|| {
        let order = order
            .filter(|_| *field_mask == 0)
            .ok_or(Status::INVALID_PARAM)?;
        let bytes = |rkey: &Rkey| {
            rkey.get()
                .map(|key| zerocopy::IntoBytes::as_bytes(&key.wire).to_vec())
        };
        *order = bytes(&first)?.cmp(&bytes(&second)?) as c_int;
        Ok(())
    })
}
