//! The environment that sets one job apart from its rivals.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::heap;

/// Lists that `xpshm run` or the modulefile may have added the plugin to, with their separators.
const LISTS: [(&str, &[char]); 2] = [("LD_PRELOAD", &[':', ' ']), ("UCX_ALLOC_PRIO", &[','])];

/// Open MPI declines UCX on a node with no network adapter, unless it is told otherwise.
pub const OPEN_MPI_OVER_UCX: [&str; 3] = [
    "OMPI_MCA_pml=ucx",
    "OMPI_MCA_pml_ucx_tls=any",
    "OMPI_MCA_pml_ucx_devices=any",
];
/// At start-up UCX 1.22 spins for 50 ms on each of eight functions that it patches. Earlier releases
/// take 5 ms, and would warn of the setting.
const QUICK_START: [&str; 2] = [
    "UCX_MEM_BISTRO_GRACE_DURATION=5ms",
    "UCX_WARN_UNUSED_ENV_VARS=n",
];

/// The default is stock UCX, with its own choice of transports.
#[derive(Clone, Default)]
pub struct Settings {
    pub with_plugin: bool,
    /// `NAME=VALUE` for each rank. A later one wins.
    assignments: Vec<String>,
}

impl Settings {
    /// What `xpshm run` gives.
    pub fn plugin() -> Self {
        Self {
            with_plugin: true,
            ..Self::default()
        }
    }

    pub fn and(mut self, more: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.assignments.extend(more.into_iter().map(Into::into));
        self
    }

    /// A command that lacks only the rank's program: `launcher`, these settings, and `xpshm run`.
    pub fn command(&self, launcher: &[OsString], directory: &Path) -> Result<Command> {
        let mut line = launcher.to_vec();
        line.push("env".into());
        line.extend(QUICK_START.map(OsString::from));
        line.extend(self.assignments.iter().map(OsString::from));
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]);
        forget_plugin(command.env_remove("UCX_TLS"));
        if self.with_plugin {
            let mut report = OsString::from("UCX_XPSHM_REPORT=");
            report.push(directory.join("reports"));
            command.arg(report);
            command.arg(super::executable()?).args(["run", "--"]);
        }
        Ok(command)
    }
}

/// Undoes an enclosing `xpshm run` or `module load`.
pub fn forget_plugin(command: &mut Command) {
    command.env_remove("UCX_PLUGIN_PATH");
    for (name, separators) in LISTS {
        let Ok(list) = env::var(name) else { continue };
        let is_ours = |entry: &str| {
            entry == "md:xpshm"
                || entry.contains("libuct_xpshm.so")
                || entry.contains(heap::FILE_NAME)
        };
        let kept: Vec<_> = list.split(separators).filter(|e| !is_ours(e)).collect();
        match kept.is_empty() {
            true => command.env_remove(name),
            false => command.env(name, kept.join(&separators[0].to_string())),
        };
    }
}

/// Without the plugin, UCX would warn of them.
pub fn forget_plugin_settings(command: &mut Command) {
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"UCX_XPSHM_") {
            command.env_remove(name);
        }
    }
}

/// For clap.
pub fn parse_assignment(text: &str) -> Result<String, String> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    match text.split_once('=') {
        Some((name, _)) if is_name(name) => Ok(text.into()),
        _ => Err("expected NAME=VALUE, such as UCX_RNDV_THRESH=16k".into()),
    }
}
