//! The process's service thread, and its socket.
//!
//! The thread sleeps but for three requests: it hands the arena to peers that cannot open it through
//! `/proc`, it passes on wake-ups from peers that cannot see our sockets, and it does the porter's
//! work if no other thread polls. It also holds the life word, so its end is how peers learn of ours.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::mpsc;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use nix::unistd::{geteuid, getuid, pipe2, read};

use crate::error::{During, Error, Result};
use crate::os::datagram::{self, Name};
use crate::os::hooks;
use crate::peer::liveness;
use crate::runtime::Process;

pub struct Service {
    socket: OwnedFd,
    relay_out: OwnedFd,
    /// Without a writer, the pipe would always poll as hung up.
    _relay_in: OwnedFd,
}

impl Service {
    pub fn bind(token: u64) -> Result<Self> {
        let socket = datagram::bind(Name::service(token))?;
        let (relay_out, _relay_in) =
            pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).during("opening a pipe (see ulimit -n)")?;
        Ok(Self {
            socket,
            relay_out,
            _relay_in,
        })
    }

    /// The relay pipe's descriptor and inode.
    pub fn relay(&self) -> Result<(RawFd, u64)> {
        let inode = fstat(&self.relay_out).during("inspecting a pipe")?.st_ino;
        Ok((self.relay_out.as_raw_fd(), inode))
    }

    /// Returns once the process counts as alive.
    pub fn start(process: &'static Process) -> Result<()> {
        let (tell, outcome) = mpsc::sync_channel(1);
        hooks::spawn_without_signals(move || {
            let held = liveness::hold(process.header.life());
            let _ = tell.send(held);
            if held.is_ok() {
                process.service.serve(process);
            }
        })?;
        outcome
            .recv()
            .unwrap_or(Err(Error::Invalid("the service thread did not start")))
    }

    /// In a forked child: the socket's name must end with the parent, as it is the parent's witness.
    pub fn disown(&self) {
        hooks::replace_descriptor(self.socket.as_raw_fd(), self.relay_out.as_raw_fd());
    }

    /// Sends a wake-up to a socket of this network namespace.
    pub fn wake(&self, name: Name) {
        send_surely(self.socket.as_fd(), |socket| {
            datagram::send(socket, &name.address(), 0, None)
        });
    }

    fn serve(&self, process: &'static Process) -> ! {
        loop {
            let mut waits = [&self.socket, &self.relay_out]
                .map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN));
            let polled = poll(&mut waits, PollTimeout::NONE);
            let mut answered = false;
            while let Ok(request) = datagram::receive(self.socket.as_fd(), false) {
                self.answer(process, &request);
                answered = true;
            }
            let mut number = [0; 8];
            while read(&self.relay_out, &mut number) == Ok(8) {
                self.wake(Name {
                    token: process.id.token,
                    number: u64::from_ne_bytes(number),
                });
                answered = true;
            }
            if answered {
                hooks::taking_faults(|| process.porter.serve(process));
            }
            // The application has closed our descriptors. We still live, so the thread must too.
            if !answered && polled != Err(Errno::EINTR) {
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        }
    }

    fn answer(&self, process: &Process, request: &datagram::Received) {
        // A mere wake-up carries 0.
        let Some(from) = request.from.filter(|_| request.word != 0) else {
            return;
        };
        // In a user namespace that maps nobody, all users look alike. The secret tells them apart.
        let ours = [getuid(), geteuid()].map(|uid| uid.as_raw());
        let same_user = request
            .sender
            .is_some_and(|sender| ours.contains(&sender.uid()));
        let admitted = same_user && request.word == process.id.secret;
        let arena = process.arena.store.file().filter(|_| admitted);
        send_surely(self.socket.as_fd(), |socket| {
            datagram::send(socket, &from, 0, arena)
        });
    }
}

/// Unread messages count against the socket that sent them, so one that is full gets a stand-in.
fn send_surely(socket: BorrowedFd, send: impl Fn(BorrowedFd) -> nix::Result<()>) {
    if send(socket) == Err(Errno::EAGAIN)
        && let Ok(fresh) = datagram::with_credentials()
    {
        let _ = send(fresh.as_fd());
    }
}
