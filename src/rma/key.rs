//! Keys, as they travel between processes.

use std::mem::offset_of;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::os::pages;
use crate::peer::wire::{ProcessId, Record};
use crate::span::{Direction, Span, covers};

/// A range of a process's memory, and the ways to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub struct Key {
    pub owner: ProcessId,
    pub slot: u32,
    pub generation: u32,
    /// [`rights`] and the constants of [`Key`].
    pub flags: u32,
    pub start: u64,
    pub len: u64,
    /// The allocation or XPMEM segment that holds the range.
    pub backing: Backing,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C, packed)]
pub struct Backing {
    /// An [`AllocationId`](crate::peer::allocations::AllocationId) or an XPMEM segment's id.
    pub id: u64,
    pub start: u64,
    pub len: u64,
}

/// A key without a backing. With it a rendezvous's request fits in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BareKey([u8; offset_of!(Key, backing)]);

/// What a key lets its holder do.
pub mod rights {
    pub const GET: u32 = 1;
    pub const PUT: u32 = 2;
    pub const ATOMIC: u32 = 4;
    pub const ALL: u32 = GET | PUT | ATOMIC;
}

impl Key {
    /// The owner advises against relaying it.
    pub const UNRELAYED: u32 = 1 << 5;
    /// Earlier offers to the same peer are still open, so more are likely to follow.
    pub const STREAMED: u32 = 1 << 6;
    /// The owner advises against sharing the copy.
    pub const UNSHARED: u32 = 1 << 7;
    /// The backing is part of the owner's arena.
    pub const IN_ARENA: u32 = 1 << 8;
    /// The backing is an XPMEM segment.
    pub const IN_SEGMENT: u32 = 1 << 9;
    /// The owner may invalidate the key while it is in use, so writers announce themselves.
    pub const REVOCABLE: u32 = 1 << 10;
    /// The range was writable when the key was made. That counts only while its owner is stopped.
    pub const WRITABLE: u32 = 1 << 11;
    /// The owner's stage has a copy of the range. A key's size is public, so while this one travels, `len`
    /// holds the copy's position, and the higher flags the range's last offset.
    const STAGED: u32 = 1 << 12;
    const LAST_OFFSET_SHIFT: u32 = 13;
    pub const MAX_STAGED: usize = 1 << (u32::BITS - Self::LAST_OFFSET_SHIFT);
    /// The slot of a registration that found the table full, and of a buffer that is only lent.
    pub const NO_SLOT: u32 = u32::MAX;

    /// Notes whether the range is writable. Returns whether XPMEM can keep its pages, and write them if
    /// the key allows that. It reads a long list.
    pub fn check_pages(&mut self) -> bool {
        let Ok(pages) = pages::describe(self.start..self.start + self.len) else {
            return false;
        };
        self.flags |= if pages.writable { Self::WRITABLE } else { 0 };
        pages.private && (pages.writable || self.flags & (rights::PUT | rights::ATOMIC) == 0)
    }

    #[inline(always)]
    pub fn is_mappable(&self) -> bool {
        self.flags & (Self::IN_ARENA | Self::IN_SEGMENT) != 0
    }

    /// Narrows the range to `buffer`, of 1 to [`Self::MAX_STAGED`] bytes, and promises a copy at `position`.
    #[inline(always)]
    pub fn stage(&mut self, buffer: Span, position: u64) {
        self.flags |= Self::STAGED | (buffer.len() as u32 - 1) << Self::LAST_OFFSET_SHIFT;
        (self.start, self.len) = (buffer.address(), position);
    }

    /// Makes a staged key an ordinary one, and returns the position of its copy.
    #[inline(always)]
    pub fn unstage(&mut self) -> Option<u64> {
        let position = (self.flags & Self::STAGED != 0).then_some(self.len)?;
        self.len = u64::from(self.flags >> Self::LAST_OFFSET_SHIFT) + 1;
        self.flags &= Self::STAGED - 1;
        Some(position)
    }

    /// Whether the range and its backing make sense together.
    #[inline(always)]
    pub fn is_consistent(&self) -> bool {
        let Backing { start, len, .. } = self.backing;
        self.start.checked_add(self.len).is_some()
            && (!self.is_mappable()
                || start.checked_add(len).is_some() && covers(start, len, self.start, self.len))
    }
}

impl Record for Key {
    const TAG: u8 = b'k';
    const NAME: &'static str = "key";
}

impl Record for BareKey {
    const TAG: u8 = b'b';
    const NAME: &'static str = Key::NAME;
}

impl BareKey {
    #[inline(always)]
    pub fn of(key: &Key) -> Option<Self> {
        let start = key.as_bytes().first_chunk().filter(|_| !key.is_mappable());
        start.copied().map(Self)
    }
}

impl From<BareKey> for Key {
    #[inline(always)]
    fn from(BareKey(bytes): BareKey) -> Self {
        let mut key = Self::new_zeroed();
        key.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
        key
    }
}

impl Direction {
    pub fn right(self) -> u32 {
        match self {
            Self::Get => rights::GET,
            Self::Put => rights::PUT,
        }
    }

    pub fn reversed(self) -> Self {
        match self {
            Self::Get => Self::Put,
            Self::Put => Self::Get,
        }
    }
}
