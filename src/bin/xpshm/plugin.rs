//! Finds the plugin that belongs to this command.

use std::path::PathBuf;

use anyhow::{Context, Result};

const FILE_NAME: &str = "libuct_xpshm.so";

/// An absolute path to the plugin, fit for `LD_PRELOAD`.
pub fn locate() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find this command's own path")?;
    ["deps", ".", "../lib"]
        .iter()
        .find_map(|folder| {
            command
                .with_file_name(folder)
                .join(FILE_NAME)
                .canonicalize()
                .ok()
        })
        .with_context(|| format!("no {FILE_NAME} beside {}", command.display()))
}
