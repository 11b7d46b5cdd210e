//! Unix datagram sockets with abstract names, which leave nothing behind. Nothing here blocks or
//! allocates.
#![allow(unsafe_code)]

use std::io::Write;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, sockopt};
use nix::sys::socket::{SockaddrLike, UnixAddr};

use super::descriptor::{Descriptor, with_spare};
use crate::error::{During, Result};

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
        let Self { token, number } = self;
        write!(&mut text[..], "xpshm-{token:016x}-{number:016x}").expect("a fixed length");
        UnixAddr::new_abstract(&text).expect("the name is short")
    }
}

/// A message of one word, and what the kernel says of its sender.
pub struct Received {
    pub word: u64,
    pub from: Option<UnixAddr>,
    pub sender: Option<libc::ucred>,
    pub file: Option<OwnedFd>,
}

/// A control message with one value. nix's wrappers keep theirs on the heap.
#[repr(C)]
struct Control<T> {
    header: libc::cmsghdr,
    value: T,
}

/// A socket that learns who sent each message. It gets a name of its own when it first sends.
pub fn open() -> Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None)
        .during("opening a socket (see ulimit -n)")?;
    socket::setsockopt(&socket, sockopt::PassCred, &true).during("setting up a socket")?;
    Ok(socket)
}

pub fn bind(name: Name) -> Result<Descriptor> {
    let socket = open()?;
    socket::bind(socket.as_raw_fd(), &name.address()).during("naming a socket")?;
    Descriptor::new(socket)
}

/// Whether a socket of this network namespace has the name. Its owner notices nothing.
pub fn is_bound(name: Name) -> Result<bool> {
    with_spare(
        || match socket::connect(open()?.as_raw_fd(), &name.address()) {
            Err(Errno::ECONNREFUSED) => Ok(false),
            outcome => outcome.map(|()| true).during("looking for a socket"),
        },
    )
}

pub fn send(
    socket: BorrowedFd,
    to: &UnixAddr,
    mut word: u64,
    file: Option<BorrowedFd>,
) -> nix::Result<()> {
    // SAFETY: zeros are valid in these structs, and all that the message points to outlasts the call.
    unsafe {
        let (mut part, mut control): (_, Control<RawFd>) = (part_for(&mut word), zeroed());
        let mut message: libc::msghdr = zeroed();
        (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
        if let Some(file) = file {
            control.header.cmsg_len = libc::CMSG_LEN(size_of::<RawFd>() as u32) as usize;
            control.header.cmsg_level = libc::SOL_SOCKET;
            control.header.cmsg_type = libc::SCM_RIGHTS;
            control.value = file.as_raw_fd();
            message.msg_control = (&raw mut control).cast();
            message.msg_controllen = size_of_val(&control);
        }
        Errno::result(libc::sendmsg(
            socket.as_raw_fd(),
            &message,
            libc::MSG_NOSIGNAL,
        ))
        .map(drop)
    }
}

/// The next message. With `take_file` off, the kernel closes any descriptors that came with it.
pub fn receive(socket: BorrowedFd, take_file: bool) -> nix::Result<Received> {
    /// The kernel writes them in this order.
    #[repr(C)]
    struct Controls(Control<libc::ucred>, Control<RawFd>);
    let mut word = 0;
    // SAFETY: zeros are valid in these structs, and all that the message points to outlasts the call.
    // A descriptor in it has just been opened for us.
    unsafe {
        let (mut part, mut controls): (_, Controls) = (part_for(&mut word), zeroed());
        let (mut message, mut from): (libc::msghdr, libc::sockaddr_un) = zeroed();
        (message.msg_name, message.msg_namelen) = ((&raw mut from).cast(), size_of_val(&from) as _);
        (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
        message.msg_control = (&raw mut controls).cast();
        let one_file = libc::CMSG_LEN(size_of::<RawFd>() as u32) as usize;
        message.msg_controllen = offset_of!(Controls, 1) + usize::from(take_file) * one_file;
        let flags = libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT;
        Errno::result(libc::recvmsg(socket.as_raw_fd(), &mut message, flags))?;
        let Controls(sender, file) = controls;
        Ok(Received {
            word,
            from: UnixAddr::from_raw((&raw const from).cast(), Some(message.msg_namelen)),
            sender: (sender.header.cmsg_type == libc::SCM_CREDENTIALS).then_some(sender.value),
            file: (file.header.cmsg_type == libc::SCM_RIGHTS)
                .then(|| OwnedFd::from_raw_fd(file.value)),
        })
    }
}

fn part_for(word: &mut u64) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::from_mut(word).cast(),
        iov_len: 8,
    }
}

/// Throws away the waiting messages, up to a number that a flood cannot turn into a hang.
pub fn drain(socket: BorrowedFd) {
    for _ in 0..1024 {
        if socket::recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()).is_err() {
            break;
        }
    }
}
