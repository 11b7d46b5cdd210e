//! One process's report, as this release or an earlier one wrote it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// Far above any report, so that a stray data file is not read whole.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Release 0.1.0 wrote only the first five fields.
#[derive(Deserialize)]
pub struct Record {
    pub bytes: Bytes,
    #[serde(default)]
    pub helped_bytes: u64,
    pub pid: Option<u32>,
    pub ucx: Option<String>,
    pub variant: Option<String>,
    pub rank: Option<u32>,
    pub job_ranks: Option<u32>,
    pub host: Option<String>,
    pub finished: Option<bool>,
    #[serde(default)]
    pub staged_bytes: u64,
    #[serde(default)]
    pub sizes: Vec<Bucket>,
    /// By path.
    #[serde(default)]
    pub reasons: BTreeMap<String, Reason>,
    pub heap: Option<Heap>,
}

/// Bytes by the path that carried them.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Bytes {
    pub xpmem: u64,
    pub memfd: u64,
    pub cma: u64,
    pub queue: u64,
}

/// The messages from `from` bytes up to the next bucket's.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Bucket {
    pub from: u64,
    pub messages: u64,
    pub bytes: u64,
}

/// Why a path was not used. There is no remedy where the job had no need of it.
#[derive(Clone, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reason {
    pub cause: String,
    pub remedy: Option<String>,
}

/// The shared heap, where it was asked for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Heap {
    pub bytes: u64,
    pub declined_blocks: u64,
    /// Why it served nothing.
    pub declined: Option<String>,
}

/// A file that is not a report.
#[derive(Serialize)]
pub struct Damaged {
    pub file: String,
    pub error: String,
}

impl Bytes {
    pub fn by_path(self) -> [(&'static str, u64); 4] {
        [
            ("xpmem", self.xpmem),
            ("memfd", self.memfd),
            ("cma", self.cma),
            ("queue", self.queue),
        ]
    }

    pub fn total(self) -> u64 {
        sum(self.by_path().map(|(_, bytes)| bytes))
    }

    pub fn of_all(records: &[Record]) -> Self {
        let total = |path: fn(&Self) -> u64| sum(records.iter().map(|it| path(&it.bytes)));
        Self {
            xpmem: total(|it| it.xpmem),
            memfd: total(|it| it.memfd),
            cma: total(|it| it.cma),
            queue: total(|it| it.queue),
        }
    }
}

impl Reason {
    /// A clause that can follow "because", and a sentence.
    pub fn with_remedy(&self) -> Option<String> {
        Some(format!("{}. {}", self.cause, self.remedy.as_ref()?))
    }
}

impl Record {
    /// False while the process runs, and if it was killed.
    pub fn is_finished(&self) -> bool {
        self.finished != Some(false)
    }

    fn read(path: &Path) -> Result<Self> {
        let file = fs::metadata(path)?;
        ensure!(file.is_file(), "it is not a regular file");
        ensure!(file.len() <= MAX_FILE_BYTES, "it is too large for a report");
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }
}

/// Counts come from files, so they may be anything.
pub fn sum(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

/// The `*.json` of a folder, in order.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files: Vec<PathBuf> = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .with_context(|| format!("cannot read the folder {}", folder.display()))?;
    files.retain(|file| file.extension() == Some("json".as_ref()));
    files.sort();
    Ok(files)
}

/// The reports among `files`, by rank, and the files that are none.
pub fn read_all(files: &[PathBuf]) -> (Vec<Record>, Vec<Damaged>) {
    let (mut records, mut damaged) = (Vec::new(), Vec::new());
    for file in files {
        match Record::read(file) {
            Ok(record) => records.push(record),
            Err(error) => damaged.push(Damaged {
                file: file.display().to_string(),
                error: error.to_string(),
            }),
        }
    }
    records.sort_by_key(|record| (record.rank, record.pid));
    (records, damaged)
}
