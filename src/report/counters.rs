//! How many bytes went by each path, and in messages of what size.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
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
}

/// The histogram's buckets start at 0, and then at the powers of four from 64 B to 64 MiB.
pub const BUCKETS: usize = 12;
const FIRST_BUCKET: usize = Counter::Uncached as usize + 1;
/// The `Counter`s, and then the messages and the bytes of each bucket.
const COUNTS: usize = FIRST_BUCKET + 2 * BUCKETS;

/// A count in the file lags by no more than this part of it, as each update costs a quarter of a microsecond.
/// For small messages that would show, so theirs may lag more until the next tick.
fn lag_divisor(size: u64) -> u64 {
    if size < 4096 { 32 } else { 1024 }
}

pub fn bucket_start(bucket: usize) -> u64 {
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

#[derive(Default)]
struct Count {
    value: AtomicU64,
    /// Past this value, the file is brought up to date.
    due: AtomicU64,
}

impl Count {
    #[inline(always)]
    fn add(&self, amount: u64) {
        (self.value).store(self.value.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

/// One interface's counts. One thread at a time adds to them, and any may read.
#[repr(C, align(64))]
pub struct Counters {
    /// Without a report, only the `Counter`s are kept.
    pub is_reported: bool,
    counts: [Count; COUNTS],
}

/// The counts of all interfaces, open or closed.
#[derive(Default)]
pub struct Ledger {
    all: Vec<Arc<Counters>>,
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
                counts: Default::default(),
            }));
            all.len() - 1
        });
        Arc::clone(&all[index])
    }

    #[inline]
    pub fn add(&self, counter: Counter, bytes: usize) {
        self.add_and(counter, bytes, |_| ());
    }

    /// Adds, and if there is a report goes on to `more`. Without one, that costs a single test.
    #[inline(always)]
    pub fn add_and(&self, counter: Counter, bytes: usize, more: impl FnOnce(&Self)) {
        self.counts[counter as usize].add(bytes as u64);
        if self.is_reported {
            self.publish_if_due(counter as usize, bytes as u64);
            more(self);
        }
    }

    /// Enters one of the program's messages or one-sided operations in the histogram.
    #[inline(always)]
    pub fn add_message(&self, size: usize) {
        if self.is_reported {
            self.add_to_bucket(size as u64);
        }
    }

    /// For a message whose size shows only as its parts go by: it had `before` bytes, and gains `more`.
    pub fn grow_message(&self, before: u64, more: usize) {
        let after = before.saturating_add(more as u64);
        let [messages, bytes] = bucket_counts(bucket_of(before));
        if before > 0 && bucket_of(before) == bucket_of(after) {
            return self.add_to(bytes, more as u64, after);
        }
        if before > 0 {
            for (index, amount) in [(messages, 1), (bytes, before)] {
                let value = &self.counts[index].value;
                value.store(value.load(Relaxed).saturating_sub(amount), Relaxed);
                self.publish(index, after);
            }
        }
        self.add_to_bucket(after);
    }

    #[inline(always)]
    fn add_to_bucket(&self, size: u64) {
        let [messages, bytes] = bucket_counts(bucket_of(size));
        self.add_to(messages, 1, size);
        self.add_to(bytes, size, size);
    }

    #[inline(always)]
    fn add_to(&self, index: usize, amount: u64, size: u64) {
        self.counts[index].add(amount);
        self.publish_if_due(index, size);
    }

    #[inline(always)]
    fn publish_if_due(&self, index: usize, size: u64) {
        let Count { value, due } = &self.counts[index];
        if value.load(Relaxed) > due.load(Relaxed) {
            self.publish(index, size);
        }
    }

    /// It never waits: if another thread is at it, the next add tries again.
    #[cold]
    #[inline(never)]
    fn publish(&self, index: usize, size: u64) {
        let Ok(mut ledger) = LEDGER.get().try_lock() else {
            return;
        };
        ledger.publish(index);
        let Count { value, due } = &self.counts[index];
        let value = value.load(Relaxed);
        due.store(value.saturating_add(value / lag_divisor(size)), Relaxed);
    }
}

impl Ledger {
    pub fn totals(&self) -> [u64; COUNTS] {
        std::array::from_fn(|index| self.total(index))
    }

    pub fn publish_all(&mut self) {
        (0..COUNTS).for_each(|index| self.publish(index));
    }

    fn publish(&mut self, index: usize) {
        let total = self.total(index);
        self.mirror.take_if(|mirror| !mirror.set(index, total));
    }

    fn total(&self, index: usize) -> u64 {
        let values = self
            .all
            .iter()
            .map(|it| it.counts[index].value.load(Relaxed));
        values.fold(0, u64::saturating_add)
    }
}

/// Brings the file up to date, unless another thread is at it.
pub fn catch_up() {
    if let Ok(mut ledger) = LEDGER.get().try_lock()
        && ledger.mirror.is_some()
    {
        ledger.publish_all();
    }
}

pub fn total(counter: Counter) -> u64 {
    lock(LEDGER.get()).total(counter as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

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
