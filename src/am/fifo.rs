//! The FIFO that all senders share.
//!
//! A sender claims the next slot with one compare-and-swap, fills it, and publishes its envelope. The
//! claims lie apart from the slots, so that none has to wait for a line that the receiver is polling.
//!
//! A sender may be stopped in between. So when the next slot is claimed too, the receiver passes over
//! it. It keeps the slot as a *straggler*, and looks at those before each later message, which keeps
//! each sender's order. Until it has been filled and read, the receiver claims the slot for each new
//! lap itself. Such a position is *void*: senders and receiver both step past it.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::format::{Envelope, Mailbox, Slot, arrived, claim};
use super::policy::lines::Lines;
use crate::peer::owner::OwnerId;

/// A slot's claim word: the next position at which the slot is free, above its last claimant's index in
/// [`Mailbox::senders`].
#[derive(Clone, Copy)]
struct Claim(u64);

impl Claim {
    #[inline(always)]
    fn new(free_at: u64, sender: u16) -> Self {
        Self(free_at << 16 | u64::from(sender))
    }

    #[inline(always)]
    fn is_free_at(self, position: u64) -> bool {
        (position << 16 | 0xffff).wrapping_sub(self.0) as i64 >= 0
    }

    fn sender(self) -> u16 {
        self.0 as u16
    }
}

#[inline(always)]
fn is_claimed(mailbox: &Mailbox, position: u64) -> bool {
    // Pairs with the release in `Producer::claim`: that sender's earlier messages can be seen.
    !Claim(mailbox.fifo_claim(position).load(Acquire)).is_free_at(position)
}

/// Positions wrap.
#[inline(always)]
fn later(a: u64, b: u64) -> u64 {
    if (a.wrapping_sub(b) as i64) < 0 { b } else { a }
}

/// One sender's side.
pub struct Producer {
    index: u16,
    /// After our last claim.
    next: Cell<u64>,
    has_sent: Cell<bool>,
}

impl Producer {
    /// All endpoints of a process share an index. If there is none left, a slot in which that process
    /// dies stays a straggler for good.
    pub fn new(mailbox: &Mailbox, us: OwnerId, own_token: u64) -> Self {
        let senders = || mailbox.senders.iter();
        let of_dead = |entry: &crate::sync::Word| {
            let owner = entry.load(Relaxed);
            OwnerId(owner).has_exited(own_token)
                && entry
                    .compare_exchange(owner, us.0, Relaxed, Relaxed)
                    .is_ok()
        };
        let index = senders()
            .position(|entry| claim(entry, us.0) || entry.load(Relaxed) == us.0)
            .or_else(|| senders().position(of_dead));
        Self {
            index: index.map_or(u16::MAX, |index| index as u16),
            next: Cell::new(mailbox.control.fifo_tail.load(Relaxed)),
            has_sent: Cell::new(false),
        }
    }

    #[inline(always)]
    fn first_guess(&self, mailbox: &Mailbox) -> u64 {
        let hint = mailbox.control.fifo_hint.load(Relaxed);
        later(hint, self.next.get())
    }

    /// This position, or the tail if that is later. `None` if its slot has yet to be read.
    #[inline(always)]
    fn first_read(&self, mailbox: &Mailbox, position: u64) -> Option<u64> {
        let len = mailbox.fifo.len() as u64;
        // Pairs with the release below. The look comes a little early, so that streams can go on fetching ahead.
        let known = mailbox.control.fifo_known_tail.load(Acquire);
        if position.wrapping_sub(known) < len - len / 16 {
            return Some(position);
        }
        // Pairs with the release in `free_slots`.
        let tail = mailbox.control.fifo_tail.load(Acquire);
        if tail != known {
            mailbox.control.fifo_known_tail.store(tail, Release);
        }
        Some(later(position, tail)).filter(|position| position.wrapping_sub(tail) < len)
    }

    /// The first position that `take` accepts, of those whose slots have been read.
    #[inline(always)]
    fn search(&self, mailbox: &Mailbox, take: impl Fn(u64) -> bool) -> Option<u64> {
        let mut position = self.first_guess(mailbox);
        for _ in 0..2 * mailbox.fifo.len() {
            position = self.first_read(mailbox, position)?;
            if take(position) {
                return Some(position);
            }
            position = position.wrapping_add(1);
        }
        None
    }

    /// Returns a position, which the caller must [publish].
    #[inline(always)]
    pub fn claim(&self, mailbox: &Mailbox) -> Option<u64> {
        self.search(mailbox, |position| self.take(mailbox, position))
    }

    /// The same, but it gives up if another sender is quicker.
    #[inline(always)]
    pub fn claim_at_once(&self, mailbox: &Mailbox) -> Option<u64> {
        (self.first_read(mailbox, self.first_guess(mailbox)))
            .filter(|&position| self.take(mailbox, position))
    }

    #[inline(always)]
    fn take(&self, mailbox: &Mailbox, position: u64) -> bool {
        let (word, hint) = (mailbox.fifo_claim(position), &mailbox.control.fifo_hint);
        let ours = Claim::new(position.wrapping_add(mailbox.fifo.len() as u64), self.index);
        // A load alone would fetch the line only to share it.
        Lines::at(word, 0).own();
        let mut seen = word.load(Relaxed);
        while Claim(seen).is_free_at(position) {
            match word.compare_exchange(seen, ours.0, AcqRel, Relaxed) {
                Ok(_) => {
                    self.next.set(position.wrapping_add(1));
                    self.has_sent.set(true);
                    hint.store(position.wrapping_add(1), Relaxed);
                    return true;
                }
                Err(now) => seen = now,
            }
        }
        false
    }

    pub fn has_room(&self, mailbox: &Mailbox) -> bool {
        (self.search(mailbox, |position| !is_claimed(mailbox, position))).is_some()
    }

    /// Once the receiver has gone. Its memory may then be replaced by zeros, which start at position 0.
    pub fn forget_last(&self) {
        self.next.set(0);
        self.has_sent.set(false);
    }

    /// Whether the receiver has yet to come to our last message.
    pub fn is_unread(&self, mailbox: &Mailbox) -> bool {
        let tail = mailbox.control.fifo_read.load(Relaxed);
        self.has_sent.get() && later(tail, self.next.get()) != tail
    }
}

#[inline(always)]
pub fn publish(slot: &Slot, position: u64, envelope: Envelope) {
    slot.envelope.store(envelope.numbered(position).0, Release);
}

/// Four times a lap, gives senders the slots before `next`.
#[inline(always)]
fn free_slots(mailbox: &Mailbox, lap: usize, next: u64) {
    if next & (lap as u64 - 1) >> 2 == 0 {
        mailbox.control.fifo_tail.store(next, Release);
    }
}

/// The receiver's side.
pub struct Consumer {
    next: Cell<u64>,
    next_at_last_look: Cell<u64>,
    /// Their positions, oldest first.
    stragglers: RefCell<Vec<u64>>,
    has_stragglers: Cell<bool>,
    /// For each slot: whether its next position is void.
    is_void: Box<[Cell<bool>]>,
    /// How many are, so that the flags need seldom be read.
    voids: Cell<usize>,
}

impl Consumer {
    /// Positions count from `start`.
    pub fn new(mailbox: &Mailbox, start: u64) -> Self {
        if start != 0 {
            for position in (0..mailbox.fifo.len() as u64).map(|step| start.wrapping_add(step)) {
                mailbox
                    .fifo_claim(position)
                    .store(Claim::new(position, 0).0, Relaxed);
            }
            mailbox.control.fifo_tail.store(start, Relaxed);
            mailbox.control.fifo_known_tail.store(start, Relaxed);
            mailbox.control.fifo_read.store(start, Relaxed);
            mailbox.control.fifo_hint.store(start, Relaxed);
        }
        Self {
            next: Cell::new(start),
            next_at_last_look: Cell::new(start),
            stragglers: RefCell::new(Vec::with_capacity(mailbox.fifo.len())),
            has_stragglers: Cell::new(false),
            voids: Cell::new(0),
            is_void: vec![Cell::new(false); mailbox.fifo.len()].into(),
        }
    }

    #[inline(always)]
    pub fn next(&self) -> u64 {
        self.next.get()
    }

    #[inline(always)]
    fn void_flag(&self, position: u64) -> &Cell<bool> {
        &self.is_void[position as usize & (self.is_void.len() - 1)]
    }

    /// Whether a message can be waiting anywhere but at [`Self::next`].
    #[inline(always)]
    pub fn is_irregular(&self) -> bool {
        self.has_stragglers.get() || self.voids.get() != 0 && self.void_flag(self.next()).get()
    }

    /// Whether [`Self::take`] has anything to do.
    #[inline(always)]
    pub fn is_busy(&self, mailbox: &Mailbox) -> bool {
        is_claimed(mailbox, self.next()) || self.is_irregular()
    }

    /// The same for a poll of many in a row. The claims are read only if nothing has come since the last, as
    /// that takes their line from the senders.
    #[inline(always)]
    pub fn looks_busy(&self, mailbox: &Mailbox) -> bool {
        let next = self.next();
        match self.next_at_last_look.replace(next) == next {
            true => self.is_busy(mailbox),
            false => {
                arrived(&mailbox.fifo_slot(next).envelope, next).is_some() || self.is_irregular()
            }
        }
    }

    /// The next message and its slot, if [`Self::take_short`] would take it. [`Self::step`] must follow.
    #[inline(always)]
    pub fn next_short<'a>(&self, mailbox: &'a Mailbox) -> Option<(&'a Slot, Envelope)> {
        let slot = mailbox.fifo_slot(self.next());
        let envelope = Envelope(slot.envelope.load(Acquire));
        (envelope.is_plain_number(self.next()) && self.is_regular()).then_some((slot, envelope))
    }

    #[inline(always)]
    fn is_regular(&self) -> bool {
        !self.has_stragglers.get() && self.voids.get() == 0
    }

    /// Hands the message at some position to `deliver`, if there is any.
    #[inline(always)]
    pub fn take(&self, mailbox: &Mailbox, deliver: impl Fn(Envelope, u64)) -> bool {
        match arrived(&mailbox.fifo_slot(self.next()).envelope, self.next()) {
            Some(envelope) if !self.is_irregular() => {
                deliver(envelope, self.next());
                self.step(mailbox);
                true
            }
            None if !self.is_busy(mailbox) => false,
            _ => self.take_irregularly(mailbox, &deliver),
        }
    }

    /// The same for up to `most` messages in a row that lie in their slots and open no fastbox. Returns their
    /// number. `deliver` also gets how many went before.
    #[inline(always)]
    pub fn take_short(
        &self,
        mailbox: &Mailbox,
        most: u64,
        deliver: impl Fn(Envelope, &Slot, u64),
    ) -> u64 {
        let (start, slots, mut taken) = (self.next(), &*mailbox.fifo, 0);
        let most = if self.is_regular() { most } else { 0 };
        while taken < most {
            let position = start.wrapping_add(taken);
            let slot = &slots[position as usize & (slots.len() - 1)];
            let envelope = Envelope(slot.envelope.load(Acquire));
            if !envelope.is_plain_number(position) {
                break;
            }
            deliver(envelope, slot, taken);
            taken += 1;
            free_slots(mailbox, slots.len(), position.wrapping_add(1));
        }
        if taken > 0 {
            self.stand_at(mailbox, start.wrapping_add(taken));
        }
        taken
    }

    #[inline(never)]
    fn take_irregularly(&self, mailbox: &Mailbox, deliver: &dyn Fn(Envelope, u64)) -> bool {
        let Some((position, envelope)) = self.find(mailbox) else {
            return false;
        };
        deliver(envelope, position);
        if position == self.next() {
            self.step(mailbox);
        } else {
            self.resolve(mailbox, position);
        }
        true
    }

    /// The next message in order, stepping past what is void or still being written.
    pub fn find(&self, mailbox: &Mailbox) -> Option<(u64, Envelope)> {
        let look = |position| {
            Some((
                position,
                arrived(&mailbox.fifo_slot(position).envelope, position)?,
            ))
        };
        for _ in 0..=mailbox.fifo.len() {
            let next = self.next();
            let is_void = self.void_flag(next).get();
            // Stragglers are looked at second: whatever that message's sender sent before it then shows.
            let found = if is_void { None } else { look(next) };
            if let Some(first) = self
                .stragglers
                .borrow()
                .iter()
                .copied()
                .find_map(look)
                .or(found)
            {
                return Some(first);
            }
            if !is_void {
                if !is_claimed(mailbox, next) || !is_claimed(mailbox, next.wrapping_add(1)) {
                    break;
                }
                self.stragglers.borrow_mut().push(next);
                self.has_stragglers.set(true);
            }
            self.pass_over(mailbox);
        }
        None
    }

    /// Steps past a position with no message, and voids the slot's next one if it is a straggler.
    fn pass_over(&self, mailbox: &Mailbox) {
        let (next, len) = (self.next(), mailbox.fifo.len() as u64);
        let is_this_slot = |position: &u64| position.wrapping_sub(next) % len == 0;
        let is_held = self.stragglers.borrow().iter().any(is_this_slot);
        if is_held {
            let word = mailbox.fifo_claim(next);
            let claimant = Claim(word.load(Relaxed)).sender();
            word.store(Claim::new(next.wrapping_add(2 * len), claimant).0, Relaxed);
        }
        let was_void = self.void_flag(next).replace(is_held);
        (self.voids).set(self.voids.get() + usize::from(is_held) - usize::from(was_void));
        self.step(mailbox);
    }

    #[inline(always)]
    pub fn step(&self, mailbox: &Mailbox) {
        let next = self.next().wrapping_add(1);
        self.stand_at(mailbox, next);
        free_slots(mailbox, mailbox.fifo.len(), next);
    }

    #[inline(always)]
    fn stand_at(&self, mailbox: &Mailbox, next: u64) {
        self.next.set(next);
        mailbox.control.fifo_read.store(next, Relaxed);
    }

    fn resolve(&self, mailbox: &Mailbox, straggler: u64) {
        // After many void laps, its number could come round again.
        mailbox.fifo_slot(straggler).envelope.store(0, Relaxed);
        let mut stragglers = self.stragglers.borrow_mut();
        stragglers.retain(|&other| other != straggler);
        self.has_stragglers.set(!stragglers.is_empty());
    }

    /// Each straggler's position, and who is writing it.
    pub fn stragglers(&self, mailbox: &Mailbox) -> Vec<(u64, u64)> {
        let writer = |&position: &u64| {
            let index = Claim(mailbox.fifo_claim(position).load(Relaxed)).sender();
            Some((
                position,
                mailbox.senders.get(usize::from(index))?.load(Relaxed),
            ))
        };
        self.stragglers.borrow().iter().filter_map(writer).collect()
    }

    /// Gives up the stragglers of dead senders, after all that they did publish has been taken.
    pub fn forget_dead(&self, mailbox: &Mailbox, dead: &[u64]) {
        for (position, writer) in self.stragglers(mailbox) {
            if dead.contains(&writer)
                && arrived(&mailbox.fifo_slot(position).envelope, position).is_none()
            {
                self.resolve(mailbox, position);
            }
        }
    }
}
