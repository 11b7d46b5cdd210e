//! `xpshm memprobe`: what each process costs, after start-up and after traffic.

mod args;
mod launched;
mod launcher;
mod mpi;
mod own;
mod summary;

use std::process::ExitCode;

use anyhow::Result;

pub use args::Args;

pub fn main(args: Args) -> Result<ExitCode> {
    match launcher::world_size() {
        // A shell under `srun --pty` is a job of one rank.
        Some(size) if size > 1 || args.ranks.is_none() => launched::probe(&args, size)?,
        _ => own::probe(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
