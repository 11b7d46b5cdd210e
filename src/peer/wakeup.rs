//! How a sleeping interface is woken: through its socket, or by the bell in its process's header.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::error::Result;
use crate::os::datagram::{self, Name};
use crate::os::futex;
use crate::os::hooks;
use crate::runtime::{Process, lock};

/// A descriptor that becomes readable when a peer wakes the interface at an arena offset.
pub struct WakeupFd {
    socket: OwnedFd,
    process: &'static Process,
    name: Name,
}

impl WakeupFd {
    pub fn new(process: &'static Process, offset: u64) -> Result<Self> {
        process.check_not_inherited()?;
        let name = Name {
            token: process.id.token,
            number: offset,
        };
        let socket = datagram::bind(name)?;
        lock(&process.bell.listeners).push(name);
        Ok(Self {
            socket,
            process,
            name,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn reset(&self) {
        datagram::drain(self.socket.as_fd());
    }
}

impl Drop for WakeupFd {
    fn drop(&mut self) {
        // A fork may have caught the bell's thread with the lock.
        if !self.process.is_inherited() {
            lock(&self.process.bell.listeners).retain(|name| name.number != self.name.number);
        }
    }
}

/// For peers that share nothing with us but memory. They set a socket's bit in a futex word, and a
/// thread passes that on. Sockets may share a bit, as a needless wake-up does no harm.
#[derive(Default)]
pub struct Doorbell {
    listeners: Mutex<Vec<Name>>,
}

impl Doorbell {
    pub fn ring(word: &AtomicU32, number: u64) {
        word.fetch_or(bit(number), Release);
        // Also if the bit was set: whoever set it may have died before this call.
        futex::wake_one(word);
    }

    pub fn start(process: &'static Process) -> Result<()> {
        lock(&process.bell.listeners).push(Name::service(process.id.token));
        let word = process.header.bell();
        hooks::spawn_without_signals(move || {
            loop {
                futex::wait_while_zero(word);
                let rung = word.swap(0, Acquire);
                for &name in lock(&process.bell.listeners).iter() {
                    if rung & bit(name.number) != 0 {
                        process.service.wake(name);
                    }
                }
            }
        })
    }
}

fn bit(number: u64) -> u32 {
    1 << (crate::hash::mix(number) % u64::from(u32::BITS))
}
