//! Messages that come by cells, and taking back what senders have left.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::super::layout::{Header, LANE_RETURNED, RETURNED, STACK_TOP, STARVED};
use super::super::pace::Lines;
use super::{Message, Receiver, corrupt, deliver, members};
use crate::peer::owner::OwnerId;

/// Looking for dead senders costs system calls.
const SEARCH_INTERVAL: Duration = Duration::from_millis(50);

impl Receiver {
    #[inline(never)]
    pub(super) fn poll_cells(&self, handle: &impl Fn(Message)) -> usize {
        let top = (self.mailbox.stack().load(Relaxed) & STACK_TOP) as usize;
        if (1..=self.mailbox.cells()).contains(&top) {
            // It travels while the swap gets its own line.
            Lines::of_cell(&self.mailbox, top - 1, 0).read();
        }
        // Pairs with the releases in `Sender::send_in_cell` and `Sender::return_lane`.
        let stack = self.mailbox.stack().swap(0, Acquire);
        let mut count = self.deliver_cells(stack, handle);
        if stack & (LANE_RETURNED | STARVED) != 0 {
            let dead = if stack & STARVED == 0 {
                Vec::new()
            } else {
                self.dead_senders()
            };
            count += self.take_back(&dead, handle);
        }
        count
    }

    fn deliver_cells(&self, stack: u64, handle: &impl Fn(Message)) -> usize {
        let mailbox = &self.mailbox;
        let mut batch = self.batch.borrow_mut();
        batch.clear();
        let mut link = (stack & STACK_TOP) as usize;
        while link != 0 {
            if link > mailbox.cells() || batch.len() == mailbox.cells() {
                corrupt();
                break;
            }
            batch.push(link as u16 - 1);
            link = Header(mailbox.cell(link - 1).0.load(Relaxed)).below();
        }
        for cell in batch.iter().rev().map(|&cell| usize::from(cell)) {
            let (header, buffer) = mailbox.cell(cell);
            let header = Header(header.load(Relaxed));
            let streaming = self.pace.receive_cell();
            self.fetch_for_cell(cell, header.len(), streaming);
            deliver(header, buffer, handle);
            // Pairs with the acquire in `Sender::claim`.
            mailbox.cell_owner(cell).store(0, Release);
            if (1..=mailbox.geometry.lanes).contains(&header.position()) {
                self.open
                    .set(self.open.get() | 1 << (header.position() - 1));
                self.hot.set(self.hot.get() | 1 << (header.position() - 1));
            }
        }
        batch.len()
    }

    fn dead_senders(&self) -> Vec<u64> {
        if self
            .last_search
            .get()
            .is_some_and(|last| last.elapsed() < SEARCH_INTERVAL)
        {
            return Vec::new();
        }
        self.last_search.set(Some(Instant::now()));
        let mailbox = &self.mailbox;
        let lanes = (0..mailbox.geometry.lanes).map(|lane| mailbox.lane_owner(lane));
        let cells = (0..mailbox.cells()).map(|cell| mailbox.cell_owner(cell));
        let mut owners: Vec<_> = lanes
            .chain(cells)
            .map(|owner| owner.load(Relaxed))
            .collect();
        owners.sort_unstable();
        owners.dedup();
        owners.retain(|&owner| owner > RETURNED && OwnerId(owner).has_exited(self.own_token));
        owners
    }

    /// Frees the returned lanes, and all that the dead hold, after delivering what they did send.
    /// The owners are read first, so whatever they sent is on the stack or in the lanes by then.
    pub(in super::super) fn take_back(&self, dead: &[u64], handle: &impl Fn(Message)) -> usize {
        let mailbox = &self.mailbox;
        let ended = (0..mailbox.geometry.lanes).fold(0, |set, lane| {
            // Pairs with the release in `Sender::return_lane`.
            let owner = mailbox.lane_owner(lane).load(Acquire);
            set | u32::from(owner == RETURNED || dead.contains(&owner)) << lane
        });
        let mut count = self.deliver_cells(mailbox.stack().fetch_and(!STACK_TOP, Acquire), handle);
        for lane in members(ended) {
            for _ in 0..mailbox.geometry.slots {
                count += self
                    .next_in_lane(lane)
                    .map_or(0, |header| self.poll_lane(lane, header, handle));
            }
            self.open.set(self.open.get() & !(1 << lane));
            // Pairs with the acquire in `Sender::claim`.
            mailbox.lane_owner(lane).store(0, Release);
        }
        for owner in (0..mailbox.cells())
            .filter(|_| !dead.is_empty())
            .map(|cell| mailbox.cell_owner(cell))
        {
            if dead.contains(&owner.load(Relaxed)) {
                owner.store(0, Release);
            }
        }
        count
    }
}
