//! Ranges of memory that other processes may write, and so that Rust never refers to.
#![allow(unsafe_code)]

use std::marker::PhantomData;

/// A range of this process's addresses. It may turn out to be unmapped: only guarded copies and
/// the kernel touch it.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a ()>,
}

impl<'a> Span<'a> {
    /// # Safety
    /// For `'a`, the range is the caller's to read, and to write if it is used as a target.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self {
            start: start.cast_mut(),
            len,
            memory: PhantomData,
        }
    }

    /// Bytes to copy into, or out of.
    #[inline]
    pub fn of_mut(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the borrow is exclusive for 'a.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// The whole of an XPMEM attachment.
    #[inline]
    pub fn of_attachment(attachment: &'a xpmem_shim::Attachment) -> Self {
        // SAFETY: the range is the attachment's for as long as it is borrowed.
        unsafe { Self::new(attachment.as_ptr(), attachment.len()) }
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.start as u64
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// # Panics
    /// If the part is not within the span.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len));
        Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        }
    }
}
