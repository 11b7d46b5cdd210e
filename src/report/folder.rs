//! The folder that a relative `UCX_XPSHM_REPORT` is taken from: the one in which the program started.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static AT_LOAD: OnceLock<PathBuf> = OnceLock::new();
static FROM_SHELL: OnceLock<PathBuf> = OnceLock::new();

/// For the plugin's constructor.
pub fn note_start() {
    AT_LOAD.get_or_init(|| env::current_dir().unwrap_or_default());
}

/// For a plugin that UCX has loaded. The program may have moved by then, but `chdir` leaves `PWD` alone.
pub fn note_late_start() {
    let folder = env::var_os("PWD").map(PathBuf::from);
    if let Some(folder) = folder.filter(|folder| folder.is_absolute()) {
        FROM_SHELL.get_or_init(|| folder);
    }
}

pub(super) fn pinned(folder: &Path) -> PathBuf {
    let start = FROM_SHELL.get().or(AT_LOAD.get());
    start.map_or(folder.into(), |start| start.join(folder))
}
