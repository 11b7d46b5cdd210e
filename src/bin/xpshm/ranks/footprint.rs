//! What a process costs, from /proc.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Footprint {
    /// A page that N processes map counts 1/N.
    pub pss_kib: u64,
    pub rss_kib: u64,
    /// The plugin's library and shared memory, without its heap and its thread's stack.
    pub plugin_pss_kib: u64,
    pub page_tables_kib: u64,
    pub mappings: u64,
    pub descriptors: u64,
}

impl Footprint {
    pub fn of(pid: i32) -> Result<Self> {
        let read = |file| {
            let path = format!("/proc/{pid}/{file}");
            let bytes = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
            anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let field = |text: &str, name| text.lines().find_map(|line| kib(line, name));
        // The roll-up does not round each of thousands of mappings down.
        let rollup = read("smaps_rollup")?;
        let (mappings, plugin_pss_kib) = scan_mappings(&read("smaps")?);
        let listed = fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64;
        let listing_itself = u64::from(pid.cast_unsigned() == std::process::id());
        Ok(Self {
            pss_kib: field(&rollup, "Pss:").context("the kernel reports no Pss")?,
            rss_kib: field(&rollup, "Rss:").unwrap_or(0),
            plugin_pss_kib,
            page_tables_kib: field(&read("status")?, "VmPTE:").unwrap_or(0),
            mappings,
            descriptors: listed - listing_itself,
        })
    }

    pub fn of_each(pids: &[i32]) -> Result<Vec<Self>> {
        pids.iter().map(|&pid| Self::of(pid)).collect()
    }
}

/// What more this node could hold, or this container if that is less.
pub fn available_kib() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let on_node = meminfo
        .lines()
        .find_map(|line| kib(line, "MemAvailable:"))?;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::"));
    let limits = Path::new(group.unwrap_or("/"))
        .ancestors()
        .filter_map(|group| {
            let path = format!("/sys/fs/cgroup{}/memory.max", group.display());
            Some(fs::read_to_string(path).ok()?.trim().parse::<u64>().ok()? / 1024)
        });
    limits.chain([on_node]).min()
}

fn kib(line: &str, name: &str) -> Option<u64> {
    line.strip_prefix(name)?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// Whether lines of `/proc/PID/maps` name the plugin's shared memory.
pub fn is_arena(maps: &str) -> bool {
    maps.contains("/memfd:xpshm") || maps.contains("/SYSV7870")
}

/// How many mappings there are, and the Pss of the plugin's.
fn scan_mappings(smaps: &str) -> (u64, u64) {
    let (mut mappings, mut plugin_kib, mut is_plugins) = (0, 0, false);
    for line in smaps.lines() {
        // Only a mapping's heading starts with an address. Its fields start with a capital.
        if !line.starts_with(|c: char| c.is_ascii_uppercase()) {
            mappings += 1;
            let file = line.rsplit('/').next().unwrap_or_default();
            is_plugins = is_arena(line) || file.starts_with("libuct_xpshm.so");
        } else if is_plugins {
            plugin_kib += kib(line, "Pss:").unwrap_or(0);
        }
    }
    (mappings, plugin_kib)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugins_share_is_its_library_and_its_memfds() {
        let smaps = "\
1000-2000 r-xp 00000000 08:01 1 /opt/xpshm/bin/xpshm
Pss:                 100 kB
2000-3000 r-xp 00000000 08:01 2 /opt/xpshm/lib/libuct_xpshm.so
Rss:                 900 kB
Pss:                  20 kB
Pss_Dirty:             7 kB
3000-4000 rw-p 00000000 00:00 0
Pss:                 300 kB
a000-b000 rw-s 00000000 00:01 3 /memfd:xpshm (deleted)
Pss:                   3 kB
SwapPss:              50 kB
";
        assert_eq!(scan_mappings(smaps), (4, 23));
    }
}
