//! Preloads the shared heap's allocator, for a job that asks for it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;

use crate::launch::{Job, Variables, ucx::Config};
use crate::plugin;

pub const FILE_NAME: &str = "libxpshm_heap.so";
pub static IMAGE: &[u8] = xpshm_embed::shared_library!(xpshm_heap);

/// The variable that turns it on.
pub fn setting() -> (String, OsString) {
    ("UCX_XPSHM_HEAP".into(), "y".into())
}

/// An absolute path to the allocator, fit for `LD_PRELOAD`.
pub fn locate() -> Result<PathBuf> {
    plugin::locate_library(FILE_NAME, IMAGE)
}

/// Adds it to the `LD_PRELOAD` in `variables` if the job's settings turn it on.
pub fn preload_if_on(job: &Job, variables: &mut Variables) -> Result<()> {
    let settings = Config::read(job).settings;
    if settings.enable && settings.heap {
        let preload = variables.entry("LD_PRELOAD".into()).or_default();
        *preload = first_in(preload)?;
    }
    Ok(())
}

/// A value of `LD_PRELOAD` that has the allocator once, ahead of any other allocator.
pub fn first_in(preload: &OsStr) -> Result<OsString> {
    let library = locate()?;
    let others = (preload.as_bytes().split(|byte| b" :".contains(byte)))
        .filter(|entry| !entry.is_empty() && !entry.ends_with(FILE_NAME.as_bytes()))
        .map(OsStr::from_bytes);
    let entries: Vec<_> = [library.as_os_str()].into_iter().chain(others).collect();
    Ok(entries.join(OsStr::new(":")))
}
