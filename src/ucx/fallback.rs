//! Keeps UCX's own shared memory small while it serves only peers that lack the plugin.
//!
//! `sysv` and `posix` each fill a pool of receive buffers when they are opened. They need one for each
//! place in the FIFO, and take 512. The FIFO itself must stay as it is: senders assume their own size.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::abi::libuct::Libuct;
use super::abi::{Status, library};
use super::config::field_words;

const SPARE_BUFFERS: usize = 8;

/// Leaves `posix` out of an MPI's context, which is the first. `sysv` reaches the same peers. Any other
/// program may name it in ways that we cannot see.
pub fn leave_out_posix(libuct: &Libuct) {
    const QUERY_DEVICES_OFFSET: usize = 16;
    /// The transport's function for listing its devices, and its true value.
    static HIDDEN: OnceLock<(&AtomicPtr<c_void>, usize)> = OnceLock::new();
    extern "C" fn no_devices_this_once() -> Status {
        if let Some(&(function, original)) = HIDDEN.get() {
            function.store(original as *mut c_void, Relaxed);
        }
        Status::NO_DEVICE
    }

    let transport = libuct.library.binding(c"uct_posix_tl");
    if let Some(transport) = transport.filter(|_| HIDDEN.get().is_none() && library::has_mpi()) {
        // SAFETY: every release's `uct_tl_t` has the function there, and libuct is never unloaded.
        let function =
            unsafe { AtomicPtr::from_ptr(transport.byte_add(QUERY_DEVICES_OFFSET).cast()) };
        if (HIDDEN.set((function, function.load(Relaxed) as usize))).is_ok() {
            function.store(no_devices_this_once as *mut c_void, Relaxed);
        }
    }
}

/// Changes a default, so a value that the user has set still holds.
pub fn shrink_pools(libuct: &Libuct) {
    let Some(table) = libuct.library.symbol(c"uct_mm_iface_config_table") else {
        return;
    };
    // SAFETY: it is a writable table of `ucs_config_field_t`, each of which starts with a name and a
    // default, and the last has no name. A reader in another thread gets one valid string or the other.
    unsafe {
        let fields = (0..)
            .map(|index| (table.cast::<*const c_char>()).add(index * field_words(libuct.release)));
        let default_of = |name| {
            let mut named = fields.clone().take_while(|field| !field.read().is_null());
            let field = named
                .find(|field| CStr::from_ptr(field.read()) == name)?
                .add(1);
            let value: usize = CStr::from_ptr(field.read()).to_str().ok()?.parse().ok()?;
            Some((field, value))
        };
        if let (Some((_, places)), Some((field, buffers))) =
            (default_of(c"FIFO_SIZE"), default_of(c"RX_BUFS_GROW"))
            && places + SPARE_BUFFERS < buffers
        {
            let fewer = CString::new((places + SPARE_BUFFERS).to_string()).expect("no NUL");
            field.write_volatile(fewer.into_raw());
        }
    }
}
