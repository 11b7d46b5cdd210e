//! `xpshm probe`: the far end of each of the doctor's trials.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::paths::{self, Isolation};
use super::{heap, program, ucx};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    trial: Trial,
}

#[derive(clap::Subcommand)]
enum Trial {
    /// Load a libmpi, and say what it is
    Mpi { library: PathBuf },
    /// Load a libucp, and then start it
    Ucx { library: PathBuf },
    /// Say whether the preloaded heap would serve
    Heap,
    /// Offer memory, and try the paths to another's
    Peer { isolation: Isolation },
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.trial {
        Trial::Mpi { library } => program::try_mpi(&library),
        Trial::Ucx { library } => ucx::try_library(&library),
        Trial::Heap => heap::try_library(),
        Trial::Peer { isolation } => paths::be_peer(isolation),
    }?;
    Ok(ExitCode::SUCCESS)
}
