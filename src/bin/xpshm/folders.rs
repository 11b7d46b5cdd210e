//! Where the command keeps files of its own.

use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// The folders to try for one `kind` of file. The first is in the user's cache, since clusters
/// share home folders between nodes.
pub fn candidates(kind: &str) -> impl Iterator<Item = PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|cache| cache.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let shared = cache.map(|cache| cache.join("xpshm").join(kind));
    shared.into_iter().chain(temporary())
}

/// Whether `path` is in one of our folders that other nodes are unlikely to share.
pub fn is_node_local(path: &Path) -> bool {
    temporary().any(|folder| path.starts_with(folder))
}

fn temporary() -> impl Iterator<Item = PathBuf> {
    [env::temp_dir(), "/tmp".into(), "/var/tmp".into()]
        .into_iter()
        .map(|parent| parent.join(format!("xpshm-{}", geteuid())))
}

/// Whoever can write to the folder can run code in the user's jobs.
pub fn make_private(folder: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.context("cannot create it")?;
    let found = fs::symlink_metadata(folder)?;
    ensure!(
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0,
        "it is not a folder that only you can write to"
    );
    Ok(())
}
