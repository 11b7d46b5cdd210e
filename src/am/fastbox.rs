//! A fastbox: a ring of slots that one sender has to itself.
//!
//! The sender leases it, and says so in a message through the FIFO. The receiver starts on it when it
//! gets that message, and the sender gives it back only when it is empty or the endpoint ends. So no
//! message overtakes another.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::format::{Envelope, FASTBOX_RETURNED, Mailbox, RETURNED, RINGS, Slot, claim};
use super::ring::Ring;
use crate::peer::owner::OwnerId;
use crate::span::SpanMut;

const NONE: usize = usize::MAX;

/// Memory that the receiver has read and we have not yet published. It is all that policy may write.
pub struct FreeSpace<'a>(SpanMut<'a>);

impl FreeSpace<'_> {
    /// Gets sole ownership of its cache lines, by writing a zero to each.
    #[inline(always)]
    pub fn prewrite(self) {
        #[cfg(all(test, loom))]
        super::models::note_prewrite(*self.0);
        #[cfg(not(loom))]
        crate::cpu::copy::prewrite_lines(self.0);
    }
}

/// The sender's side.
pub struct Writer {
    index: Cell<usize>,
    /// The number of the next message, and the first number known to have no slot yet. Without a
    /// fastbox they are equal.
    head: Cell<u64>,
    limit: Cell<u64>,
    /// The place of the next message's slot, among those of all fastboxes.
    place: Cell<usize>,
    pub ring: Ring,
}

impl Writer {
    pub fn new() -> Self {
        Self {
            index: Cell::new(NONE),
            head: Cell::new(0),
            limit: Cell::new(0),
            place: Cell::new(0),
            ring: Ring::default(),
        }
    }

    #[inline(always)]
    pub fn index(&self) -> Option<usize> {
        Some(self.index.get()).filter(|&index| index != NONE)
    }

    #[inline(always)]
    pub fn has_ring(&self) -> bool {
        self.index.get() < RINGS
    }

    #[inline(always)]
    pub fn head(&self) -> u64 {
        self.head.get()
    }

    /// Takes the lowest free fastbox, and will use at most `ring_bytes` of its ring.
    pub fn lease(&self, mailbox: &Mailbox, us: OwnerId, ring_bytes: usize) -> Option<usize> {
        let index = mailbox
            .fastbox_owners()
            .iter()
            .position(|owner| claim(owner, us.0))?;
        // A free one is empty, and counts on from where its last owner stopped.
        let tails = &mailbox.tails[index];
        self.head.set(tails.messages.load(Relaxed));
        self.limit
            .set(self.head().wrapping_add(mailbox.geometry.slots as u64));
        self.place.set(mailbox.slot_place(index, self.head()));
        if index < RINGS {
            let len = mailbox.ring(index).len().min(ring_bytes);
            self.ring.restart(len, tails.ring.load(Relaxed));
        }
        self.index.set(index);
        Some(index)
    }

    /// What is in it is still delivered, but may then be overtaken.
    pub fn give_back(&self, mailbox: &Mailbox) {
        let index = self.index.replace(NONE);
        self.limit.set(self.head());
        if index != NONE && mailbox.is_open() {
            // Pairs with the acquire in `Receiver::take_back`.
            mailbox.control.fastbox_owners[index].store(RETURNED, Release);
            mailbox.control.requests.fetch_or(FASTBOX_RETURNED, Release);
        }
    }

    pub fn is_empty(&self, mailbox: &Mailbox) -> bool {
        mailbox.tails[self.index.get()].messages.load(Acquire) == self.head()
    }

    /// How many slots are known to be free.
    #[inline(always)]
    pub fn slots_at_hand(&self) -> u64 {
        self.limit.get().wrapping_sub(self.head())
    }

    /// Reads how far the receiver has come. Returns whether that frees any more slots.
    #[inline(never)]
    pub fn look_for_slots(&self, mailbox: &Mailbox) -> bool {
        // Pairs with the releases in `Receiver::drain_fastbox` and `take_inline`.
        let tail = mailbox.tails[self.index.get()].messages.load(Acquire);
        let slots = mailbox.geometry.slots as u64;
        let limit = tail.wrapping_add(slots);
        self.head().wrapping_sub(tail) < slots && self.limit.replace(limit) != limit
    }

    /// The slot of the message that is `ahead` of the next one.
    #[inline(always)]
    pub fn slot<'a>(&self, mailbox: &'a Mailbox, ahead: u64) -> &'a Slot {
        &mailbox.fastbox_slots[mailbox.place_after(self.place.get(), ahead)]
    }

    /// `slot` is the next message's, and was at hand.
    #[inline(always)]
    pub fn publish(&self, mailbox: &Mailbox, slot: &Slot, envelope: Envelope) {
        slot.envelope
            .store(envelope.numbered(self.head()).0, Release);
        self.head.set(self.head().wrapping_add(1));
        self.place.set(mailbox.place_after(self.place.get(), 1));
    }

    #[inline(always)]
    pub fn ring_memory<'a>(&self, mailbox: &'a Mailbox) -> SpanMut<'a> {
        mailbox.ring(self.index.get())
    }

    #[inline(always)]
    pub fn read_ring_tail(&self, mailbox: &Mailbox) -> u64 {
        // Pairs with the release in `Receiver::deliver_from_fastbox`.
        mailbox.tails[self.index.get()].ring.load(Acquire)
    }

    #[inline(always)]
    pub fn ring_room(&self, mailbox: &Mailbox, extent: usize) -> Option<usize> {
        self.ring.room(extent, || self.read_ring_tail(mailbox))
    }

    /// The first `len` bytes of a slot's payload, if that slot is known to be free.
    #[inline(always)]
    pub fn free_slot<'a>(
        &self,
        mailbox: &'a Mailbox,
        ahead: u64,
        len: usize,
    ) -> Option<FreeSpace<'a>> {
        (ahead < self.slots_at_hand())
            .then(|| FreeSpace(self.slot(mailbox, ahead).payload.span().part(0, len)))
    }

    /// Where `extent` bytes would go in the ring if its head were at `ahead`, if that is known to be free.
    #[inline(always)]
    pub fn free_in_ring<'a>(
        &self,
        mailbox: &'a Mailbox,
        ahead: usize,
        extent: usize,
    ) -> Option<(usize, FreeSpace<'a>)> {
        let read_tail = || self.read_ring_tail(mailbox);
        let start = self
            .has_ring()
            .then(|| self.ring.room_ahead(ahead, extent, read_tail))??;
        Some((
            start,
            FreeSpace(self.ring_memory(mailbox).part(start, extent)),
        ))
    }
}
