//! What is done inside a program: for one that links the plugin, and for a launcher or rank that
//! knows more than `xpshm run` did.
#![allow(unsafe_code)]

use std::env;

use crate::boundary::{self, catch};

use super::forward::{self, OPEN_MPI_4_LIST};
use super::job::{self, CONFINED, Job, STEERED, text_of};
use super::open_mpi::FEW_POLLS;
use super::plan::{Plan, QUIET};
use super::ucx::EARLY_RENDEZVOUS;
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
    catch(|| unsafe { configure() }, || ());
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn run() {
        // SAFETY: it acts only under `xpshm run`, which has us loaded before any thread starts.
        catch(|| unsafe { look_again() }, || ());
    }
    run
};

/// Takes back our choices for Open MPI if this launcher or rank shows them to be wrong. A job script
/// hides mpirun's options from `xpshm run`, and a login node hides the network.
///
/// # Safety
///
/// As for [`configure`].
unsafe fn look_again() {
    let is_steered = text_of(STEERED).is_some();
    let has_our_list = text_of(OPEN_MPI_4_LIST).is_some_and(|list| list.contains("LD_PRELOAD"));
    let Some(job) = (is_steered || has_our_list)
        .then(Job::in_progress)
        .flatten()
    else {
        return;
    };
    if job.has_own_export_list() {
        // SAFETY: the caller's promise.
        unsafe { env::remove_var(OPEN_MPI_4_LIST) };
    }
    if !is_steered {
        return;
    }
    let plan = Plan::new(&job);
    if plan.variables.contains_key(STEERED) {
        if let Some(cause) = job.confined().filter(|_| text_of(CONFINED).is_none()) {
            // SAFETY: the caller's promise.
            unsafe { env::set_var(CONFINED, cause) };
        }
        if let Some(polls) = plan.variables.get(FEW_POLLS.0) {
            // SAFETY: the caller's promise.
            unsafe { env::set_var(FEW_POLLS.0, polls) };
        }
        let (early, _) = EARLY_RENDEZVOUS;
        if !plan.variables.contains_key(early) && job::steered().iter().any(|ours| ours == early) {
            // SAFETY: the caller's promise. It stays set, as the launcher may have been told to pass it on.
            unsafe { env::set_var(early, "n") };
        }
        return;
    }

    let names = [job::steered(), vec![STEERED.into()]].concat();
    // SAFETY: the caller's promise.
    unsafe {
        names.iter().for_each(|name| env::remove_var(name));
        if job.is_before_launcher() {
            let lists = forward::without(&job, &names);
            lists
                .iter()
                .for_each(|(name, list)| env::set_var(name, list));
        }
    }

    let is_quiet = text_of(QUIET).is_some_and(|value| !value.is_empty());
    let why = plan.left_out_of_ucx.or(plan.open_mpi_left_alone);
    let Some(why) = why.filter(|_| !is_quiet && !job.is_wrapped_again()) else {
        return;
    };
    if job.is_before_launcher() {
        say(&format!("this job will not be carried, because {why}"));
    } else if text_of("OMPI_COMM_WORLD_SIZE").is_some_and(|ranks| ranks != "1") {
        // Where rank 0 alone keeps pml/ob1, Open MPI stops the job without naming the cause.
        say(&format!("rank 0 is not carried, because {why}"));
    }
}

fn say(message: &str) {
    if rank::speaks_for_job() {
        boundary::say(&message);
    }
}

/// AddressSanitizer asks for this, and would otherwise refuse to start behind a preloaded library.
/// Unlike `ASAN_OPTIONS`, it survives a job script that sets its own.
#[cfg(not(fuzzing))]
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
