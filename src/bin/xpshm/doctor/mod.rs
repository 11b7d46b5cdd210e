//! `xpshm doctor`: what works on this node, and for the rest, the cause and the remedy.

mod findings;
mod heap;
mod mpi;
mod paths;
mod probe;
mod program;
mod text;
pub mod trial;
mod ucx;
mod verdict;
mod xpmem;

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;

use findings::Findings;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 if a job here would not be carried
    #[arg(long)]
    check: bool,
    /// Judge the MPI and UCX that this program or Python loads. It is not run
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let findings = Findings::examine(&args.command)?;
    let report = match args.json {
        true => serde_json::to_string_pretty(&findings)? + "\n",
        false => text::render(&findings),
    };
    stdout().write_all(report.as_bytes())?;
    let fails = findings.has_malformed_value || args.check && !findings.carried.usable;
    Ok(ExitCode::from(u8::from(fails)))
}
