//! One anonymous file that holds all of a process's shared memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::ftruncate;

use super::host::{limit, page_size};
use super::mapping::Mapping;
use crate::error::{During, Error, Result};

/// A sparse memfd. Offsets are never used twice, so a peer's stale mapping can only ever show a
/// hole, and the file is sealed against shrinking, so no mapping of it can fault.
pub struct Arena {
    file: OwnedFd,
    end: Mutex<u64>,
}

impl Arena {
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
            file,
            end: Mutex::new(0),
        })
    }

    /// Maps at least `len` zeroed bytes, and gives their offset.
    pub fn allocate(&self, len: usize) -> Result<(u64, Mapping)> {
        const GROWING: &str = "growing shared memory (see ulimit -f)";
        let too_large = Error::System(GROWING, Errno::EFBIG);
        let len = len.checked_next_multiple_of(page_size()).ok_or(too_large)?;
        let offset = {
            let mut end = self.end.lock().unwrap_or_else(PoisonError::into_inner);
            // Passing the limit would raise SIGXFSZ.
            let most = limit(Resource::RLIMIT_FSIZE).min(i64::MAX as u64);
            let grown = end
                .checked_add(len as u64)
                .filter(|&n| n <= most)
                .ok_or(too_large)?;
            ftruncate(&self.file, grown as i64).during(GROWING)?;
            std::mem::replace(&mut *end, grown)
        };
        Ok((offset, Mapping::new(&self.file, offset, len)?))
    }

    /// Gives a range's pages back to the kernel, whoever still maps them.
    pub fn discard(&self, offset: u64, len: usize) {
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.file, hole, offset as i64, len as i64);
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
