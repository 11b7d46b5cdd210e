//! Facts about this node and this process.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::unistd::{SysconfVar, gethostname, getpid, getppid, sysconf};

pub fn page_size() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    *SIZE.get_or_init(|| match sysconf(SysconfVar::PAGE_SIZE) {
        Ok(Some(size)) => size as usize,
        _ => 4096,
    })
}

/// Text that is the same in every container of a node, and differs between nodes.
pub fn node_name() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| gethostname().unwrap_or_default().into_encoded_bytes())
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

/// A number that two processes share if each finds the other in `/proc` under the pid and start
/// time that the other knows itself by. 0 if `/proc` belongs to another PID namespace.
pub fn proc_view() -> u64 {
    let namespace = |path| std::fs::metadata(path).map_or(0, |link| link.ino());
    let own = std::fs::read_link("/proc/self").ok();
    if own.and_then(|pid| pid.to_str()?.parse().ok()) != Some(getpid().as_raw()) {
        return 0;
    }
    namespace("/proc/self/ns/pid") ^ namespace("/proc/self/ns/time") << 32
}

/// A number that two processes share if each can attach the other's System V arena. 0 if this one
/// has too little address space for that.
pub fn ipc_view() -> u64 {
    if limit(Resource::RLIMIT_AS) <= crate::shm::arena::SEGMENT_LEN {
        return 0;
    }
    std::fs::metadata("/proc/self/ns/ipc").map_or(1, |link| link.ino())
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

/// The soft limit on a resource; `u64::MAX` if there is none.
pub fn limit(resource: Resource) -> u64 {
    getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft)
}

/// How many page faults this thread has taken.
pub fn page_faults() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| {
        usage.minor_page_faults() + usage.major_page_faults()
    })
}
