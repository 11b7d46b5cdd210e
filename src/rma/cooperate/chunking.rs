//! How a transfer is cut into chunks.

use std::ops::Range;

use super::claim::MAX_UNITS;
use crate::cpu::tuning::{CHUNK_BYTES, HALVES_BYTES};

/// Part of the wire format: both ends must find the same unit for a length.
const SMALLEST_UNIT: usize = 1024;

#[derive(Clone, Copy)]
pub struct Chunking {
    len: usize,
    unit: usize,
}

impl Chunking {
    pub fn new(len: usize) -> Self {
        let unit = len.div_ceil(MAX_UNITS as usize).next_power_of_two();
        Self {
            len,
            unit: unit.max(SMALLEST_UNIT),
        }
    }

    pub fn units(self) -> u32 {
        self.in_units(self.len)
    }

    /// Each end's first chunk. Nearly half, so that repeated transfers find their lines in the same
    /// caches, and the rest evens out a difference in speed.
    pub fn first(self) -> u32 {
        if self.len <= HALVES_BYTES {
            self.units().div_ceil(2)
        } else {
            self.in_units((self.len / 32 * 15).min(CHUNK_BYTES.1))
        }
    }

    /// A later chunk, of `left` unclaimed units.
    pub fn later(self, left: u32, shared: bool) -> u32 {
        let largest = self.in_units(CHUNK_BYTES.1);
        if shared {
            (left / 2).clamp(self.in_units(CHUNK_BYTES.0), largest)
        } else {
            largest
        }
    }

    /// A chunk's offsets, if it is within the transfer.
    pub fn bytes(self, chunk: &Range<u32>) -> Option<Range<usize>> {
        let start = chunk.start as usize * self.unit;
        let end = (chunk.end as usize * self.unit).min(self.len);
        (start < end && chunk.end <= self.units()).then_some(start..end)
    }

    fn in_units(self, bytes: usize) -> u32 {
        bytes.div_ceil(self.unit) as u32
    }
}
