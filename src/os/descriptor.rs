//! Descriptors in a table that belongs to the program, which may close, replace or use up any of them.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::fork::{self, PerProcess};
use crate::error::{During, Error, Result};
use crate::sync::lock;

/// A descriptor that is used, and closed, only while its number still names the file that we opened.
#[derive(Debug)]
pub struct Descriptor {
    number: RawFd,
    /// The file's device and inode.
    identity: [u64; 2],
}

fn identity(number: RawFd) -> Option<[u64; 2]> {
    // SAFETY: `fstat` takes any number, and fills a struct for which zeros are valid too.
    unsafe {
        let mut file: libc::stat = std::mem::zeroed();
        (libc::fstat(number, &mut file) == 0).then_some([file.st_dev, file.st_ino])
    }
}

impl Descriptor {
    pub fn new(mut file: OwnedFd) -> Result<Self> {
        const STEP: &str = "keeping a descriptor (see ulimit -n)";
        // A program that has closed a standard stream may still write to it.
        if file.as_raw_fd() <= libc::STDERR_FILENO {
            let higher = fcntl(&file, FcntlArg::F_DUPFD_CLOEXEC(3)).during(STEP)?;
            // SAFETY: the kernel has just opened it for us.
            file = unsafe { OwnedFd::from_raw_fd(higher) };
        }
        let number = file.into_raw_fd();
        let identity = identity(number).ok_or(Error::System(STEP, Errno::EBADF))?;
        Ok(Self { number, identity })
    }

    /// The descriptor, for one call. It costs a system call.
    pub fn get(&self) -> Result<BorrowedFd<'_>> {
        if identity(self.number) != Some(self.identity) {
            return Err(Error::System(
                "the program has closed a descriptor of xpshm's",
                Errno::EBADF,
            ));
        }
        // SAFETY: it is open, and we close it only when this is dropped.
        Ok(unsafe { BorrowedFd::borrow_raw(self.number) })
    }

    pub fn number(&self) -> RawFd {
        self.number
    }

    pub fn inode(&self) -> u64 {
        self.identity[1]
    }

    /// Makes this the one descriptor that forked children close at once.
    pub fn keep_from_children(&self) {
        static CHOSEN: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
        static HOOKED: AtomicBool = AtomicBool::new(false);
        extern "C" fn close_chosen() {
            let [number, identity @ ..] = CHOSEN.each_ref().map(|word| word.load(Relaxed));
            let number = number as RawFd;
            drop(Descriptor { number, identity });
        }
        let words = [self.number as u64, self.identity[0], self.identity[1]];
        (CHOSEN.iter().zip(words)).for_each(|(place, word)| place.store(word, Relaxed));
        if !HOOKED.swap(true, Relaxed) {
            fork::in_child(close_chosen);
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: it is still ours.
            unsafe { libc::close(self.number) };
        }
    }
}

#[derive(Default)]
struct Reserve {
    holders: usize,
    spare: Option<Descriptor>,
}

static RESERVE: PerProcess<Mutex<Reserve>> = PerProcess::new();

impl Reserve {
    fn refill(&mut self) {
        if self.holders == 0 {
            self.spare = None;
        } else if self.spare.is_none() {
            let flags = SockFlag::SOCK_CLOEXEC;
            let any = socket(AddressFamily::Unix, SockType::Datagram, flags, None);
            self.spare = any.ok().and_then(|file| Descriptor::new(file).ok());
        }
    }
}

/// While one of these exists, a descriptor is set aside for [`with_spare`].
pub struct Spare(fork::Birth);

impl Spare {
    pub fn set_aside() -> Self {
        let mut reserve = lock(RESERVE.get());
        reserve.holders += 1;
        reserve.refill();
        Self(fork::Birth::now())
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            let mut reserve = lock(RESERVE.get());
            reserve.holders -= 1;
            reserve.refill();
        }
    }
}

/// Runs work that needs one descriptor for a moment, even if the program has taken all the others.
pub fn with_spare<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    match work() {
        Err(Error::System(_, Errno::EMFILE)) => {
            drop(lock(RESERVE.get()).spare.take());
            let outcome = work();
            lock(RESERVE.get()).refill();
            outcome
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_has_passed_to_another_file_is_neither_used_nor_closed() {
        let ours = Descriptor::new(tempfile::tempfile().unwrap().into()).unwrap();
        let (number, users) = (ours.number(), tempfile::tempfile().unwrap());
        assert!(ours.get().is_ok());
        // SAFETY: the test owns both.
        let replaced = unsafe { OwnedFd::from_raw_fd(libc::dup2(users.as_raw_fd(), number)) };
        assert!(ours.get().is_err());
        drop(ours);
        assert_eq!(identity(replaced.as_raw_fd()), identity(users.as_raw_fd()));
    }
}
