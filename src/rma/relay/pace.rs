//! Which gets of one size from one peer are relayed, by what both ways have lately cost.
//!
//! That differs severalfold with the size of the buffer's pages, with what the caches hold, and with the
//! distance. Two ranks that send to each other gain only if both relay. So every change that is not
//! forced comes at a round number of gets, where theirs meet.

use std::cell::{Cell, OnceCell};

use crate::cpu::tuning::{
    RELAY_MARGIN, RELAY_SEGMENT_BYTES, RELAY_TRUST_SEGMENTS, RelaySchedule, STAGED_BYTES,
    TIMED_GETS,
};
use crate::rma::key::Key;
use crate::settings::Settings;

/// The bytes that were copied during a segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub by_kernel: usize,
    pub out_of_ring: usize,
    /// For a reader of our own.
    pub into_ring: usize,
}

/// An endpoint's, for each power of two. The last takes all longer gets.
#[derive(Default)]
pub struct Paces(OnceCell<Box<[Pace; 8]>>);

impl Paces {
    /// `None` for a get that is never relayed.
    pub fn of(&self, settings: &Settings, key: &Key, len: usize) -> Option<&Pace> {
        Self::covers(settings, key, len).then(|| {
            let least = STAGED_BYTES.1;
            let new = || Box::new(std::array::from_fn(|power| Pace::new(least << power)));
            let paces = self.0.get_or_init(new);
            &paces[((len / least).ilog2() as usize).min(paces.len() - 1)]
        })
    }

    #[inline(always)]
    pub fn covers(settings: &Settings, key: &Key, len: usize) -> bool {
        len > STAGED_BYTES.1
            && len >= settings.smallest_shared_copy()
            && key.flags & Key::UNRELAYED == 0
            && settings.relays()
    }
}

pub struct Pace {
    schedule: &'static RelaySchedule,
    gets: Cell<u64>,
    resumes_at: Cell<u64>,
    /// Rests since the ring was last trusted in full.
    rests: Cell<u8>,
    /// So many more segments may lose before the ring is given a rest.
    trust: Cell<u8>,
    /// Ticks for a byte, in the latest gets that were not relayed.
    kernel_costs: Cell<[f32; TIMED_GETS]>,
}

impl Pace {
    pub(super) fn new(len: usize) -> Self {
        Self {
            schedule: RelaySchedule::of(len),
            gets: Cell::new(0),
            resumes_at: Cell::new(0),
            rests: Cell::new(0),
            // One more segment pays for the ring's page faults.
            trust: Cell::new(RELAY_TRUST_SEGMENTS.0 + 1),
            kernel_costs: Cell::default(),
        }
    }

    /// Counts a get, and says whether to relay it.
    pub fn begin(&self) -> bool {
        let (number, (first, period)) = (
            self.gets.replace(self.gets.get() + 1),
            self.schedule.unrelayed,
        );
        number >= self.resumes_at.get() && number % period >= first
    }

    /// The longest next segment. A trial is short, as it may lose.
    pub fn segment_bytes(&self) -> usize {
        RELAY_SEGMENT_BYTES[usize::from(self.trust.get() == RELAY_TRUST_SEGMENTS.1)]
    }

    pub fn note_unrelayed(&self, ticks: u64, bytes: usize) {
        let mut costs = self.kernel_costs.get();
        costs.rotate_right(1);
        costs[0] = ticks as f32 / bytes as f32;
        self.kernel_costs.set(costs);
    }

    /// Returns whether to go on with the ring.
    pub fn note_relayed(&self, ticks: u64, work: Work) -> bool {
        // The lowest, since any may meet page faults, or an interrupt.
        let cost = (self.kernel_costs.get().into_iter()).fold(f32::INFINITY, f32::min);
        // Two ends share a relayed byte, as they would share the kernel's copy if one were idle.
        let bytes = work.by_kernel + (work.out_of_ring + work.into_ring) / 2;
        let (trust, (at_trial, most)) = (self.trust.get(), RELAY_TRUST_SEGMENTS);
        if ticks as f32 * RELAY_MARGIN < cost * bytes as f32 {
            self.trust.set((trust + 1).min(most));
            if trust == most {
                self.rests.set(0);
            }
        } else if trust > 0 {
            self.trust.set(trust - 1);
        } else {
            let (rests, periods) = (self.rests.get(), self.schedule.rests);
            let soonest = self.gets.get() + TIMED_GETS as u64;
            (self.resumes_at).set(soonest.next_multiple_of(periods[usize::from(rests)]));
            self.rests.set((rests + 1).min(periods.len() as u8 - 1));
            self.trust.set(at_trial);
            return false;
        }
        true
    }
}
