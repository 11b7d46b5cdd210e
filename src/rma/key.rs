//! Keys, as they travel between processes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::os::pages;
use crate::peer::wire::{ProcessId, Record};
use crate::span::{Direction, covers};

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
    /// An [`AllocationId`](crate::peer::allocations::AllocationId), an XPMEM segment's id, or a position in the stage.
    pub id: u64,
    pub start: u64,
    pub len: u64,
}

/// What a key lets its holder do.
pub mod rights {
    pub const GET: u32 = 1;
    pub const PUT: u32 = 2;
    pub const ATOMIC: u32 = 4;
    pub const ALL: u32 = GET | PUT | ATOMIC;
}

impl Key {
    /// The backing is part of the owner's arena.
    pub const IN_ARENA: u32 = 1 << 8;
    /// The backing is an XPMEM segment.
    pub const IN_SEGMENT: u32 = 1 << 9;
    /// The owner may invalidate the key while it is in use, so writers announce themselves.
    pub const REVOCABLE: u32 = 1 << 10;
    /// The range was writable when the key was made. That counts only while its owner is stopped.
    pub const WRITABLE: u32 = 1 << 11;
    /// The backing is a copy of part of the range, in the owner's stage.
    pub const STAGED: u32 = 1 << 12;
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

    /// The position in the owner's stage of a copy of this range, if one was promised.
    #[inline(always)]
    pub fn staged_at(&self, address: u64, len: usize) -> Option<u64> {
        let Backing { id, start, .. } = self.backing;
        (self.flags & Self::STAGED != 0 && covers(start, self.backing.len, address, len as u64))
            .then(|| id.wrapping_add(address.wrapping_sub(start)))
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
