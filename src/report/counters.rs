//! How many bytes went by each path, and in messages of what size.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::mirror::Mirror;
use crate::os::fork::PerProcess;
use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Counter {
    Xpmem,
    Memfd,
    Cma,
    Queue,
    /// The part of the first three that was copied for a peer's transfer.
    Helped,
    /// The part of `Queue` that was written past the caches.
    Uncached,
    /// The part of `Queue` that was read from a peer's stage.
    Staged,
}

/// The histogram's buckets start at 0, and then at the powers of four from 64 B to 64 MiB.
pub const BUCKETS: usize = 12;
const FIRST_BUCKET: usize = Counter::Staged as usize + 1;
/// The `Counter`s, and then the messages and the bytes of each bucket.
const COUNTS: usize = FIRST_BUCKET + 2 * BUCKETS;

/// The buckets of small operations, on which the time for counting would show.
const SMALL_BUCKETS: usize = 4;
const SMALL_BYTES: u64 = bucket_start(SMALL_BUCKETS);
/// So many small operations' bytes fit in half a word, with room to spare.
const MOST_TALLIED: u64 = 1 << 16;

/// The ledger lags by no more than this part of a count, and the file by as much again. An update of the file costs a
/// quarter of a microsecond, and with many interfaces those of the ledger are frequent.
const LAG_DIVISOR: u64 = 66;
const NEVER: u64 = u64::MAX;

pub const fn bucket_start(bucket: usize) -> u64 {
    if bucket == 0 { 0 } else { 16 << (2 * bucket) }
}

/// Where a bucket's messages and bytes are among the counts.
pub fn bucket_counts(bucket: usize) -> [usize; 2] {
    [FIRST_BUCKET + 2 * bucket, FIRST_BUCKET + 2 * bucket + 1]
}

#[inline]
fn bucket_of(size: u64) -> usize {
    ((size | 16).ilog2() as usize / 2 - 2).min(BUCKETS - 1)
}

#[inline(always)]
fn small_bucket_of(size: usize) -> usize {
    // Callers often know this much at compile time.
    match (size as u64) < bucket_start(1) {
        true => 0,
        false => bucket_of(size as u64) % SMALL_BUCKETS,
    }
}

/// The commonest operations, which cost the same to count with a report as without.
#[derive(Clone, Copy)]
pub enum Common {
    /// A message in one piece, behind UCP's shortest header.
    Message,
    /// A one-sided operation on a peer's arena.
    Access,
}

impl Common {
    pub const MESSAGE_HEADER_BYTES: usize = 8;

    /// The path that so many operations take, and how many bytes it carries for them.
    #[inline(always)]
    fn carried(self, operations: u64, bytes: u64) -> (Counter, u64) {
        let headers = operations * Self::MESSAGE_HEADER_BYTES as u64;
        match self {
            Self::Message => (Counter::Queue, headers + bytes),
            Self::Access => (Counter::Memfd, bytes),
        }
    }

    /// What a tally adds to which counts.
    fn amounts(self, bucket: usize, tally: u64) -> [(usize, u64); 3] {
        let (operations, bytes) = (tally >> 32, u64::from(tally as u32));
        let (path, carried) = self.carried(operations, bytes);
        let [first, second] = bucket_counts(bucket);
        [
            (path as usize, carried),
            (first, operations),
            (second, bytes),
        ]
    }
}

/// What has yet to be entered in the ledger.
#[derive(Default)]
struct Pending {
    value: AtomicU64,
    most: AtomicU64,
    is_in_use: AtomicBool,
}

impl Pending {
    /// Returns whether it is due.
    #[inline(always)]
    fn add(&self, amount: u64) -> bool {
        let value = self.value.load(Relaxed).wrapping_add(amount);
        self.value.store(value, Relaxed);
        value > self.most.load(Relaxed)
    }
}

/// One interface's counts. One thread at a time adds to them, and whoever holds the ledger may read.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Counters {
    /// For each [`Common`] operation and small bucket: how many there were, above their bytes.
    tallies: [[Pending; SMALL_BUCKETS]; 2],
    /// Without a report, the histogram is not kept whole.
    pub is_reported: bool,
    counts: [Pending; COUNTS],
}

/// The counts of all interfaces, open or closed.
#[derive(Default)]
pub struct Ledger {
    all: Vec<Arc<Counters>>,
    pub entered: [u64; COUNTS],
    published: [u64; COUNTS],
    /// For each count, how many [`Pending`] share its lag.
    users: [u64; COUNTS],
    pub is_reported: bool,
    pub mirror: Option<Mirror>,
}

pub static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();

impl Counters {
    /// Counters that nobody else adds to. They may go on from those of a closed interface.
    pub fn open() -> Arc<Self> {
        let Ledger {
            all, is_reported, ..
        } = &mut *lock(LEDGER.get());
        let is_idle =
            |it: &mut Arc<Self>| it.is_reported == *is_reported && Arc::get_mut(it).is_some();
        let index = all.iter_mut().position(is_idle).unwrap_or_else(|| {
            all.push(Arc::new(Self {
                is_reported: *is_reported,
                ..Self::default()
            }));
            all.len() - 1
        });
        Arc::clone(&all[index])
    }

    #[inline(always)]
    pub fn add(&self, counter: Counter, bytes: usize) {
        self.add_to(counter as usize, bytes as u64);
    }

    /// Counts an operation both on its path and in the histogram.
    #[inline(always)]
    pub fn add_common(&self, common: Common, size: usize) {
        if size as u64 >= SMALL_BYTES {
            let (path, carried) = common.carried(1, size as u64);
            self.add_to(path as usize, carried);
            return self.add_message(size);
        }
        if self.tally(common, size) {
            self.enter_tally(common, small_bucket_of(size));
        }
    }

    /// The same for less than 4 KiB, and with no call. Returns whether [`Self::enter_if_due`] must follow.
    #[inline(always)]
    pub fn tally(&self, common: Common, size: usize) -> bool {
        self.tallies[common as usize][small_bucket_of(size)].add(1 << 32 | size as u64)
    }

    #[inline(always)]
    pub fn enter_if_due(&self, common: Common, size: usize) {
        if self.tallies[common as usize][small_bucket_of(size)].add(0) {
            self.enter_tally(common, small_bucket_of(size));
        }
    }

    /// Enters one of the program's messages or one-sided operations in the histogram.
    #[inline(always)]
    pub fn add_message(&self, size: usize) {
        if self.is_reported {
            let [messages, bytes] = bucket_counts(bucket_of(size as u64));
            self.add_to(messages, 1);
            self.add_to(bytes, size as u64);
        }
    }

    /// Brings the file up to date with these counts, unless another thread is at it.
    pub fn catch_up(&self) {
        for (common, bucket, _) in self.tallies().filter(|&(.., tally)| tally != 0) {
            self.enter_tally(common, bucket);
        }
        let is_pending = |&index: &usize| self.counts[index].value.load(Relaxed) != 0;
        (0..COUNTS).filter(is_pending).for_each(|it| self.enter(it));
        if let Ok(mut ledger) = LEDGER.get().try_lock() {
            ledger.publish_entered();
        }
    }

    #[inline(always)]
    fn add_to(&self, index: usize, amount: u64) {
        if self.counts[index].add(amount) {
            self.enter(index);
        }
    }

    /// It never waits: if another thread has the ledger, the next add tries again.
    #[cold]
    #[inline(never)]
    fn enter(&self, index: usize) {
        if let Ok(mut ledger) = LEDGER.get().try_lock() {
            let pending = &self.counts[index];
            ledger.enter(pending, [(index, pending.value.swap(0, Relaxed))]);
            pending.most.store(ledger.allowed_lag(index), Relaxed);
        }
    }

    /// The same, but it waits rather than let the tally overflow.
    #[cold]
    #[inline(never)]
    fn enter_tally(&self, common: Common, bucket: usize) {
        let pending @ Pending { value, most, .. } = &self.tallies[common as usize][bucket];
        let mut ledger = match LEDGER.get().try_lock() {
            Ok(ledger) => ledger,
            Err(_) if value.load(Relaxed) >> 32 < 2 * MOST_TALLIED => return,
            Err(_) => lock(LEDGER.get()),
        };
        ledger.enter(pending, common.amounts(bucket, value.swap(0, Relaxed)));
        let operations = (ledger.allowed_lag(bucket_counts(bucket)[0])).min(MOST_TALLIED);
        most.store(operations << 32 | u64::from(u32::MAX), Relaxed);
    }

    fn tallies(&self) -> impl Iterator<Item = (Common, usize, u64)> {
        [Common::Message, Common::Access]
            .into_iter()
            .flat_map(move |common| {
                let tallies = self.tallies[common as usize].iter().enumerate();
                tallies.map(move |(bucket, it)| (common, bucket, it.value.load(Relaxed)))
            })
    }

    fn pending(&self) -> impl Iterator<Item = (usize, u64)> {
        let counts = self.counts.iter().map(|it| it.value.load(Relaxed));
        let tallied = (self.tallies()).flat_map(|(common, bucket, it)| common.amounts(bucket, it));
        counts.enumerate().chain(tallied)
    }
}

impl Ledger {
    pub fn totals(&self) -> [u64; COUNTS] {
        let mut totals = self.entered;
        for (index, amount) in self.all.iter().flat_map(|it| it.pending()) {
            totals[index] = totals[index].wrapping_add(amount);
        }
        totals
    }

    pub fn publish_all(&mut self) {
        for (index, total) in self.totals().into_iter().enumerate() {
            self.publish(index, total);
        }
    }

    fn publish_entered(&mut self) {
        for (index, count) in self.entered.into_iter().enumerate() {
            if count > self.published[index] {
                self.publish(index, count);
            }
        }
    }

    fn enter(&mut self, from: &Pending, amounts: impl IntoIterator<Item = (usize, u64)>) {
        let is_new = !from.is_in_use.swap(true, Relaxed);
        for (index, amount) in amounts {
            self.users[index] += u64::from(is_new);
            self.entered[index] = self.entered[index].wrapping_add(amount);
            if self.entered[index].saturating_sub(self.published[index])
                > self.entered[index] / LAG_DIVISOR
            {
                self.publish(index, self.entered[index]);
            }
        }
    }

    fn allowed_lag(&self, index: usize) -> u64 {
        match self.is_reported {
            true => self.entered[index] / LAG_DIVISOR / self.users[index].max(1),
            false => NEVER,
        }
    }

    fn publish(&mut self, index: usize, count: u64) {
        self.published[index] = count;
        self.mirror.take_if(|mirror| !mirror.set(index, count));
    }
}

pub fn total(counter: Counter) -> u64 {
    lock(LEDGER.get()).totals()[counter as usize]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_come_to_the_same_as_counting_each_operation() {
        let [tallied, plain] = [(); 2].map(|()| {
            let counters = Counters {
                is_reported: true,
                ..Counters::default()
            };
            let all = counters
                .tallies
                .as_flattened()
                .iter()
                .chain(&counters.counts);
            all.for_each(|it| it.most.store(NEVER, Relaxed));
            Arc::new(counters)
        });
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let size = random.usize(..1 << 14) >> random.u8(..12);
            let (common, path, header) = match random.bool() {
                true => (Common::Message, Counter::Queue, 8),
                false => (Common::Access, Counter::Memfd, 0),
            };
            tallied.add_common(common, size);
            plain.add(path, header + size);
            plain.add_message(size);
        }
        let totals = |counters| {
            let ledger = Ledger {
                all: vec![counters],
                ..Ledger::default()
            };
            ledger.totals()
        };
        assert_eq!(totals(tallied), totals(plain));
    }

    #[test]
    fn each_size_has_the_bucket_that_starts_at_or_below_it() {
        for bucket in 1..BUCKETS {
            assert_eq!(bucket_of(bucket_start(bucket)), bucket);
            assert_eq!(bucket_of(bucket_start(bucket) - 1), bucket - 1);
        }
        assert_eq!([0, u64::MAX].map(bucket_of), [0, BUCKETS - 1]);
        assert_eq!([1, BUCKETS - 1].map(bucket_start), [64, 64 << 20]);
    }
}
