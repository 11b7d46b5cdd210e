//! The environment variables that steer detection.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use xpmem_shim::backend::is_drop_in;
use xpmem_shim::{Choice, Options};

/// Reads `XPMEM_SHIM_VARIANT` and `XPMEM_SHIM_LIBRARY`. The error names a wrong one.
pub fn options() -> Result<Options, String> {
    let choice = match variable("XPMEM_SHIM_VARIANT") {
        Some(value) => value.to_string_lossy().parse().map_err(|accepted| {
            format!("XPMEM_SHIM_VARIANT is {value:?}, but it takes {accepted}")
        })?,
        None => Choice::Auto,
    };
    // The plugin's setting says where the node's library is, which holds here too.
    let library = ["XPMEM_SHIM_LIBRARY", "UCX_XPSHM_LIBRARY"]
        .into_iter()
        .filter_map(variable)
        .map(PathBuf::from)
        .find(|library| !is_drop_in(library));
    Ok(Options { choice, library })
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
