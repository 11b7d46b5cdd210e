//! The files that `UCX_XPSHM_REPORT` asks for.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;

/// What one process carried.
#[derive(Clone, Debug, Deserialize)]
pub struct Report {
    pub pid: u32,
    pub ucx: String,
    pub variant: String,
    pub helped_bytes: u64,
    pub uncached_bytes: u64,
    pub staged_bytes: u64,
    pub bytes: Bytes,
    pub rank: Option<u32>,
    pub job_ranks: Option<u32>,
    pub host: String,
    pub finished: bool,
    pub reasons: BTreeMap<String, serde_json::Value>,
    pub sizes: Vec<Bucket>,
    pub heap: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Bucket {
    pub from: u64,
    pub messages: u64,
    pub bytes: u64,
}

/// Bytes by the path that carried them.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub struct Bytes {
    pub xpmem: u64,
    pub memfd: u64,
    pub cma: u64,
    pub queue: u64,
}

impl Bytes {
    pub fn zero_copy(self) -> u64 {
        self.xpmem + self.memfd + self.cma
    }

    pub fn total(self) -> u64 {
        self.zero_copy() + self.queue
    }
}

impl std::iter::Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            xpmem: sum.xpmem + part.xpmem,
            memfd: sum.memfd + part.memfd,
            cma: sum.cma + part.cma,
            queue: sum.queue + part.queue,
        })
    }
}

impl Report {
    /// Every report in `folder`, by pid.
    pub fn read_all(folder: &Path) -> Vec<Self> {
        let mut reports: Vec<Self> = fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension() == Some("json".as_ref()))
            .map(|path| {
                let text = fs::read_to_string(path).unwrap();
                serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
            })
            .collect();
        reports.sort_by_key(|report| report.pid);
        reports
    }
}
