//! Ranges of memory that other processes may write, and so that Rust never refers to.
#![allow(unsafe_code)]

use std::marker::PhantomData;

/// A range of this process's addresses that may be read. It can turn out to be unmapped, so only
/// the routines in `cpu` and the kernel touch it.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a ()>,
}

/// A [`Span`] that may also be written. Like a raw pointer, it need not be the only one.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut<'a>(Span<'a>);

// SAFETY: a span is an address and a length, and its promise holds for the whole process.
unsafe impl Send for Span<'_> {}
// SAFETY: as above. Its bytes are only copied, and already race with other processes.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    /// # Safety
    /// For `'a`, the range is the caller's to read.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self {
            start: start.cast_mut(),
            len,
            memory: PhantomData,
        }
    }

    #[inline]
    pub fn of(bytes: &'a [u8]) -> Self {
        // SAFETY: they are borrowed for 'a.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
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

    /// The first byte that it has in each unit of memory, such as a page.
    pub fn firsts(self, unit: usize) -> impl Iterator<Item = Self> {
        let next = move |&at: &usize| Some(at + unit - (self.start as usize + at) % unit);
        std::iter::successors(Some(0), next)
            .take_while(move |&at| at < self.len)
            .map(move |at| self.part(at, 1))
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// For `'a`, the range is the caller's to read and write, and any bytes are valid in it.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: by the contract.
        Self(unsafe { Span::new(start, len) })
    }

    #[inline]
    pub fn of(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the borrow is exclusive for 'a.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }

    #[inline]
    pub fn of_attachment(attachment: &'a xpmem_shim::Attachment) -> Self {
        // SAFETY: the range is the attachment's for as long as it is borrowed.
        unsafe { Self::new(attachment.as_ptr(), attachment.len()) }
    }

    /// As [`Span::part`].
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self(self.0.part(offset, len))
    }
}

impl<'a> std::ops::Deref for SpanMut<'a> {
    type Target = Span<'a>;

    #[inline]
    fn deref(&self) -> &Span<'a> {
        &self.0
    }
}

/// Which way bytes go, seen from the process that copies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    Get,
    /// To the peer.
    Put,
}

/// This process's end of a transfer.
#[derive(Clone, Copy, Debug)]
pub enum Buffer<'a> {
    Get(SpanMut<'a>),
    Put(Span<'a>),
}

impl<'a> Buffer<'a> {
    #[inline]
    pub fn new(direction: Direction, memory: SpanMut<'a>) -> Self {
        match direction {
            Direction::Get => Self::Get(memory),
            Direction::Put => Self::Put(*memory),
        }
    }

    #[inline]
    pub fn direction(self) -> Direction {
        match self {
            Self::Get(_) => Direction::Get,
            Self::Put(_) => Direction::Put,
        }
    }

    #[inline]
    pub fn span(self) -> Span<'a> {
        match self {
            Self::Get(target) => *target,
            Self::Put(source) => source,
        }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.span().len()
    }

    /// As [`Span::part`].
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        match self {
            Self::Get(target) => Self::Get(target.part(offset, len)),
            Self::Put(source) => Self::Put(source.part(offset, len)),
        }
    }
}

/// A copy between local memory and the range of the same length at a peer's address `remote`.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub local: Buffer<'a>,
    pub remote: u64,
}

impl Transfer<'_> {
    #[inline]
    pub fn len(self) -> usize {
        self.local.len()
    }

    #[inline]
    pub fn direction(self) -> Direction {
        self.local.direction()
    }

    /// As [`Span::part`].
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self {
            local: self.local.part(offset, len),
            remote: self.remote + offset as u64,
        }
    }
}

/// Whether the outer range holds the inner one.
#[inline]
pub fn covers(outer_start: u64, outer_len: u64, start: u64, len: u64) -> bool {
    let offset = start.wrapping_sub(outer_start);
    offset <= outer_len && len <= outer_len - offset
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_do_not_wrap() {
        assert!(covers(10, 5, 10, 5) && covers(10, 5, 15, 0));
        assert!(!covers(10, 5, 9, 1) && !covers(10, 5, 11, 5) && !covers(10, 5, 12, u64::MAX));
    }
}
