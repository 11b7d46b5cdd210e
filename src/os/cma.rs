//! Copies between processes by `process_vm_readv` and `process_vm_writev`.
#![allow(unsafe_code)]

use libc::iovec;
use nix::errno::Errno;
use nix::unistd::Pid;

use crate::error::{Error, Result};
use crate::span::Span;

/// The most ranges that the kernel takes in one call.
pub const MAX_RANGES: usize = 1024;

/// Which way bytes go, seen from the process that copies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    Get,
    /// To the peer.
    Put,
}

/// Copies between `local` and the range of the same length at `remote` in process `pid`.
pub fn copy(pid: Pid, direction: Direction, local: Span, remote: u64) -> Result<()> {
    let mut done = 0;
    // One call moves at most 2 GiB, and stops short at a page that it cannot reach.
    while done < local.len() {
        let rest = local.part(done, local.len() - done);
        done += call(
            pid,
            direction,
            &[range(rest.address(), rest.len())],
            &[range(remote + done as u64, rest.len())],
        )?;
    }
    Ok(())
}

/// Copies between each span and the peer's range at its address, in order and in few calls.
pub fn copy_many<'a>(
    pid: Pid,
    direction: Direction,
    pairs: impl Iterator<Item = (Span<'a>, u64)> + Clone,
) -> Result<()> {
    // The kernel pins each remote range by itself, so joining neighbours saves the most.
    fn append(ranges: &mut Vec<iovec>, address: u64, len: usize) {
        match ranges.last_mut() {
            Some(last) if last.iov_base as u64 + last.iov_len as u64 == address => {
                last.iov_len += len;
            }
            _ => ranges.push(range(address, len)),
        }
    }
    let mut pairs = pairs.filter(|(local, _)| local.len() > 0);
    let room = pairs.size_hint().1.unwrap_or(0).min(MAX_RANGES);
    let (mut locals, mut remotes) = (Vec::with_capacity(room), Vec::with_capacity(room));
    loop {
        let batch = pairs.clone().take(MAX_RANGES);
        let mut wanted = 0;
        for (local, remote) in pairs.by_ref().take(MAX_RANGES) {
            append(&mut locals, local.address(), local.len());
            append(&mut remotes, remote, local.len());
            wanted += local.len();
        }
        if wanted == 0 {
            return Ok(());
        }
        let mut done = call(pid, direction, &locals, &remotes)?;
        if done < wanted {
            for (local, remote) in batch {
                let moved = done.min(local.len());
                done -= moved;
                let rest = local.part(moved, local.len() - moved);
                copy(pid, direction, rest, remote + moved as u64)?;
            }
        }
        locals.clear();
        remotes.clear();
    }
}

fn range(address: u64, len: usize) -> iovec {
    iovec {
        iov_base: address as *mut _,
        iov_len: len,
    }
}

// nix's wrappers take slices, and no Rust reference may point at these bytes.
fn call(pid: Pid, direction: Direction, local: &[iovec], remote: &[iovec]) -> Result<usize> {
    let function = match direction {
        Direction::Get => libc::process_vm_readv,
        Direction::Put => libc::process_vm_writev,
    };
    // SAFETY: the local ranges come from spans, and the kernel checks every address.
    let moved = unsafe {
        function(
            pid.as_raw(),
            local.as_ptr(),
            local.len() as _,
            remote.as_ptr(),
            remote.len() as _,
            0,
        )
    };
    match Errno::result(moved) {
        Ok(0) | Err(Errno::EFAULT) => Err(Error::Fault),
        Ok(moved) => Ok(moved as usize),
        Err(Errno::ESRCH) => Err(Error::PeerGone),
        Err(errno) => Err(Error::System(
            "process_vm_readv or process_vm_writev",
            errno,
        )),
    }
}

/// Under Yama scope 1, lets this user's other processes use these calls on us. Yama has one slot
/// for this, so a narrower grant would take away the one that UCX's cma makes.
pub fn allow_peers() {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    if scope.is_ok_and(|scope| scope.trim() == "1") {
        // SAFETY: takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
    }
}
