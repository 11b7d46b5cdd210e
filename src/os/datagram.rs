//! Unix datagram sockets with abstract names, which leave nothing behind. None of them blocks.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
    UnixAddr, UnixCredentials, sockopt,
};

use crate::error::{During, Error, Result};
use crate::os::hooks::StaticSlot;

/// A socket's name: its process's token, and a number within that process.
#[derive(Clone, Copy, Debug)]
pub struct Name {
    pub token: u64,
    pub number: u64,
}

impl Name {
    /// Where a process answers requests for its shared memory.
    pub fn service(token: u64) -> Self {
        Self { token, number: 0 }
    }

    pub fn address(self) -> UnixAddr {
        let mut text = [0; 39];
        write!(
            &mut text[..],
            "xpshm-{:016x}-{:016x}",
            self.token,
            self.number
        )
        .expect("the name has a fixed length");
        UnixAddr::new_abstract(&text).expect("the name is short")
    }
}

/// A message of one word, and what the kernel says of its sender.
pub struct Received {
    pub word: u64,
    pub from: Option<UnixAddr>,
    pub sender: Option<UnixCredentials>,
    pub file: Option<OwnedFd>,
}

pub fn unbound() -> Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None)
        .during("opening a socket (see ulimit -n)")
}

/// A socket that learns who sent each message. It gets a name of its own when it first sends.
pub fn with_credentials() -> Result<OwnedFd> {
    let socket = unbound()?;
    socket::setsockopt(&socket, sockopt::PassCred, &true).during("setting up a socket")?;
    Ok(socket)
}

pub fn bind(name: Name) -> Result<OwnedFd> {
    let socket = with_credentials()?;
    socket::bind(socket.as_raw_fd(), &name.address()).during("naming a socket")?;
    Ok(socket)
}

/// The socket that [`is_bound`] uses. It is kept, so that asking works when descriptors have run out.
pub fn probe() -> Result<&'static OwnedFd> {
    static PROBE: StaticSlot<(u32, OwnedFd)> = StaticSlot::empty();
    // A socket stays in the network namespace where it was made, which a forked child may have left.
    if let Some((_, socket)) = PROBE.get().filter(|(pid, _)| *pid == std::process::id()) {
        return Ok(socket);
    }
    let made = Box::leak(Box::new((std::process::id(), unbound()?)));
    PROBE.set(Some(made));
    Ok(&made.1)
}

/// Whether a socket of this network namespace has the name. Its owner notices nothing.
pub fn is_bound(name: Name) -> Result<bool> {
    match socket::connect(probe()?.as_raw_fd(), &name.address()) {
        Ok(()) => Ok(true),
        Err(Errno::ECONNREFUSED) => Ok(false),
        Err(errno) => Err(Error::System("looking for a socket", errno)),
    }
}

pub fn send(
    socket: BorrowedFd,
    to: &UnixAddr,
    word: u64,
    file: Option<BorrowedFd>,
) -> nix::Result<()> {
    let files = file.map(|file| [file.as_raw_fd()]);
    let control = files.as_ref().map(|files| ControlMessage::ScmRights(files));
    let bytes = word.to_ne_bytes();
    let flags = MsgFlags::MSG_NOSIGNAL;
    socket::sendmsg(
        socket.as_raw_fd(),
        &[IoSlice::new(&bytes)],
        control.as_slice(),
        flags,
        Some(to),
    )
    .map(drop)
}

/// The next message. With `take_file` off, the kernel closes any descriptors that came with it.
pub fn receive(socket: BorrowedFd, take_file: bool) -> nix::Result<Received> {
    let mut bytes = [0; 8];
    let mut control = if take_file {
        nix::cmsg_space!(UnixCredentials, RawFd)
    } else {
        nix::cmsg_space!(UnixCredentials)
    };
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message =
        socket::recvmsg::<UnixAddr>(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let (from, mut sender, mut file) = (message.address, None, None);
    for part in message.cmsgs().into_iter().flatten() {
        match part {
            ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
            ControlMessageOwned::ScmRights(files) => {
                for raw in files {
                    // SAFETY: the kernel has just opened this descriptor for us.
                    file = Some(unsafe { OwnedFd::from_raw_fd(raw) });
                }
            }
            _ => {}
        }
    }
    Ok(Received {
        word: u64::from_ne_bytes(bytes),
        from,
        sender,
        file,
    })
}

/// Throws away the waiting messages, up to a number that a flood cannot turn into a hang.
pub fn drain(socket: BorrowedFd) {
    for _ in 0..1024 {
        if socket::recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()).is_err() {
            break;
        }
    }
}
