//! What a run found, in the shape that `--json` prints.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::stats::Spread;
use crate::ranks::carried::Carried;
use crate::ranks::footprint::Footprint;
use crate::ranks::units::size_text;

pub const SUBJECT: &str = "xpshm";

#[derive(Serialize)]
pub struct Results {
    pub cpu: String,
    pub cores: usize,
    pub mpi: Option<String>,
    pub launches: usize,
    pub rounds: usize,
    pub turn_ms: u64,
    /// What `--env` gave the plugin.
    pub env: Vec<String>,
    /// What each `--versus` changed.
    pub versus: Vec<Vec<String>>,
    pub cases: Vec<CaseResult>,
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
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Ok,
    Skipped,
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Subject,
    Rival,
    /// The plugin with other settings, which is never "the fastest rival".
    Alternative,
}

#[derive(Clone, Serialize)]
pub struct Point {
    pub operation: &'static str,
    pub bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_peers: Option<usize>,
}

impl Point {
    pub fn label(&self) -> String {
        match self.idle_peers {
            Some(peers) => format!("{}, {peers} idle", self.operation),
            None if self.operation.contains('/') => self.operation.replace('/', ", "),
            None => size_text(self.bytes),
        }
    }
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub point: Point,
    /// Each contender's median time per message.
    pub ns: BTreeMap<String, f64>,
    /// Each other contender's time over the plugin's.
    pub ratios: BTreeMap<String, Spread>,
    /// The rival against which the plugin does worst.
    pub fastest: String,
    /// The ratio against that rival.
    pub ratio: f64,
    /// Every turn's time per message. Equal indexes are one round.
    pub samples_ns: BTreeMap<String, Vec<f64>>,
    pub line_flight_ns: Flights,
}

/// Before each round, the time that a store took to reach the other core.
pub type Flights = Vec<Option<f64>>;

impl Row {
    /// From each contender's seconds per message in each round: the plugin first, then a rival.
    pub fn new(point: Point, times: &[(&str, Role, &[f64])]) -> Self {
        let ours = times[0].2;
        let ratios: BTreeMap<String, _> = (times[1..].iter())
            .map(|&(name, _, theirs)| (name.into(), Spread::of_speedups(ours, theirs)))
            .collect();
        let rivals = times.iter().filter(|(_, role, _)| *role == Role::Rival);
        let fastest = (rivals.map(|(name, ..)| *name))
            .min_by(|a, b| ratios[*a].median.total_cmp(&ratios[*b].median))
            .unwrap_or(times[1].0);
        let samples_ns: BTreeMap<String, Vec<f64>> = (times.iter())
            .map(|&(name, _, times)| (name.into(), times.iter().map(|t| t * 1e9).collect()))
            .collect();
        let median = |samples: &[f64]| Spread::of(samples.iter().copied()).median;
        Self {
            point,
            ns: (samples_ns
                .iter()
                .map(|(name, ns)| (name.clone(), median(ns))))
            .collect(),
            fastest: fastest.into(),
            ratio: ratios[fastest].median,
            ratios,
            samples_ns,
            line_flight_ns: Flights::new(),
        }
    }
}

/// What it costs to have idle peers.
#[derive(Clone, Copy, Serialize)]
pub struct Cost {
    /// From loading UCX until every worker has talked with the hub.
    pub start_up_ms: f64,
    /// The process that is connected to all the peers.
    pub hub_pss_kib: f64,
    pub hub_descriptors: f64,
    pub hub_mappings: f64,
    /// The processes that hold the idle workers, divided among those workers.
    pub peer_pss_kib: f64,
    pub peer_descriptors: f64,
}

impl Cost {
    /// `ranks` is the hub, its partner, and then the hosts of the idle workers.
    pub fn new(start_up: Duration, ranks: &[Footprint], idle_peers: usize) -> Self {
        let per_peer = |figure: fn(&Footprint) -> u64| {
            ranks[2..].iter().map(figure).sum::<u64>() as f64 / idle_peers as f64
        };
        Self {
            start_up_ms: start_up.as_secs_f64() * 1e3,
            hub_pss_kib: ranks[0].pss_kib as f64,
            hub_descriptors: ranks[0].descriptors as f64,
            hub_mappings: ranks[0].mappings as f64,
            peer_pss_kib: per_peer(|host| host.pss_kib),
            peer_descriptors: per_peer(|host| host.descriptors),
        }
    }

    pub fn median(launches: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> f64| Spread::of(launches.iter().map(figure)).median;
        Self {
            start_up_ms: median(|cost| cost.start_up_ms),
            hub_pss_kib: median(|cost| cost.hub_pss_kib),
            hub_descriptors: median(|cost| cost.hub_descriptors),
            hub_mappings: median(|cost| cost.hub_mappings),
            peer_pss_kib: median(|cost| cost.peer_pss_kib),
            peer_descriptors: median(|cost| cost.peer_descriptors),
        }
    }
}

#[derive(Serialize)]
pub struct Scale {
    pub idle_peers: usize,
    pub contender: String,
    #[serde(flatten)]
    pub cost: Cost,
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The plugin takes 1 µs, its rivals 3 and 2, and an alternative 0.5.
    pub fn row(bytes: usize) -> Row {
        let point = Point {
            operation: "pingpong",
            bytes,
            idle_peers: None,
        };
        let times: [(_, _, &[f64]); 4] = [
            (SUBJECT, Role::Subject, &[1e-6, 1e-6, 1e-6]),
            ("ucx", Role::Rival, &[3e-6, 1e-7, 3e-6]),
            ("ob1", Role::Rival, &[2e-6, 2e-6, 2e-6]),
            ("alt1", Role::Alternative, &[5e-7, 5e-7, 5e-7]),
        ];
        Row::new(point, &times)
    }

    #[test]
    fn the_fastest_rival_is_chosen_by_its_median_and_is_no_alternative() {
        let row = row(8);
        assert_eq!((row.fastest.as_str(), row.ratio), ("ob1", 2.0));
        assert_eq!(row.ratios["alt1"].median, 0.5);
        assert_eq!(row.ns["ucx"].round(), 3000.0);
    }
}
