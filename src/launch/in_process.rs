//! What is done inside a program: for one that links the plugin, and for a rank that knows more
//! than `xpshm run` did before the launcher.
#![allow(unsafe_code)]

use std::io::{Write, stderr};
use std::{env, panic};

use super::job::{self, Job, STEERED, text_of};
use super::plan::{Plan, QUIET};
use crate::rank;

/// Makes in this process's environment the choices that `xpshm run` would: Open MPI prefers UCX,
/// and UCX uses the plugin. Call it before `MPI_Init` or `ucp_config_read`.
///
/// # Safety
///
/// As for [`std::env::set_var`]: no other thread may be using the environment.
pub unsafe fn configure() {
    let plan = Plan::new(&Job::of(&[]));
    if text_of(STEERED).is_none() {
        plan.mistakes.iter().for_each(|mistake| say(mistake));
    }
    for (name, value) in plan.variables {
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

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn run() {
        // SAFETY: it acts only under `xpshm run`, which has us loaded before any thread starts.
        let _ = panic::catch_unwind(|| unsafe { look_again() });
    }
    run
};

/// Takes back our choices for Open MPI if this rank shows them to be wrong. A job script hides
/// mpirun's options from `xpshm run`, and a login node hides the network.
///
/// # Safety
///
/// As for [`configure`].
unsafe fn look_again() {
    if text_of(STEERED).is_none() || rank::number().is_none() {
        return;
    }
    let plan = Plan::new(&Job::of(&[]));
    if plan.variables.contains_key(STEERED) {
        return;
    }
    for name in job::steered().iter().map(String::as_str).chain([STEERED]) {
        // SAFETY: the caller's promise.
        unsafe { env::remove_var(name) };
    }
    // Where rank 0 alone keeps pml/ob1, Open MPI stops the job without naming the cause.
    let is_one_of_many = text_of("OMPI_COMM_WORLD_SIZE").is_some_and(|ranks| ranks != "1");
    let is_quiet = text_of(QUIET).is_some_and(|value| !value.is_empty());
    if let Some(why) = plan.left_out_of_ucx.or(plan.open_mpi_left_alone)
        && is_one_of_many
        && !is_quiet
    {
        say(&format!("rank 0 is not carried, because {why}"));
    }
}

fn say(message: &str) {
    if rank::speaks_for_job() {
        let _ = stderr().write_all(format!("xpshm: {message}\n").as_bytes());
    }
}

/// AddressSanitizer asks for this, and would otherwise refuse to start behind a preloaded library.
/// Unlike `ASAN_OPTIONS`, it survives a job script that sets its own.
#[cfg(not(fuzzing))]
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
