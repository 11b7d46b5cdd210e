//! The processes that differ from most of their job.

use std::collections::BTreeMap;

use serde::Serialize;

use super::record::Record;

/// How far from the median a process's bytes must be to stand out, as a factor and as a difference.
const FAR_FACTOR: u64 = 4;
const FAR_BYTES: u64 = 1 << 20;

/// Processes that differ in the same way.
#[derive(Serialize)]
pub struct Outliers {
    pub difference: String,
    pub processes: Vec<Process>,
}

#[derive(Serialize)]
pub struct Process {
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub pid: Option<u32>,
}

pub fn find(records: &[Record]) -> Vec<Outliers> {
    let variant = |record: &Record| Some(format!("XPMEM variant {}", record.variant.as_ref()?));
    let ucx = |record: &Record| Some(format!("UCX {}", record.ucx.as_ref()?));
    let traits: [fn(&Record) -> Option<String>; 3] = [variant, ucx, main_path];
    let differences = (traits.into_iter())
        .flat_map(|of| minority(records, of))
        .chain(far_from_median(records));

    let mut groups: BTreeMap<String, Vec<Process>> = BTreeMap::new();
    for (record, difference) in differences {
        groups.entry(difference).or_default().push(Process {
            rank: record.rank,
            host: record.host.clone(),
            pid: record.pid,
        });
    }
    let group = |(difference, processes)| Outliers {
        difference,
        processes,
    };
    groups.into_iter().map(group).collect()
}

fn main_path(record: &Record) -> Option<String> {
    let paths = record.bytes.by_path().into_iter();
    let (path, bytes) = paths.max_by_key(|&(_, bytes)| bytes)?;
    (bytes >= FAR_BYTES).then(|| format!("most bytes by {path}"))
}

/// Those without the commonest value of a trait.
fn minority(records: &[Record], of: fn(&Record) -> Option<String>) -> Vec<(&Record, String)> {
    let mut holders: BTreeMap<String, Vec<&Record>> = BTreeMap::new();
    for record in records {
        if let Some(value) = of(record) {
            holders.entry(value).or_default().push(record);
        }
    }
    let commonest = holders.iter().max_by_key(|(_, holders)| holders.len());
    let Some((usual, _)) = commonest else {
        return Vec::new();
    };
    (holders.iter().filter(|(value, _)| *value != usual))
        .flat_map(|(value, holders)| holders.iter().map(move |&record| (record, value)))
        .map(|(record, value)| (record, format!("{value}, where others have {usual}")))
        .collect()
}

fn far_from_median(records: &[Record]) -> Vec<(&Record, String)> {
    let mut totals: Vec<u64> = records.iter().map(|it| it.bytes.total()).collect();
    totals.sort_unstable();
    // Of two, neither is the odd one.
    let Some(&median) = totals.get(totals.len() / 2).filter(|_| totals.len() > 2) else {
        return Vec::new();
    };
    let is_far_above = |high: u64, low: u64| high / FAR_FACTOR > low && high - low >= FAR_BYTES;
    let difference = |total: u64| match total {
        0 if median > 0 => Some("carried nothing".into()),
        _ if is_far_above(total, median) => Some(format!("over {FAR_FACTOR}× the median's bytes")),
        _ if is_far_above(median, total) => {
            Some(format!("under 1/{FAR_FACTOR} of the median's bytes"))
        }
        _ => None,
    };
    (records.iter())
        .filter_map(|record| Some((record, difference(record.bytes.total())?)))
        .collect()
}
