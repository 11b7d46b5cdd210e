//! All that is said of a job, as JSON or as text.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::advice;
use super::outliers::{self, Outliers, Process};
use super::record::{self, Bucket, Damaged, sum};
use super::totals::Totals;
use crate::ranks::grid::{self, Style};
use crate::ranks::units::size_text;

/// How many hosts or ranks a line of text names.
const MAX_NAMED: usize = 6;
const BAR_COLUMNS: f64 = 20.0;

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub totals: Totals,
    outliers: Vec<Outliers>,
    pub advice: Vec<String>,
    damaged: Vec<Damaged>,
}

impl Summary {
    pub fn of(files: &[PathBuf]) -> Self {
        let (records, damaged) = record::read_all(files);
        let totals = Totals::of(&records);
        Self {
            outliers: outliers::find(&records),
            advice: advice::of(&totals),
            totals,
            damaged,
        }
    }

    /// A line for each file that is not a report.
    pub fn damage(&self) -> String {
        let line = |it: &Damaged| format!("xpshm: skipped {}: {}\n", it.file, it.error);
        self.damaged.iter().map(line).collect()
    }

    fn heading(&self) -> String {
        let totals = &self.totals;
        let mut text = format!(
            "xpshm carried {} in {}",
            HumanBytes(totals.bytes.total()),
            counted(totals.processes, "process", "processes")
        );
        if totals.ranks > 0 {
            text += &format!(" ({})", counted(totals.ranks, "rank", "ranks"));
        }
        if !totals.hosts.is_empty() {
            let hosts = counted(totals.hosts.len(), "host", "hosts");
            text += &format!(" on {hosts}: {}", keys(&totals.hosts));
        }
        text + &format!(
            "\nUCX {}; XPMEM variant {}\n",
            keys(&totals.ucx),
            keys(&totals.variants)
        )
    }

    fn paths(&self) -> String {
        let row = |(path, bytes): (&str, u64)| {
            let share = percent(self.totals.share(bytes));
            vec![path.into(), HumanBytes(bytes).to_string(), share]
        };
        table(
            &["path", "bytes", "share"],
            self.totals.bytes.by_path().map(row).into(),
        )
    }

    fn sizes(&self) -> String {
        let sizes = &self.totals.sizes;
        let all = sum(sizes.iter().map(|bucket| bucket.bytes)).max(1);
        let row = |(index, bucket): (usize, &Bucket)| {
            let from = size_text(bucket.from as usize);
            let range = match sizes.get(index + 1) {
                Some(next) => format!("{from} to under {}", size_text(next.from as usize)),
                None => format!("{from} and more"),
            };
            let share = bucket.bytes as f64 / all as f64;
            let bar = "#".repeat((share * BAR_COLUMNS).round() as usize);
            vec![
                range,
                HumanCount(bucket.messages).to_string(),
                HumanBytes(bucket.bytes).to_string(),
                percent(share),
                format!("{bar:<width$}", width = BAR_COLUMNS as usize),
            ]
        };
        let used = sizes.iter().enumerate().filter(|(_, it)| it.messages > 0);
        table(
            &["size", "messages", "bytes", "share", ""],
            used.map(row).collect(),
        )
    }

    fn notes(&self) -> Vec<String> {
        let totals = &self.totals;
        let mut notes = Vec::new();
        if totals.helped_bytes > 0 {
            let share = percent(totals.share(totals.helped_bytes));
            notes.push(format!(
                "Peers copied {share} of the bytes for each other's transfers."
            ));
        }
        if totals.heap.bytes > 0 {
            let served = HumanBytes(totals.heap.bytes);
            notes.push(format!("The shared heap served {served}."));
        }
        for (cause, &processes) in &totals.heap.declined {
            let who = counted(processes, "process", "processes");
            notes.push(format!(
                "The shared heap was off in {who}, because {cause}."
            ));
        }
        if totals.unfinished > 0 {
            let who = counted(totals.unfinished, "process", "processes");
            notes.push(format!(
                "{who} had not exited normally, so the last few bytes may be missing."
            ));
        }
        notes
    }

    fn unused_paths(&self) -> Vec<String> {
        let paths = self.totals.bytes.by_path();
        (self.totals.reasons.iter())
            .filter(|it| paths.contains(&(it.path.as_str(), 0)))
            .map(|it| format!("{}: {}", it.path, it.reason.cause))
            .collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}{}", self.heading(), self.paths(), self.sizes())?;
        let outliers = self.outliers.iter().map(|group| {
            let processes = some_of(group.processes.iter().map(name));
            format!("{processes}: {}", group.difference)
        });
        let sections = [
            ("Notes", self.notes()),
            ("Paths not used", self.unused_paths()),
            ("Differing from the rest", outliers.collect()),
            ("Advice", self.advice.clone()),
        ];
        for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(out, "\n{title}:\n  {}", lines.join("\n  "))?;
        }
        Ok(())
    }
}

fn table(heading: &[&str], rows: Vec<Vec<String>>) -> String {
    let heading = heading.iter().map(ToString::to_string).collect();
    match grid::table(Style::Plain, heading, rows) {
        text if text.is_empty() => text,
        text => format!("\n{text}"),
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn name(process: &Process) -> String {
    let name = match (process.rank, process.pid) {
        (Some(rank), _) => format!("rank {rank}"),
        (None, Some(pid)) => format!("pid {pid}"),
        (None, None) => "a process".into(),
    };
    match &process.host {
        Some(host) => format!("{name} on {host}"),
        None => name,
    }
}

fn keys(tally: &BTreeMap<String, usize>) -> String {
    some_of(tally.keys().cloned())
}

fn some_of(names: impl ExactSizeIterator<Item = String>) -> String {
    let count = names.len();
    let named = names.take(MAX_NAMED).collect::<Vec<_>>().join(", ");
    match count {
        0 => "unknown".into(),
        1..=MAX_NAMED => named,
        _ => format!("{named} and {} more", count - MAX_NAMED),
    }
}
