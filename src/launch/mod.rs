//! The environment in which a job uses the plugin.
//!
//! Every step keeps what the user has set, and changes nothing the second time round.

pub mod fabric;
pub mod forward;
mod linked;
pub mod open_mpi;
pub mod ucx;

pub use linked::configure;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Environment variables, by name.
pub type Variables = BTreeMap<String, OsString>;

/// What to add to this process's environment, so that a job loads `plugin` and uses it on every
/// node.
pub fn variables(plugin: &Path) -> Variables {
    let mut variables = choices();
    let preload = env::var_os("LD_PRELOAD").unwrap_or_default();
    variables.insert("LD_PRELOAD".into(), with_plugin(preload, plugin));
    variables.extend(forward::variables(&variables));
    variables
}

/// What makes MPI choose UCX, and UCX choose a plugin that is already loaded.
fn choices() -> Variables {
    let config = ucx::Config::read();
    if !config.settings().0.enable {
        return Variables::new();
    }
    let mut variables = config.variables();
    variables.extend(open_mpi::variables());
    variables
}

/// The plugin goes last, because sanitizers insist on being first.
fn with_plugin(mut preload: OsString, plugin: &Path) -> OsString {
    let already_there = preload
        .as_bytes()
        .split(|byte| b" :".contains(byte))
        .filter_map(|entry| Path::new(OsStr::from_bytes(entry)).file_name())
        .any(|name| name.as_bytes().starts_with(b"libuct_xpshm.so"));
    if !already_there {
        if !preload.is_empty() {
            preload.push(":");
        }
        preload.push(plugin);
    }
    preload
}

/// A variable's value, with any bytes that are not UTF-8 replaced.
fn text_of(variable: &str) -> Option<String> {
    env::var_os(variable).map(|value| value.to_string_lossy().into_owned())
}

/// A settings file's text. One that cannot be read sets nothing, as in UCX and Open MPI.
fn text_in(file: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned()
}
