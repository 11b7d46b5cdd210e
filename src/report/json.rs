//! A report's fields. Later releases read them all, so none is dropped or changed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::counters::{BUCKETS, Counter, bucket_counts, bucket_start};
use crate::os::heap_library::HeapLibrary;
use crate::rank;

/// Each path, and why it has no bytes if nothing stood in its way.
const PATHS: [(&str, Counter, &str); 4] = [
    ("xpmem", Counter::Xpmem, "no large buffer was used again"),
    (
        "memfd",
        Counter::Memfd,
        "no peer's buffer was in memory that xpshm allocated",
    ),
    ("cma", Counter::Cma, "no transfer needed it"),
    (
        "queue",
        Counter::Queue,
        "no message was sent through the plugin",
    ),
];

/// What a report says besides the counts.
#[derive(Default)]
pub struct Facts {
    pub place: Place,
    pub ucx: Option<String>,
    pub variant: Option<&'static str>,
    /// The first cause and remedy that each path has met.
    pub obstacles: BTreeMap<Counter, (String, String)>,
    /// The shared heap, or why it declined, if it was asked for.
    pub heap: Option<Result<HeapLibrary, &'static str>>,
    pub finished: bool,
}

#[derive(Default)]
pub struct Place {
    rank: Option<u32>,
    job_ranks: Option<u32>,
    host: Option<String>,
}

impl Place {
    pub fn of_process() -> Self {
        let host = nix::unistd::gethostname().ok();
        Self {
            rank: rank::number(),
            job_ranks: rank::count(),
            host: host.map(|name| name.to_string_lossy().into()),
        }
    }
}

pub fn render(facts: &Facts, counts: &[u64]) -> String {
    let count = |counter| counts[counter as usize];
    let bytes = PATHS.map(|(path, counter, _)| (path, count(counter)));
    let reasons = PATHS.into_iter().filter_map(|(path, counter, unneeded)| {
        let reason = match facts.obstacles.get(&counter) {
            Some((cause, remedy)) => json!({"cause": cause, "remedy": remedy}),
            None if facts.finished && count(counter) == 0 => {
                json!({"cause": unneeded, "remedy": null})
            }
            None => return None,
        };
        Some((path, reason))
    });
    let bucket = |bucket| {
        let [messages, bytes] = bucket_counts(bucket).map(|index| counts[index]);
        json!({"from": bucket_start(bucket), "messages": messages, "bytes": bytes})
    };
    let mut report = json!({
        "pid": std::process::id(),
        "rank": facts.place.rank,
        "job_ranks": facts.place.job_ranks,
        "host": facts.place.host,
        "finished": facts.finished,
        "ucx": facts.ucx.as_deref().unwrap_or("none"),
        "variant": facts.variant.unwrap_or("none"),
        "helped_bytes": count(Counter::Helped),
        "uncached_bytes": count(Counter::Uncached),
        "staged_bytes": count(Counter::Staged),
        "bytes": Value::from_iter(bytes),
        "reasons": Value::from_iter(reasons),
        "sizes": Value::from_iter((0..BUCKETS).map(bucket)),
    });
    if let Some(heap) = facts.heap {
        let stats = heap.map(HeapLibrary::stats).unwrap_or_default();
        report["heap"] = json!({
            "blocks": stats.blocks,
            "bytes": stats.bytes,
            "peak_bytes": stats.peak_bytes,
            "declined_blocks": stats.declined_blocks,
            "declined": heap.err(),
        });
    }
    format!("{report}\n")
}
