//! Redirects the calls that one loaded library makes to a function of another.
//!
//! Exporting the name would instead catch every library's calls, in every process.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::Release};

use plt_rs::{DynamicLibrary, LoadedLibrary};

use super::host::page_size;

/// Makes the library that is loaded at `base` call `to` in place of `name`, and tells whether it does.
///
/// # Safety
/// The library stays loaded, and `to` keeps the contract of the function `name`.
pub unsafe fn redirect(base: usize, name: &str, to: *mut c_void) -> bool {
    let mut loaded = plt_rs::collect_modules().into_iter();
    let library = loaded.find(|library| library.addr() == base);
    let Some(library) = library.and_then(|it| DynamicLibrary::initialize(it).ok()) else {
        return false;
    };
    let Some(import) = library.try_find_function(name) else {
        return false;
    };
    let slot = base + import.r_offset as usize;
    let page = slot / page_size() * page_size();
    let is_sealed = is_sealed(library.library(), page);
    // SAFETY: the slot is an aligned word of the library's data, and a caller in another thread gets
    // one function or the other. A sealed page holds only what the linker has filled in.
    unsafe {
        let allow = |rights| libc::mprotect(page as *mut c_void, page_size(), rights) == 0;
        if is_sealed && !allow(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        AtomicPtr::from_ptr(slot as *mut *mut c_void).store(to, Release);
        if is_sealed {
            allow(libc::PROT_READ);
        }
    }
    true
}

/// Whether the linker has made a page read-only. It leaves out a last page that is only partly such data.
fn is_sealed(library: &LoadedLibrary, page: usize) -> bool {
    library.program_headers().any(|header| {
        let start = library.addr() + header.virtual_addr();
        let ends_within = start + 1..=start + header.memory_size();
        header.header_type() == libc::PT_GNU_RELRO && ends_within.contains(&(page + page_size()))
    })
}
