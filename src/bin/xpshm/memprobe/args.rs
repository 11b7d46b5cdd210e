//! The options of `xpshm memprobe`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;

use crate::ranks::room::Needs;
use crate::ranks::settings::parse_assignment;
use crate::ranks::units::parse_size;

const PLUGIN_SHARE_NOTE: &str = "The plugin's share is the Pss of its library and its shared \
    memory. Its heap and its thread's stack\ncannot be told from UCX's, and count only in the total.";

#[derive(clap::Args)]
pub struct Args {
    /// How many UCX ranks to start [default: one for each core]. Under mpirun, its ranks are used
    #[arg(short = 'n', long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(2..=4096))]
    pub(super) ranks: Option<usize>,
    /// The size of the message that each rank sends to each other
    #[arg(long, default_value = "1k", value_parser = parse_size)]
    pub(super) size: usize,
    /// The prefix of the UCX for --ranks to use [default: the system's]
    #[arg(long, value_name = "PREFIX")]
    pub(super) ucx: Option<PathBuf>,
    /// Set a variable for the ranks that use the plugin
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    pub(super) env: Vec<String>,
    /// Under mpirun: measure stock UCX in place of the plugin
    #[arg(long)]
    pub(super) stock: bool,
    /// Under mpirun: the MPI library [default: the launcher's]
    #[arg(long, value_name = "FILE")]
    pub(super) mpi_library: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Each of this node's ranks has an endpoint and an inbox for every rank of the job.
    pub(super) fn check_room(&self, on_node: usize, in_job: usize) -> Result<()> {
        let needs = Needs {
            workers: on_node,
            endpoints: on_node * in_job,
            buffer_bytes: on_node * in_job * self.size,
        };
        needs.check("try fewer ranks, or a smaller --size")
    }

    pub(super) fn print(&self, findings: &impl Serialize, text: &str) -> Result<()> {
        match self.json {
            true => writeln!(stdout(), "{}", serde_json::to_string_pretty(findings)?)?,
            false => writeln!(stdout(), "{text}{PLUGIN_SHARE_NOTE}")?,
        }
        Ok(())
    }
}
