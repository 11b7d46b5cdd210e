//! Structs that differ between releases.
#![allow(unsafe_code)]

/// A C struct whose offsets come from the release table.
#[derive(Clone, Copy)]
pub struct Fields {
    start: *mut u8,
    len: usize,
}

impl Fields {
    /// # Safety
    /// `len` bytes at `start` may be written for as long as this is used.
    pub unsafe fn at(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    /// Zeroed, and never freed: UCX keeps it on its lists for good.
    pub fn leaked(len: usize) -> Self {
        Self {
            start: vec![0u64; len.div_ceil(8)].leak().as_mut_ptr().cast(),
            len,
        }
    }

    pub fn pointer(self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    pub fn set<T>(self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= self.len);
        // SAFETY: within the struct.
        unsafe { self.pointer(offset).cast::<T>().write_unaligned(value) };
    }

    /// The bytes after the text are still zero.
    pub fn set_text(self, offset: usize, text: &str) {
        text.bytes()
            .enumerate()
            .for_each(|(at, byte)| self.set(offset + at, byte));
    }
}
