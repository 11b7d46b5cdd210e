//! Steers a job of UCP ranks.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::bursts;
use super::job::Job;
use super::settings::Settings;

/// Starts ranks that have not yet loaded UCX.
pub fn start(settings: &Settings, library: &Path, ranks: usize) -> Result<Job> {
    let mut job = Job::new()?;
    job.spawn_own(settings, &super::command_line("ucp", &[library])?, ranks)?;
    job.gather(ranks)?;
    Ok(job)
}

/// Makes `workers[rank]` workers in each rank, and returns UCX's version.
pub fn open(job: &mut Job, workers: &[usize]) -> Result<String> {
    let first = |rank| workers[..rank].iter().sum::<usize>();
    let command = |rank| format!("open {} {}", first(rank), workers[rank]);
    Ok(job.ask(workers.len(), command)?.swap_remove(0))
}

/// Has every worker of each rank exchange a message with the job's first `partners(rank)` workers.
pub fn greet(job: &mut Job, bytes: usize, partners: impl Fn(usize) -> usize) -> Result<()> {
    talk(
        job,
        |rank| format!("greet {} {bytes}", partners(rank)),
        Duration::ZERO,
    )
}

/// Has each rank send long bursts to its neighbours. All must have greeted all.
pub fn burst(job: &mut Job) -> Result<()> {
    talk(job, |_| "burst".into(), bursts::LULL)
}

fn talk(job: &mut Job, command: impl Fn(usize) -> String, lull: Duration) -> Result<()> {
    job.ask(job.size(), command)?;
    std::thread::sleep(lull);
    job.ask(job.size(), |_| "rest".into()).map(drop)
}
