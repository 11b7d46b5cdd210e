//! A libuct of a supported release, and the functions that we call there.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::flags::{UCS_LOG_LEVEL_ERROR, UCS_LOG_LEVEL_TRACE_DATA};
use super::library::Library;
use super::release::Release;
use super::{IfaceAttr, IfaceOps, IfaceParams, Status};

type Pointer = *mut c_void;

macro_rules! imports {
    ($($name:ident: $type:ty,)*) => {
        /// What every supported release exports.
        pub struct Imports {
            $(pub $name: $type,)*
        }

        impl Imports {
            fn resolve(libuct: Library) -> Result<Self, String> {
                Ok(Self { $($name: {
                    let name = CString::new(stringify!($name)).expect("an identifier");
                    let address = libuct.binding(&name).ok_or(concat!("a UCX without ", stringify!($name)))?;
                    // SAFETY: the symbol has this type in every supported release.
                    unsafe { std::mem::transmute_copy::<Pointer, $type>(&address) }
                },)* })
            }
        }
    };
}

imports! {
    uct_component_register: unsafe extern "C" fn(*mut u8),
    uct_tl_register: unsafe extern "C" fn(*mut u8, *mut u8),
    uct_md_config_read: unsafe extern "C" fn(*const u8, *const c_char, *const c_char, *mut Pointer) -> Status,
    uct_config_release: unsafe extern "C" fn(Pointer),
    uct_md_query_single_md_resource: unsafe extern "C" fn(*const u8, *mut Pointer, *mut c_uint) -> Status,
    uct_single_device_resource: unsafe extern "C" fn(Pointer, *const c_char, c_uint, u8, *mut Pointer, *mut c_uint) -> Status,
    uct_base_iface_t_init: unsafe extern "C" fn(
        Pointer, *const u8, *mut c_int, *const IfaceOps, *const c_void, Pointer, Pointer,
        *const IfaceParams, *const c_void, Pointer, *const c_char,
    ) -> Status,
    uct_base_iface_query: unsafe extern "C" fn(Pointer, *mut IfaceAttr),
    uct_base_iface_progress_enable: unsafe extern "C" fn(Pointer, c_uint),
    uct_base_iface_progress_disable: unsafe extern "C" fn(Pointer, c_uint),
    uct_iface_handle_ep_err: unsafe extern "C" fn(Pointer, Pointer, Status) -> Status,
    ucs_class_call_cleanup_chain: unsafe extern "C" fn(*const u8, Pointer, c_int),
    ucs_log_dispatch: unsafe extern "C" fn(*const c_char, c_uint, *const c_char, c_uint, *const u8, *const c_char, ...),
    uct_base_iface_t_class: &'static u8,
    uct_iface_config_table: &'static u8,
    ucs_config_sscanf_string: &'static u8,
    ucs_config_release_string: &'static u8,
    ucs_config_sscanf_table: &'static u8,
    ucs_config_clone_table: &'static u8,
    ucs_config_release_table: &'static u8,
    ucs_config_help_table: &'static u8,
    // It starts with the default log component, and that with its level.
    ucs_global_opts: &'static AtomicU32,
}

pub struct Libuct {
    pub library: Library,
    pub release: &'static Release,
    pub imports: Imports,
}

impl Libuct {
    /// The error describes a library that is not supported.
    pub fn resolve(library: Library) -> Result<Self, String> {
        Ok(Self {
            library,
            release: library.release()?,
            imports: Imports::resolve(library)?,
        })
    }

    /// Whether each operation is logged.
    pub fn traces(&self) -> bool {
        self.imports.ucs_global_opts.load(Relaxed) >= UCS_LOG_LEVEL_TRACE_DATA
    }

    /// Explains an error in UCX's log, where the user looks for it.
    pub fn report(&self, message: &dyn Display) {
        self.log(UCS_LOG_LEVEL_ERROR, message);
    }

    pub fn log(&self, level: c_uint, message: &dyn Display) {
        let text = CString::new(message.to_string().replace('\0', "")).unwrap_or_default();
        let component = std::ptr::from_ref(self.imports.ucs_global_opts).cast();
        if self.imports.ucs_global_opts.load(Relaxed) >= level {
            let (name, format) = (c"xpshm".as_ptr(), c"xpshm: %s".as_ptr());
            // SAFETY: the format takes one string.
            unsafe {
                (self.imports.ucs_log_dispatch)(
                    name,
                    0,
                    name,
                    level,
                    component,
                    format,
                    text.as_ptr(),
                )
            };
        }
    }
}
