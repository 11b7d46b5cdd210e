//! Quick polls, which look only at the FIFO and at the busy fastboxes.

use std::sync::atomic::Ordering::Release;

use super::{Message, Receiver, Watched, deliver};
use crate::am::format::{Envelope, MAX_FASTBOXES, Place, Slot, arrived};
use crate::am::policy::polling::{Focus, members};
use crate::am::policy::prefetch;

impl Receiver {
    /// After a poll, picks what [`Self::looks_idle`] watches. Returns how many times that and
    /// [`Self::poll_watched`] may stand in for a poll. A poll that is skipped for longer loses nothing.
    #[inline(always)]
    pub fn focus(&self) -> u32 {
        let Focus {
            watched,
            scanned,
            quick_polls,
        } = self.polling.focus(self.open.get());
        self.scanned.set(scanned);
        self.watched
            .set(watched.map_or(Watched::NOTHING, |index| self.next_of(index)));
        if self.fifo.is_irregular() {
            0
        } else {
            quick_polls
        }
    }

    /// A look at the FIFO's next slot, and at those of the fastboxes in focus.
    #[inline(always)]
    pub fn looks_idle(&self) -> bool {
        if self.awaits_reply() {
            return false;
        }
        self.prefetcher.while_polling();
        self.in_watched().is_none()
            && !self.fifo_has_arrived()
            && members(self.scanned.get()).all(|index| self.next_in(index).is_none())
    }

    /// Whether [`Self::poll_watched`] will wait for a reply.
    #[inline(always)]
    pub fn awaits_reply(&self) -> bool {
        self.traffic.delay.is_due()
    }

    /// Whether what [`Self::looks_idle`] sees needs a whole poll, and then a new focus.
    #[inline(always)]
    pub fn scans_several(&self) -> bool {
        self.scanned.get() != 0
    }

    /// Otherwise, the short way to it.
    #[inline(always)]
    pub fn poll_watched(&self, handle: impl Fn(Message) + Copy) -> usize {
        if self.awaits_reply() {
            self.await_reply();
        }
        match self.in_watched() {
            Some((slot, first))
                if first.place() == Place::Inline && !self.traffic.next_is_of_stream() =>
            {
                self.exclusively(
                    #[inline(always)]
                    || self.take_inline(slot, first, &handle),
                )
            }
            Some((_, first)) => self.exclusively(|| self.drain_watched(first, handle)),
            None => match self.fifo.next_short(&self.mailbox) {
                Some((slot, first)) if !self.traffic.next_is_of_stream() => self.exclusively(
                    #[inline(always)]
                    || self.take_inline_from_fifo(slot, first, &handle),
                ),
                _ if self.fifo_has_arrived() => self.exclusively(|| self.drain_fifo(&handle)),
                _ => 0,
            },
        }
    }

    /// [`Self::drain_fifo`] for one short message of a conversation.
    #[inline(always)]
    pub(super) fn take_inline_from_fifo(
        &self,
        slot: &Slot,
        envelope: Envelope,
        handle: &impl Fn(Message),
    ) -> usize {
        self.traffic.receive_by_fifo(1);
        let next = || self.mailbox.fifo_slot(self.fifo.next().wrapping_add(1));
        self.prefetcher.for_slot(slot, next, envelope.len());
        deliver(envelope, slot.payload.span(), handle);
        self.fifo.step(&self.mailbox);
        self.polling.note_fifo(0);
        1
    }

    #[inline(never)]
    fn await_reply(&self) {
        let has_come = || self.in_watched().is_some() || self.fifo_has_arrived();
        (self.traffic.delay).await_reply(|| self.prefetcher.while_polling(), has_come);
    }

    /// [`Self::drain_fastbox`] for the commonest message. Little is left for after its handler, so
    /// that few registers need saving.
    #[inline(always)]
    fn take_inline(&self, slot: &Slot, envelope: Envelope, handle: &impl Fn(Message)) -> usize {
        let (mailbox, watched) = (&self.mailbox, self.watched.get());
        let index = usize::from(watched.fastbox) % MAX_FASTBOXES;
        let (place, count) = (
            mailbox.place_after(watched.place, 1),
            watched.count.wrapping_add(1),
        );
        self.traffic.receive();
        if self.traffic.is_first_of_pair() {
            prefetch::second_of_pair(mailbox, index, watched.count, envelope);
        }
        (self.prefetcher).for_slot(slot, || &mailbox.fastbox_slots[place], envelope.len());
        self.watched.set(Watched {
            place,
            count,
            ..watched
        });
        self.tails[index].set(count);
        self.polling.note_last(index, 0);
        self.polling.note(index);
        let tail = &mailbox.tails[index].messages;
        deliver(envelope, slot.payload.span(), handle);
        // Pairs with the acquire in `Writer::look_for_slots`.
        tail.store(count, Release);
        1
    }

    #[inline(never)]
    fn drain_watched(&self, first: Envelope, handle: impl Fn(Message)) -> usize {
        let index = usize::from(self.watched.get().fastbox) % MAX_FASTBOXES;
        self.drain_fastbox(index, first, &handle)
    }

    #[inline(always)]
    fn in_watched(&self) -> Option<(&Slot, Envelope)> {
        let Watched { place, count, .. } = self.watched.get();
        let slot = self.mailbox.fastbox_slots.get(place)?;
        Some((slot, arrived(&slot.envelope, count)?))
    }
}
