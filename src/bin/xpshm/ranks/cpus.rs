//! The cores that this process may use.

use std::collections::HashSet;
use std::fs;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const SELF: Pid = Pid::from_raw(0);

/// One CPU of each core.
pub fn cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(SELF)?;
    let mut seen = HashSet::new();
    let is_first_of_its_core = |cpu: &usize| {
        let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        fs::read_to_string(siblings).map_or(true, |siblings| seen.insert(siblings))
    };
    Ok((0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .filter(is_first_of_its_core)
        .collect())
}

/// Binds this process to the `index`th core, counting round.
pub fn bind(index: usize) -> Result<()> {
    let cores = cores()?;
    let mut one = CpuSet::new();
    one.set(cores[index % cores.len()])?;
    Ok(sched_setaffinity(SELF, &one)?)
}

pub fn model() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut lines = info.lines().filter(|line| line.starts_with("model name"));
    let name = lines.find_map(|line| Some(line.split_once(':')?.1.trim()));
    name.unwrap_or(std::env::consts::ARCH).into()
}
