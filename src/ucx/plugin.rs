//! The plugin as it stands in one libuct: registration, and the functions that it calls there.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

use super::copy::CopyDomain;
use super::decoy::DecoyDomain;
use super::library::Library;
use super::neighbours::Neighbours;
use super::queue::QueueDomain;
use super::release::{RELEASES, Release};
use super::sys::flags::UCS_LOG_LEVEL_ERROR;
use super::sys::{IfaceAttr, IfaceOps, IfaceParams, Status};
use super::{component, config};
use crate::runtime::Process;
use crate::settings::Settings;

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

pub struct Plugin {
    pub libuct: Library,
    pub release: &'static Release,
    pub imports: Imports,
    /// The address of the component whose table holds the settings.
    pub(super) settings_component: OnceLock<usize>,
    settings: OnceLock<Result<Settings, Status>>,
    neighbours: OnceLock<Neighbours>,
}

/// Offers the transport to a libuct, once. Returns whether it is there.
pub fn register(libuct: Library) -> bool {
    static SEEN: Mutex<Vec<(Library, bool)>> = Mutex::new(Vec::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, registered)) = seen.iter().find(|(library, _)| *library == libuct) {
        libuct.libucp();
        return registered;
    }
    let outcome = register_in(libuct);
    // Nobody who has turned the plugin off needs to hear this.
    if let Err(found) = &outcome
        && crate::rank::speaks_for_job()
        && Settings::read().map_or(true, |settings| settings.enable)
    {
        let (first, last) = (RELEASES[0].minor, RELEASES[RELEASES.len() - 1].minor);
        eprintln!("xpshm: staying out of {found}: it supports UCX 1.{first} to 1.{last}");
    }
    seen.push((libuct, outcome.is_ok()));
    outcome.is_ok()
}

fn register_in(libuct: Library) -> Result<(), String> {
    let release = libuct.release()?;
    // Another copy of the plugin may have come first.
    if libuct.component(release, b"xpshm_copy\0").is_none() {
        let plugin: &'static Plugin = Box::leak(Box::new(Plugin {
            libuct,
            release,
            imports: Imports::resolve(libuct)?,
            settings_component: OnceLock::new(),
            settings: OnceLock::new(),
            neighbours: OnceLock::new(),
        }));
        // A wrong name is reported with the other settings, when UCX reads them.
        let name =
            Settings::from_lookup(|setting| setting.in_env().filter(|_| setting.name == "NAME"))
                .unwrap_or_default()
                .name;
        component::register::<QueueDomain>(plugin, &name);
        component::register::<CopyDomain<false>>(plugin, &name);
        component::register::<CopyDomain<true>>(plugin, &name);
        component::register::<DecoyDomain>(plugin, &name);
    }
    Ok(())
}

impl Plugin {
    /// The process's state, or nothing if the transport is off or cannot be set up. The job then
    /// runs on UCX's own transports. What the user asked for and cannot have is an error.
    pub fn start(&self) -> Result<Option<&'static Process>, Status> {
        let settings = self
            .settings
            .get_or_init(|| config::read(self))
            .as_ref()
            .map_err(|&status| status)?;
        if !settings.enable {
            return Ok(None);
        }
        crate::log::start(settings.log);
        let process = match Process::start(settings) {
            Ok(process) => process,
            Err(error) => {
                tracing::warn!(%error, "cannot set up the transport");
                return Ok(None);
            }
        };
        if let Some(failure) = process.forced_variant_failure() {
            self.report(&failure);
            return Err(Status::NO_DEVICE);
        }
        process
            .ucx_release
            .get_or_init(|| format!("1.{}", self.release.minor));
        Ok(Some(process))
    }

    /// Not before UCX has loaded its modules, as it has when it asks for our memory domains.
    pub fn neighbours(&self) -> Neighbours {
        *self.neighbours.get_or_init(|| {
            let transports = config::transports(self);
            Neighbours::find(
                self.libuct,
                self.release,
                transports.as_deref().unwrap_or("all"),
            )
        })
    }

    /// Explains an error in UCX's log, where the user looks for it.
    pub fn report(&self, message: &dyn std::fmt::Display) {
        self.log(UCS_LOG_LEVEL_ERROR, message);
    }

    pub fn log(&self, level: c_uint, message: &dyn std::fmt::Display) {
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
