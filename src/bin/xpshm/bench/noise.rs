//! How much else the node did while a case ran.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::{SysconfVar, sysconf};

pub struct Noise {
    start: Instant,
    others_seconds: f64,
}

impl Noise {
    pub fn listen() -> Result<Self> {
        Ok(Self {
            start: Instant::now(),
            others_seconds: others_seconds()?,
        })
    }

    /// How many CPUs other work kept busy, on average. Our own jobs must have ended.
    pub fn cpus(&self) -> Result<f64> {
        let used = others_seconds()? - self.others_seconds;
        Ok(used.max(0.0) / self.start.elapsed().as_secs_f64())
    }
}

/// The node's CPU time, less ours.
fn others_seconds() -> Result<f64> {
    let ticks = busy_ticks(&fs::read_to_string("/proc/stat")?).context("/proc/stat is odd")?;
    let mut seconds = ticks as f64 / sysconf(SysconfVar::CLK_TCK)?.unwrap_or(100) as f64;
    for who in [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN] {
        let usage = getrusage(who)?;
        seconds -= (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
    }
    Ok(seconds)
}

/// User, nice and system time.
fn busy_ticks(stat: &str) -> Option<u64> {
    let columns = stat.strip_prefix("cpu ")?.split_whitespace();
    columns.take(3).map(|ticks| ticks.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_is_not_work() {
        assert_eq!(busy_ticks("cpu  1 20 300 4000 5\ncpu0 1 1 1 1"), Some(321));
    }
}
