//! The ways to another process's arena.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, stat};
use nix::unistd::{Pid, geteuid};

use super::owner::OwnerId;
use super::wire::ProcessId;
use crate::error::{During, Error, Result};
use crate::os::datagram::{self, Name};
use crate::os::descriptor::Descriptor;
use crate::shm::segment::{SEGMENT_BYTES, Segment};
use crate::shm::store::Store;
use crate::sync::lock;

/// How long the first request to a peer's thread waits. Later ones only look for the answer.
const PATIENCE: Duration = Duration::from_millis(500);

/// How a peer's shared memory came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedBy {
    /// Its descriptor, opened in `/proc`.
    Proc,
    /// Its descriptor, handed over by its thread.
    Socket,
    /// A System V segment.
    Sysv,
}

pub struct Opened {
    pub store: Store,
    pub shared_by: SharedBy,
    /// The peer's pid in our namespace, if it has one there.
    pub pid: Option<Pid>,
}

/// Opens arenas, and remembers the requests that are not yet answered, by the peer's token.
#[derive(Default)]
pub struct Opener(Mutex<BTreeMap<u64, Request>>);

impl Opener {
    pub fn open(&self, id: ProcessId) -> Result<Opened> {
        if id.arena_fd == ProcessId::NO_FILE {
            return open_segment(Segment(id.arena_number as i32));
        }
        let is_arena = |file: &FileStat| file.st_ino as u32 == id.arena_number;
        match open_through_proc(id.pid, id.arena_fd, SFlag::S_IFREG, is_arena)? {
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
        let earlier = lock(&self.0).remove(&token);
        let (mut request, deadline) = match earlier {
            Some(request) if request.socket.get().is_ok() => (request, Instant::now()),
            _ => (Request::new()?, Instant::now() + PATIENCE),
        };
        loop {
            match request.advance(id) {
                Err(Error::NoAnswer) if Instant::now() < deadline => {
                    let answer = PollFd::new(request.socket.get()?, PollFlags::POLLIN);
                    let _ = poll(&mut [answer], 2u8);
                }
                Err(Error::NoAnswer) => {
                    lock(&self.0).insert(token, request);
                    return Err(Error::NoAnswer);
                }
                outcome => return outcome,
            }
        }
    }

    pub fn forget_dead(&self) {
        lock(&self.0).retain(|&token, _| datagram::is_bound(Name::service(token)) != Ok(false));
    }
}

struct Request {
    socket: Descriptor,
    sent: bool,
}

impl Request {
    fn new() -> Result<Self> {
        let socket = Descriptor::new(datagram::open()?)?;
        Ok(Self {
            socket,
            sent: false,
        })
    }

    fn advance(&mut self, id: ProcessId) -> Result<Opened> {
        const ABSENT: Error = Error::Unreachable(
            "it has exited, or shares with us neither a network namespace nor access through /proc",
        );
        let (service, socket) = (Name::service(id.token), self.socket.get()?);
        if !self.sent {
            match datagram::send(socket, &service.address(), id.secret, None) {
                Ok(()) => self.sent = true,
                Err(Errno::EAGAIN | Errno::ENOBUFS | Errno::ENOMEM) => {}
                Err(_) => return Err(ABSENT),
            }
        }
        match datagram::receive(socket, true) {
            Ok(answer) => {
                let Some(file) = answer.file else {
                    // The kernel drops a descriptor for which we have no room.
                    datagram::open()?;
                    return Err(Error::Unreachable("it is another user's"));
                };
                let pid = answer.sender.map(|sender| sender.pid);
                Ok(Opened {
                    store: Store::File(Descriptor::new(file)?),
                    shared_by: SharedBy::Socket,
                    pid: pid.filter(|&pid| pid > 0).map(Pid::from_raw),
                })
            }
            Err(Errno::EAGAIN) if datagram::is_bound(service) == Ok(false) => Err(ABSENT),
            Err(Errno::EAGAIN) => Err(Error::NoAnswer),
            Err(errno) => Err(errno).during("waiting for a peer's answer"),
        }
    }
}

/// Whether a process is seen to run, and no longer has the arena and the socket of this id.
pub fn has_stopped_sharing(id: ProcessId) -> bool {
    let network = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    OwnerId::is_of_our_pid_namespace(id.token)
        && network(&{ id.pid }.to_string()).is_some_and(|theirs| Some(theirs) == network("self"))
        && datagram::is_bound(Name::service(id.token)) == Ok(false)
}

/// The id may be anyone's, so the segment is looked at first.
fn open_segment(segment: Segment) -> Result<Opened> {
    match segment.status() {
        Ok(status) if status.is_ours && status.len == SEGMENT_BYTES => Ok(Opened {
            store: Store::Segment(segment),
            shared_by: SharedBy::Sysv,
            pid: status.creator,
        }),
        _ => Err(Error::Unreachable(
            "it has exited, is another user's, or uses System V memory in another IPC namespace",
        )),
    }
}

/// Opens another process's descriptor, if it is this user's and the one that was meant. The pid may
/// be anyone's, so the file is looked at first: merely opening and closing a device can do harm.
pub fn open_through_proc(
    pid: i32,
    fd: i32,
    kind: SFlag,
    is_meant: impl Fn(&FileStat) -> bool,
) -> Result<Option<Descriptor>> {
    let path = format!("/proc/{pid}/fd/{fd}");
    let is_right = |file: FileStat| {
        file.st_mode & libc::S_IFMT == kind.bits()
            && file.st_uid == geteuid().as_raw()
            && is_meant(&file)
    };
    if !stat(path.as_str()).is_ok_and(is_right) {
        return Ok(None);
    }
    let flags = OFlag::O_RDWR | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    match open(path.as_str(), flags, Mode::empty())
        .during("opening a peer's memory (see ulimit -n)")
    {
        Ok(file) if fstat(&file).is_ok_and(is_right) => Descriptor::new(file).map(Some),
        Err(error) if error.may_pass() => Err(error),
        _ => Ok(None),
    }
}
