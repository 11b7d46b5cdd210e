//! Proof that every thread of a process has ended.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use nix::errno::Errno;
use nix::unistd::getpid;

use crate::error::{During, Result};
use crate::os::datagram::{self, Name};
use crate::os::host::page_size;
use crate::shm::segment::{self, Segment};

/// One word that names a process, so that it can be the value of a claim in shared memory. If the
/// process has exited, it will never touch what it claimed again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerId(pub u64);

const BY_PID: u64 = 1 << 63;
const BY_SOCKET: u64 = 1 << 62;
const BY_SEGMENT: u64 = 1 << 61;
const START_BITS: u32 = 40;
const START_MASK: u64 = (1 << START_BITS) - 1;
const CREATED_BITS: u32 = 30;

/// The segment of this process's own witness.
static OWN_SEGMENT: AtomicI32 = AtomicI32::new(-1);

impl OwnerId {
    /// Shapes a random number into a socket token: never 0 or 1, which mark free claims.
    pub fn token_from(random: u64) -> u64 {
        random & !BY_PID | BY_SOCKET
    }

    /// For observers in the same network namespace: the name of a socket that only exit closes.
    pub fn by_socket(token: u64) -> Self {
        Self(token)
    }

    /// This process, for observers with the same view of `/proc`: its pid and start time.
    pub fn own_by_pid() -> Option<Self> {
        let pid = u64::from(std::process::id());
        let status = Status::read(pid).ok()??;
        Some(Self(
            BY_PID | pid << START_BITS | status.started & START_MASK,
        ))
    }

    /// This process, for observers in the same IPC namespace: a segment that only it has attached.
    pub fn own_by_segment() -> Result<Self> {
        const INSPECTING: &str = "inspecting System V memory";
        // One is left if an earlier start failed. A fork during its making shares it with the child.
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
        let created = segment.status()?.created % (1 << CREATED_BITS);
        Ok(Self(
            BY_SEGMENT | (segment.0 as u64) << CREATED_BITS | created,
        ))
    }

    fn segment_has_ended(self) -> bool {
        let segment = Segment(((self.0 & !BY_SEGMENT) >> CREATED_BITS) as i32);
        match Self::of_segment(segment) {
            Ok(now) => now != self,
            Err(errno) => [Errno::EINVAL, Errno::EIDRM].contains(&errno),
        }
    }

    /// Costs system calls. In doubt, a process is alive. `own_token` is the caller's.
    pub fn has_exited(self, own_token: u64) -> bool {
        // If our own segment or name is missing too, it is we who moved to another namespace.
        if self.0 & (BY_PID | BY_SOCKET | BY_SEGMENT) == BY_SEGMENT {
            return self.segment_has_ended() && Segment(OWN_SEGMENT.load(Relaxed)).status().is_ok();
        }
        if self.0 & BY_PID == 0 {
            return datagram::is_bound(Name::service(self.0)) == Ok(false)
                && datagram::is_bound(Name::service(own_token)) == Ok(true);
        }
        match Status::read((self.0 & !BY_PID) >> START_BITS) {
            Ok(Some(status)) => status.ended || status.started & START_MASK != self.0 & START_MASK,
            Ok(None) => false,
            Err(error) => [Errno::ENOENT, Errno::ESRCH]
                .iter()
                .any(|&errno| error.raw_os_error() == Some(errno as i32)),
        }
    }
}

struct Status {
    started: u64,
    ended: bool,
}

impl Status {
    fn read(pid: u64) -> std::io::Result<Option<Self>> {
        let line = std::fs::read(format!("/proc/{pid}/stat"))?;
        Ok(Self::parse(&String::from_utf8_lossy(&line)))
    }

    fn parse(line: &str) -> Option<Self> {
        // The command's name comes first, and may hold anything.
        let fields: Vec<_> = line.rsplit_once(')')?.1.split_whitespace().collect();
        let threads: u64 = fields.get(17)?.parse().ok()?;
        Some(Self {
            started: fields.get(19)?.parse().ok()?,
            ended: matches!(fields[0], "Z" | "X") && threads <= 1,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::host::random;

    #[test]
    fn a_reused_pid_is_not_life() {
        let own = OwnerId::own_by_pid().unwrap();
        assert!(!own.has_exited(0));
        assert!(
            OwnerId(own.0 ^ 1).has_exited(0),
            "same pid, another start time"
        );
    }

    #[test]
    fn a_socket_witness_ends_with_its_socket() {
        let [own, other] = [(); 2].map(|()| OwnerId::token_from(random()));
        let _own = datagram::bind(Name::service(own)).unwrap();
        let socket = datagram::bind(Name::service(other)).unwrap();
        assert!(!OwnerId::by_socket(other).has_exited(own));
        drop(socket);
        assert!(OwnerId::by_socket(other).has_exited(own));
    }

    #[test]
    fn a_segment_witness_is_not_mistaken_for_a_later_segment() {
        let own = OwnerId::own_by_segment().unwrap();
        assert!(!own.has_exited(0));
        assert!(OwnerId(own.0 ^ 1).has_exited(0), "same id, another time");
        assert_eq!(OwnerId::own_by_segment(), Ok(own));
    }

    #[test]
    fn a_zombie_with_threads_left_has_not_ended() {
        let line =
            |threads| format!("7 (a) b) Z 1 7 7 0 -1 4 0 0 0 0 0 0 0 0 20 0 {threads} 0 99 0");
        assert!(!Status::parse(&line(2)).unwrap().ended);
        let last = Status::parse(&line(1)).unwrap();
        assert!(last.ended);
        assert_eq!(last.started, 99);
    }
}
