//! Finding peers, and remembering those that were found.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, stat};
use nix::unistd::{Pid, geteuid};

use crate::error::{During, Error, Result};
use crate::os::datagram::{self, Name};
use crate::peer::remote::Peer;
use crate::peer::wire::ProcessId;
use crate::runtime::{Process, lock};
use crate::shm::arena::{SEGMENT_LEN, Store};
use crate::shm::segment::Segment;

/// How long the first request to a peer's thread waits. Later ones only look for the answer.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Directory {
    peers: Mutex<BTreeMap<u64, Arc<Peer>>>,
    unanswered: Mutex<BTreeMap<u64, Request>>,
}

/// A peer's arena, and how it came.
pub struct Opened {
    pub store: Store,
    pub shared_by: SharedBy,
    /// The peer's pid in our namespace, if it has one there.
    pub pid: Option<Pid>,
}

/// The ways to a peer's arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedBy {
    /// Its descriptor, opened in `/proc`.
    Proc,
    /// Its descriptor, handed over by its thread.
    Socket,
    /// A System V segment.
    Sysv,
}

impl Directory {
    /// The peer, which may have died since it was first found.
    pub fn find(&self, process: &'static Process, id: ProcessId) -> Result<Arc<Peer>> {
        let token = id.token;
        if let Some(peer) = lock(&self.peers).get(&token) {
            return if peer.id == id {
                Ok(Arc::clone(peer))
            } else {
                Err(Error::Malformed("address"))
            };
        }
        let peer = Arc::new(Peer::new(process, id, self.open_arena(id)?)?);
        Ok(Arc::clone(lock(&self.peers).entry(token).or_insert(peer)))
    }

    /// Lets go of dead peers. A mapping of any part of an arena keeps all of it in memory.
    pub fn forget_dead(&self) {
        let mut dead = Vec::new();
        lock(&self.peers).retain(|_, peer| {
            let alive = peer.is_alive();
            dead.extend((!alive).then(|| Arc::clone(peer)));
            alive
        });
        // They are unmapped here, outside the lock, as UCX hooks munmap.
    }

    pub(crate) fn open_arena(&self, id: ProcessId) -> Result<Opened> {
        if id.arena_fd == ProcessId::NO_FILE {
            return open_segment(Segment(id.arena_number as i32));
        }
        match open_arena_through_proc(id) {
            Some(file) => Ok(Opened {
                store: Store::File(file),
                shared_by: SharedBy::Proc,
                pid: Some(Pid::from_raw(id.pid)),
            }),
            None => self.ask(id),
        }
    }

    fn ask(&self, id: ProcessId) -> Result<Opened> {
        let token = id.token;
        let earlier = lock(&self.unanswered).remove(&token);
        let deadline = Instant::now()
            + if earlier.is_some() {
                Duration::ZERO
            } else {
                PATIENCE
            };
        let mut request = match earlier {
            Some(request) => request,
            None => Request {
                socket: datagram::with_credentials()?,
                sent: false,
            },
        };
        loop {
            match request.advance(id) {
                Err(Error::NoAnswer) if Instant::now() < deadline => {
                    let _ = poll(
                        &mut [PollFd::new(request.socket.as_fd(), PollFlags::POLLIN)],
                        2u8,
                    );
                }
                Err(Error::NoAnswer) => {
                    lock(&self.unanswered).insert(token, request);
                    return Err(Error::NoAnswer);
                }
                outcome => return outcome,
            }
        }
    }
}

struct Request {
    socket: OwnedFd,
    sent: bool,
}

impl Request {
    fn advance(&mut self, id: ProcessId) -> Result<Opened> {
        const ABSENT: Error = Error::Unreachable(
            "it has exited, or shares with us neither a network namespace nor access through /proc",
        );
        let service = Name::service(id.token);
        if !self.sent {
            match datagram::send(self.socket.as_fd(), &service.address(), id.secret, None) {
                Ok(()) => self.sent = true,
                Err(Errno::EAGAIN) => {}
                Err(_) => return Err(ABSENT),
            }
        }
        match datagram::receive(self.socket.as_fd(), true) {
            Ok(answer) => {
                let refused =
                    Error::Unreachable("it is another user's, or we are out of descriptors");
                let pid = answer
                    .sender
                    .map(|sender| sender.pid())
                    .filter(|&pid| pid > 0);
                Ok(Opened {
                    store: Store::File(answer.file.ok_or(refused)?),
                    shared_by: SharedBy::Socket,
                    pid: pid.map(Pid::from_raw),
                })
            }
            Err(Errno::EAGAIN) if datagram::is_bound(service) == Ok(false) => Err(ABSENT),
            Err(Errno::EAGAIN) => Err(Error::NoAnswer),
            Err(errno) => Err(errno).during("waiting for a peer's answer"),
        }
    }
}

/// The id may be anyone's, so the segment is looked at first.
fn open_segment(segment: Segment) -> Result<Opened> {
    match segment.status() {
        Ok(status) if status.is_ours && status.len == SEGMENT_LEN => Ok(Opened {
            store: Store::Segment(segment),
            shared_by: SharedBy::Sysv,
            pid: status.creator,
        }),
        _ => Err(Error::Unreachable(
            "it has exited, is another user's, or uses System V memory in another IPC namespace",
        )),
    }
}

pub(crate) fn kind(file: &FileStat) -> SFlag {
    SFlag::from_bits_truncate(file.st_mode) & SFlag::S_IFMT
}

pub(crate) fn open_arena_through_proc(id: ProcessId) -> Option<OwnedFd> {
    let is_arena =
        |file: &FileStat| kind(file) == SFlag::S_IFREG && file.st_ino as u32 == id.arena_number;
    open_through_proc(id.pid, id.arena_fd, is_arena)
}

/// Opens another process's descriptor, if it is this user's and the one that was meant. The pid may
/// be anyone's, so the file is looked at first: merely opening and closing a device can do harm.
pub(crate) fn open_through_proc(
    pid: i32,
    fd: i32,
    is_meant: impl Fn(&FileStat) -> bool,
) -> Option<OwnedFd> {
    let path = format!("/proc/{pid}/fd/{fd}");
    let is_right = |file: FileStat| is_meant(&file) && file.st_uid == geteuid().as_raw();
    if !stat(path.as_str()).is_ok_and(is_right) {
        return None;
    }
    let flags = OFlag::O_RDWR | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    open(path.as_str(), flags, Mode::empty())
        .ok()
        .filter(|file| fstat(file).is_ok_and(is_right))
}
