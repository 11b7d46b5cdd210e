//! The sum of a job's reports.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::record::{Bucket, Bytes, Reason, Record, sum};

#[derive(Serialize)]
pub struct Totals {
    pub processes: usize,
    /// How many still run, or were killed.
    pub unfinished: usize,
    /// How many different ranks left a report.
    pub ranks: usize,
    /// How many ranks the launcher started.
    pub job_ranks: Option<u32>,
    /// Whether a rank left several reports.
    pub has_repeated_ranks: bool,
    /// How many processes have each value.
    pub hosts: BTreeMap<String, usize>,
    pub ucx: BTreeMap<String, usize>,
    pub variants: BTreeMap<String, usize>,
    pub bytes: Bytes,
    pub helped_bytes: u64,
    pub staged_bytes: u64,
    pub sizes: Vec<Bucket>,
    pub reasons: Vec<SharedReason>,
    pub heap: HeapTotals,
}

/// A reason that some processes gave for not using a path.
#[derive(Serialize)]
pub struct SharedReason {
    pub path: String,
    #[serde(flatten)]
    pub reason: Reason,
    pub processes: usize,
}

#[derive(Serialize)]
pub struct HeapTotals {
    /// How many processes had it on.
    pub processes: usize,
    pub bytes: u64,
    pub declined_blocks: u64,
    /// How many processes gave each reason.
    pub declined: BTreeMap<String, usize>,
}

impl Totals {
    pub fn of(records: &[Record]) -> Self {
        let ranks: Vec<u32> = records.iter().filter_map(|it| it.rank).collect();
        let different_ranks = ranks.iter().collect::<BTreeSet<_>>().len();
        let heaps = || records.iter().filter_map(|it| it.heap.as_ref());
        let reasons = tally(records.iter().flat_map(|it| it.reasons.clone()));
        let shared = |((path, reason), processes)| SharedReason {
            path,
            reason,
            processes,
        };
        Self {
            processes: records.len(),
            unfinished: records.iter().filter(|it| !it.is_finished()).count(),
            ranks: different_ranks,
            job_ranks: records.iter().filter_map(|it| it.job_ranks).max(),
            has_repeated_ranks: different_ranks < ranks.len(),
            hosts: tally(records.iter().filter_map(|it| it.host.clone())),
            ucx: tally(records.iter().filter_map(|it| it.ucx.clone())),
            variants: tally(records.iter().filter_map(|it| it.variant.clone())),
            bytes: Bytes::of_all(records),
            helped_bytes: sum(records.iter().map(|it| it.helped_bytes)),
            staged_bytes: sum(records.iter().map(|it| it.staged_bytes)),
            sizes: histogram(records),
            reasons: reasons.into_iter().map(shared).collect(),
            heap: HeapTotals {
                processes: heaps().filter(|heap| heap.declined.is_none()).count(),
                bytes: sum(heaps().map(|heap| heap.bytes)),
                declined_blocks: sum(heaps().map(|heap| heap.declined_blocks)),
                declined: tally(heaps().filter_map(|heap| heap.declined.clone())),
            },
        }
    }

    /// `bytes` as a fraction of all that was carried.
    pub fn share(&self, bytes: u64) -> f64 {
        bytes as f64 / self.bytes.total().max(1) as f64
    }
}

fn tally<T: Ord>(values: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_default() += 1);
    counts
}

fn histogram(records: &[Record]) -> Vec<Bucket> {
    let mut buckets: BTreeMap<u64, Bucket> = BTreeMap::new();
    for part in records.iter().flat_map(|record| &record.sizes) {
        let bucket = buckets.entry(part.from).or_default();
        *bucket = Bucket {
            from: part.from,
            messages: sum([bucket.messages, part.messages]),
            bytes: sum([bucket.bytes, part.bytes]),
        };
    }
    buckets.into_values().collect()
}
