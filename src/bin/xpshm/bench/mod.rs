//! `xpshm bench`: the plugin beside its rivals, on this node.

mod cases;
mod distance;
mod lineup;
mod measure;
mod noise;
mod plot;
mod results;
pub mod stats;
mod table;
mod tools;

use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser};
use indicatif::{ProgressBar, ProgressStyle};

use crate::ranks::grid::Style;
use crate::ranks::settings::parse_assignment;
use crate::ranks::units::parse_size;
use crate::ranks::{self, Unavailable, cpus, job};
use cases::{CASES, Case, Setup};
use lineup::Tuning;
use measure::Effort;
use noise::Noise;
use results::{CaseResult, Cost, Point, Results, Row, Scale, Status};
use tools::Tools;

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
    turn_ms: u64,
    /// The MPI: its prefix, or its mpirun [default: the mpirun on PATH]
    #[arg(long, value_name = "PATH")]
    mpi: Option<PathBuf>,
    /// The prefix of the UCX to use, under MPI too [default: the MPI's, or the system's]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// Set a variable for the plugin's runs alone
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    env: Vec<String>,
    /// Add a contender: the plugin with these settings, separated by spaces
    #[arg(long, value_name = "NAME=VALUE...", value_parser = parse_assignments)]
    versus: Vec<Assignments>,
    /// Print JSON, or write it to FILE and print the tables
    #[arg(long, value_name = "FILE")]
    json: Option<Option<PathBuf>>,
    /// Print the tables as Markdown
    #[arg(long)]
    markdown: bool,
    /// Write a plot of the ratios
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// An alias, so that clap takes it for one value.
type Assignments = Vec<String>;

fn parse_assignments(text: &str) -> Result<Assignments, String> {
    text.split_whitespace().map(parse_assignment).collect()
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=100_000)
}

fn case_names() -> PossibleValuesParser {
    let named = |case: &Case| PossibleValue::new(case.name).help(case.title);
    let all = PossibleValue::new("all").help("Every case");
    PossibleValuesParser::new(CASES.iter().map(named).chain([all]))
}

impl Args {
    fn wants(&self, case: &Case) -> bool {
        match (self.cases.is_empty(), self.quick) {
            (true, true) => case.name == cases::QUICK_CASE,
            (true, false) => case.by_default,
            _ => (self.cases.iter()).any(|name| name == "all" || name == case.name),
        }
    }

    fn effort(&self) -> Effort {
        let (launches, rounds) = if self.quick { (1, 5) } else { (3, 3) };
        Effort {
            launches: self.launches.unwrap_or(launches),
            rounds: self.rounds.unwrap_or(rounds),
            turn: Duration::from_millis(self.turn_ms),
        }
    }

    /// Unless told otherwise, spares launches that take long and change little.
    fn effort_for(&self, case: &Case, points: &[Point]) -> Effort {
        let is_vast = points[0].idle_peers > Some(MOST_PEERS_TO_RELAUNCH);
        // ucx_perftest allocates anew for each turn.
        match self.launches.is_none() && (is_vast || case.setup == Setup::Perftest) {
            true => self.effort().in_one_launch(),
            false => self.effort(),
        }
    }

    /// The points of a case, grouped by the jobs that can serve them.
    fn points(&self, case: &Case) -> Vec<Vec<Point>> {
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
                })
            };
            case.operations.iter().flat_map(points_of).collect()
        };
        match case.setup {
            Setup::UcpIdle => self.peers.iter().copied().map(Some).map(group).collect(),
            _ => vec![group(None)],
        }
    }

    fn steps(&self, case: &Case) -> usize {
        let steps = |points: &Vec<Point>| points.len() * self.effort_for(case, points).launches;
        self.points(case).iter().map(steps).sum()
    }
}

pub fn main(args: Args) -> Result<ExitCode> {
    crate::plugin::locate()?;
    let tools = Tools::new(args.mpi.as_deref(), args.ucx.as_deref())?;
    let json_file = args.json.as_ref().and_then(Option::as_deref);
    // Better to learn of a bad path now than after the run.
    for path in json_file.into_iter().chain(args.svg.as_deref()) {
        let opened = fs::File::options().create(true).append(true).open(path);
        opened.with_context(|| format!("cannot write {}", path.display()))?;
    }
    job::catch_interrupts()?;
    ranks::allow_many_descriptors()?;

    let style = match (&args.json, args.markdown) {
        (Some(None), _) => None,
        (_, true) => Some(Style::Markdown),
        (_, false) => Some(Style::Plain),
    };
    let results = run(&args, &tools, style)?;
    let json = serde_json::to_string_pretty(&results)? + "\n";
    let ending = style.map_or(json.clone(), |_| table::footer(&results));
    stdout().write_all(ending.as_bytes())?;
    save(json_file, &json)?;
    save(args.svg.as_deref(), &plot::svg(&results)?)?;

    let with = |status| {
        let cases = results.cases.iter().filter(|case| case.status == status);
        cases.map(|case| case.name).collect::<Vec<_>>()
    };
    let failed = with(Status::Failed);
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    ensure!(!with(Status::Ok).is_empty(), "every case was skipped");
    Ok(ExitCode::SUCCESS)
}

fn save(path: Option<&Path>, text: &str) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// Prints each case's table as soon as it is ready.
fn run(args: &Args, tools: &Tools, style: Option<Style>) -> Result<Results> {
    let wanted: Vec<_> = CASES.iter().filter(|case| args.wants(case)).collect();
    let look = ProgressStyle::with_template("[{prefix}] {bar:20} {msg}")?;
    let mut cases = Vec::new();
    for (number, case) in (1..).zip(&wanted) {
        let place = format!("{number}/{} {}", wanted.len(), case.name);
        let progress = ProgressBar::new(args.steps(case) as u64).with_style(look.clone());
        // A log gets one line for each case.
        if progress.is_hidden() {
            eprintln!("[{place}]");
        }
        progress.set_prefix(place);
        let mut result = CaseResult {
            name: case.name,
            title: case.title,
            ..CaseResult::default()
        };
        let noise = Noise::listen();
        let outcome = run_case(case, args, tools, &progress, &mut result);
        result.other_work_cpus = noise.and_then(|noise| noise.cpus()).ok();
        progress.finish_and_clear();
        job::check_interrupts()?;
        if let Err(error) = outcome {
            (result.status, result.reason) = match error.downcast_ref::<Unavailable>() {
                Some(why) => (Status::Skipped, Some(why.to_string())),
                None => (Status::Failed, Some(format!("{error:#}"))),
            };
        }
        if let Some(style) = style {
            writeln!(stdout(), "{}", table::case(&result, style))?;
        }
        cases.push(result);
    }
    let effort = args.effort();
    Ok(Results {
        cpu: cpus::model(),
        cores: cpus::cores()?.len(),
        mpi: tools.mpi_version(),
        launches: effort.launches,
        rounds: effort.rounds,
        turn_ms: args.turn_ms,
        env: args.env.clone(),
        versus: args.versus.clone(),
        cases,
    })
}

/// What was measured before an error stays in `result`.
fn run_case(
    case: &Case,
    args: &Args,
    tools: &Tools,
    progress: &ProgressBar,
    result: &mut CaseResult,
) -> Result<()> {
    let tuning = Tuning {
        settings: &args.env,
        alternatives: &args.versus,
    };
    for points in args.points(case) {
        let idle_peers = points[0].idle_peers.unwrap_or(0);
        let contenders = lineup::contenders(case.setup, idle_peers, tools, &tuning)?;
        let effort = args.effort_for(case, &points);
        let (records, flights) = measure::measure(&contenders, &points, tools, effort, progress)?;
        let everyone = || contenders.iter().zip(&records);

        result.ranks = contenders[0].ranks();
        result.against = contenders[1..].iter().map(|c| c.name.clone()).collect();
        for (index, (point, line_flight_ns)) in points.into_iter().zip(flights).enumerate() {
            let times: Vec<_> = everyone()
                .map(|(who, record)| (&*who.name, who.role, &*record.times[index]))
                .collect();
            result.rows.push(Row {
                line_flight_ns,
                ..Row::new(point, &times)
            });
        }
        result.rows.sort_by_key(|row| row.point.operation);
        for (who, record) in everyone().filter(|(_, record)| !record.costs.is_empty()) {
            result.scale.push(Scale {
                idle_peers,
                contender: who.name.clone(),
                cost: Cost::median(&record.costs),
            });
        }
        let carried = result.carried.get_or_insert_default();
        carried.add(&records[0].reports)?;
        for (who, record) in everyone().filter(|(who, _)| who.uses_plugin()) {
            record.confirm().with_context(|| who.name.clone())?;
        }
    }
    Ok(())
}
