//! The shared range itself: its memory, its rights, and the copy that a forked child gets.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::{ptr, slice};

use crate::extents::Run;
use crate::next::{self, Address};

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub struct Pages {
    pub base: Address,
    pub len: usize,
    shift: u32,
    /// At a block's first page, how many it has. Elsewhere 0.
    pub lengths: &'static [AtomicU32],
    /// How each page's rights differ from reading and writing, and whether any ever did.
    rights: &'static [AtomicU8],
    any_rights: AtomicBool,
    /// Private room for a child's copy. It is held from the start, so that no fork can lack it.
    spare: Address,
    /// How many bytes a core dump has. Dumping a page that was never used would give it memory.
    dumped: AtomicUsize,
    /// Whether this is a forked child, whose range is ordinary memory.
    private: AtomicBool,
}

pub fn page_size() -> usize {
    // SAFETY: no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub fn errno() -> c_int {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() = value };
}

/// A system call on memory of ours that UCX's and MPI's hooks, which take locks, do not see.
fn unhooked(number: c_long, start: Address, len: usize, argument: c_int) -> bool {
    // SAFETY: callers pass a part of the range or of the spare room, on which Rust has no claim.
    unsafe { next::syscall::call(number, start, len, argument as usize, 0, 0, 0) == 0 }
}

fn map_private(len: usize) -> Option<Address> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses an unused place.
    let start = unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, flags, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start as Address)
}

/// Whether `mlockall` gives memory to every new mapping.
pub fn new_mappings_are_locked() -> bool {
    map_private(1).is_some_and(|page| {
        let locked = !unhooked(libc::SYS_madvise, page, 1, libc::MADV_DONTNEED);
        unhooked(libc::SYS_munmap, page, 1, 0);
        locked
    })
}

impl Pages {
    /// # Safety
    ///
    /// The range is a zeroed shared mapping that stays for good, and that nothing else uses.
    pub unsafe fn new(base: Address, len: usize) -> Option<Self> {
        let count = len / page_size();
        let spare = map_private(len + count * (size_of::<AtomicU32>() + size_of::<AtomicU8>()))?;
        let lengths = (spare + len) as *const AtomicU32;
        // SAFETY: the tables lie after the spare room, are zeroed, and are never unmapped.
        let (lengths, rights) = unsafe {
            let rights = slice::from_raw_parts(lengths.add(count).cast(), count);
            (slice::from_raw_parts(lengths, count), rights)
        };
        unhooked(libc::SYS_madvise, spare, len, libc::MADV_DONTDUMP);
        unhooked(libc::SYS_madvise, base, len, libc::MADV_DONTDUMP);
        // A child that gets past us must not write to its parent's blocks.
        unhooked(libc::SYS_madvise, base, len, libc::MADV_DONTFORK);
        Some(Self {
            base,
            len,
            shift: page_size().trailing_zeros(),
            lengths,
            rights,
            any_rights: AtomicBool::new(false),
            spare,
            dumped: AtomicUsize::new(0),
            private: AtomicBool::new(false),
        })
    }

    pub fn holds(&self, address: Address) -> bool {
        address.wrapping_sub(self.base) < self.len
    }

    pub fn is_private(&self) -> bool {
        self.private.load(Relaxed)
    }

    pub fn bytes(&self, pages: usize) -> usize {
        pages << self.shift
    }

    /// How many pages `bytes` need.
    pub fn count(&self, bytes: usize) -> usize {
        (bytes + self.bytes(1) - 1) >> self.shift
    }

    pub fn address(&self, page: usize) -> Address {
        self.base + self.bytes(page)
    }

    pub fn page(&self, address: Address) -> usize {
        (address - self.base) >> self.shift
    }

    /// The pages that a system call's arguments name, if they are valid and all shared.
    pub fn named(&self, start: Address, len: usize) -> Option<Run> {
        let inside = self.holds(start) && len <= self.base + self.len - start;
        (inside && start.is_multiple_of(self.bytes(1)) && !self.is_private())
            .then(|| self.page(start)..self.page(start) + self.count(len))
    }

    fn call(&self, number: c_long, run: &Run, argument: c_int) -> bool {
        unhooked(
            number,
            self.address(run.start),
            self.bytes(run.len()),
            argument,
        )
    }

    /// Advice that takes no page away.
    pub fn advise(&self, run: &Run, advice: c_int) -> bool {
        self.call(libc::SYS_madvise, run, advice)
    }

    /// Has a core dump include all up to the end of `run`. One thread calls it at a time.
    pub fn dump_through(&self, run: &Run) {
        if self.bytes(run.end) > self.dumped.load(Relaxed) {
            let from = self.dumped.load(Relaxed);
            let to = self.bytes(run.end).next_multiple_of(4 << 20).min(self.len);
            unhooked(
                libc::SYS_madvise,
                self.base + from,
                to - from,
                libc::MADV_DODUMP,
            );
            self.dumped.store(to, Relaxed);
        }
    }

    /// Zeroes pages by giving their memory back. Registration caches hook the C library's
    /// `madvise` and may allocate there, so the caller holds no lock.
    pub fn empty(&self, run: &Run) -> bool {
        let advice = match self.is_private() {
            true => libc::MADV_DONTNEED,
            false => libc::MADV_REMOVE,
        };
        let (start, len) = (self.address(run.start), self.bytes(run.len()));
        // SAFETY: the caller, or the program, has given up the bytes.
        let empty = || unsafe { next::madvise::call(start, len, advice) == 0 };
        // Older kernels want the right to write.
        empty() || (errno() == libc::EACCES && self.with_access(run, empty))
    }

    /// As [`Pages::empty`], for pages that are no block's. They end up zeroed in any case.
    pub fn release(&self, run: &Run) {
        let emptied = self.empty(run) || (self.call(libc::SYS_munlock, run, 0) && self.empty(run));
        if !emptied {
            // SAFETY: the pages are the caller's, and writable.
            unsafe {
                ptr::write_bytes(self.address(run.start) as *mut u8, 0, self.bytes(run.len()))
            };
        }
    }

    /// Notes what the program has set with `mprotect`.
    pub fn note_rights(&self, run: Run, rights: c_int) {
        self.any_rights.store(true, Relaxed);
        for page in &self.rights[run] {
            page.store((rights ^ READ_WRITE) as u8, Relaxed);
        }
    }

    /// Makes a freed block's pages ordinary again.
    pub fn reset_rights(&self, run: &Run) {
        self.each_protected(run, |part, _| {
            self.call(libc::SYS_mprotect, &part, READ_WRITE);
            self.note_rights(part, READ_WRITE);
        });
    }

    fn each_protected(&self, run: &Run, visit: impl Fn(Run, c_int)) {
        if !self.any_rights.load(Relaxed) {
            return;
        }
        let mut start = run.start;
        for part in self.rights[run.clone()].chunk_by(|a, b| a.load(Relaxed) == b.load(Relaxed)) {
            let difference = c_int::from(part[0].load(Relaxed));
            if difference != 0 {
                visit(start..start + part.len(), difference ^ READ_WRITE);
            }
            start += part.len();
        }
    }

    fn with_access<T>(&self, run: &Run, work: impl FnOnce() -> T) -> T {
        self.protect(run, READ_WRITE);
        let result = work();
        self.protect(run, 0);
        result
    }

    /// Gives protected pages their noted rights, and `extra`.
    fn protect(&self, run: &Run, extra: c_int) {
        self.each_protected(run, |part, rights| {
            self.call(libc::SYS_mprotect, &part, rights | extra);
        });
    }

    /// Copies every block to the spare room.
    pub fn take_snapshot(&self) {
        // SAFETY: zeros are a valid `sysinfo`.
        let has_swap = unsafe {
            let mut system: libc::sysinfo = std::mem::zeroed();
            libc::sysinfo(&mut system) != 0 || system.totalswap > 0
        };
        let mut page = 0;
        while page < self.count(self.dumped.load(Relaxed)) {
            let block = page..page + self.lengths[page].load(Relaxed) as usize;
            if !block.is_empty() {
                self.with_access(&block, || self.copy_out(&block, has_swap));
            }
            page = block.end.max(page + 1);
        }
    }

    /// Skips pages that were never touched, unless they might be ones that were swapped out.
    fn copy_out(&self, block: &Run, has_swap: bool) {
        const BATCH: usize = 512;
        for first in block.clone().step_by(BATCH) {
            let resident = &mut [1; BATCH][..BATCH.min(block.end - first)];
            let (start, len) = (self.address(first), self.bytes(resident.len()));
            // SAFETY: there is a byte for each page.
            if !has_swap && unsafe { libc::mincore(start as _, len, resident.as_mut_ptr()) } != 0 {
                resident.fill(1);
            }
            let mut offset = self.bytes(first);
            for part in resident.chunk_by(|a, b| a & 1 == b & 1) {
                let (from, to, len) = (
                    self.base + offset,
                    self.spare + offset,
                    self.bytes(part.len()),
                );
                if part[0] & 1 != 0 {
                    // One call is quicker than a fault for each page.
                    unhooked(libc::SYS_madvise, to, len, libc::MADV_POPULATE_WRITE);
                    // SAFETY: both are mapped. Bytes that others write meanwhile are only copied.
                    unsafe { libc::memcpy(to as _, from as _, len) };
                }
                offset += len;
            }
        }
    }

    /// Gives back the memory of the spare room.
    pub fn drop_snapshot(&self) {
        unhooked(libc::SYS_munlock, self.spare, self.len, 0);
        unhooked(libc::SYS_madvise, self.spare, self.len, libc::MADV_DONTNEED);
    }

    /// In a forked child, puts the copy in the place of the shared range.
    pub fn adopt_snapshot(&self) {
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        let Self {
            spare, len, base, ..
        } = *self;
        // SAFETY: both ranges are ours, and this is the only thread.
        if unsafe { next::syscall::call(libc::SYS_mremap, spare, len, len, flags, base, 0) } < 0 {
            std::process::abort();
        }
        self.private.store(true, Relaxed);
        unhooked(
            libc::SYS_madvise,
            base,
            self.dumped.load(Relaxed),
            libc::MADV_DODUMP,
        );
        self.protect(&(0..self.rights.len()), 0);
    }
}
