//! The ring through which one interface feeds one reader at a time. It follows that interface's job table.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::protocol::{self, SLOTS};
use crate::cpu::CACHE_LINE;
use crate::peer::holder::Holder;
use crate::peer::owner::OwnerId;
use crate::rma::cooperate::JobTable;
use crate::shm::layout::{Bytes, Shared, layout, load_record};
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
        reader: Holder,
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
        self.reader.take(us).then(|| Lease { channel: self, us })
    }

    /// Where a piece of `len` bytes lies.
    pub(super) fn place(&self, segment: Segment, piece: u8, len: usize) -> SpanMut<'_> {
        let slot = self.slots[usize::from(piece % SLOTS)].span();
        slot.part(segment.address as usize % CACHE_LINE, len)
    }

    /// Ends the lease of a reader that died. Only the feeder calls this.
    pub(super) fn sweep(&self, own_token: u64) {
        if let Some(reader) = self.reader.dead(own_token) {
            protocol::withdraw(&self.wish);
            self.reader.free_from(reader);
        }
    }
}

impl Lease<'_> {
    /// False once we have been taken for dead.
    pub fn is_held(&self) -> bool {
        self.channel.reader.get() == Some(self.us)
    }

    /// Whether what was fed was this segment. A reader that was taken for dead may have described its own at the same time.
    pub fn was_for(&self, segment: Segment) -> bool {
        self.is_held() && load_record::<Segment>(&self.channel.segment) == segment
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.channel.reader.free_from(self.us);
    }
}
