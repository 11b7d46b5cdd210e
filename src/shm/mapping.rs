//! Mappings of shared memory.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munlock, munmap};
use nix::sys::stat::fstat;

use crate::cpu::copy::CACHE_LINE;
use crate::error::{During, Error, Result};
use crate::os::host::page_size;
use crate::span::Span;

/// A shared, writable mapping. Its bytes are reached only as atomics and spans.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and hands out only atomics and raw ranges.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a range of a file that cannot shrink. The range is checked, so no access can fault.
    pub fn new(file: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        let size = fstat(&file).during("inspecting shared memory")?.st_size as u64;
        let length = Self::checked_len(size, offset, len)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            mmap(
                None,
                length,
                access,
                MapFlags::MAP_SHARED,
                file,
                offset as i64,
            )
        }
        .during("mapping shared memory (see ulimit -v and vm.max_map_count)")?;
        Ok(Self { start, len })
    }

    /// # Safety
    /// The range is a shared, writable mapping that cannot fault, and that nothing else unmaps.
    pub(crate) unsafe fn adopt(start: NonNull<c_void>, len: usize) -> Self {
        Self { start, len }
    }

    /// `len`, if the range starts on a page of something that has `size` bytes, and ends within it.
    pub(crate) fn checked_len(size: u64, offset: u64, len: usize) -> Result<NonZeroUsize> {
        let fits = offset <= size && len as u64 <= size - offset;
        NonZeroUsize::new(len)
            .filter(|_| fits && offset.is_multiple_of(page_size() as u64))
            .ok_or(Error::Malformed("place in shared memory"))
    }

    /// Gives the pages back to the kernel, whoever else maps them. They then read as zeros.
    pub fn discard_pages(&self) -> Result<()> {
        // SAFETY: the range stays mapped, and any process may change its bytes at any time.
        unsafe {
            // After `mlockall`, the advice would be refused.
            let _ = munlock(self.start, self.len);
            madvise(self.start, self.len, MmapAdvise::MADV_REMOVE).during("freeing pages")
        }
    }

    /// Keeps the mapping for as long as the process lives, and out of its forked children.
    pub fn keep_from_children(self) -> Result<()> {
        // SAFETY: a child cannot reach the range, as the mapping is forgotten.
        unsafe { madvise(self.start, self.len, MmapAdvise::MADV_DONTFORK) }.during("madvise")?;
        std::mem::forget(self);
        Ok(())
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the range stays mapped while it is borrowed, and holds no Rust value.
        unsafe { Span::new(self.start.as_ptr().cast(), self.len) }
    }

    /// The word at a byte offset, which is rounded down to a multiple of 8.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: in bounds and aligned, and every process treats it as an atomic.
        unsafe { AtomicU64::from_ptr(self.span().part(offset & !7, 8).as_ptr().cast()) }
    }

    /// As [`Self::word`], with the `len` bytes that follow it.
    #[inline]
    pub fn record(&self, offset: usize, len: usize) -> (&AtomicU64, Span<'_>) {
        Records(self.span()).at(offset, len)
    }

    /// A part of the mapping, from a byte offset that is rounded down to a multiple of 8.
    #[inline]
    pub fn records(&self, offset: usize, len: usize) -> Records<'_> {
        Records(self.span().part(offset & !7, len))
    }

    /// Gets sole ownership of the cache lines of a part of the mapping, whose contents are lost.
    ///
    /// A store to each line does it fastest. Prefetches are dropped once a few are under way, and on some
    /// CPUs do not take a line from those that share it.
    #[inline(always)]
    pub fn take_over(&self, lines: Span) {
        let lines = self.own(lines);
        for offset in (0..lines.len()).step_by(CACHE_LINE) {
            // SAFETY: within the mapping, which is writable and cannot fault.
            unsafe { lines.as_ptr().add(offset).write_volatile(0) };
        }
    }

    /// Reads a part of the mapping from memory into the caches. Four streams at once bring it a quarter
    /// sooner than the one of a plain copy.
    #[inline(always)]
    pub fn pull(&self, lines: Span) {
        const STREAMS: usize = 4;
        let lines = self.own(lines);
        let each = lines.len() / (STREAMS * CACHE_LINE) * CACHE_LINE;
        for offset in (0..each).step_by(CACHE_LINE) {
            for stream in 0..STREAMS {
                // SAFETY: within the mapping, which cannot fault.
                unsafe { lines.as_ptr().add(stream * each + offset).read_volatile() };
            }
        }
    }

    /// # Panics
    /// Unless `part` lies in the mapping.
    #[inline(always)]
    fn own(&self, part: Span) -> Span<'_> {
        let offset = part.address().wrapping_sub(self.span().address());
        self.span().part(offset as usize, part.len())
    }

    /// The 32-bit word at a byte offset, which is rounded down to a multiple of 4.
    #[inline]
    pub fn half_word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: in bounds and aligned, and every process treats it as an atomic.
        unsafe { AtomicU32::from_ptr(self.span().part(offset & !3, 4).as_ptr().cast()) }
    }
}

/// A part of a mapping that starts on a word.
#[derive(Clone, Copy)]
pub struct Records<'a>(Span<'a>);

impl<'a> Records<'a> {
    /// As [`Mapping::record`].
    #[inline]
    pub fn at(self, offset: usize, len: usize) -> (&'a AtomicU64, Span<'a>) {
        let whole = self.0.part(offset & !7, 8 + len);
        // SAFETY: in bounds and aligned, and every process treats it as an atomic.
        let word = unsafe { AtomicU64::from_ptr(whole.as_ptr().cast()) };
        (word, whole.part(8, len))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}
