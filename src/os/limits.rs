//! The limits that the process runs under, and how near to them it is.
#![allow(unsafe_code)]

use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::getuid;

/// What must be left of each limit, so that our share cannot be what the job goes on to lack.
const ADDRESS_SPACE_BYTES: usize = 256 << 20;
const FILE_BYTES: u64 = 16 << 20;
const DESCRIPTORS: u64 = 64;
const THREADS: u64 = 64;

/// The soft limit on a resource; `u64::MAX` if there is none.
pub fn limit(resource: Resource) -> u64 {
    getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft)
}

/// The limit that is too tight to share with the job, if any.
pub fn too_tight() -> Option<&'static str> {
    let descriptors = || fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    if !can_map(ADDRESS_SPACE_BYTES, ProtFlags::PROT_NONE) {
        Some("ulimit -v")
    } else if limit(Resource::RLIMIT_FSIZE) < FILE_BYTES {
        Some("ulimit -f")
    } else if limit(Resource::RLIMIT_NOFILE) < descriptors() + DESCRIPTORS {
        Some("ulimit -n")
    } else {
        lacks_threads().then_some("ulimit -u")
    }
}

fn lacks_threads() -> bool {
    let most = limit(Resource::RLIMIT_NPROC).saturating_sub(THREADS);
    let on_node = || {
        let load = fs::read_to_string("/proc/loadavg").ok()?;
        load.split(['/', ' ']).nth(4)?.parse::<u64>().ok()
    };
    // A folder of threads has a link for each, and two more.
    let of_user = || {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes
            .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit())
            .filter_map(|entry| fs::metadata(entry.path().join("task")).ok())
            .filter(|threads| threads.uid() == getuid().as_raw())
            .map(|threads| threads.nlink().saturating_sub(2))
            .sum::<u64>()
    };
    on_node().is_none_or(|threads| threads > most) && of_user() > most
}

/// Whether `malloc` could have this much. Shared memory is not held to the same rule.
pub fn could_malloc(len: usize) -> bool {
    can_map(len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)
}

fn can_map(len: usize, access: ProtFlags) -> bool {
    let len = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
    // SAFETY: the range is new, only ours, and never accessed.
    unsafe {
        mmap_anonymous(None, len, access, MapFlags::MAP_PRIVATE)
            .and_then(|range| munmap(range, len.get()))
            .is_ok()
    }
}

/// Whether the kernel counts each page of shared memory at its first touch, and may then refuse it.
pub fn overcommit_is_strict() -> bool {
    fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
}
