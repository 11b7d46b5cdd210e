//! Prefetching cache lines by their address alone. That never faults, so they may since have been unmapped.

use crate::am::format::Envelope;
use crate::cpu::{self, CACHE_LINE};
use crate::span::Span;

/// Whether `len` bytes in a slot, after its envelope, reach past its first line.
#[inline(always)]
pub fn takes_second_line(len: usize) -> bool {
    size_of::<Envelope>() + len > CACHE_LINE
}

#[derive(Clone, Copy, Default)]
pub struct Lines {
    pub start: usize,
    pub len: usize,
}

impl Lines {
    /// The line that is `offset` bytes into a shared value.
    #[inline(always)]
    pub fn at<T>(value: &T, offset: usize) -> Self {
        let start = std::ptr::from_ref(value).addr() + offset;
        Self { start, len: 1 }
    }

    /// The first `len` bytes from the start of a span.
    #[inline(always)]
    pub fn from(span: Span, len: usize) -> Self {
        let start = span.address() as usize;
        Self { start, len }
    }

    #[inline(always)]
    pub fn read(self) {
        self.each(cpu::prefetch_to_read);
    }

    #[inline(always)]
    pub fn own(self) {
        self.each(cpu::prefetch_to_write);
    }

    #[inline(always)]
    fn each(self, prefetch: fn(*const u8)) {
        let mut offset = 0;
        while offset < self.len {
            prefetch(std::ptr::without_provenance(
                self.start.wrapping_add(offset),
            ));
            offset += CACHE_LINE;
        }
    }
}
