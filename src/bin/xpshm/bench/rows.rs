//! What was found at one point of a case.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::distance::{Distance, Flight};
use super::stats::Spread;
use crate::ranks::footprint::Footprint;
use crate::ranks::units::size_text;

pub const SUBJECT: &str = "xpshm";
pub const STOCK: &str = "ucx";
/// The plugin with the shared heap.
pub const HEAP: &str = "heap";
/// Stands for whichever rival does best in a row.
pub const FASTEST: &str = "fastest";
/// Fewer rounds than this at one distance get no ratios of their own.
const FEWEST_ROUNDS: usize = 3;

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
    /// Whether its case has other operations, from which the label must tell it.
    #[serde(skip)]
    pub names_operation: bool,
}

impl Point {
    pub fn label(&self) -> String {
        match self.idle_peers {
            Some(peers) => format!("{}, {peers} idle", self.operation),
            None if self.operation.contains('/') => self.operation.replace('/', ", "),
            None if self.names_operation => {
                format!("{}, {}", self.operation, size_text(self.bytes))
            }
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
    /// The same for [`HEAP`], against the rival with which that does worst.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heap_ratio: Option<f64>,
    /// Every turn's time per message. Equal indexes are one round.
    pub samples_ns: BTreeMap<String, Vec<f64>>,
    /// Before each round, the time that a store took to reach the other core.
    pub line_flight_ns: Vec<Option<f64>>,
    /// Each round's, unless the cores moved during it.
    pub distances: Vec<Option<Distance>>,
    /// The medians of the rounds between near cores alone.
    pub near: Option<Medians>,
    pub far: Option<Medians>,
}

/// The median ratio against each other contender, and against [`FASTEST`].
pub type Medians = BTreeMap<String, f64>;
/// A contender's seconds per message in each round.
type Times<'a> = (&'a str, Role, &'a [f64]);

/// The ratios over some of the rounds, and the fastest rival in those.
fn compare(times: &[Times], rounds: &[usize]) -> (BTreeMap<String, Spread>, String) {
    let chosen = |times: &[f64]| Vec::from_iter(rounds.iter().map(|&round| times[round]));
    let ours = chosen(times[0].2);
    let ratios: BTreeMap<String, _> = (times[1..].iter())
        .map(|&(name, _, theirs)| (name.into(), Spread::of_speedups(&ours, &chosen(theirs))))
        .collect();
    let rivals = times.iter().filter(|(_, role, _)| *role == Role::Rival);
    let fastest = (rivals.map(|(name, ..)| *name))
        .min_by(|a, b| ratios[*a].median.total_cmp(&ratios[*b].median))
        .unwrap_or(times[1].0);
    (ratios, fastest.into())
}

fn heap_ratio(times: &[Times]) -> Option<f64> {
    let (.., heap) = times.iter().find(|(name, ..)| *name == HEAP)?;
    let rivals = times.iter().filter(|(_, role, _)| *role == Role::Rival);
    let ratios = rivals.map(|(.., theirs)| Spread::of_speedups(heap, theirs).median);
    ratios.min_by(f64::total_cmp)
}

fn medians(ratios: &BTreeMap<String, Spread>, fastest: &str) -> Medians {
    let each = ratios
        .iter()
        .map(|(name, spread)| (name.clone(), spread.median));
    each.chain([(FASTEST.into(), ratios[fastest].median)])
        .collect()
}

impl Row {
    /// The plugin's times come first, and then a rival's.
    pub fn new(point: Point, times: &[Times], flights: &[Flight]) -> Self {
        let distances: Vec<_> = flights.iter().map(Distance::of).collect();
        let at = |distance| {
            let rounds = (0..flights.len()).filter(|&round| distances[round] == Some(distance));
            let rounds = Some(Vec::from_iter(rounds)).filter(|r| r.len() >= FEWEST_ROUNDS)?;
            let (ratios, fastest) = compare(times, &rounds);
            Some(medians(&ratios, &fastest))
        };
        let (ratios, fastest) = compare(times, &Vec::from_iter(0..flights.len()));
        let samples_ns: BTreeMap<String, Vec<f64>> = (times.iter())
            .map(|&(name, _, times)| (name.into(), times.iter().map(|t| t * 1e9).collect()))
            .collect();
        let median = |samples: &[f64]| Spread::of(samples.iter().copied()).median;
        Self {
            point,
            ns: (samples_ns.iter())
                .map(|(name, ns)| (name.clone(), median(ns)))
                .collect(),
            ratio: ratios[&fastest].median,
            heap_ratio: heap_ratio(times),
            fastest,
            ratios,
            samples_ns,
            line_flight_ns: flights.iter().map(|[before, _]| *before).collect(),
            near: at(Distance::Near),
            far: at(Distance::Far),
            distances,
        }
    }

    pub fn medians(&self) -> Medians {
        medians(&self.ratios, &self.fastest)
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
            names_operation: false,
        };
        let times: [(_, _, &[f64]); 4] = [
            (SUBJECT, Role::Subject, &[1e-6, 1e-6, 1e-6]),
            ("ucx", Role::Rival, &[3e-6, 1e-7, 3e-6]),
            ("ob1", Role::Rival, &[2e-6, 2e-6, 2e-6]),
            ("alt1", Role::Alternative, &[5e-7, 5e-7, 5e-7]),
        ];
        Row::new(point, &times, &[[Some(200.0); 2]; 3])
    }

    #[test]
    fn the_fastest_rival_is_chosen_by_its_median_and_is_no_alternative() {
        let row = row(8);
        assert_eq!((row.fastest.as_str(), row.ratio), ("ob1", 2.0));
        assert_eq!(row.ratios["alt1"].median, 0.5);
        assert_eq!(row.ns["ucx"].round(), 3000.0);
    }

    #[test]
    fn each_distance_has_its_own_fastest_rival_and_no_round_in_which_the_cores_moved() {
        let (near, far) = (Some(30.0), Some(200.0));
        let flights = [
            &[[near; 2]; 3][..],
            &[[near, far], [None, far]],
            &[[far; 2]; 3],
        ]
        .concat();
        let times: [(_, _, &[f64]); 3] = [
            (SUBJECT, Role::Subject, &[1.0; 8]),
            (
                "ucx",
                Role::Rival,
                &[1.0, 2.0, 3.0, 9.0, 9.0, 5.0, 6.0, 7.0],
            ),
            ("ob1", Role::Rival, &[4.0; 8]),
        ];
        let row = Row::new(row(8).point, &times, &flights);
        let figures = |medians: Medians| [medians[STOCK], medians[FASTEST]];
        assert_eq!(row.near.map(figures), Some([2.0, 2.0]));
        assert_eq!(row.far.map(figures), Some([6.0, 4.0]));
    }
}
