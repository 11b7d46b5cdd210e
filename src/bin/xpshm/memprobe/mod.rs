//! `xpshm memprobe`: what each process costs, after start-up and once every pair has talked.

mod launched;
mod launcher;
mod mpi;
mod own;
mod summary;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;

use crate::ranks::settings::parse_assignment;
use crate::ranks::units::parse_size;

const PLUGIN_SHARE_NOTE: &str = "The plugin's share is the Pss of its library and its shared \
    memory. Its heap and its thread's stack\ncannot be told from UCX's, and count only in the total.";

#[derive(clap::Args)]
pub struct Args {
    /// How many UCX ranks to start [default: one for each core]. Under mpirun, its ranks are used
    #[arg(short = 'n', long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(2..=4096))]
    ranks: Option<usize>,
    /// The size of the message that each rank sends to each other
    #[arg(long, default_value = "1k", value_parser = parse_size)]
    size: usize,
    /// The prefix of the UCX for --ranks to use [default: the system's]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// Set a variable for the ranks that use the plugin
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    env: Vec<String>,
    /// Under mpirun: measure stock UCX in place of the plugin
    #[arg(long)]
    stock: bool,
    /// Under mpirun: the MPI library [default: the launcher's]
    #[arg(long, value_name = "FILE")]
    mpi_library: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    fn print(&self, findings: &impl Serialize, text: &str) -> Result<()> {
        match self.json {
            true => writeln!(stdout(), "{}", serde_json::to_string_pretty(findings)?)?,
            false => writeln!(stdout(), "{text}{PLUGIN_SHARE_NOTE}")?,
        }
        Ok(())
    }
}

pub fn main(args: Args) -> Result<ExitCode> {
    match launcher::world_size() {
        // A shell under `srun --pty` is a job of one rank.
        Some(size) if size > 1 || args.ranks.is_none() => launched::probe(&args, size)?,
        _ => own::probe(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
