//! Flow control for a receiver that polls, but keeps what it gets for later.
//!
//! A full queue cannot hold a sender back, since the receiver may be waiting for a later message. So a
//! receiver that keeps more than its budget only says so. Senders then attach a *ticket* to each long
//! message, and the receiver redeems it when it lets go of that message. What a sender does until then
//! is up to its caller.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::Relaxed;

use super::format::{Control, Mailbox, claim};
use crate::os::host::random;
use crate::shm::layout::Shared;
use crate::sync::Word;

/// A mailbox's control block and tickets.
type Words = (Shared<Control>, Shared<[Word]>);

/// The receiver's side. It may outlast its mailbox.
pub struct Backlog {
    mailbox: RefCell<Option<Words>>,
    bytes: Cell<usize>,
    budget: usize,
    is_congested: Cell<bool>,
}

impl Backlog {
    pub(super) fn new(mailbox: &Mailbox, budget: usize) -> Self {
        Self {
            mailbox: RefCell::new(Some((mailbox.control.clone(), mailbox.tickets.clone()))),
            bytes: Cell::new(0),
            budget,
            is_congested: Cell::new(false),
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub fn keep(&self, bytes: usize) {
        self.bytes.set(self.bytes() + bytes);
        if self.bytes() > self.budget {
            self.announce(true);
        }
    }

    pub fn let_go(&self, bytes: usize) {
        self.bytes.set(self.bytes() - bytes);
        if self.bytes() <= self.budget / 2 {
            self.announce(false);
        }
    }

    pub fn redeem(&self, ticket: u64) {
        if let Some((_, tickets)) = &*self.mailbox.borrow()
            && let Some(word) = tickets.get(ticket as usize)
        {
            word.store(0, Relaxed);
        }
    }

    pub(super) fn close(&self) {
        self.mailbox.take();
    }

    fn announce(&self, is_congested: bool) {
        if self.is_congested.replace(is_congested) != is_congested
            && let Some((control, _)) = &*self.mailbox.borrow()
        {
            control.congested.store(is_congested.into(), Relaxed);
        }
    }
}

/// A word of the mailbox that holds a random number until the receiver clears it.
pub struct Ticket {
    word: Shared<Word>,
    value: u64,
    /// What the message carries.
    pub number: u64,
}

impl Ticket {
    /// `None` if all are out. The search starts at number `first`.
    pub(super) fn take(mailbox: &Mailbox, first: u64) -> Option<Self> {
        let (value, len) = (random().max(1), mailbox.tickets.len());
        let mut order = (first as usize..len).chain(0..len.min(first as usize));
        let index = order.find(|&index| claim(&mailbox.tickets[index], value))?;
        Some(Self {
            word: mailbox.tickets.project(|tickets| &tickets[index]),
            value,
            number: index as u64,
        })
    }

    pub fn is_redeemed(&self) -> bool {
        self.word.load(Relaxed) != self.value
    }

    /// If its message was not sent after all.
    pub fn give_back(self) {
        self.word.store(0, Relaxed);
    }
}
