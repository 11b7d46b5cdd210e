//! Loads a libxpmem.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::Library as Handle;

use crate::error::Unusable;
use crate::variant::Variant;

/// A loaded libxpmem. It is never unloaded, because a destructor might close the device.
pub(crate) struct Library {
    handle: ManuallyDrop<Handle>,
    /// The file that the loader settled on.
    pub(crate) path: PathBuf,
}

impl Library {
    pub(crate) fn open(name: &Path) -> Result<Self, Unusable> {
        let bad = |reason| Unusable::BadLibrary {
            path: name.into(),
            reason,
        };
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | own_symbols_first();
        // SAFETY: a library of this name, or one that the user named, is trusted as if linked.
        let handle = unsafe { Handle::open(Some(name), flags) }.map_err(|error| {
            let message = error.to_string();
            bad(message
                .trim_start_matches(&format!("{}: ", name.display()))
                .into())
        })?;
        let mut library = Self {
            handle: ManuallyDrop::new(handle),
            path: name.into(),
        };
        let make = library
            .address_of("xpmem_make_2")
            .or_else(|| library.address_of("xpmem_make"))
            .ok_or_else(|| bad("it does not export xpmem_make".into()))?;
        library.path = file_of(make).unwrap_or(library.path);
        Ok(library)
    }

    pub(crate) fn variant(&self) -> Variant {
        match self.address_of("xpmem_init") {
            Some(_) => Variant::Hjelmn,
            None => Variant::Hpe,
        }
    }

    /// Whether this is the drop-in libxpmem, which is itself built on this crate.
    pub(crate) fn is_drop_in(&self) -> bool {
        self.address_of("xpmem_shim_drop_in").is_some()
    }

    pub(crate) fn address_of(&self, symbol: &str) -> Option<*mut c_void> {
        // SAFETY: any symbol has an address.
        unsafe { self.function(symbol) }.ok()
    }

    /// # Safety
    ///
    /// `F` is the type of a pointer to `symbol`.
    pub(crate) unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F, Unusable> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        match unsafe { self.handle.get::<F>(symbol.as_bytes()) } {
            Ok(function) => Ok(*function),
            Err(_) => Err(Unusable::BadLibrary {
                path: self.path.clone(),
                reason: format!("it does not export {symbol}"),
            }),
        }
    }
}

/// A libxpmem calls its own exported functions. With another in the process, such as the drop-in,
/// those calls would land there. Sanitizers refuse the flag, so it is used only then.
fn own_symbols_first() -> i32 {
    // SAFETY: the name is a C string.
    let other = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"xpmem_make".as_ptr()) };
    if other.is_null() {
        0
    } else {
        libc::RTLD_DEEPBIND
    }
}

fn file_of(symbol: *mut c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success dladdr fills `info`, whose file name lives as long as the library.
    let name = unsafe {
        (libc::dladdr(symbol, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    }?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
