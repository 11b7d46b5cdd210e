//! `xpshm probe`: the far end of each of the doctor's trials.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::paths::{self, Isolation};
use super::{heap, program, ucx};

const DEADLINE_SECONDS: u32 = 60;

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
    // UCX can deadlock by itself, and a site's health check must end.
    nix::unistd::alarm::set(DEADLINE_SECONDS);
    match args.trial {
        Trial::Mpi { library } => program::try_mpi(&library),
        Trial::Ucx { library } => ucx::try_library(&library),
        Trial::Heap => heap::try_library(),
        Trial::Peer { isolation } => paths::be_peer(isolation),
    }?;
    Ok(ExitCode::SUCCESS)
}
