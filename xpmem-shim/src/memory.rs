//! The address space: its pages, its end, and anonymous mappings.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ops::Range;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

use crate::error::Error;

/// The size of a page, to which segments and attachments are aligned.
pub fn page_size() -> usize {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The end of the addresses that the kernel hands out unasked.
pub fn end_of_user_space() -> usize {
    if cfg!(target_arch = "x86_64") {
        return (1 << 47) - page_size();
    }
    // Elsewhere the kernel's configuration sets the width. The first stack lies near the end.
    // SAFETY: getauxval has no preconditions.
    (unsafe { libc::getauxval(libc::AT_RANDOM) } as usize).next_power_of_two()
}

/// Private anonymous memory, unmapped on drop.
pub(crate) struct Mapping(Range<usize>);

impl Mapping {
    pub(crate) fn new(len: usize, protection: ProtFlags) -> Result<Self, Error> {
        let size = NonZeroUsize::new(len).ok_or(Error::Range { start: 0, len })?;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel picks a free address.
        let start = unsafe { mmap_anonymous(None, size, protection, flags) }
            .map_err(|errno| Error::Call {
                call: "mmap",
                errno: errno as i32,
            })?
            .as_ptr() as usize;
        Ok(Self(start..start + len))
    }

    pub(crate) fn address(&self) -> usize {
        self.0.start
    }

    /// Whether the kernel agreed to zero the memory in forked children.
    pub(crate) fn wipe_on_fork(&self) -> bool {
        // SAFETY: the range is ours, and its contents in this process do not change.
        unsafe { libc::madvise(self.0.start as *mut _, self.0.len(), libc::MADV_WIPEONFORK) == 0 }
    }

    /// Whether nothing has been mapped over any part.
    #[cfg(feature = "hpe")]
    pub(crate) fn is_intact(&self) -> bool {
        // The kernel takes this advice only for private anonymous memory.
        self.wipe_on_fork()
    }

    /// Unmaps all but the part `taken`, which has a new owner.
    #[cfg(feature = "hpe")]
    pub(crate) fn unmap_around(self, taken: Range<usize>) {
        let Range { start, end } = self.0;
        std::mem::forget(self);
        drop(Self(start..taken.start));
        drop(Self(taken.end..end));
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the range is ours, and no reference to it was handed out.
            unsafe { libc::munmap(self.0.start as *mut _, self.0.len()) };
        }
    }
}
