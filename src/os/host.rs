//! Facts about this node and this process.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::{SysconfVar, gethostname, getpid, getppid, sysconf};

use crate::error::{During, Result};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

pub fn page_size() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    *SIZE.get_or_init(|| match sysconf(SysconfVar::PAGE_SIZE) {
        Ok(Some(size)) => size as usize,
        _ => 4096,
    })
}

/// Text that is the same in every container of a node, and differs between nodes.
pub fn node_name() -> Result<Vec<u8>> {
    match std::fs::read("/proc/sys/kernel/random/boot_id").during("reading the node's boot id") {
        Err(error) if !error.may_pass() => {
            Ok(gethostname().unwrap_or_default().into_encoded_bytes())
        }
        outcome => outcome,
    }
}

/// The number of one of this process's namespaces, such as "pid"; 0 if it cannot be read.
pub fn namespace(kind: &str) -> u64 {
    std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |link| link.ino())
}

/// These show even in a container that lacks the device.
pub fn has_xpmem_module() -> bool {
    ["/proc/xpmem", "/sys/module/xpmem"]
        .iter()
        .any(|path| std::fs::metadata(path).is_ok())
}

/// A number that other processes cannot guess.
pub fn random() -> u64 {
    // The standard library seeds this hash from the kernel. A forked child has its parent's seed,
    // and may have its pid in another namespace, hence the time.
    RandomState::new().hash_one((getpid(), std::time::SystemTime::now()))
}

/// A number that two processes share if each finds the other in `/proc` under the pid that the other
/// knows itself by. 0 if `/proc` belongs to another PID namespace.
pub fn proc_view() -> u64 {
    let own = std::fs::read_link("/proc/self").ok();
    if own.and_then(|pid| pid.to_str()?.parse().ok()) != Some(getpid().as_raw()) {
        return 0;
    }
    namespace("pid")
}

/// Whether this process looks like a rank with a container to itself, which shares the node's IPC
/// namespace and no other way to its peers. Its parent stands in for them, as they are not yet known.
pub fn shares_only_ipc() -> bool {
    const FIRST_IPC_NAMESPACE: u64 = 0xefff_ffff;
    let inode = |path: &str| std::fs::metadata(path).map(|file| file.ino()).ok();
    // Only the node's own network namespace has this file.
    let has_nodes_network = || inode("/proc/sys/net/core/netdev_max_backlog").is_some();
    let reaches_parent = || {
        let parent = getppid();
        inode(&format!("/proc/{parent}/net/unix")) == inode("/proc/self/net/unix")
            || inode(&format!("/proc/{parent}/cwd")).is_some()
    };
    inode("/proc/self/ns/ipc") == Some(FIRST_IPC_NAMESPACE)
        && !has_nodes_network()
        && !reaches_parent()
}

/// How many page faults this thread has taken.
pub fn page_faults() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| {
        usage.minor_page_faults() + usage.major_page_faults()
    })
}
