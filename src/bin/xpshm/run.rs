//! `xpshm run`: becomes the user's command, with the plugin in its environment.

use std::env;
use std::ffi::OsString;
use std::io::{ErrorKind, Write, stderr};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use uct_xpshm::rank;

use crate::launch::{self, Job, Plan, QUIET, Variables};
use crate::report::Collector;
use crate::supervise::{self, Supervisor};
use crate::{exec, folders, heap, left_out, plugin};

#[derive(clap::Args)]
pub struct Args {
    /// Do not say when the job will not be carried
    #[arg(long, short)]
    quiet: bool,
    /// When the job ends, say what carried its bytes
    #[arg(long)]
    summary: bool,
    /// Serve large blocks of malloc from memory that the node's other ranks can map
    #[arg(long)]
    heap: bool,
    /// The program or launcher, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (program, arguments) = (Path::new(&args.command[0]), &args.command[1..]);
    let job = Job::of(&args.command);
    let collector = args.summary.then(|| Collector::new(&job)).transpose()?;
    let reports = collector.iter().flat_map(Collector::variables);
    let settings = reports.chain(args.heap.then(heap::setting)).collect();
    let (job, mut variables) = prepare_with(&args.command, settings)?;
    if args.quiet {
        variables.insert(QUIET.into(), "1".into());
    }
    warn(&job, args.quiet);

    let mut command = Command::new(program);
    command.args(arguments).envs(variables);
    let error = match collector.filter(Collector::speaks) {
        None => exec::replace_process(&mut command),
        Some(collector) => match Supervisor::new().and_then(|mut it| it.run(&mut command)) {
            Ok(status) => {
                // The job's status is kept even if nobody reads this any more.
                let _ = stderr().write_all(collector.conclude(&job, status.success()).as_bytes());
                return Ok(supervise::end_like(status));
            }
            Err(error) => error,
        },
    };
    eprintln!("xpshm: cannot run {}: {error}", program.display());
    // As shells and env(1) report it.
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::NotFound => 127,
        _ => 126,
    }))
}

/// The job that `command` starts, and what to add to its environment.
pub fn prepare(command: &[OsString]) -> Result<(Job, Variables)> {
    prepare_with(command, Variables::new())
}

/// As [`prepare`], with further `settings` for every rank.
pub fn prepare_with(command: &[OsString], settings: Variables) -> Result<(Job, Variables)> {
    let plugin = plugin::locate()?;
    let mut job = Job::of(command);
    for (name, value) in &settings {
        job.assume(name, &value.to_string_lossy());
    }
    let may_launch = job.is_before_launcher() || rank::number().is_none();
    if may_launch && folders::is_node_local(&plugin) {
        job.confine("the plugin could only be unpacked to a temporary folder");
    }
    let mut variables = launch::variables(&job, &plugin, settings);
    heap::preload_if_on(&job, &mut variables)?;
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
