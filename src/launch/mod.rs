//! The environment in which a job uses the plugin.
//!
//! Every step keeps what the user has set, and changes nothing the second time round.

mod forward;
mod in_process;
mod job;
mod left_out;
mod mca;
mod node;
mod open_mpi;
mod plan;
pub mod ucx;

pub use in_process::configure;
pub use job::{Job, daemon, real_program};
pub use left_out::LeftOut;
pub use plan::{Plan, QUIET, Variables};

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// What to add to this process's environment, so that a job loads `plugin` and uses it on every
/// node, with further `settings`.
pub fn variables(job: &Job, plugin: &Path, settings: Variables) -> Variables {
    let mut variables = Plan::new(job).variables;
    variables.extend(settings);
    let preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    variables.insert("LD_PRELOAD".into(), with_plugin(preload, plugin));
    let options = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    variables.insert("ASAN_OPTIONS".into(), with_any_link_order(options));
    variables.extend(forward::variables(job, &variables));
    variables
}

/// The plugin goes last, because sanitizers insist on being first.
fn with_plugin(mut preload: OsString, plugin: &Path) -> OsString {
    if !has_plugin(&preload) {
        if !preload.is_empty() {
            preload.push(":");
        }
        preload.push(plugin);
    }
    preload
}

/// Whether a value of `LD_PRELOAD` loads the plugin.
pub fn has_plugin(preload: &OsStr) -> bool {
    preload
        .as_bytes()
        .split(|byte| b" :".contains(byte))
        .filter_map(|entry| Path::new(OsStr::from_bytes(entry)).file_name())
        .any(|name| name.as_bytes().starts_with(b"libuct_xpshm.so"))
}

/// For a program whose own `__asan_default_options` hides the plugin's. Later options win, so the
/// user's go last.
fn with_any_link_order(options: OsString) -> OsString {
    const ANY_ORDER: &str = "verify_asan_link_order=0";
    match options.as_bytes() {
        [] => ANY_ORDER.into(),
        given if given.starts_with(ANY_ORDER.as_bytes()) => options,
        _ => [ANY_ORDER.into(), options].join(OsStr::new(":")),
    }
}
