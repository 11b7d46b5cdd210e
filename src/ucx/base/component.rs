//! `uct_component_t` and `uct_tl_t`.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_uint, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::transport::Transport;
use super::{iface, md, rkey};
use crate::boundary::{catch, enter};
use crate::settings;
use crate::ucx::abi::flags::{
    UCS_SYS_DEVICE_ID_UNKNOWN, UCT_COMPONENT_FLAG_RKEY_PTR, UCT_DEVICE_TYPE_SHM,
};
use crate::ucx::abi::{ConfigEntry, Fields, Function, IFACE_CONFIG_SIZE, ListLink, Status};
use crate::ucx::calls::{unsupported, zero};
use crate::ucx::config;
use crate::ucx::plugin::{Component, Plugin};

const TL_SIZE: usize = 104;

/// `StandIn` is opened in place of an interface that cannot be set up.
pub fn register<T: Transport, StandIn: Transport>(plugin: &'static Plugin, transport_name: &str) {
    let (release, layout) = (plugin.libuct.release, plugin.libuct.release.component);
    let component = Fields::leaked(Component::PLUGIN_OFFSET + 8);
    component.set(Component::PLUGIN_OFFSET, plugin);
    component.set_text(0, T::NAME);
    let unpack = if release.rkey_unpack_has_params {
        rkey::unpack_19::<T> as Function
    } else {
        rkey::unpack_13::<T> as Function
    };
    component.set(
        16,
        [
            query_md_resources::<T> as Function,
            md::open::<T> as Function,
            unsupported as Function,
            unpack,
            rkey::pointer as Function,
            rkey::release::<T> as Function,
        ],
    );
    if let Some(offset) = layout.rkey_compare {
        component.set(offset, rkey::compare as Function);
    }
    if T::TAKES_RKEY_PTR_LANE {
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
        prefix: T::CONFIG_PREFIX.as_ptr(),
        table,
        size,
    };
    let table = config::settings_table(release, if T::HAS_MESSAGES { settings::ALL } else { &[] });
    component.set(layout.md_config, entry(c"xpshm", table, config::SIZE));
    component.set(layout.cm_config, entry(c"", ptr::null(), 0));
    if T::HAS_MESSAGES {
        plugin
            .settings_component
            .get_or_init(|| component.pointer(0) as usize);
    }

    let transport = Fields::leaked(TL_SIZE);
    transport.set_text(0, transport_name);
    transport.set(
        16,
        [
            query_devices as Function,
            iface::open::<T, StandIn> as Function,
        ],
    );
    transport.set(
        32,
        entry(
            c"xpshm interface",
            config::iface_table(&plugin.libuct),
            IFACE_CONFIG_SIZE,
        ),
    );
    // SAFETY: both are complete, laid out for this release, and never freed.
    unsafe {
        (plugin.libuct.imports.uct_component_register)(component.pointer(0));
        (plugin.libuct.imports.uct_tl_register)(component.pointer(0), transport.pointer(0));
    }
}

unsafe extern "C" fn query_md_resources<T: Transport>(
    component: Component,
    resources: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    let plugin = component.plugin();
    // SAFETY: UCX passes two places for the answer.
    unsafe {
        (*resources, *count) = (ptr::null_mut(), 0);
        match catch(|| plugin.survey(), || Ok(None)) {
            Ok(Some(node)) if T::is_offered(node) => (plugin
                .libuct
                .imports
                .uct_md_query_single_md_resource)(
                component.as_ptr(), resources, count
            ),
            outcome => outcome.err().unwrap_or(Status::OK),
        }
    }
}

unsafe extern "C" fn query_devices(
    md: *mut md::Md,
    devices: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    // UCX's own shared memory has this name. With another, UCP would split each message with cma.
    let name: *const c_char = c"memory".as_ptr();
    // SAFETY: UCX passes one of our domains, and two places for the answer.
    enter(|| unsafe {
        (*md).is_listed.store(true, Relaxed);
        let describe = (*md).plugin.libuct.imports.uct_single_device_resource;
        describe(
            md.cast(),
            name,
            UCT_DEVICE_TYPE_SHM,
            UCS_SYS_DEVICE_ID_UNKNOWN,
            devices,
            count,
        )
    })
}
