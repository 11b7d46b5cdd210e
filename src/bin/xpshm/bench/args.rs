//! The options of `xpshm bench`, and what they ask to be run.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser};

use super::cases::{self, CASES, Case, Setup};
use super::rows::Point;
use crate::ranks::settings::parse_assignment;
use crate::ranks::units::parse_size;

const MOST_PEERS_TO_RELAUNCH: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// Cases to run [default: all but the ceilings]
    #[arg(short, long, value_delimiter = ',', value_parser = case_names())]
    cases: Vec<String>,
    /// Message sizes, such as 8,64k,4m [default: each case's own]
    #[arg(short, long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// Numbers of idle peers, for the idle case
    #[arg(long, value_delimiter = ',', default_value = "1,127,1270", value_parser = count())]
    peers: Vec<usize>,
    /// How many ranks take part in exchange and the collectives
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = job_size())]
    pub(super) ranks: usize,
    /// How many ranks the crowd has, and how many workers the senders case has
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = job_size())]
    pub(super) crowd: usize,
    /// Put the buffers of the MPI cases on transparent huge pages
    #[arg(long)]
    pub(super) huge_pages: bool,
    /// Take a few seconds: one launch, and ping-pong at four sizes unless told otherwise
    #[arg(long)]
    quick: bool,
    /// How often each contender is started afresh [default: 3]
    #[arg(long, value_name = "N", value_parser = count())]
    launches: Option<usize>,
    /// Turns for each contender, at each size of each launch [default: 3, or 5 with --quick]
    #[arg(long, value_name = "N", value_parser = count())]
    rounds: Option<usize>,
    /// The length of a turn
    #[arg(long, value_name = "MS", default_value_t = 15, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    pub(super) turn_ms: u64,
    /// The MPI: its prefix, or its mpirun [default: the mpirun on PATH]
    #[arg(long, value_name = "PATH")]
    pub(super) mpi: Option<PathBuf>,
    /// The prefix of the UCX to use, under MPI too [default: the MPI's, or the system's]
    #[arg(long, value_name = "PREFIX")]
    pub(super) ucx: Option<PathBuf>,
    /// Set a variable for the plugin's runs alone
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    pub(super) env: Vec<String>,
    /// Add a contender: the plugin with these settings, separated by spaces
    #[arg(long, value_name = "NAME=VALUE...", value_parser = parse_assignments)]
    pub(super) versus: Vec<Assignments>,
    /// Print JSON, or write it to FILE and print the tables
    #[arg(long, value_name = "FILE")]
    pub(super) json: Option<Option<PathBuf>>,
    /// Print the tables as Markdown
    #[arg(long)]
    pub(super) markdown: bool,
    /// Write a plot of the ratios
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct Effort {
    pub launches: usize,
    pub rounds: usize,
    pub turn: Duration,
}

impl Effort {
    /// As many rounds, with no new starts.
    pub fn in_one_launch(self) -> Self {
        Self {
            launches: 1,
            rounds: self.launches * self.rounds,
            ..self
        }
    }
}

/// An alias, so that clap takes it for one value.
type Assignments = Vec<String>;

fn parse_assignments(text: &str) -> Result<Assignments, String> {
    text.split_whitespace().map(parse_assignment).collect()
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=100_000)
}

fn job_size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(2..=4096)
}

fn case_names() -> PossibleValuesParser {
    let named = |case: &Case| PossibleValue::new(case.name).help(case.title);
    let all = PossibleValue::new("all").help("Every case");
    let mpi = PossibleValue::new("mpi").help("Every case against the MPI's own shared memory");
    PossibleValuesParser::new(CASES.iter().map(named).chain([mpi, all]))
}

impl Args {
    pub(super) fn wants(&self, case: &Case) -> bool {
        match (self.cases.is_empty(), self.quick) {
            (true, true) => case.name == cases::QUICK_CASE,
            (true, false) => case.by_default,
            _ => (self.cases.iter()).any(|name| match name.as_str() {
                "all" => true,
                "mpi" => case.setup.has_mpi_rivals(),
                name => name == case.name,
            }),
        }
    }

    pub(super) fn effort(&self) -> Effort {
        let (launches, rounds) = if self.quick { (1, 5) } else { (3, 3) };
        Effort {
            launches: self.launches.unwrap_or(launches),
            rounds: self.rounds.unwrap_or(rounds),
            turn: Duration::from_millis(self.turn_ms),
        }
    }

    /// Unless told otherwise, spares launches that take long and change little.
    pub(super) fn effort_for(&self, case: &Case, points: &[Point]) -> Effort {
        let is_vast =
            points[0].idle_peers > Some(MOST_PEERS_TO_RELAUNCH) || case.setup == Setup::MpiCrowd;
        // ucx_perftest allocates anew for each turn.
        match self.launches.is_none() && (is_vast || case.setup == Setup::Perftest) {
            true => self.effort().in_one_launch(),
            false => self.effort(),
        }
    }

    /// The points of a case, grouped by the jobs that can serve them.
    pub(super) fn points(&self, case: &Case) -> Vec<Vec<Point>> {
        let sizes = match case.any_size {
            true if !self.sizes.is_empty() => &self.sizes[..],
            true if self.quick => &cases::QUICK_SIZES,
            _ => case.sizes,
        };
        let group = |idle_peers| {
            let points_of = |&operation| {
                sizes.iter().map(move |&bytes| Point {
                    operation,
                    bytes,
                    idle_peers,
                    names_operation: case.operations.len() > 1,
                })
            };
            case.operations.iter().flat_map(points_of).collect()
        };
        match case.setup {
            Setup::UcpIdle => self.peers.iter().copied().map(Some).map(group).collect(),
            _ => vec![group(None)],
        }
    }

    pub(super) fn steps(&self, case: &Case) -> usize {
        let steps = |points: &Vec<Point>| points.len() * self.effort_for(case, points).launches;
        self.points(case).iter().map(steps).sum()
    }
}
