//! `xpshm run`: becomes the user's command, with the plugin in its environment.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use uct_xpshm::rank;

use crate::launch::{self, Job, Plan, QUIET, Variables};
use crate::{exec, left_out, plugin};

#[derive(clap::Args)]
pub struct Args {
    /// Do not say when the job will not be carried
    #[arg(long, short)]
    quiet: bool,
    /// The program or launcher, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (program, arguments) = (Path::new(&args.command[0]), &args.command[1..]);
    let (job, mut variables) = prepare(&args.command)?;
    if args.quiet {
        variables.insert(QUIET.into(), "1".into());
    }
    warn(&job, args.quiet);

    let error = exec::replace_process(Command::new(program).args(arguments).envs(variables));
    eprintln!("xpshm: cannot run {}: {error}", program.display());
    // As shells and env(1) report it.
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::NotFound => 127,
        _ => 126,
    }))
}

/// The job that `command` starts, and what to add to its environment.
pub fn prepare(command: &[OsString]) -> Result<(Job, Variables)> {
    let plugin = plugin::locate()?;
    let mut job = Job::of(command);
    let may_launch = job.is_before_launcher() || rank::number().is_none();
    if may_launch && plugin::is_node_local(&plugin) {
        job.confine("the plugin could only be unpacked to a temporary folder");
    }
    let variables = launch::variables(&job, &plugin);
    Ok((job, variables))
}

/// Says, once for the job, which settings are mistaken, and why the job will not be carried.
pub fn warn(job: &Job, quiet: bool) {
    if !rank::speaks_for_job() || job.is_wrapped_again() {
        return;
    }
    for mistake in Plan::new(job).mistakes {
        eprintln!("xpshm: {mistake}");
    }
    let quiet = quiet || env::var_os(QUIET).is_some_and(|value| !value.is_empty());
    if !quiet && let Some(why) = left_out::why(job) {
        eprintln!("xpshm: this job will not be carried, because {why}");
    }
}
