//! The end that owns the buffer, and feeds the ring if it happens to be polling, or fetching.

use std::cell::Cell;

use super::channel::{Channel, Segment};
use super::protocol::{self, Order, SLOTS, Wanted};
use crate::cpu::copy::try_copy;
use crate::error::Result;
use crate::os::guard::Cover;
use crate::rma::context::Context;
use crate::shm::layout::{Shared, load_record};
use crate::span::Direction;

pub struct Feeder {
    channel: Shared<Channel>,
    /// The ticket of a segment that we could not read, or whose reader has stopped. It goes on alone.
    refused: Cell<Option<u64>>,
    wanted_at_tick: Cell<Option<u64>>,
}

impl Feeder {
    pub fn new(channel: Shared<Channel>) -> Self {
        Self {
            channel,
            refused: Cell::new(None),
            wanted_at_tick: Cell::new(None),
        }
    }

    /// Fills the ring at most once, so that our own transfers are not held up. Counts the pieces.
    pub fn fill(&self, context: &Context) -> usize {
        let _cover = matches!(self.wanted(context), Wanted::Now(_)).then(Cover::renew);
        (0..SLOTS).take_while(|_| self.feed(context) > 0).count()
    }

    /// Whether a reader still lacks pieces that we would give it.
    pub fn is_wanted(&self, context: &Context) -> bool {
        self.wanted(context).ticket().is_some()
    }

    /// Gives up on a reader that has stopped, and frees the channel of one that has died. Costs system calls
    /// if there is a reader.
    pub fn tidy(&self, context: &Context) {
        let ticket = self.wanted(context).ticket();
        if self.wanted_at_tick.replace(ticket) == ticket && ticket.is_some() {
            self.refused.set(ticket);
        }
        self.channel.sweep(context.local.id.token);
    }

    /// Feeds a piece if one is wanted now, and returns its length.
    pub(super) fn feed(&self, context: &Context) -> usize {
        let Wanted::Now(order) = self.wanted(context) else {
            return 0;
        };
        let Ok(len) = self.copy(context, &order) else {
            self.refused.set(Some(order.ticket));
            return 0;
        };
        order.publish(&self.channel.answer);
        len
    }

    fn wanted(&self, context: &Context) -> Wanted {
        match protocol::wanted(&self.channel.wish, &self.channel.answer) {
            _ if !context.local.settings.relays() => Wanted::Nothing,
            wanted if wanted.ticket() == self.refused.get() => Wanted::Nothing,
            wanted => wanted,
        }
    }

    fn copy(&self, context: &Context, order: &Order) -> Result<usize> {
        // It may be a later one, or half of one. But then the order is past, and the pin checks the range.
        let segment: Segment = load_record(&self.channel.segment);
        let range = segment.bytes(order.piece..order.piece + 1);
        let start = segment.address.wrapping_add(range.start as u64);
        let pin = context.registry.pin(
            (segment.slot, segment.generation),
            (start, range.len() as u64),
            Direction::Put,
        )?;
        let place = self.channel.place(segment, order.piece, range.len());
        let _cover = Cover::renew();
        try_copy(place, pin.buffer().span()).map(|()| range.len())
    }
}
