//! One anonymous object that holds all of a process's shared memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::ftruncate;

use crate::error::{During, Error, Result};
use crate::os::host::{limit, page_size};
use crate::shm::mapping::Mapping;
use crate::shm::segment::Segment;

/// A segment cannot grow, so it has this length from the start.
pub const SEGMENT_LEN: u64 = 1 << 40;

/// What an arena is made of, for its owner and its peers alike.
pub enum Store {
    File(OwnedFd),
    /// It lasts while any part of it is mapped.
    Segment(Segment),
}

impl Store {
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        match self {
            Self::File(file) => Mapping::new(file, offset, len),
            Self::Segment(segment) => segment.map(offset, len),
        }
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::File(file) => Some(file.as_fd()),
            Self::Segment(_) => None,
        }
    }
}

/// Sparse memory. Offsets are never used twice, so a peer's stale mapping can only ever show a
/// hole, and it cannot shrink, so no mapping of it can fault.
pub struct Arena {
    pub store: Store,
    end: Mutex<u64>,
    /// Keeps a segment in being.
    _first_page: Option<Mapping>,
}

impl Arena {
    /// In a sealed memfd.
    pub fn new() -> Result<Self> {
        let file = memfd_create(
            c"xpshm",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )
        .during("creating shared memory (see ulimit -n)")?;
        fchmod(&file, Mode::S_IRUSR | Mode::S_IWUSR).during("protecting shared memory")?;
        fcntl(
            &file,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL),
        )
        .during("sealing shared memory")?;
        Ok(Self {
            store: Store::File(file),
            end: Mutex::new(0),
            _first_page: None,
        })
    }

    pub fn in_segment() -> Result<Self> {
        let (segment, first_page) = Segment::create(SEGMENT_LEN)?;
        Ok(Self {
            store: Store::Segment(segment),
            end: Mutex::new(0),
            _first_page: Some(first_page),
        })
    }

    /// Maps at least `len` zeroed bytes, and gives their offset.
    pub fn allocate(&self, len: usize) -> Result<(u64, Mapping)> {
        let (step, most) = match self.store {
            // Passing the limit would raise SIGXFSZ.
            Store::File(_) => (
                "growing shared memory (see ulimit -f)",
                limit(Resource::RLIMIT_FSIZE).min(i64::MAX as u64),
            ),
            Store::Segment(_) => ("taking System V memory (1 TiB in all)", SEGMENT_LEN),
        };
        let too_large = Error::System(step, Errno::EFBIG);
        let len = len.checked_next_multiple_of(page_size()).ok_or(too_large)?;
        let offset = {
            let mut end = self.end.lock().unwrap_or_else(PoisonError::into_inner);
            let grown = end
                .checked_add(len as u64)
                .filter(|&n| n <= most)
                .ok_or(too_large)?;
            if let Some(file) = self.store.file() {
                ftruncate(file, grown as i64).during(step)?;
            }
            std::mem::replace(&mut *end, grown)
        };
        Ok((offset, self.store.map(offset, len)?))
    }

    /// Gives a range's pages back to the kernel, whoever still maps them.
    pub fn discard(&self, offset: u64, len: usize) {
        if let Some(file) = self.store.file() {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(file, hole, offset as i64, len as i64);
        } else if let Ok(range) = self.store.map(offset, len) {
            let _ = range.discard_pages();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn discarding_clears_one_block_and_no_other() {
        for arena in [Arena::new(), Arena::in_segment()].map(Result::unwrap) {
            let blocks = [(); 3].map(|()| arena.allocate(1).unwrap());
            for (_, block) in &blocks {
                block.word(0).store(7, Relaxed);
            }
            arena.discard(blocks[1].0, page_size());
            assert_eq!(blocks.map(|(_, it)| it.word(0).load(Relaxed)), [7, 0, 7]);
        }
    }

    #[test]
    fn a_used_up_segment_gives_an_error() {
        let arena = Arena::in_segment().unwrap();
        arena.allocate(SEGMENT_LEN as usize).unwrap();
        assert!(matches!(
            arena.allocate(1),
            Err(Error::System(_, Errno::EFBIG))
        ));
    }
}
