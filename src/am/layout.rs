//! Where things are in a mailbox, and what its words mean.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::{Error, Result};
use crate::peer::wire::VERSION;
use crate::shm::area::{APART, Area, AtomicU64, CACHE_LINE, Records};
use crate::span::Span;

/// The longest message: 16 KiB, and room for UCX's headers.
pub const MAX_MESSAGE: usize = if cfg!(loom) { 128 } else { (16 << 10) + 64 };
/// The longest message that lies in its slot, after the header.
pub const MAX_INLINE: usize = SLOT - 8;
const SLOT: usize = if cfg!(loom) { CACHE_LINE } else { APART };
/// A shorter payload is read before knowing where it is would help.
pub const SHORTEST_HINTED: usize = 8 << 10;
pub const MAX_SMALL_CELL: usize = SMALL_CELL - 8;
/// The first lanes have a ring for payloads too. The others borrow cells, which bounds the memory.
pub const WIDE_LANES: usize = 3;
/// Where each ring starts, and where the last ends. By the time a long ring comes round, its lines
/// have left the receiver's own cache, and the sender gets them twice as fast.
const RING_BOUNDS: [usize; WIDE_LANES + 1] = if cfg!(loom) {
    [0, 8 * CACHE_LINE, 16 * CACHE_LINE, 24 * CACHE_LINE]
} else {
    [0, 2048 << 10, 3072 << 10, 3584 << 10]
};

const MAGIC: u64 = u64::from_le_bytes(*b"xpshm-q\0") | (VERSION as u64) << 56;
const SMALL_CELLS_PER_LARGE: usize = 3;
const SMALL_CELL: usize = if cfg!(loom) { CACHE_LINE } else { 512 };
const LARGE_CELL: usize = (8 + MAX_MESSAGE).next_multiple_of(APART);
const GEOMETRY: usize = 8;
const SLEEP: usize = 16;
const STACK: usize = APART;
const LANE_OWNERS: usize = 2 * APART;

/// The low bits of the stack word are the top cell's index plus one.
pub const STACK_TOP: u64 = 0xffff;
/// A sender has given back its lane.
pub const LANE_RETURNED: u64 = 1 << 16;
/// A sender has found no free cell or lane for some time.
pub const STARVED: u64 = 1 << 17;

/// In place of a witness: the lane is free once the receiver has emptied it.
pub const RETURNED: u64 = 1;

/// The sizes of a mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub lanes: usize,
    /// Messages in a lane: a power of two.
    pub slots: usize,
    pub large_cells: usize,
}

impl Geometry {
    fn is_valid(self) -> bool {
        self.lanes <= 32
            && (2..=4096).contains(&self.slots)
            && self.slots.is_power_of_two()
            && (1..=1024).contains(&self.large_cells)
    }

    pub fn bytes(self) -> usize {
        Offsets::of(self).end
    }
}

#[derive(Clone, Copy)]
struct Offsets {
    tails: usize,
    cell_owners: usize,
    small_cells: usize,
    large_cells: usize,
    slots: usize,
    rings: usize,
    end: usize,
}

impl Offsets {
    fn of(geometry: Geometry) -> Self {
        let Geometry {
            lanes,
            slots,
            large_cells: large,
        } = geometry;
        let small = large * SMALL_CELLS_PER_LARGE;
        let mut end = LANE_OWNERS + 8 * lanes;
        let mut take = |len: usize| {
            let start = end.next_multiple_of(APART);
            end = start + len;
            start
        };
        Self {
            cell_owners: take(8 * (small + large)),
            small_cells: take(small * SMALL_CELL),
            tails: take(lanes * APART),
            large_cells: take(large * LARGE_CELL),
            slots: take(lanes * slots * SLOT),
            rings: take(RING_BOUNDS[lanes.min(WIDE_LANES)]),
            end: take(0),
        }
    }
}

/// A mapped mailbox. Its geometry is read once, so later damage cannot lead outside it.
pub struct Mailbox {
    pub area: Area,
    pub geometry: Geometry,
    at: Offsets,
    /// The bytes of one lane's slots.
    lane_len: u32,
}

impl Mailbox {
    /// Sets up zeroed memory of [`Geometry::bytes`]. Each lane counts its messages from `start`.
    pub fn create(area: Area, geometry: Geometry, start: u64) -> Self {
        let mailbox = Self::over(area, geometry);
        for lane in (0..geometry.lanes).filter(|_| start != 0) {
            mailbox.tail(lane).store(start, Relaxed);
        }
        let Geometry {
            lanes,
            slots,
            large_cells,
        } = geometry;
        mailbox
            .area
            .word(GEOMETRY)
            .store((lanes | slots << 16 | large_cells << 32) as u64, Relaxed);
        mailbox.area.word(0).store(MAGIC, Release);
        mailbox
    }

    pub fn open(area: Area) -> Result<Self> {
        let malformed = Error::Malformed("mailbox");
        if area.span().len() < LANE_OWNERS {
            return Err(malformed);
        }
        match area.word(0).load(Acquire) {
            MAGIC => {}
            0 => return Err(Error::PeerGone),
            _ => return Err(malformed),
        }
        let word = area.word(GEOMETRY).load(Relaxed) as usize;
        let geometry = Geometry {
            lanes: word & 0xffff,
            slots: word >> 16 & 0xffff,
            large_cells: word >> 32,
        };
        if !geometry.is_valid() || geometry.bytes() > area.span().len() {
            return Err(malformed);
        }
        Ok(Self::over(area, geometry))
    }

    fn over(area: Area, geometry: Geometry) -> Self {
        Self {
            area,
            geometry,
            at: Offsets::of(geometry),
            lane_len: (geometry.slots * SLOT) as u32,
        }
    }

    pub fn close(&self) {
        self.area.word(0).store(0, Relaxed);
    }

    /// How far the words reach that say who holds which cell.
    pub fn claims_len(&self) -> usize {
        self.at.small_cells
    }

    pub fn is_open(&self) -> bool {
        self.area.word(0).load(Relaxed) == MAGIC
    }

    /// 0 while the receiver only polls. Otherwise a count of its naps, odd while it is in one.
    #[inline(always)]
    pub fn sleep(&self) -> &AtomicU64 {
        self.area.word(SLEEP)
    }

    #[inline(always)]
    pub fn stack(&self) -> &AtomicU64 {
        self.area.word(STACK)
    }

    pub fn lane_owner(&self, lane: usize) -> &AtomicU64 {
        self.area.word(LANE_OWNERS + 8 * lane)
    }

    /// How many of a lane's messages have been consumed.
    #[inline(always)]
    pub fn tail(&self, lane: usize) -> &AtomicU64 {
        self.area.word(narrow(self.at.tails + lane * APART))
    }

    /// The position in a lane's ring at which the last consumed payload ended.
    #[inline(always)]
    pub fn ring_tail(&self, lane: usize) -> &AtomicU64 {
        self.area.word(narrow(self.at.tails + lane * APART + 8))
    }

    /// The header and inline payload of a lane's message number `count`.
    #[inline(always)]
    pub fn slot(&self, lane: usize, count: u64) -> (&AtomicU64, Span<'_>) {
        self.area.record(self.slot_offset(lane, count), MAX_INLINE)
    }

    /// For a payload in the ring of at least [`SHORTEST_HINTED`] bytes: 1 if it went past the caches.
    /// Only speed depends on it.
    #[inline(always)]
    pub fn uncached_hint(&self, lane: usize, count: u64) -> &AtomicU64 {
        self.area.word(self.slot_offset(lane, count) + 8)
    }

    /// All of a lane's slots, for a loop that would otherwise find them anew for each message.
    #[inline(always)]
    pub fn slots(&self, lane: usize) -> Slots<'_> {
        let len = self.lane_len as usize;
        Slots {
            records: self.area.records(self.slot_offset(lane, 0), len),
            last: narrow(len.wrapping_sub(SLOT)),
        }
    }

    #[inline(always)]
    pub fn watch(&self, lane: usize, count: u64) -> Watch {
        Watch {
            offset: self.slot_offset(lane, count) as u32,
            number: Header::number(count),
        }
    }

    #[inline(always)]
    pub fn has_arrived(&self, watch: Watch) -> bool {
        self.area.word(watch.offset as usize).load(Relaxed) as u32 & Header::NUMBER_MASK
            == watch.number
    }

    #[inline(always)]
    pub fn slot_address(&self, lane: usize, count: u64) -> usize {
        self.area.span().address() as usize + self.slot_offset(lane, count)
    }

    #[inline(always)]
    fn slot_offset(&self, lane: usize, count: u64) -> usize {
        let lane_len = self.lane_len as usize;
        narrow(
            self.at.slots
                + lane * lane_len
                + ((count as usize).wrapping_mul(SLOT) & (lane_len - 1)),
        )
    }

    #[inline(always)]
    pub fn ring(&self, wide_lane: usize) -> Span<'_> {
        let (start, end) = (RING_BOUNDS[wide_lane], RING_BOUNDS[wide_lane + 1]);
        self.area
            .span()
            .part(narrow(self.at.rings + start), narrow(end - start))
    }

    #[inline(always)]
    pub fn ring_address(&self, wide_lane: usize) -> usize {
        self.area.span().address() as usize + self.at.rings + RING_BOUNDS[wide_lane]
    }

    /// Small cells come first, then large ones.
    pub fn small_cells(&self) -> usize {
        self.geometry.large_cells * SMALL_CELLS_PER_LARGE
    }

    pub fn cells(&self) -> usize {
        self.small_cells() + self.geometry.large_cells
    }

    pub fn cell_owner(&self, cell: usize) -> &AtomicU64 {
        self.area.word(self.at.cell_owners + 8 * cell)
    }

    /// All of a large cell: its header word, and from 8 bytes on its payload.
    pub fn cell_lines(&self, cell: usize) -> Span<'_> {
        let start = self.at.large_cells + (cell - self.small_cells()) * LARGE_CELL;
        self.area.span().part(start, LARGE_CELL)
    }

    pub fn cell(&self, cell: usize) -> (&AtomicU64, Span<'_>) {
        match cell.checked_sub(self.small_cells()) {
            None => self
                .area
                .record(self.at.small_cells + cell * SMALL_CELL, MAX_SMALL_CELL),
            Some(large) => self
                .area
                .record(self.at.large_cells + large * LARGE_CELL, MAX_MESSAGE),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Slots<'a> {
    records: Records<'a>,
    /// The last slot's offset.
    last: usize,
}

impl<'a> Slots<'a> {
    /// As [`Mailbox::slot`].
    #[inline(always)]
    pub fn get(self, count: u64) -> (&'a AtomicU64, Span<'a>) {
        let offset = (count as usize).wrapping_mul(SLOT) & self.last;
        self.records.at(offset, MAX_INLINE)
    }
}

/// A mailbox is far smaller than 4 GiB. Saying so spares each bounds check its test for overflow.
#[inline(always)]
fn narrow(offset: usize) -> usize {
    offset as u32 as usize
}

/// A message that has yet to arrive in a lane.
#[derive(Clone, Copy)]
pub struct Watch {
    offset: u32,
    number: u32,
}

impl Watch {
    pub const NOTHING: Self = Self {
        offset: 0,
        number: u32::MAX,
    };
}

/// Where the payload of a lane's message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Inline = 0,
    Ring = 1,
    Cell = 2,
}

/// The word before each message.
///
/// | Bits | In a slot | In a cell |
/// |---|---|---|
/// | 0..16 | the message's number in its lane | the cell below on the stack, plus one |
/// | 16 | always set, so that new memory is empty | |
/// | 17..19 | the [`Place`] | |
/// | 19..27 | the sender's label | the same |
/// | 27..42 | the length | the same |
/// | 42..64 | the offset in the ring, or the cell | the lane that the sender goes on in, plus one |
#[derive(Clone, Copy)]
pub struct Header(pub u64);

impl Header {
    const WRITTEN: u64 = 1 << 16;
    const NUMBER_MASK: u32 = 0x1ffff;

    #[inline(always)]
    pub fn new(sequence: u64, place: Place, label: u8, len: usize, position: usize) -> Self {
        Self(
            sequence & 0xffff
                | Self::WRITTEN
                | (place as u64) << 17
                | (label as u64) << 19
                | (len as u64) << 27
                | (position as u64) << 42,
        )
    }

    #[inline(always)]
    pub fn is_number(self, count: u64) -> bool {
        self.0 as u32 & Self::NUMBER_MASK == Self::number(count)
    }

    #[inline(always)]
    fn number(count: u64) -> u32 {
        (count & 0xffff | Self::WRITTEN) as u32
    }

    /// Whether it is that message, and all of it lies in the slot's first cache line.
    #[inline(always)]
    pub fn is_short_number(self, count: u64) -> bool {
        const PLACE_MASK: u32 = 3 << 17;
        self.0 as u32 & (Self::NUMBER_MASK | PLACE_MASK) == Self::number(count)
            && 8 + self.len() <= CACHE_LINE
    }

    pub fn below(self) -> usize {
        self.0 as usize & 0xffff
    }

    #[inline(always)]
    pub fn place(self) -> Place {
        match self.0 >> 17 & 3 {
            0 => Place::Inline,
            1 => Place::Ring,
            _ => Place::Cell,
        }
    }

    #[inline(always)]
    pub fn label(self) -> u8 {
        (self.0 >> 19) as u8
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 >> 27) as usize & 0x7fff
    }

    #[inline(always)]
    pub fn position(self) -> usize {
        (self.0 >> 42) as usize
    }
}
