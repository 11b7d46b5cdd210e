//! What an arena is made of, for its owner and its peers alike.
//!
//! A peer that maps a range of a file holds a lock on it, through an open file description that only
//! the mapping keeps. So the kernel itself tells the owner when the last such mapping has gone.

use std::io::Write;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::stat::Mode;

use super::mapping::Mapping;
use super::segment::Segment;
use crate::error::{During, Result};
use crate::os::descriptor::Descriptor;

pub enum Store {
    File(Descriptor),
    /// It lasts while any part of it is mapped. Nothing tells who maps which part.
    Segment(Segment),
}

impl Store {
    /// For the owner.
    pub(super) fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        match self {
            Self::File(file) => {
                let mapping = Mapping::of_file(file.get()?, offset, len)?;
                // Another thread may have replaced the descriptor in between.
                file.get().map(|_| mapping)
            }
            Self::Segment(segment) => segment.map(offset, len),
        }
    }

    /// For a peer. The owner does not reuse the range while the mapping or this description lasts.
    pub fn map_and_hold(&self, offset: u64, len: usize) -> Result<Mapping> {
        let mapping = self.map(offset, len)?;
        mapping.keep_from_core_dumps();
        if let Self::File(file) = self {
            let range = lock_on(offset..offset + len as u64, libc::F_RDLCK);
            match fcntl(file.get()?, FcntlArg::F_OFD_SETLK(&range)) {
                // Where there are no such locks, the owner reuses nothing.
                Ok(_) | Err(Errno::EINVAL) => {}
                Err(errno) => return Err(errno).during("holding shared memory"),
            }
        }
        Ok(mapping)
    }

    /// Whether any peer maps part of the range. `None` if that cannot be known.
    pub(super) fn is_held(&self, range: Range<u64>) -> Option<bool> {
        let file = self.file()?.get().ok()?;
        // The first kind of query would miss a lock on our own description, and the second shows
        // nothing of whether there are such locks at all.
        fcntl(
            file,
            FcntlArg::F_OFD_GETLK(&mut lock_on(0..1, libc::F_WRLCK)),
        )
        .ok()?;
        let mut found = lock_on(range, libc::F_WRLCK);
        fcntl(file, FcntlArg::F_GETLK(&mut found)).ok()?;
        Some(found.l_type != libc::F_UNLCK as i16)
    }

    /// The same file through a description of its own, if `/proc` gives one.
    pub fn reopened(&self) -> Option<Self> {
        let (file, mut path) = (self.file()?, Vec::new());
        file.get().ok()?;
        write!(path, "/proc/self/fd/{}", file.number()).ok()?;
        let again = open(&path[..], OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let again = Descriptor::new(again).ok()?;
        (again.inode() == file.inode()).then_some(Self::File(again))
    }

    pub fn file(&self) -> Option<&Descriptor> {
        match self {
            Self::File(file) => Some(file),
            Self::Segment(_) => None,
        }
    }
}

fn lock_on(range: Range<u64>, kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start as i64,
        l_len: (range.end - range.start) as i64,
        l_pid: 0,
    }
}
