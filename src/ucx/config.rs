//! The settings as a table of UCX's, so that `ucx_info -c` lists them and `ucx.conf` sets them.
//!
//! UCX stores each as a string that our own parser has accepted.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::abi::libuct::Libuct;
use super::abi::release::Release;
use super::abi::{ConfigEntry, Fields, Function, Status};
use super::calls::{status, zero};
use crate::boundary::enter;
use crate::settings::{ALL, PREFIX, Setting, Settings};

type Value = *mut c_char;

/// The size of the struct that the table describes.
pub const SIZE: usize = ALL.len() * size_of::<Value>();

/// A `ucs_config_field_t`, whose parser is five functions and their argument.
fn field(
    release: &Release,
    texts: [&str; 3],
    offset: usize,
    parser: [Function; 5],
    argument: Function,
) -> Vec<usize> {
    let texts = texts.map(|text| CString::new(text).expect("no NUL").into_raw() as usize);
    let doc = release.parser_has_doc.then_some(zero as Function);
    let parser = parser
        .into_iter()
        .chain(doc)
        .chain([argument])
        .map(|pointer| pointer as usize);
    texts.into_iter().chain([offset]).chain(parser).collect()
}

/// The size of one, in words.
pub fn field_words(release: &Release) -> usize {
    10 + usize::from(release.parser_has_doc)
}

/// A table ends with a zeroed field.
fn table(fields: impl Iterator<Item = Vec<usize>>) -> *const c_void {
    fields
        .flatten()
        .chain([0; 11])
        .collect::<Vec<_>>()
        .leak()
        .as_ptr()
        .cast()
}

pub fn settings_table(release: &Release, settings: &'static [Setting]) -> *const c_void {
    let parser = [
        parse as Function,
        print as Function,
        clone as Function,
        free as Function,
        help as Function,
    ];
    table(settings.iter().enumerate().map(|(index, setting)| {
        let texts = [setting.name, setting.default, setting.meaning];
        field(
            release,
            texts,
            index * size_of::<Value>(),
            parser,
            ptr::from_ref(setting).cast(),
        )
    }))
}

/// The settings that every UCX interface has. Nested, they also answer to names without our prefix.
pub fn iface_table(libuct: &Libuct) -> *const c_void {
    let address = |symbol: &u8| ptr::from_ref(symbol).cast();
    let imports = &libuct.imports;
    let parser = [
        address(imports.ucs_config_sscanf_table),
        ptr::null(),
        address(imports.ucs_config_clone_table),
        address(imports.ucs_config_release_table),
        address(imports.ucs_config_help_table),
    ];
    table(std::iter::once(field(
        libuct.release,
        [""; 3],
        0,
        parser,
        address(imports.uct_iface_config_table),
    )))
}

/// UCP's `UCX_TLS`, from the environment or from UCX's files. The parser is public only for a
/// component's settings, so it is given a component that has nothing else, and is not registered.
pub fn transports(libuct: &Libuct) -> Option<String> {
    let (release, imports) = (libuct.release, &libuct.imports);
    let mut parser = [zero as Function; 5];
    parser[0] = ptr::from_ref(imports.ucs_config_sscanf_string).cast();
    parser[3] = ptr::from_ref(imports.ucs_config_release_string).cast();
    let only = field(release, ["TLS", "all", ""], 0, parser, ptr::null());
    let entry = ConfigEntry {
        name: c"xpshm".as_ptr(),
        prefix: c"".as_ptr(),
        table: table(std::iter::once(only)),
        size: size_of::<Value>(),
    };
    let component = Fields::leaked(release.component.cm_config);
    component.set(release.component.md_config, entry);
    // Out of reach, it would count as a leak, and LeakSanitizer would fail the program.
    static KEPT: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
    std::hint::black_box(&KEPT).store(component.pointer(0), Relaxed);
    let mut config = ptr::null_mut();
    // SAFETY: only `md_config` is used. Its one field is a string, which is copied before it is freed.
    unsafe {
        let read = imports.uct_md_config_read;
        (read(component.pointer(0), ptr::null(), ptr::null(), &mut config) == Status::OK).then(
            || {
                let list = CStr::from_ptr(*config.cast::<Value>())
                    .to_string_lossy()
                    .into_owned();
                (imports.uct_config_release)(config);
                list
            },
        )
    }
}

/// Has UCX read the environment and its files. It reports a wrong value itself.
///
/// # Safety
/// The component is registered, with a [`settings_table`] of all settings.
pub unsafe fn read(libuct: &Libuct, component: *const u8) -> Result<Settings, Status> {
    let mut config = ptr::null_mut();
    // SAFETY: the component is registered, and null asks for no prefix and no file.
    let status = unsafe {
        (libuct.imports.uct_md_config_read)(component, ptr::null(), ptr::null(), &mut config)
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
    unsafe { (libuct.imports.uct_config_release)(config) };
    settings.map_err(|_| Status::INVALID_PARAM)
}

unsafe extern "C" fn parse(text: *const c_char, value: *mut Value, setting: &Setting) -> c_int {
    enter(|| {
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
    enter(|| unsafe { libc::snprintf(buffer, capacity, c"%s".as_ptr(), *value) });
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
        enter(|| drop(unsafe { CString::from_raw(text) }));
    }
}

/// UCX's message for a wrong value leaves out the prefix, so this gives the whole name.
unsafe extern "C" fn help(buffer: *mut c_char, capacity: usize, setting: &Setting) {
    enter(|| {
        let text = CString::new(format!(
            "{PREFIX}{} accepts {}",
            setting.name, setting.accepts
        ))
        .expect("no NUL");
        // SAFETY: UCX passes a buffer of that capacity.
        unsafe { libc::snprintf(buffer, capacity, c"%s".as_ptr(), text.as_ptr()) };
    });
}
