//! For programs that link the plugin, and so have no `xpshm run` in front of them.
#![allow(unsafe_code)]

use std::{env, panic};

/// Makes in this process's environment the choices that `xpshm run` would: Open MPI uses UCX, and
/// UCX uses the plugin. Call it before `MPI_Init` or `ucp_config_read`.
///
/// # Safety
///
/// As for [`std::env::set_var`]: no other thread may be using the environment.
pub unsafe fn configure() {
    for (name, value) in super::choices() {
        // SAFETY: the caller's promise.
        unsafe { env::set_var(name, value) };
    }
}

/// [`configure`], for the constructor in `link.o`.
#[unsafe(no_mangle)]
unsafe extern "C" fn xpshm_configure() {
    // SAFETY: constructors run before the program has started any thread. Without these settings
    // the job still runs, so a panic is dropped.
    let _ = panic::catch_unwind(|| unsafe { configure() });
}
