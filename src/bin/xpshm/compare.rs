//! `xpshm compare`: times the user's own job with the plugin and without it.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write, stderr, stdin, stdout};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use serde::Serialize;
use uct_xpshm::rank;

use crate::bench::stats::Spread;
use crate::launch::{self, Job, Variables};
use crate::report::{self, Bytes, Collector};
use crate::supervise::{self, Supervisor};
use crate::{heap, run};

/// With fewer pairs than this, all of them agree by chance too often: one time in four or more.
const MIN_PAIRS_FOR_VERDICT: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// How many times to run the job each way
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pairs: u16,
    /// Turn on the shared heap in the runs with the plugin
    #[arg(long)]
    heap: bool,
    /// Print JSON, and send the job's output to standard error
    #[arg(long)]
    json: bool,
    /// The launcher and its arguments, as you would run them without xpshm
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Comparison {
    /// The time without the plugin over the time with it, in each pair.
    ratio: Spread,
    min_ratio: f64,
    max_ratio: f64,
    seconds_with: Vec<f64>,
    seconds_without: Vec<f64>,
    /// What the plugin carried in its last run.
    bytes: Bytes,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let job = Job::of(&args.command);
    let is_rank = job.launcher().is_some() || !rank::speaks_for_job();
    ensure!(
        job.is_before_launcher() || !is_rank,
        "put `xpshm compare --` before the launcher, since it starts the whole job again"
    );
    ensure!(
        !launch::has_plugin(&env::var_os("LD_PRELOAD").unwrap_or_default()),
        "this environment already has the plugin's settings, so no run would be a plain one; \
         use a shell without `xpshm env` or `xpshm run`"
    );
    let runs = 2 * args.pairs;
    eprintln!(
        "xpshm: the job will run {runs} times, {} with the plugin and {0} without, and will \
         write its files each time",
        args.pairs
    );

    let mut runner = Runner {
        args: &args,
        input: replayable_input()?,
        supervisor: Supervisor::new()?,
    };
    let (mut with, mut without, mut bytes) = (Vec::new(), Vec::new(), Bytes::default());
    for run in 0..runs {
        // With, without, without, with: a drift in the machine's speed favours neither.
        let has_plugin = matches!(run % 4, 0 | 3);
        let way = if has_plugin { "with" } else { "without" };
        let name = format!("run {} of {runs}, {way} the plugin", run + 1);
        let outcome = match has_plugin {
            true => runner.carried().map(|(seconds, carried)| {
                bytes = carried;
                seconds
            }),
            false => runner.plain(),
        };
        if let Some(signal) = runner.supervisor.interruption {
            drop(runner);
            return Ok(supervise::end_like(ExitStatus::from_raw(signal)));
        }
        let seconds = outcome.with_context(|| format!("no comparison: {name}"))?;
        eprintln!("xpshm: {name}: {seconds:.3} s");
        if has_plugin { &mut with } else { &mut without }.push(seconds);
    }

    let comparison = Comparison::new(with, without, bytes);
    let text = match args.json {
        true => serde_json::to_string_pretty(&comparison)?,
        false => comparison.text(),
    };
    writeln!(stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

/// Standard input and its position, if it is a file, which every run can read in full.
fn replayable_input() -> Result<Option<(File, u64)>> {
    let mut input = File::from(stdin().as_fd().try_clone_to_owned()?);
    let kind = input.metadata()?.file_type();
    if kind.is_fifo() {
        eprintln!("xpshm: a pipe can be read only once, so the job gets no input; use `< FILE`");
    }
    let start = input.stream_position().ok().filter(|_| kind.is_file());
    Ok(start.map(|start| (input, start)))
}

struct Runner<'a> {
    args: &'a Args,
    input: Option<(File, u64)>,
    supervisor: Supervisor,
}

impl Runner<'_> {
    fn carried(&mut self) -> Result<(f64, Bytes)> {
        let collector = Collector::new(&Job::of(&self.args.command))?;
        let mut settings = collector.variables();
        settings.extend(self.args.heap.then(heap::setting));
        let (job, variables) = run::prepare_with(&self.args.command, settings)?;
        let seconds = self.time(variables);
        let summary = collector.finish(seconds.is_ok());
        let seconds = seconds?;
        if let Some(why) = report::why_nothing(&job, &summary) {
            bail!("xpshm carried nothing, because {why}");
        }
        Ok((seconds, summary.totals.bytes))
    }

    fn plain(&mut self) -> Result<f64> {
        // For a program that links the plugin. A UCX without it would warn of the setting.
        let off = ["UCX_XPSHM_ENABLE", "UCX_WARN_UNUSED_ENV_VARS"];
        self.time(off.map(|name| (name.into(), "n".into())).into())
    }

    fn time(&mut self, variables: Variables) -> Result<f64> {
        let program = &self.args.command[0];
        let mut command = Command::new(program);
        command.args(&self.args.command[1..]).envs(variables);
        match &mut self.input {
            Some((file, start)) => drop(file.seek(SeekFrom::Start(*start))?),
            None => drop(command.stdin(Stdio::null())),
        }
        if self.args.json {
            command.stdout(stderr());
        }
        let start = Instant::now();
        let status = (self.supervisor.run(&mut command))
            .with_context(|| format!("cannot run {}", program.display()))?;
        ensure!(status.success(), "it failed ({status})");
        Ok(start.elapsed().as_secs_f64())
    }
}

impl Comparison {
    fn new(with: Vec<f64>, without: Vec<f64>, bytes: Bytes) -> Self {
        let ratios = || without.iter().zip(&with).map(|(plain, ours)| plain / ours);
        Self {
            ratio: Spread::of_speedups(&with, &without),
            min_ratio: ratios().fold(f64::INFINITY, f64::min),
            max_ratio: ratios().fold(0.0, f64::max),
            seconds_with: with,
            seconds_without: without,
            bytes,
        }
    }

    fn verdict(&self) -> &'static str {
        if self.seconds_with.len() < MIN_PAIRS_FOR_VERDICT {
            "These are too few pairs to tell a difference from noise."
        } else if self.min_ratio > 1.0 {
            "The job was faster with xpshm in every pair."
        } else if self.max_ratio < 1.0 {
            "The job was slower with xpshm in every pair."
        } else {
            "The pairs disagree, so any difference is within the noise."
        }
    }

    fn text(&self) -> String {
        let median = |seconds: &[f64]| Spread::of(seconds.iter().copied()).median;
        let Spread {
            median: ratio,
            q1,
            q3,
        } = self.ratio;
        format!(
            "with xpshm     {:.3} s, carrying {}\n\
             without xpshm  {:.3} s\n\
             ratio          {ratio:.2}× (median of {} pairs; quartiles {q1:.2}–{q3:.2}, range {:.2}–{:.2})\n\
             Above 1, xpshm is faster. {}",
            median(&self.seconds_with),
            HumanBytes(self.bytes.total()),
            median(&self.seconds_without),
            self.seconds_with.len(),
            self.min_ratio,
            self.max_ratio,
            self.verdict(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_needs_enough_pairs_that_agree() {
        let verdict = |without: &[f64]| {
            Comparison::new(vec![2.0; without.len()], without.into(), Bytes::default()).verdict()
        };
        assert!(verdict(&[3.0, 4.0, 3.0, 2.1]).contains("faster"));
        assert!(verdict(&[1.0, 1.9, 1.0, 1.0]).contains("slower"));
        assert!(verdict(&[3.0, 4.0, 3.0, 1.9]).contains("disagree"));
        assert!(verdict(&[9.0, 9.0, 9.0]).contains("too few"));
    }
}
