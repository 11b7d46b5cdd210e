//! `xpshm report`: what carried a job, from the files that its processes left.

mod advice;
mod collector;
mod outliers;
mod record;
mod summary;
mod totals;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

pub use collector::{Collector, why_nothing};
pub use record::Bytes;
use summary::Summary;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that UCX_XPSHM_REPORT named
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let summary = Summary::of(&record::list(&args.folder)?);
    eprint!("{}", summary.damage());
    let has_reports = summary.totals.processes > 0;
    if args.json {
        writeln!(stdout(), "{}", serde_json::to_string_pretty(&summary)?)?;
    } else if has_reports {
        write!(stdout(), "{summary}")?;
    }
    ensure!(
        has_reports,
        "{} holds no report. A process leaves one only if it opens UCX with the plugin. {}",
        args.folder.display(),
        advice::ASK_DOCTOR
    );
    Ok(ExitCode::SUCCESS)
}
