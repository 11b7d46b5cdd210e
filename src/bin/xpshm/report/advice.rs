//! What follows from a job's counts.

use indicatif::HumanBytes;

use super::record::sum;
use super::totals::Totals;

/// Below this in all, no path could have saved a noticeable time.
const NOTABLE_BYTES: u64 = 1 << 20;
const NOTABLE_SHARE: f64 = 0.25;
/// Messages from this size go by a zero-copy path, if there is one.
const LARGE_MESSAGE_BYTES: u64 = 256 << 10;

pub const ASK_DOCTOR: &str =
    "`xpshm doctor -- COMMAND` says whether the job's MPI uses UCX on a node.";

/// Sentences, the weightiest first.
pub fn of(totals: &Totals) -> Vec<String> {
    let mut advice = match totals.bytes.total() {
        0 => vec![format!("xpshm carried nothing. {ASK_DOCTOR}")],
        _ => [heap(totals), obstacles(totals)].concat(),
    };
    if let Some(started) = totals.job_ranks.filter(|&it| it as usize > totals.ranks) {
        advice.push(format!(
            "Only {} of {started} ranks left a report here. The others ran without the plugin, or \
             their nodes do not share this folder: set UCX_XPSHM_REPORT to one that all nodes see.",
            totals.ranks
        ));
    }
    if totals.has_repeated_ranks {
        advice.push(
            "Some ranks left several reports, so this may be the sum of several jobs. Give each \
             job a folder of its own."
                .into(),
        );
    }
    advice
}

fn is_notable(totals: &Totals, bytes: u64) -> bool {
    bytes >= NOTABLE_BYTES && totals.share(bytes) >= NOTABLE_SHARE
}

/// The bytes of large messages that no zero-copy path took, and that were not staged by choice.
fn queued_large_bytes(totals: &Totals) -> u64 {
    let large = (totals.sizes.iter()).filter(|bucket| bucket.from >= LARGE_MESSAGE_BYTES);
    let zero_copy = totals.bytes.total() - totals.bytes.queue;
    sum(large.map(|bucket| bucket.bytes)).saturating_sub(sum([zero_copy, totals.staged_bytes]))
}

/// The bytes of rendezvous that a mapping would have carried faster.
fn unmapped_bytes(totals: &Totals) -> u64 {
    sum([totals.bytes.cma, totals.staged_bytes])
}

fn heap(totals: &Totals) -> Vec<String> {
    let (heap, unmapped) = (&totals.heap, unmapped_bytes(totals));
    if !is_notable(totals, unmapped) {
        return Vec::new();
    }
    let staged = if totals.staged_bytes > 0 {
        " or a staged copy"
    } else {
        ""
    };
    let percent = 100.0 * totals.share(unmapped);
    let finding = format!("{percent:.0}% of the bytes went by cma{staged}");
    vec![match heap.declined.keys().next() {
        Some(cause) => {
            format!("{finding}. The shared heap would be faster, but was off because {cause}.")
        }
        None if heap.processes == 0 => format!(
            "{finding}, which is slower than a mapped copy. Turn on the shared heap, with \
             `xpshm run --heap` or UCX_XPSHM_HEAP=y, so that peers can map large malloc blocks."
        ),
        None if heap.declined_blocks > 0 => format!(
            "{finding}, and the shared heap declined {} blocks. If its budget was spent, \
             raise UCX_XPSHM_HEAP_MAX.",
            heap.declined_blocks
        ),
        None => format!(
            "{finding}, though the shared heap was on. It serves only large blocks that malloc \
             gives after MPI_Init, so allocate the buffers of messages then."
        ),
    }]
}

/// What stood in the way of a path, where the job would have gained by it.
fn obstacles(totals: &Totals) -> Vec<String> {
    let queued = queued_large_bytes(totals);
    let mut advice = Vec::new();
    if is_notable(totals, queued) {
        advice.push(format!(
            "{} of large messages went through the queue, which copies twice. That happens where \
             no zero-copy path is open, and with datatypes that are not contiguous.",
            HumanBytes(queued)
        ));
    }
    for shared in &totals.reasons {
        let would_take = match shared.path.as_str() {
            "xpmem" => sum([unmapped_bytes(totals), queued]),
            _ => queued,
        };
        if let Some(why) = shared.reason.with_remedy()
            && is_notable(totals, would_take)
        {
            let path = shared.path.replace("xpmem", "XPMEM");
            advice.push(format!(
                "{path} was refused in {} of {} processes, because {why}",
                shared.processes, totals.processes
            ));
        }
    }
    advice
}
