//! The end that makes a relayed get, and sees it through with or without a feeder.

use std::sync::atomic::Ordering::Acquire;

use super::channel::{Channel, Lease, PIECE_BYTES, Segment};
use super::feeder::Feeder;
use super::pace::{Pace, Work};
use super::protocol::{LOST, Reading};
use crate::cpu::copy::try_transfer;
use crate::cpu::{self, tuning};
use crate::error::{Error, Result};
use crate::os::guard::Cover;
use crate::report::counters::Counter;
use crate::rma::access::Access;
use crate::rma::cooperate::JobTable;
use crate::rma::remote_key::RemoteKey;
use crate::shm::layout::{Shared, store_record};
use crate::span::{Buffer, SpanMut, Transfer};
use crate::sync::fence;

const _: () = assert!(tuning::RELAY_SEGMENT_BYTES[1] / PIECE_BYTES <= u8::MAX as usize);

/// The two ends of one get.
pub struct Fetcher<'a> {
    pub access: &'a Access,
    /// We keep our own reader fed meanwhile.
    pub own_feeder: &'a Feeder,
    pub key: &'a RemoteKey,
    /// That of the key's owner.
    pub table: &'a Shared<JobTable>,
}

impl Fetcher<'_> {
    /// Fetches the start of a range that the key covers, for as long as the ring pays, and returns its length.
    /// The caller gets the rest, and so meets any error again.
    pub fn fetch(&self, pace: &Pace, target: SpanMut, remote: u64) -> usize {
        // A forked child would feed its parent's reader from its own old copy of memory.
        let is_usable = self.table.is_open() && !self.access.context.local.is_inherited();
        let channel = Channel::after(self.table).filter(|_| is_usable);
        let Some(lease) = channel.as_ref().and_then(|it| it.lease(self.key.peer.us)) else {
            return 0;
        };
        let (counters, mut done) = (&self.access.counters, 0);
        while done < target.len() {
            // Even segments, so that none is too short to judge by.
            let left = target.len() - done;
            let len = left.div_ceil(left.div_ceil(pace.segment_bytes()));
            let part = target.part(done, len.next_multiple_of(PIECE_BYTES).min(left));
            let (ticks, work) = cpu::ticks_of(|| {
                self.fetch_segment(&lease, part, remote + done as u64, target.len())
            });
            let Ok(work) = work else {
                break;
            };
            done += part.len();
            counters.add(Counter::Cma, work.by_kernel);
            counters.add(Counter::Queue, work.out_of_ring);
            counters.add(Counter::Staged, work.out_of_ring);
            if !pace.note_relayed(ticks, work) {
                break;
            }
        }
        done
    }

    /// One part of a get of `total` bytes.
    fn fetch_segment(
        &self,
        lease: &Lease,
        target: SpanMut,
        remote: u64,
        total: usize,
    ) -> Result<Work> {
        let (key, channel) = (self.key, lease.channel);
        key.is_valid()?;
        lease.is_held().then_some(()).ok_or(LOST)?;
        let segment = Segment {
            address: remote,
            len: target.len() as u64,
            slot: key.wire.slot,
            generation: key.wire.generation,
        };
        store_record(&channel.segment, &segment);
        let pieces = target.len().div_ceil(PIECE_BYTES) as u8;
        let mut reading = Reading::begin(&channel.wish, &channel.answer, pieces);
        self.table.ring();
        let (_cover, mut work) = (Cover::renew(), Work::default());
        let (mut looks, mut stride) = (0, tuning::UNFED_PIECES);
        while !reading.is_done() {
            // Each piece that we are fed saves the time for feeding one.
            if work.into_ring < work.out_of_ring + tuning::RELAY_CREDIT_BYTES {
                work.into_ring += self.own_feeder.feed(&self.access.context);
            }
            if let Some(piece) = reading.first_ready() {
                let range = segment.bytes(piece..piece + 1);
                let place = channel.place(segment, piece, range.len());
                let local = Buffer::Get(target.part(range.start, range.len()));
                try_transfer(local, place, total / tuning::RELAY_NON_TEMPORAL_FACTOR)?;
                reading.take_first()?;
                work.out_of_ring += range.len();
                (looks, stride) = (0, tuning::UNFED_PIECES);
            } else if looks < tuning::STAGE_WAIT_LOOKS {
                looks += 1;
                std::hint::spin_loop();
            } else {
                let (range, local) = (
                    segment.bytes(reading.take_last(stride)?),
                    Buffer::Get(target),
                );
                (key.cma()?).copy(Transfer { local, remote }.part(range.start, range.len()))?;
                work.by_kernel += range.len();
                stride = stride.saturating_mul(tuning::UNFED_PIECES);
            }
        }
        // The ring of an interface that has closed turns to zeros.
        fence(Acquire);
        self.table.is_open().then_some(()).ok_or(Error::PeerGone)?;
        lease.was_for(segment).then_some(()).ok_or(LOST)?;
        key.is_valid().map(|()| work)
    }
}
