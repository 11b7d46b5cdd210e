//! Mappings of shared memory.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags};
use nix::sys::mman::{madvise, mmap, mmap_anonymous, munlock, munmap};
use nix::sys::stat::fstat;

use crate::error::{During, Error, Result};
use crate::os::host::{HUGE_PAGE_BYTES, page_size};
use crate::os::huge_pages;
use crate::span::SpanMut;

const ACCESS: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// What is made of whole huge pages, or has more than two, ends with one: in its file and in every process that maps it.
pub(super) fn alignment_for(len: usize) -> usize {
    let is_large = len > 2 * HUGE_PAGE_BYTES && len.is_multiple_of(page_size());
    if is_large || len.is_multiple_of(HUGE_PAGE_BYTES) {
        HUGE_PAGE_BYTES
    } else {
        page_size()
    }
}

/// A shared, writable mapping, which lasts as long as any of its clones. Its bytes are reached only as
/// atomics and spans.
#[derive(Clone, Debug)]
pub struct Mapping(Arc<Range>);

#[derive(Debug)]
struct Range {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and hands out only atomics and raw ranges.
unsafe impl Send for Range {}
// SAFETY: as above.
unsafe impl Sync for Range {}

impl Mapping {
    /// Maps a range of a file that cannot shrink. The range is checked, so no access can fault.
    pub fn of_file(file: BorrowedFd, offset: u64, len: usize) -> Result<Self> {
        let size = fstat(file).during("inspecting shared memory")?.st_size as u64;
        let length = Self::checked_len(size, offset, len)?;
        let (alignment, shared) = (alignment_for(len), MapFlags::MAP_SHARED);
        // SAFETY: the kernel picks an unused range, which nobody else knows of. What the file does not
        // take of a reservation is given back.
        let start = unsafe {
            if alignment == page_size() {
                mmap(None, length, ACCESS, shared, file, offset as i64)
            } else {
                let (room, private) = (length.saturating_add(alignment), MapFlags::MAP_PRIVATE);
                mmap_anonymous(None, room, ProtFlags::PROT_NONE, private).and_then(|first| {
                    let before = (first.addr().get() + len).wrapping_neg() % alignment;
                    let (place, fixed) = (first.byte_add(before), shared | MapFlags::MAP_FIXED);
                    let mapped = mmap(
                        Some(place.addr()),
                        length,
                        ACCESS,
                        fixed,
                        file,
                        offset as i64,
                    );
                    let _ = munmap(first, before);
                    let _ = munmap(place.byte_add(len), alignment - before);
                    mapped.inspect_err(|_| _ = munmap(place, len))
                })
            }
        };
        let start = start.during("mapping shared memory (see ulimit -v and vm.max_map_count)")?;
        // SAFETY: it has just been mapped.
        Ok(unsafe { Self::adopt(start, len) })
    }

    /// # Safety
    /// The range is a writable mapping that cannot fault, and that nothing else unmaps.
    pub(super) unsafe fn adopt(start: NonNull<c_void>, len: usize) -> Self {
        Self(Arc::new(Range { start, len }))
    }

    /// Memory in which each word is one of loom's atomics.
    #[cfg(loom)]
    pub fn for_model(len: usize) -> Self {
        use crate::sync::Word;
        let length = NonZeroUsize::new(len).unwrap();
        // SAFETY: the range is new, and has room for these words.
        unsafe {
            let start = mmap_anonymous(None, length, ACCESS, MapFlags::MAP_PRIVATE).unwrap();
            (0..len / 8).for_each(|index| start.cast::<Word>().add(index).write(Word::new(0)));
            Self::adopt(start, len)
        }
    }

    /// `len`, if the range starts on a page of something that has `size` bytes, and ends within it.
    pub(super) fn checked_len(size: u64, offset: u64, len: usize) -> Result<NonZeroUsize> {
        let fits = offset <= size && len as u64 <= size - offset;
        NonZeroUsize::new(len)
            .filter(|_| fits && offset.is_multiple_of(page_size() as u64))
            .ok_or(Error::Malformed("place in shared memory"))
    }

    #[inline]
    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: the range stays mapped while it is borrowed, and holds nothing but atomics.
        unsafe { SpanMut::new(self.0.start.as_ptr().cast(), self.0.len) }
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn has_clones(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Gives back the pages after the first `kept` bytes, whoever else maps them. They then read as zeros.
    pub fn discard_pages(&self, kept: usize) {
        self.discard_range(kept..self.len());
    }

    /// The same for the whole pages in a range of offsets.
    pub fn discard_range(&self, range: std::ops::Range<usize>) {
        let start = range.start.next_multiple_of(page_size());
        let end = range.end.min(self.len());
        let end = if end == self.len() {
            end
        } else {
            end - end % page_size()
        };
        if start < end {
            // SAFETY: the range stays mapped, and any process may change its bytes at any time.
            unsafe {
                let first = self.0.start.byte_add(start);
                // After `mlockall`, the advice would be refused.
                let _ = munlock(first, end - start);
                let _ = madvise(first, end - start, MmapAdvise::MADV_REMOVE);
            }
        }
    }

    /// Has the kernel move the last bytes to a huge page, which takes Linux 6.1. Returns whether it has.
    pub fn make_end_huge(&self) -> bool {
        const MADV_COLLAPSE: libc::c_int = 25;
        self.len()
            .checked_sub(HUGE_PAGE_BYTES)
            .is_some_and(|start| {
                let first = self.span().part(start, HUGE_PAGE_BYTES).as_ptr().cast();
                // SAFETY: it changes neither the mapping nor its bytes.
                huge_pages::are_allowed()
                    && unsafe { libc::madvise(first, HUGE_PAGE_BYTES, MADV_COLLAPSE) } == 0
            })
    }

    /// A core dump would give memory to each page that was never used.
    pub(super) fn keep_from_core_dumps(&self) {
        // SAFETY: it changes neither the mapping nor its bytes.
        let _ = unsafe { madvise(self.0.start, self.0.len, MmapAdvise::MADV_DONTDUMP) };
    }

    /// Puts private zeros in its place. A mapping of any part of a dead peer's arena keeps all of it.
    pub fn let_go(&self) {
        let Range { start, len } = *self.0;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        let length = NonZeroUsize::new(len).expect("no mapping is empty");
        // SAFETY: the range stays mapped throughout, and any process could have zeroed it. A failed
        // MAP_FIXED can leave a hole, and UCX's hook of `mremap` drops the last argument.
        unsafe {
            if let Ok(zeros) = mmap_anonymous(None, length, ACCESS, flags) {
                let how = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                if libc::syscall(libc::SYS_mremap, zeros, len, len, how, start) == -1 {
                    let _ = munmap(zeros, len);
                }
            }
        }
    }

    /// Keeps the mapping for as long as the process lives, and out of its forked children.
    pub fn keep_from_children(self) -> Result<()> {
        assert!(!self.has_clones());
        // SAFETY: a child cannot reach the range, as the mapping is forgotten.
        unsafe { madvise(self.0.start, self.0.len, MmapAdvise::MADV_DONTFORK) }
            .during("madvise")?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}
