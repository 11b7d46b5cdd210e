//! What this node has that bears on Open MPI's choice between UCX and its own layer.

use std::path::Path;
use std::{env, fs};

/// Networks that UCX would leave to TCP, by how their drivers and devices are named.
const FABRICS: [(&str, &str); 5] = [
    ("cxi", "Slingshot"),
    ("hfi1", "Omni-Path"),
    ("efa", "EFA"),
    ("bxi", "BXI"),
    ("usnic", "usNIC"),
];

/// Each rank takes a few System V ids, and a node may have hundreds of ranks.
const AMPLE_SYSV_IDS: usize = 1024;

/// The fabric that a job of several nodes could lose to UCX.
pub(super) fn fabric() -> Option<&'static str> {
    // Slurm sets this for a job on Slingshot, also on a node that only launches it.
    if env::var_os("SLINGSHOT_VNIS").is_some() {
        return Some("Slingshot");
    }
    let cards = cards();
    let is_here = |start| cards.iter().any(|card| card.starts_with(start));
    let (_, fabric) = FABRICS.into_iter().find(|&(start, _)| is_here(start))?;
    Some(fabric)
}

pub(super) fn has_card() -> bool {
    !cards().is_empty()
}

/// `name` is as UCX spells it: `eth0`, or `mlx5_0:1`.
pub(super) fn has_network_device(name: &str) -> bool {
    let device = name.split(':').next().unwrap_or(name);
    ["/sys/class/net", "/sys/class/infiniband"]
        .iter()
        .any(|class| Path::new(class).join(device).exists())
}

pub(super) fn has_mellanox_card() -> bool {
    cards().iter().any(|card| card.starts_with("mlx"))
}

/// The names of the network cards and, since udev renames those, of their drivers.
fn cards() -> Vec<String> {
    ["infiniband", "cxi", "bxi"]
        .into_iter()
        .filter_map(|class| fs::read_dir(Path::new("/sys/class").join(class)).ok())
        .flatten()
        .filter_map(|card| Some(card.ok()?.path()))
        .flat_map(|card| [fs::read_link(card.join("device/driver")).ok(), Some(card)])
        .filter_map(|path| Some(path?.file_name()?.to_str()?.into()))
        .collect()
}

/// Whether a program here could pass device memory to MPI.
pub(super) fn has_gpu() -> bool {
    ["/dev/nvidiactl", "/dev/kfd"]
        .iter()
        .any(|device| Path::new(device).exists())
}

/// Whether UCX's `sysv` could find no id for a rank, at which UCX gives up altogether.
pub(super) fn is_short_of_sysv_ids() -> bool {
    let free = || {
        let limit = fs::read_to_string("/proc/sys/kernel/shmmni").ok()?;
        let used = fs::read_to_string("/proc/sysvipc/shm")
            .ok()?
            .lines()
            .skip(1)
            .count();
        Some(limit.trim().parse::<usize>().ok()?.saturating_sub(used))
    };
    free().is_some_and(|free| free < AMPLE_SYSV_IDS)
}
