//! An endpoint's sends that wait until a congested receiver has let go of their first part.
//!
//! To UCP it is then much as with rendezvous. A message in one piece is delivered at once, and completes
//! late. Of a longer one only the first fragment goes, and its request is parked out of the others' way.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use crate::am::backlog::Ticket;
use crate::ucx::base::pending::{Notice, Request};

/// How many of those behind the first are looked at in each turn.
const LOOKS: usize = 8;

pub enum Then {
    Complete(Notice),
    Resume(Request),
}

#[derive(Default)]
pub struct Held {
    /// Each is due once it has no ticket, or that is redeemed.
    waiting: RefCell<VecDeque<(Option<Ticket>, Then)>>,
    cursor: Cell<usize>,
    /// The ticket of a first fragment that has just been sent, and whether its next has been refused.
    gate: Cell<Option<(Ticket, bool)>>,
    pub has_gate: Cell<bool>,
    pub next_ticket: Cell<u64>,
    /// A flush may be among the pending requests. One that was parked would fall behind it.
    pub is_flushing: Cell<bool>,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }

    pub fn push(&self, ticket: Option<Ticket>, then: Then) {
        self.waiting.borrow_mut().push_back((ticket, then));
    }

    /// After a first fragment.
    pub fn close_gate(&self, ticket: Ticket) {
        self.gate.set(Some((ticket, false)));
        self.has_gate.set(true);
    }

    /// Before any message. Returns whether it may go.
    pub fn passes_gate(&self, is_later_fragment: bool) -> bool {
        let gate =
            (self.gate.take()).filter(|(ticket, _)| is_later_fragment && !ticket.is_redeemed());
        self.has_gate.set(gate.is_some());
        self.gate.set(gate.map(|(ticket, _)| (ticket, true)));
        !self.has_gate.get()
    }

    /// Keeps the request, if it is the one that the gate has just refused.
    pub fn park(&self, request: Request) -> Option<Request> {
        match self.gate.take() {
            Some((ticket, true)) => {
                self.has_gate.set(false);
                self.push(Some(ticket), Then::Resume(request));
                None
            }
            other => {
                self.gate.set(other);
                Some(request)
            }
        }
    }

    /// Makes all completions due, and hands over the requests.
    pub fn release_all(&self, resume: impl Fn(Request)) {
        self.passes_gate(false);
        self.is_flushing.set(true);
        for (_, then) in self.waiting.take() {
            match then {
                Then::Resume(request) => resume(request),
                completion => self.push(None, completion),
            }
        }
    }

    /// One that is due. Receives are mostly posted in order, so the first is always looked at.
    pub fn take_due(&self) -> Option<Then> {
        let mut waiting = self.waiting.borrow_mut();
        let (len, cursor) = (waiting.len(), self.cursor.get());
        self.cursor.set(cursor.wrapping_add(LOOKS));
        let others = (0..LOOKS.min(len)).map(|step| cursor.wrapping_add(step) % len);
        let is_redeemed =
            |&index: &usize| waiting[index].0.as_ref().is_some_and(Ticket::is_redeemed);
        let is_first_due = waiting.front()?.0.as_ref().is_none_or(Ticket::is_redeemed);
        let index = is_first_due
            .then_some(0)
            .or_else(|| others.into_iter().find(is_redeemed))?;
        if len == 1 {
            self.next_ticket.set(0);
        }
        waiting.remove(index).map(|(_, then)| then)
    }
}
