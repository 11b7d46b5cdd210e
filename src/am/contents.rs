//! What a message is made from.

use crate::cpu::copy;
use crate::cpu::tuning::Writing;
use crate::span::{Span, SpanMut};

/// The methods that write return the length that they wrote.
pub trait Contents: Sized {
    /// From what length they go to a far receiver past the caches, if they can: in a stream, and otherwise.
    #[inline(always)]
    fn non_temporal_bytes(writing: &Writing) -> Option<[usize; 2]> {
        Some(writing.non_temporal_bytes)
    }

    /// Called once there is room for the longest that they can be. Contents that can tell their true
    /// length by now return it. With `must`, they have to.
    #[inline(always)]
    fn settle(&mut self, _must: bool) -> Option<usize> {
        None
    }

    fn write(self, buffer: SpanMut) -> usize;

    /// As [`copy::join_non_temporal`], after [`Self::settle`] with `must`.
    fn write_non_temporal(self, lines: SpanMut, skew: usize) -> usize {
        self.write(lines.part(skew, lines.len() - skew))
    }
}

impl<F: FnOnce(SpanMut) -> usize> Contents for F {
    #[inline(always)]
    fn write(self, buffer: SpanMut) -> usize {
        self(buffer)
    }
}

/// A function that writes to the mailbox itself, and returns the length.
pub struct InPlace<F>(pub F);

impl<F: FnOnce(SpanMut) -> usize> Contents for InPlace<F> {
    #[inline(always)]
    fn non_temporal_bytes(_: &Writing) -> Option<[usize; 2]> {
        None
    }

    #[inline(always)]
    fn write(self, buffer: SpanMut) -> usize {
        self.0(buffer)
    }
}

/// Buffers, one after the other.
pub struct Parts<I>(pub I);

impl<'a, I: Iterator<Item = Span<'a>> + Clone> Contents for Parts<I> {
    #[inline(always)]
    fn write(self, buffer: SpanMut) -> usize {
        copy::join(buffer, self.0)
    }

    #[inline(never)]
    fn write_non_temporal(self, lines: SpanMut, skew: usize) -> usize {
        copy::join_non_temporal(lines, skew, self.0)
    }
}
