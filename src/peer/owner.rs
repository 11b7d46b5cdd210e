//! Proof that every thread of a process has ended.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use nix::errno::Errno;
use nix::unistd::{getpid, gettid};

use crate::error::{During, Error, Result};
use crate::hash::mix;
use crate::os::datagram::{self, Name};
use crate::os::host::{self, page_size};
use crate::shm::segment::{self, Segment};

/// One word that names a process, so that it can be the value of a claim in shared memory. If the
/// process has exited, it will never touch what it claimed again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerId(pub u64);

const BY_PID: u64 = 1 << 63;
const BY_SOCKET: u64 = 1 << 62;
const BY_SEGMENT: u64 = 1 << 61;
const PID_BITS: u32 = 22;
const INODE_BITS: u32 = 63 - 2 * PID_BITS;
const CREATED_BITS: u32 = 30;

/// The segment of this process's own id.
static OWN_SEGMENT: AtomicI32 = AtomicI32::new(-1);

fn low(value: u64, bits: u32) -> u64 {
    value & ((1 << bits) - 1)
}

impl OwnerId {
    /// A random token that is also an id, for observers in the same network namespace: it names a
    /// socket that only the last thread's exit closes. Its low bits tell the PID namespace.
    pub fn new_token() -> u64 {
        (host::random() << 16 | low(mix(host::namespace("pid")), 16)) & !BY_PID | BY_SOCKET
    }

    pub fn is_of_our_pid_namespace(token: u64) -> bool {
        token as u16 == mix(host::namespace("pid")) as u16
    }

    /// For observers with the same view of `/proc`: this process, its calling thread, which must last,
    /// and a pipe that it holds.
    pub fn own_by_pid(pipe_inode: u64) -> Self {
        let [pid, thread] = [getpid(), gettid()].map(|id| id.as_raw() as u64);
        Self(BY_PID | (pid << PID_BITS | thread) << INODE_BITS | low(pipe_inode, INODE_BITS))
    }

    /// This process, for observers in the same IPC namespace: a segment that only it has attached.
    pub fn own_by_segment() -> Result<Self> {
        const INSPECTING: &str = "inspecting System V memory";
        // One is left from an earlier start. A fork during its making shares it with the child.
        let is_only_ours =
            |it: segment::Status| it.creator == Some(getpid()) && it.attachments == 1;
        let mut own = Segment(OWN_SEGMENT.load(Relaxed));
        let mut is_usable = own.status().is_ok_and(is_only_ours);
        while !is_usable {
            let page;
            (own, page) = Segment::create(page_size() as u64)?;
            page.keep_from_children()?;
            is_usable = own.status().during(INSPECTING)?.attachments == 1;
        }
        OWN_SEGMENT.store(own.0, Relaxed);
        Self::of_segment(own).during(INSPECTING)
    }

    fn of_segment(segment: Segment) -> nix::Result<Self> {
        let created = low(segment.status()?.created, CREATED_BITS);
        Ok(Self(
            BY_SEGMENT | (segment.0 as u64) << CREATED_BITS | created,
        ))
    }

    /// Costs system calls. In doubt, a process is alive. `own_token` is the caller's.
    pub fn has_exited(self, own_token: u64) -> bool {
        // If our own segment or name is missing too, it is we who moved to another namespace.
        if self.0 & BY_PID != 0 {
            self.threads_have_ended() == Ok(true)
        } else if self.0 & (BY_SOCKET | BY_SEGMENT) == BY_SEGMENT {
            self.segment_has_ended() && Segment(OWN_SEGMENT.load(Relaxed)).status().is_ok()
        } else {
            datagram::is_bound(Name::service(self.0)) == Ok(false)
                && datagram::is_bound(Name::service(own_token)) == Ok(true)
        }
    }

    fn segment_has_ended(self) -> bool {
        let segment = Segment(((self.0 & !BY_SEGMENT) >> CREATED_BITS) as i32);
        match Self::of_segment(segment) {
            Ok(now) => now != self,
            Err(errno) => [Errno::EINVAL, Errno::EIDRM].contains(&errno),
        }
    }

    /// A thread lets go of its memory before its descriptors. `/proc/PID/stat` would say more, but
    /// reading it holds the address space: see [`ErrorMode`](crate::rma::remote_key::ErrorMode).
    fn threads_have_ended(self) -> Result<bool> {
        let ids = self.0 >> INODE_BITS;
        let threads = format!("/proc/{}/task", low(ids >> PID_BITS, PID_BITS));
        let lasting = fs::metadata(format!("{threads}/{}", low(ids, PID_BITS)));
        if !lasting.is_err_and(|error| error.kind() == NotFound) {
            return Ok(false);
        }
        let is_the_pipe = |link: &str| {
            let inode = link
                .strip_prefix("pipe:[")?
                .strip_suffix(']')?
                .parse()
                .ok()?;
            Some(low(inode, INODE_BITS) == low(self.0, INODE_BITS))
        };
        // What has gone, or has become root's by losing its memory, lists nothing.
        let list = |folder| match fs::read_dir(folder).during("reading /proc") {
            Err(error) if error.may_pass() => Err::<Vec<_>, Error>(error),
            entries => Ok((entries.into_iter().flatten().flatten())
                .map(|entry| entry.path())
                .collect()),
        };
        for thread in list(threads.into())? {
            let mut links = list(thread.join("fd"))?.into_iter().flat_map(fs::read_link);
            if links.any(|link| link.to_str().and_then(is_the_pipe) == Some(true)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_by_pid_lasts_while_its_thread_or_its_pipe_does() {
        let pipe = std::io::pipe().unwrap();
        let inode = nix::sys::stat::fstat(&pipe.0).unwrap().st_ino;
        let of_ended_thread = std::thread::spawn(move || OwnerId::own_by_pid(inode));
        let of_ended_thread = of_ended_thread.join().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert!(!of_ended_thread.has_exited(0));
        drop(pipe);
        assert!(of_ended_thread.has_exited(0), "the pid alone is not life");
        assert!(!OwnerId::own_by_pid(inode).has_exited(0));
    }

    #[test]
    fn an_id_by_socket_ends_with_its_socket() {
        let [own, other] = [(); 2].map(|()| OwnerId::new_token());
        let _own = datagram::bind(Name::service(own)).unwrap();
        let socket = datagram::bind(Name::service(other)).unwrap();
        assert!(!OwnerId(other).has_exited(own));
        drop(socket);
        assert!(OwnerId(other).has_exited(own));
    }

    #[test]
    fn an_id_by_segment_is_not_mistaken_for_a_later_segment() {
        let own = OwnerId::own_by_segment().unwrap();
        assert!(!own.has_exited(0));
        assert!(OwnerId(own.0 ^ 1).has_exited(0), "same id, another time");
        assert_eq!(OwnerId::own_by_segment(), Ok(own));
    }
}
