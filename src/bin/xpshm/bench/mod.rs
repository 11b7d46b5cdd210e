//! `xpshm bench`: the plugin beside its rivals, on this node.

mod args;
mod cases;
mod distance;
mod lineup;
mod measure;
mod noise;
mod plot;
mod results;
mod rows;
pub mod stats;
mod table;
mod tools;
mod verdict;

use std::fs;
use std::io::{Write, stdout};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::ranks::grid::Style;
use crate::ranks::{self, Unavailable, cpus, job};
pub use args::Args;
use cases::{CASES, Case};
use noise::Noise;
use results::{CaseResult, Results, Status};
use rows::{Cost, Row, Scale};
use tools::Tools;
use verdict::Verdict;

pub fn main(args: Args) -> Result<ExitCode> {
    crate::plugin::locate()?;
    let tools = Tools::new(args.mpi.as_deref(), args.ucx.as_deref(), args.huge_pages)?;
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
    let ending = style.map_or(json.clone(), |style| table::ending(&results, style));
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
        result.verdict = Verdict::of(result.cells());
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
        huge_pages: args.huge_pages,
        env: args.env.clone(),
        versus: args.versus.clone(),
        verdict: Verdict::of(cases.iter().flat_map(CaseResult::cells)),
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
    for points in args.points(case) {
        let idle_peers = points[0].idle_peers.unwrap_or(0);
        let contenders = lineup::contenders(case.setup, idle_peers, tools, args)?;
        let effort = args.effort_for(case, &points);
        let (records, flights) = measure::measure(&contenders, &points, tools, effort, progress)?;
        let everyone = || contenders.iter().zip(&records);

        result.ranks = contenders[0].ranks();
        result.against = contenders[1..].iter().map(|c| c.name.clone()).collect();
        for (index, (point, flights)) in points.into_iter().zip(flights).enumerate() {
            let times: Vec<_> = everyone()
                .map(|(who, record)| (&*who.name, who.role, &*record.times[index]))
                .collect();
            result.rows.push(Row::new(point, &times, &flights));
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
