//! What a run found, in the shape that `--json` prints.

use serde::Serialize;

use super::rows::{Row, STOCK, Scale};
use super::verdict::Verdict;
use crate::ranks::carried::Carried;

#[derive(Serialize)]
pub struct Results {
    pub cpu: String,
    pub cores: usize,
    pub mpi: Option<String>,
    pub launches: usize,
    pub rounds: usize,
    pub turn_ms: u64,
    pub huge_pages: bool,
    /// What `--env` gave the plugin.
    pub env: Vec<String>,
    /// What each `--versus` changed.
    pub versus: Vec<Vec<String>>,
    pub cases: Vec<CaseResult>,
    pub verdict: Verdict,
}

impl Results {
    pub fn machine(&self) -> String {
        let mpi = self.mpi.as_ref().map(|mpi| format!(", {mpi}"));
        format!(
            "{}, {} cores{}",
            self.cpu,
            self.cores,
            mpi.unwrap_or_default()
        )
    }
}

#[derive(Default, Serialize)]
pub struct CaseResult {
    pub name: &'static str,
    pub title: &'static str,
    pub status: Status,
    /// Why it was skipped, or failed.
    pub reason: Option<String>,
    pub ranks: usize,
    /// All but the plugin itself, in the table's order.
    pub against: Vec<String>,
    pub rows: Vec<Row>,
    pub carried: Option<Carried>,
    /// How many CPUs other processes kept busy meanwhile.
    pub other_work_cpus: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scale: Vec<Scale>,
    pub verdict: Verdict,
}

impl CaseResult {
    /// The rows that a verdict counts: those that passed their checks, and had stock UCX as a rival.
    pub fn cells(&self) -> impl Iterator<Item = (&'static str, &Row)> + Clone {
        let counts = |row: &&Row| self.status != Status::Failed && row.ratios.contains_key(STOCK);
        self.rows.iter().filter(counts).map(|row| (self.name, row))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Ok,
    Skipped,
    Failed,
}
