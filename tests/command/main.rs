//! The `xpshm` command, as users run it.

mod compare;
mod doctor;
mod environment;
mod install;
mod launchers;
mod no_harm;
mod packaging;
mod process;
mod report;
mod settings;
mod shells;
mod summary;
#[path = "../support/mod.rs"]
mod support;
mod unpack;
mod workloads;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{Job, Outcome};
use tempfile::TempDir;

const XPSHM: &str = env!("CARGO_BIN_EXE_xpshm");

/// A file of the checkout.
fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// `xpshm run --`, to which the caller adds the command.
fn xpshm_run() -> Job {
    Job::new(XPSHM).args(["run", "--"])
}

/// A user with an empty home folder and no settings.
struct User {
    home: TempDir,
}

impl User {
    fn new() -> Self {
        Self {
            home: tempfile::tempdir().unwrap(),
        }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.home.path().join(path)
    }

    fn write(&self, path: &str, text: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// Runs in the home folder.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.home.path())
            .env_clear()
            .env("PATH", "/usr/bin:/bin:/usr/sbin")
            .env("HOME", self.home.path());
        command
    }

    /// Runs `xpshm install`, and returns the prefix.
    fn install(&self, prefix: &str, options: &[&str]) -> PathBuf {
        let mut install = self.command(XPSHM);
        stdout(install.args(["install", "--prefix", prefix]).args(options));
        self.path(prefix)
    }
}

/// The output of a command that must succeed.
#[track_caller]
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}\n{text}{errors}");
    text.into_owned()
}

/// Reads what `env` printed.
fn variables(listing: &str) -> BTreeMap<String, String> {
    listing
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Every rank had the plugin, and it carried the bytes that the job printed as `large=N`.
#[track_caller]
fn assert_carried(outcome: &Outcome, ranks: usize) {
    assert_eq!(outcome.reports.len(), ranks, "{outcome}");
    let large = outcome.figure("large");
    assert!(large > 0 && outcome.bytes().total() >= large, "{outcome}");
    assert!(!outcome.output().contains("WARN"), "{outcome}");
}
