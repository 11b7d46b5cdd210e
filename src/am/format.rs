//! The wire format of a mailbox. Its owner and its senders must agree on everything in this file.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::cpu::CACHE_LINE;
use crate::error::{Error, Result};
use crate::shm::layout::{Bytes, Layout, Region, Shared, layout};
use crate::shm::mapping::Mapping;
use crate::span::SpanMut;
use crate::sync::Word;

/// Picks a size, or for loom's models a tiny one.
const fn sized(real: usize, in_models: usize) -> usize {
    if cfg!(loom) { in_models } else { real }
}

/// The longest message that every way in can take: 16 KiB, and room for UCX's headers.
pub const MAX_PAYLOAD: usize = sized((16 << 10) + 64, 120);
/// With a [ticket](super::backlog) in front.
pub const MAX_MESSAGE: usize = MAX_PAYLOAD + 8;
/// The longest message in a ring.
pub const MAX_IN_RING: usize = sized((64 << 10) + 64, MAX_MESSAGE);
/// The longest message that lies in a slot.
pub const MAX_INLINE: usize = sized(120, 56);
/// The same for the annex of a FIFO slot, and for a small cell.
pub const MAX_SMALL: usize = sized(640, 64);
pub const MAX_FASTBOXES: usize = 32;
/// The first fastboxes have a ring for payloads. The others borrow cells, which bounds the memory.
pub const RINGS: usize = 3;
/// How far before the mailbox's end each ring ends, and the last starts. So the first can be a huge page.
const RING_BOUNDS: [usize; RINGS + 1] = [
    0,
    sized(2048 << 10, 512),
    sized(3072 << 10, 1024),
    sized(3584 << 10, 1536),
];
/// Each payload in a ring takes a multiple of this.
pub const RING_SPACING: usize = sized(1024, CACHE_LINE);
const SMALL_CELLS_PER_LARGE: usize = 3;
/// Large cells lie whole pages apart, for speed.
const CELL_PAGE: usize = sized(4096, APART);
const LARGE_CELL: usize = MAX_MESSAGE.next_multiple_of(CELL_PAGE);
/// So many processes can be told apart as the writers of FIFO slots.
const SENDERS: usize = sized(4096, 4);
const TICKETS: usize = sized(32 << 10, 2);
/// Words that different processes write are this far apart, as CPUs fetch lines in pairs.
const APART: usize = 2 * CACHE_LINE;

/// In [`Control::requests`]: a sender has given back its fastbox.
pub const FASTBOX_RETURNED: u64 = 1;
/// In [`Control::requests`]: a sender has found no room for some time.
pub const STARVED: u64 = 2;
/// In place of a fastbox's owner: it is free once the receiver has emptied it. Of a cell's: the receiver has it.
pub const RETURNED: u64 = 1;

layout! {
    pub struct Control: 768 bytes {
        /// As in the owner's address, and 0 once the mailbox is closed.
        serial: Word,
        geometry: Word,
        /// See [`super::sleep`].
        pub sleep: Word,
        /// See [`super::backlog`].
        pub congested: Word,
        pub requests: Word,
        _seldom_written: [Word; 11],
        /// The position of the FIFO's first slot that has not been consumed or passed over.
        pub fifo_read: Word,
        _by_receiver: [Word; 15],
        /// The same, a few times a lap. Senders look here for room, and so leave the other line alone.
        pub fifo_tail: Word,
        _seldom_by_receiver: [Word; 15],
        /// No later than the FIFO's first free position.
        pub fifo_hint: Word,
        /// What a sender has found in `fifo_tail`, so that one fetches that line for all.
        pub fifo_known_tail: Word,
        _by_senders: [Word; 14],
        pub fastbox_owners: [Word; MAX_FASTBOXES],
    }

    pub struct Slot: (8 + MAX_INLINE) bytes {
        pub envelope: Word,
        pub payload: Bytes<MAX_INLINE>,
    }

    /// How far the receiver has read a fastbox.
    pub struct Tails: 128 bytes {
        pub messages: Word,
        /// The position in the ring at which the last consumed payload ended.
        pub ring: Word,
        _apart: [Word; 14],
    }
}

/// The sizes of a mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub fastboxes: usize,
    /// Messages in a fastbox: a power of two.
    pub slots: usize,
    pub large_cells: usize,
}

impl Geometry {
    fn is_valid(self) -> bool {
        self.fastboxes <= MAX_FASTBOXES
            && (2..=4096).contains(&self.slots)
            && self.slots.is_power_of_two()
            && (1..=1024).contains(&self.large_cells)
    }

    /// Small cells come first, then large ones.
    pub fn small_cells(self) -> usize {
        self.large_cells * SMALL_CELLS_PER_LARGE
    }

    pub fn cells(self) -> usize {
        self.small_cells() + self.large_cells
    }

    pub fn fifo_slots(self) -> usize {
        sized(self.cells(), 2).next_power_of_two()
    }

    /// The start of each part between [`Control`] and the rings, and the end of the last.
    fn offsets(self) -> [usize; 11] {
        const LARGE_CELLS: usize = 7;
        let lengths = [
            8 * self.fifo_slots(),
            8 * self.cells(),
            self.fastboxes * size_of::<Tails>(),
            self.fifo_slots() * size_of::<Slot>(),
            8 * SENDERS,
            self.fifo_slots() * MAX_SMALL,
            self.small_cells() * MAX_SMALL,
            self.large_cells * LARGE_CELL,
            self.fastboxes * self.slots * size_of::<Slot>(),
            8 * TICKETS,
            0,
        ];
        let mut end = size_of::<Control>();
        std::array::from_fn(|part| {
            let mut start = end.next_multiple_of(APART);
            // A string copy is slow to just after its source's place in a page, and sources often start one.
            if part == LARGE_CELLS && start.is_multiple_of(CELL_PAGE) {
                start += APART;
            }
            end = start + lengths[part];
            start
        })
    }

    fn ring_bytes(self) -> usize {
        RING_BOUNDS[self.fastboxes.min(RINGS)]
    }

    pub fn bytes(self) -> usize {
        self.offsets()[10] + self.ring_bytes()
    }
}

/// A mapped mailbox. Its geometry is read once, so later damage cannot lead outside it.
#[repr(C)]
pub struct Mailbox {
    pub control: Shared<Control>,
    pub fifo: Shared<[Slot]>,
    /// Apart from the slots, whose lines the receiver polls.
    fifo_claims: Shared<[Word]>,
    pub fastbox_slots: Shared<[Slot]>,
    pub geometry: Geometry,
    pub tails: Shared<[Tails]>,
    annexes: Region,
    rings: Region,
    small_cells: Region,
    large_cells: Region,
    /// The [`OwnerId`](crate::peer::owner::OwnerId) of each cell's holder, or 0.
    pub cell_owners: Shared<[Word]>,
    /// The same of each process that has connected. A FIFO slot's claim holds an index here.
    pub senders: Shared<[Word]>,
    pub tickets: Shared<[Word]>,
}

impl Mailbox {
    /// Sets up zeroed memory. Senders are let in by [`Self::publish`].
    ///
    /// # Panics
    /// Unless the mapping has [`Geometry::bytes`].
    pub fn over(mapping: &Mapping, geometry: Geometry) -> Self {
        fn array<T: Layout>(mapping: &Mapping, offset: usize, count: usize) -> Shared<[T]> {
            Shared::array_at(mapping, offset, count).expect("it is long enough")
        }
        let [
            claims,
            owners,
            tails,
            fifo,
            senders,
            annexes,
            small,
            large,
            slots,
            tickets,
            _,
        ] = geometry.offsets();
        let rings = mapping.len() / APART * APART - geometry.ring_bytes();
        Self {
            control: Shared::at(mapping, 0).expect("it is long enough"),
            fastbox_slots: array(mapping, slots, geometry.fastboxes * geometry.slots),
            tails: array(mapping, tails, geometry.fastboxes),
            fifo: array(mapping, fifo, geometry.fifo_slots()),
            fifo_claims: array(mapping, claims, geometry.fifo_slots()),
            annexes: Region::of(mapping, annexes, small - annexes),
            geometry,
            rings: Region::of(mapping, rings, geometry.ring_bytes()),
            small_cells: Region::of(mapping, small, large - small),
            large_cells: Region::of(mapping, large, slots - large),
            cell_owners: array(mapping, owners, geometry.cells()),
            senders: array(mapping, senders, SENDERS),
            tickets: array(mapping, tickets, TICKETS),
        }
    }

    pub fn publish(&self, serial: u64) {
        let Geometry {
            fastboxes,
            slots,
            large_cells,
        } = self.geometry;
        (self.control.geometry).store(
            (fastboxes | slots << 16 | large_cells << 32) as u64,
            Relaxed,
        );
        self.control.serial.store(serial, Release);
    }

    pub fn open(mapping: &Mapping, serial: u64) -> Result<Self> {
        let malformed = Error::Malformed("mailbox");
        let control = Shared::<Control>::at(mapping, 0).ok_or(malformed)?;
        if serial == 0 || control.serial.load(Acquire) != serial {
            return Err(Error::PeerGone);
        }
        let word = control.geometry.load(Relaxed) as usize;
        let geometry = Geometry {
            fastboxes: word & 0xffff,
            slots: word >> 16 & 0xffff,
            large_cells: word >> 32,
        };
        if !geometry.is_valid() || geometry.bytes() > mapping.len() {
            return Err(malformed);
        }
        Ok(Self::over(mapping, geometry))
    }

    pub fn close(&self) {
        self.control.serial.store(0, Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.control.serial.load(Relaxed) != 0
    }

    pub fn fastbox_owners(&self) -> &[Word] {
        &self.control.fastbox_owners[..self.geometry.fastboxes]
    }

    /// The slot of a fastbox's message number `count`.
    #[inline(always)]
    pub fn slot(&self, fastbox: usize, count: u64) -> &Slot {
        &self.fastbox_slots[self.slot_place(fastbox, count)]
    }

    /// Its index in [`Self::fastbox_slots`].
    #[inline(always)]
    pub fn slot_place(&self, fastbox: usize, count: u64) -> usize {
        let slots = self.geometry.slots;
        fastbox * slots + (count as usize & (slots - 1))
    }

    /// The index of the slot that is `ahead` of another in the same fastbox.
    #[inline(always)]
    pub fn place_after(&self, place: usize, ahead: u64) -> usize {
        place ^ (place ^ place.wrapping_add(ahead as usize)) & (self.geometry.slots - 1)
    }

    #[inline(always)]
    pub fn fifo_slot(&self, position: u64) -> &Slot {
        &self.fifo[position as usize & (self.fifo.len() - 1)]
    }

    #[inline(always)]
    pub fn fifo_claim(&self, position: u64) -> &Word {
        &self.fifo_claims[position as usize & (self.fifo_claims.len() - 1)]
    }

    /// Room for a longer payload, which belongs to whoever has claimed that slot.
    #[inline(always)]
    pub fn annex(&self, position: u64) -> SpanMut<'_> {
        let slot = position as usize & (self.fifo.len() - 1);
        self.annexes.span().part(slot * MAX_SMALL, MAX_SMALL)
    }

    /// For one of the first [`RINGS`] fastboxes.
    #[inline(always)]
    pub fn ring(&self, fastbox: usize) -> SpanMut<'_> {
        let (rings, end, start) = (
            self.rings.span(),
            RING_BOUNDS[fastbox],
            RING_BOUNDS[fastbox + 1],
        );
        rings.part(rings.len() - start, start - end)
    }

    /// Returns whether the kernel has agreed.
    pub fn make_first_ring_huge(&self) -> bool {
        self.control.mapping().make_end_huge()
    }

    /// Their bytes are lost.
    pub fn discard_large_cells(&self) {
        let (mapping, cells) = (self.control.mapping(), self.large_cells.span());
        let start = (cells.address() - mapping.span().address()) as usize;
        mapping.discard_range(start..start + cells.len());
    }

    /// Whole cache lines.
    #[inline(always)]
    pub fn cell(&self, cell: usize) -> SpanMut<'_> {
        match cell.checked_sub(self.geometry.small_cells()) {
            None => self.small_cells.span().part(cell * MAX_SMALL, MAX_SMALL),
            Some(large) => self.large_cells.span().part(large * LARGE_CELL, LARGE_CELL),
        }
    }
}

/// Where a message's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Inline = 0,
    Ring = 1,
    Cell = 2,
    Annex = 3,
}

/// The word that publishes a message.
///
/// | Bits | Hold |
/// |---|---|
/// | 0..14 | The message's number in its fastbox, or its position in the FIFO |
/// | 14 | Always 1, so that new memory is empty |
/// | 15..17 | The [`Place`] |
/// | 17..25 | The active message id, and the flags that go with it |
/// | 25..42 | The length |
/// | 42..63 | The offset in the ring, or the cell. In the FIFO, bits 56..62 are the fastbox in which the sender goes on, plus one |
/// | 63 | The payload was written past the caches. Only speed depends on it |
#[derive(Clone, Copy)]
pub struct Envelope(pub u64);

impl Envelope {
    const NUMBER_MASK: u32 = 0x7fff;
    const PLACE_MASK: u32 = 3 << 15;

    #[inline(always)]
    pub fn new(place: Place, am_id: u8, len: usize, position: usize) -> Self {
        Self(
            (place as u64) << 15
                | (am_id as u64) << 17
                | (len as u64) << 25
                | (position as u64) << 42,
        )
    }

    #[inline(always)]
    pub fn numbered(self, count: u64) -> Self {
        Self(self.0 | u64::from(Self::number(count)))
    }

    #[inline(always)]
    pub fn with_non_temporal(self, non_temporal: bool) -> Self {
        Self(self.0 | u64::from(non_temporal) << 63)
    }

    pub fn opening(self, fastbox: Option<usize>) -> Self {
        Self(self.0 | fastbox.map_or(0, |index| index as u64 + 1) << 56)
    }

    #[inline(always)]
    pub fn number(count: u64) -> u32 {
        count as u32 & 0x3fff | 1 << 14
    }

    #[inline(always)]
    pub fn is_number(self, count: u64) -> bool {
        self.0 as u32 & Self::NUMBER_MASK == Self::number(count)
    }

    /// Whether it is that message, and all of it lies in the first cache line of its slot.
    #[inline(always)]
    pub fn is_short_number(self, count: u64) -> bool {
        self.0 as u32 & (Self::NUMBER_MASK | Self::PLACE_MASK) == Self::number(count)
            && 8 + self.len() <= CACHE_LINE
    }

    /// Whether it is that message of the FIFO, lies in its slot, and opens no fastbox.
    #[inline(always)]
    pub fn is_plain_number(self, position: u64) -> bool {
        let mask = u64::from(Self::NUMBER_MASK | Self::PLACE_MASK) | 0x3f << 56;
        self.0 & mask == u64::from(Self::number(position))
    }

    #[inline(always)]
    pub fn place(self) -> Place {
        match self.0 >> 15 & 3 {
            0 => Place::Inline,
            1 => Place::Ring,
            2 => Place::Cell,
            _ => Place::Annex,
        }
    }

    #[inline(always)]
    pub fn am_id(self) -> u8 {
        (self.0 >> 17) as u8
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        (self.0 >> 25) as usize & 0x1_ffff
    }

    #[inline(always)]
    pub fn ring_offset(self) -> usize {
        (self.0 >> 42) as usize & 0x1f_ffff
    }

    #[inline(always)]
    pub fn cell(self) -> usize {
        (self.0 >> 42) as usize & 0x3fff
    }

    #[inline(always)]
    pub fn opens(self) -> Option<usize> {
        ((self.0 >> 56) as usize & 0x3f).checked_sub(1)
    }

    #[inline(always)]
    pub fn is_non_temporal(self) -> bool {
        self.0 >> 63 != 0
    }
}

/// The envelope in a slot, if it is that of message number `count`.
#[inline(always)]
pub fn arrived(envelope: &Word, count: u64) -> Option<Envelope> {
    // Pairs with the release that published it.
    Some(Envelope(envelope.load(Acquire))).filter(|envelope| envelope.is_number(count))
}

/// Takes a word that names a resource's holder, if it is free.
#[inline(always)]
pub fn claim(holder: &Word, us: u64) -> bool {
    // Acquire pairs with the release that freed it: its last contents have been read.
    holder.load(Relaxed) == 0 && holder.compare_exchange(0, us, Acquire, Relaxed).is_ok()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn no_large_cell_starts_a_page() {
        for (fastboxes, large_cells) in (0..=MAX_FASTBOXES).flat_map(|it| [(it, 32), (it, 64)]) {
            let geometry = Geometry {
                fastboxes,
                slots: 128,
                large_cells,
            };
            let [.., start, end, _, _] = geometry.offsets();
            assert!(end - start == large_cells * LARGE_CELL && !start.is_multiple_of(CELL_PAGE));
        }
    }
}
