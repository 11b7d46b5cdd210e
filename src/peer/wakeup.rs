//! How a sleeping interface or service thread is woken.
//!
//! | The waker shares with it | It uses |
//! |---|---|
//! | A network namespace | The sleeper's own socket |
//! | Access through `/proc` | The relay pipe, which the service thread reads |
//! | Only memory | The doorbell, a futex on which a second thread waits |

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use nix::fcntl::OFlag;
use nix::unistd::pipe2;

use crate::error::{During, Result};
use crate::hash::mix;
use crate::os::datagram::{self, Name};
use crate::os::descriptor::{Descriptor, with_spare};
use crate::os::futex;
use crate::sync::lock;

/// This process's end of all three.
pub struct Wakeups {
    token: u64,
    /// The service thread's. Its name is also this process's [`OwnerId`](super::owner::OwnerId).
    pub socket: Mutex<Descriptor>,
    /// The end to read, and one to write. Without a writer, the pipe would always poll as hung up.
    pub relay: [Descriptor; 2],
    /// The numbers of the sockets that the doorbell wakes.
    listeners: Mutex<Vec<u64>>,
}

impl Wakeups {
    pub fn new(token: u64) -> Result<Self> {
        let socket = Self::bind_service(token)?;
        let (to_read, to_write) =
            pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).during("opening a pipe (see ulimit -n)")?;
        Ok(Self {
            token,
            socket: Mutex::new(socket),
            relay: [Descriptor::new(to_read)?, Descriptor::new(to_write)?],
            listeners: Mutex::new(vec![Name::service(token).number]),
        })
    }

    fn bind_service(token: u64) -> Result<Descriptor> {
        // Its name must end with this process.
        datagram::bind(Name::service(token)).inspect(Descriptor::keep_from_children)
    }

    /// Takes the service socket's name again, if the program has closed it.
    pub fn mend_socket(&self) {
        let mut socket = lock(&self.socket);
        if socket.get().is_err()
            && let Ok(again) = Self::bind_service(self.token)
        {
            *socket = again;
        }
    }

    /// Sends a wake-up to a socket of this network namespace.
    pub fn wake(&self, name: Name) {
        self.send(|socket| datagram::send(socket, &name.address(), 0, None));
    }

    pub fn wake_own(&self, number: u64) {
        let token = self.token;
        self.wake(Name { token, number });
    }

    /// Unread messages count against the socket that sent them, so one that is full gets a stand-in.
    pub fn send(&self, send: impl Fn(BorrowedFd) -> nix::Result<()>) {
        let sent = lock(&self.socket).get().map(&send);
        if matches!(sent, Err(_) | Ok(Err(nix::Error::EAGAIN))) {
            let _ = with_spare(|| datagram::open().map(|fresh| send(fresh.as_fd())));
        }
    }

    /// A socket that becomes readable when a peer wakes `number`. Call [`Self::forget`] at its end.
    pub fn listen(&self, number: u64) -> Result<Descriptor> {
        let token = self.token;
        datagram::bind(Name { token, number }).inspect(|_| lock(&self.listeners).push(number))
    }

    pub fn forget(&self, number: u64) {
        lock(&self.listeners).retain(|&other| other != number);
    }

    /// Sleeps until the doorbell is rung, and passes that on.
    pub fn answer_doorbell(&self, doorbell: &AtomicU32) {
        futex::wait_while_zero(doorbell);
        let rung = doorbell.swap(0, Acquire);
        for &number in lock(&self.listeners).iter() {
            if rung & bit(number) != 0 {
                self.wake_own(number);
            }
        }
    }
}

/// Sets a socket's bit in a peer's futex word. Sockets may share a bit, as a needless wake-up does no harm.
pub fn ring_doorbell(doorbell: &AtomicU32, number: u64) {
    doorbell.fetch_or(bit(number), Release);
    // Also if the bit was set: whoever set it may have died before this call.
    futex::wake_one(doorbell);
}

fn bit(number: u64) -> u32 {
    1 << (mix(number) % u64::from(u32::BITS))
}
