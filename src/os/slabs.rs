//! Private buffers of one size. Unlike `malloc`'s, their memory can go back to the system after a burst.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Each slab is twice as long as the one before, within these bounds.
const SLAB_BYTES: (usize, usize) = (32 << 10, 2 << 20);

pub struct Slabs {
    layout: Layout,
    slabs: RefCell<Vec<Slab>>,
    /// How much of the last slab has been handed out.
    used: Cell<usize>,
    /// Each spare buffer starts with the next one's address.
    spare: Cell<Option<NonNull<u8>>>,
    taken: Cell<usize>,
}

struct Slab {
    start: NonNull<c_void>,
    len: usize,
}

impl Slabs {
    /// `None` if there is no memory for the first slab.
    pub fn new(layout: Layout) -> Option<Self> {
        let (layout, _) = layout.extend(Layout::new::<[usize; 0]>()).ok()?;
        let slabs = Self {
            layout: Some(layout.pad_to_align()).filter(|it| it.size() > 0)?,
            slabs: RefCell::default(),
            used: Cell::new(0),
            spare: Cell::new(None),
            taken: Cell::new(0),
        };
        slabs.grow().map(|()| slabs)
    }

    /// A buffer, which lasts until it is given back or `self` is dropped.
    pub fn take(&self) -> Option<NonNull<u8>> {
        let buffer = match self.spare.get() {
            Some(buffer) => {
                // SAFETY: `give` wrote the link.
                self.spare.set(unsafe { buffer.cast().read() });
                buffer
            }
            None => (self.carve()).or_else(|| self.grow().and_then(|()| self.carve()))?,
        };
        self.taken.set(self.taken.get() + 1);
        Some(buffer)
    }

    /// # Safety
    /// The buffer came from [`Self::take`], and is not used again.
    pub unsafe fn give(&self, buffer: NonNull<u8>) {
        // SAFETY: by the contract it is ours, and the layout has room for a word.
        unsafe { buffer.cast().write(self.spare.replace(Some(buffer))) };
        self.taken.set(self.taken.get() - 1);
    }

    /// If no buffer is taken, unmaps all slabs but the first.
    pub fn shrink(&self) {
        if self.taken.get() == 0 && self.slabs.borrow().len() > 1 {
            self.spare.set(None);
            self.used.set(0);
            self.slabs.borrow_mut().truncate(1);
        }
    }

    fn carve(&self) -> Option<NonNull<u8>> {
        let slabs = self.slabs.borrow();
        let Slab { start, len } = *slabs.last()?;
        let address = (start.addr().get() + self.used.get()).next_multiple_of(self.layout.align());
        let offset = address - start.addr().get();
        (offset + self.layout.size() <= len).then(|| {
            self.used.set(offset + self.layout.size());
            // SAFETY: it is within the slab.
            unsafe { start.cast().add(offset) }
        })
    }

    #[cold]
    fn grow(&self) -> Option<()> {
        let last = self.slabs.borrow().last().map_or(0, |slab| slab.len);
        let least = self.layout.size().checked_add(self.layout.align())?;
        let len = (2 * last).clamp(SLAB_BYTES.0, SLAB_BYTES.1).max(least);
        self.slabs.borrow_mut().try_reserve(1).ok()?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks an unused range.
        let start =
            unsafe { mmap_anonymous(None, NonZeroUsize::new(len)?, access, MapFlags::MAP_PRIVATE) };
        let start = start.ok()?;
        self.slabs.borrow_mut().push(Slab { start, len });
        self.used.set(0);
        Some(())
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: none of its buffers is in use.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_apart_and_go_back_only_when_all_are_spare() {
        for (size, align) in [(1, 1), (300, 64), (16_500, 64), (100, 1 << 16)] {
            let slabs = Slabs::new(Layout::from_size_align(size, align).unwrap()).unwrap();
            for _ in 0..2 {
                let count = 1 + (1 << 18) / size.max(align);
                let mut buffers = Vec::from_iter((0..count).map(|_| slabs.take().unwrap()));
                buffers.sort();
                let addresses = Vec::from_iter(buffers.iter().map(|it| it.addr().get()));
                assert!(addresses.iter().all(|it| it.is_multiple_of(align)));
                assert!(addresses.is_sorted_by(|a, b| a + size.max(8) <= *b));
                for buffer in buffers {
                    slabs.shrink();
                    assert!(slabs.slabs.borrow().len() > 1);
                    // SAFETY: it was taken above.
                    unsafe { slabs.give(buffer) };
                }
                slabs.shrink();
                assert_eq!(slabs.slabs.borrow().len(), 1);
            }
        }
    }
}
