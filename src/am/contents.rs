//! What a message is made from.

use crate::cpu::copy;
use crate::error::Result;
use crate::span::Span;

/// Stores to memory must be waited for, so nothing shorter is written past the caches.
pub const SHORTEST_UNCACHED: usize = 1500;

/// Each method returns the length that it wrote.
pub trait Contents: Sized {
    /// Whether [`Self::stream`] goes past the caches.
    const CAN_STREAM: bool = false;

    fn write(self, buffer: Span) -> Result<usize>;

    /// As [`copy::stream`], unless they turn out to be below [`SHORTEST_UNCACHED`].
    fn stream(self, lines: Span, skew: usize) -> Result<usize> {
        self.write(lines.part(skew, lines.len() - skew))
    }
}

impl<F: FnOnce(Span) -> Result<usize>> Contents for F {
    #[inline(always)]
    fn write(self, buffer: Span) -> Result<usize> {
        self(buffer)
    }
}

/// Buffers, one after the other.
pub struct Parts<I>(pub I);

impl<'a, I: Iterator<Item = Span<'a>>> Contents for Parts<I> {
    const CAN_STREAM: bool = true;

    #[inline(always)]
    fn write(mut self, buffer: Span) -> Result<usize> {
        self.0.try_fold(0, |at, part| {
            copy::copy(buffer.part(at, part.len()), part).map(|()| at + part.len())
        })
    }

    #[inline(never)]
    fn stream(self, lines: Span, skew: usize) -> Result<usize> {
        copy::stream(lines, skew, self.0)
    }
}
