//! The settings as a table of UCX's, so that `ucx_info -c` lists them and `ucx.conf` sets them.
//!
//! UCX stores each as a string that our own parser has accepted.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use super::boundary::{shield, status};
use super::plugin::Plugin;
use super::release::Release;
use super::sys::Status;
use crate::settings::{ALL, PREFIX, Setting, Settings};

type Value = *mut c_char;

/// The size of the struct that the table describes.
pub const SIZE: usize = ALL.len() * size_of::<Value>();

/// An array of `ucs_config_field_t`, which ends with a zeroed one.
pub fn table(release: &Release, settings: &'static [Setting]) -> *const c_void {
    let text = |text: &str| CString::new(text).expect("no NUL").into_raw() as usize;
    let mut words = Vec::new();
    for (index, setting) in settings.iter().enumerate() {
        words.extend([
            text(setting.name),
            text(setting.default),
            text(setting.meaning),
            index * size_of::<Value>(),
        ]);
        words.extend(
            [
                parse as *const (),
                print as *const (),
                clone as *const (),
                free as *const (),
                help as *const (),
            ]
            .map(|function| function as usize),
        );
        words.extend(
            release
                .parser_has_doc
                .then_some(super::boundary::zero as *const () as usize),
        );
        words.push(ptr::from_ref(setting) as usize);
    }
    words.extend([0; 11]);
    words.leak().as_ptr().cast()
}

/// Has UCX read the environment and its files. It reports a wrong value itself.
pub fn read(plugin: &Plugin) -> Result<Settings, Status> {
    let component = *plugin.settings_component.get().ok_or(Status::NO_DEVICE)? as *const u8;
    let mut config = ptr::null_mut();
    // SAFETY: the component is registered, and null asks for no prefix and no file.
    let status = unsafe {
        (plugin.imports.uct_md_config_read)(component, ptr::null(), ptr::null(), &mut config)
    };
    if status != Status::OK {
        return Err(status);
    }
    let settings = Settings::from_lookup(|wanted| {
        let index = ALL.iter().position(|setting| setting.name == wanted.name)?;
        // SAFETY: `parse` has stored a string in each field.
        Some(
            unsafe { CStr::from_ptr(*config.cast::<Value>().add(index)) }
                .to_string_lossy()
                .into_owned(),
        )
    });
    // SAFETY: it came from `uct_md_config_read`, and is not used again.
    unsafe { (plugin.imports.uct_config_release)(config) };
    settings.map_err(|_| Status::INVALID_PARAM)
}

unsafe extern "C" fn parse(text: *const c_char, value: *mut Value, setting: &Setting) -> c_int {
    shield(0, || {
        // SAFETY: UCX passes a string.
        let text = unsafe { CStr::from_ptr(text) };
        let valid = setting
            .apply(&mut Settings::default(), &text.to_string_lossy())
            .is_ok();
        // SAFETY: UCX passes this setting's field. It may release the field even after a failure.
        unsafe {
            *value = if valid {
                CString::from(text).into_raw()
            } else {
                ptr::null_mut()
            }
        };
        valid.into()
    })
}

unsafe extern "C" fn print(
    buffer: *mut c_char,
    capacity: usize,
    value: &Value,
    _: &Setting,
) -> c_int {
    // SAFETY: UCX passes a buffer of that capacity, and a field that `parse` has filled.
    unsafe { libc::snprintf(buffer, capacity, c"%s".as_ptr(), *value) };
    1
}

unsafe extern "C" fn clone(source: &Value, target: *mut Value, _: &Setting) -> Status {
    status(|| {
        // SAFETY: UCX passes a field that `parse` has filled, and one to fill.
        unsafe { *target = CString::from(CStr::from_ptr(*source)).into_raw() };
        Ok(())
    })
}

unsafe extern "C" fn free(value: &mut Value, _: &Setting) {
    let text = std::mem::replace(value, ptr::null_mut());
    if !text.is_null() {
        // SAFETY: `parse` or `clone` made it, and the field no longer has it.
        drop(unsafe { CString::from_raw(text) });
    }
}

/// UCX's message for a wrong value leaves out the prefix, so this gives the whole name.
unsafe extern "C" fn help(buffer: *mut c_char, capacity: usize, setting: &Setting) {
    shield((), || {
        let text = CString::new(format!(
            "{PREFIX}{} accepts {}",
            setting.name, setting.accepts
        ))
        .expect("no NUL");
        // SAFETY: UCX passes a buffer of that capacity.
        unsafe { libc::snprintf(buffer, capacity, c"%s".as_ptr(), text.as_ptr()) };
    });
}
