//! Finds the libraries that belong to this command, or unpacks the copies that it carries.

use std::env;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use tempfile::NamedTempFile;

use crate::folders;

pub const FILE_NAME: &str = "libuct_xpshm.so";

/// The plugin itself: `cargo install` installs nothing but the executable.
pub static IMAGE: &[u8] = xpshm_embed::shared_library!(uct_xpshm);

/// An absolute path to the plugin, fit for `LD_PRELOAD`.
pub fn locate() -> Result<PathBuf> {
    locate_library(FILE_NAME, IMAGE)
}

/// The same for any library that the command carries as `image`.
pub fn locate_library(name: &str, image: &[u8]) -> Result<PathBuf> {
    if let Some(plugin) = installed(name) {
        return Ok(plugin);
    }
    let mut failures = String::new();
    for folder in folders::candidates("plugins") {
        match unpack(&folder, name, image) {
            Ok(plugin) => return Ok(plugin),
            Err(error) => failures += &format!("\n  {}: {error:#}", folder.display()),
        }
    }
    bail!(
        "cannot unpack the plugin; set XDG_CACHE_HOME to a folder of yours, \
         or use `xpshm install`{failures}"
    )
}

fn installed(name: &str) -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    // In a build folder, `deps` is up to date even when only `cargo run` or `cargo test` ran.
    ["deps", ".", "../lib"]
        .into_iter()
        .map(|folder| command.with_file_name(folder).join(name))
        .filter_map(|plugin| plugin.canonicalize().ok())
        .find(|plugin| can_preload(plugin))
}

/// The loader splits `LD_PRELOAD` at spaces and colons, expands `$`, and has no escapes.
fn can_preload(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    path.is_absolute() && !bytes.iter().any(|byte| b" :$".contains(byte))
}

/// Safe when every rank of a job does it at once.
fn unpack(folder: &Path, name: &str, image: &[u8]) -> Result<PathBuf> {
    ensure!(can_preload(folder), "LD_PRELOAD cannot hold this path");
    folders::make_private(folder)?;
    let noexec = statvfs(folder)?.flags().contains(FsFlags::ST_NOEXEC);
    ensure!(!noexec, "it is mounted noexec");

    let mut digest = DefaultHasher::new();
    digest.write(image);
    let folder = folder.join(format!("{:016x}", digest.finish()));
    let plugin = folder.join(name);
    let is_whole = || fs::read(&plugin).is_ok_and(|found| found == image);
    if is_whole() {
        return Ok(plugin);
    }

    folders::make_private(&folder)?;
    let mut draft = NamedTempFile::new_in(&folder)?;
    draft.write_all(image)?;
    draft.as_file().sync_all()?;
    // On NFS, replacing a file breaks the ranks of other nodes that have already mapped it.
    if let Err(refused) = draft.persist_noclobber(&plugin)
        && !(refused.error.kind() == ErrorKind::AlreadyExists && is_whole())
    {
        refused.file.persist(&plugin)?;
    }
    Ok(plugin)
}
