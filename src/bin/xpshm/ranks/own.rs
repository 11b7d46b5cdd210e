//! This executable, which also serves as the ranks' program.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// The command line that starts this executable in a role, short of its place.
pub fn command_line(role: &str, arguments: &[&Path]) -> Result<Vec<OsString>> {
    let mut line = vec![executable()?.into(), "rank".into(), role.into()];
    line.extend(arguments.iter().map(OsString::from));
    Ok(line)
}

pub fn executable() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find the xpshm executable")
}

/// A thousand workers need several thousand descriptors.
pub fn allow_many_descriptors() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
