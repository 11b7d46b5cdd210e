//! Finds the programs of the user's MPI and UCX.

use std::env;
use std::path::{Path, PathBuf};

pub fn on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(&name))
        .find(|path| path.is_file())
}

/// The launcher on `PATH`.
pub fn mpirun() -> Option<PathBuf> {
    on_path("mpirun").or_else(|| on_path("mpiexec"))
}

/// The folder that holds the program's `bin`.
pub fn prefix_of(program: &Path) -> Option<&Path> {
    program.parent()?.parent()
}
