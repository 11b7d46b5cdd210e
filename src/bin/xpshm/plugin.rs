//! Finds the plugin that belongs to this command, or unpacks the copy that the command carries.

use std::env;
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use tempfile::NamedTempFile;

pub const FILE_NAME: &str = "libuct_xpshm.so";

/// The plugin itself: `cargo install` installs nothing but the executable.
pub static IMAGE: &[u8] = xpshm_embed::shared_library!(uct_xpshm);

/// An absolute path to the plugin, fit for `LD_PRELOAD`.
pub fn locate() -> Result<PathBuf> {
    if let Some(plugin) = installed() {
        return Ok(plugin);
    }
    let mut failures = String::new();
    for folder in cache_folder().into_iter().chain(temporary_folders()) {
        match unpack(&folder) {
            Ok(plugin) => return Ok(plugin),
            Err(error) => failures += &format!("\n  {}: {error:#}", folder.display()),
        }
    }
    bail!(
        "cannot unpack the plugin; set XDG_CACHE_HOME to a folder of yours, \
         or use `xpshm install`{failures}"
    )
}

/// Whether `plugin` was unpacked to a folder that other nodes are unlikely to share.
pub fn is_node_local(plugin: &Path) -> bool {
    temporary_folders().any(|folder| plugin.starts_with(folder))
}

fn installed() -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    // In a build folder, `deps` is up to date even when only `cargo run` or `cargo test` ran.
    ["deps", ".", "../lib"]
        .into_iter()
        .map(|folder| command.with_file_name(folder).join(FILE_NAME))
        .filter_map(|plugin| plugin.canonicalize().ok())
        .find(|plugin| can_preload(plugin))
}

/// The loader splits `LD_PRELOAD` at spaces and colons, expands `$`, and has no escapes.
fn can_preload(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    path.is_absolute() && !bytes.iter().any(|byte| b" :$".contains(byte))
}

/// Clusters share home folders between nodes.
fn cache_folder() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|cache| cache.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(cache.join("xpshm/plugins"))
}

fn temporary_folders() -> impl Iterator<Item = PathBuf> {
    [env::temp_dir(), "/tmp".into(), "/var/tmp".into()]
        .into_iter()
        .map(|parent| parent.join(format!("xpshm-{}", geteuid())))
}

/// Safe when every rank of a job does it at once.
fn unpack(folder: &Path) -> Result<PathBuf> {
    ensure!(can_preload(folder), "LD_PRELOAD cannot hold this path");
    make_private_folder(folder)?;
    let noexec = statvfs(folder)?.flags().contains(FsFlags::ST_NOEXEC);
    ensure!(!noexec, "it is mounted noexec");

    let mut digest = DefaultHasher::new();
    digest.write(IMAGE);
    let folder = folder.join(format!("{:016x}", digest.finish()));
    let plugin = folder.join(FILE_NAME);
    let is_whole = || fs::read(&plugin).is_ok_and(|found| found == IMAGE);
    if is_whole() {
        return Ok(plugin);
    }

    make_private_folder(&folder)?;
    let mut draft = NamedTempFile::new_in(&folder)?;
    draft.write_all(IMAGE)?;
    draft.as_file().sync_all()?;
    // On NFS, replacing a file breaks the ranks of other nodes that have already mapped it.
    if let Err(refused) = draft.persist_noclobber(&plugin)
        && !(refused.error.kind() == ErrorKind::AlreadyExists && is_whole())
    {
        refused.file.persist(&plugin)?;
    }
    Ok(plugin)
}

/// Whoever can write to the folder can run code in the user's jobs.
fn make_private_folder(folder: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.context("cannot create it")?;
    let found = fs::symlink_metadata(folder)?;
    ensure!(
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0,
        "it is not a folder that only you can write to"
    );
    Ok(())
}
