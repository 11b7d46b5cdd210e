//! The ring through which one interface feeds one reader at a time. It follows that interface's job table.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::protocol::{self, SLOTS};
use crate::cpu::CACHE_LINE;
use crate::peer::owner::OwnerId;
use crate::rma::cooperate::JobTable;
use crate::shm::layout::{Bytes, Shared, layout};
use crate::span::SpanMut;
use crate::sync::Word;

pub const PIECE_BYTES: usize = 64 << 10;
/// With room to align a piece like its source.
const SLOT_BYTES: usize = PIECE_BYTES + 128;

/// A range of a registration of the feeder's.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Segment {
    pub address: u64,
    pub len: u64,
    pub slot: u32,
    pub generation: u32,
}

impl Segment {
    /// The offsets of some of its pieces.
    pub fn bytes(self, pieces: Range<u8>) -> Range<usize> {
        let offset = |piece| (usize::from(piece) * PIECE_BYTES).min(self.len as usize);
        offset(pieces.start)..offset(pieces.end)
    }
}

layout! {
    pub struct Channel: (384 + SLOTS as usize * SLOT_BYTES) bytes {
        /// Its [`OwnerId`], or 0.
        reader: Word,
        pub(super) segment: [Word; size_of::<Segment>() / 8],
        _apart: [Word; 12],
        pub(super) wish: Word,
        _by_reader: [Word; 15],
        pub(super) answer: Word,
        _by_feeder: [Word; 15],
        slots: [Bytes<SLOT_BYTES>; SLOTS as usize],
    }
}

/// The right to read from a channel.
pub struct Lease<'a> {
    pub channel: &'a Channel,
    us: OwnerId,
}

impl Channel {
    /// What a job table and its channel take together.
    pub const END: usize = JobTable::BYTES + size_of::<Self>();

    pub fn after(table: &Shared<JobTable>) -> Option<Shared<Self>> {
        Shared::at(table.mapping(), JobTable::BYTES)
    }

    pub(super) fn lease(&self, us: OwnerId) -> Option<Lease<'_>> {
        // Pairs with the release at the end of the last lease.
        let swapped = self.reader.compare_exchange(0, us.0, Acquire, Relaxed);
        swapped.ok().map(|_| Lease { channel: self, us })
    }

    /// Where a piece of `len` bytes lies.
    pub(super) fn place(&self, segment: Segment, piece: u8, len: usize) -> SpanMut<'_> {
        let slot = self.slots[usize::from(piece % SLOTS)].span();
        slot.part(segment.address as usize % CACHE_LINE, len)
    }

    /// Ends the lease of a reader that died. Only the feeder calls this.
    pub(super) fn sweep(&self, own_token: u64) {
        let reader = self.reader.load(Relaxed);
        // The second look is for a reader that finished, and exited, since the first.
        if reader != 0
            && OwnerId(reader).has_exited(own_token)
            && self.reader.load(Relaxed) == reader
        {
            protocol::withdraw(&self.wish);
            let _ = self.reader.compare_exchange(reader, 0, Release, Relaxed);
        }
    }
}

impl Lease<'_> {
    /// False once we have been taken for dead.
    pub fn is_held(&self) -> bool {
        self.channel.reader.load(Relaxed) == self.us.0
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let _ = (self.channel.reader).compare_exchange(self.us.0, 0, Release, Relaxed);
    }
}
