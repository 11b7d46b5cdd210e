//! Starts UCP ranks of its own, once with the plugin and once without.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::Args;
use super::summary::{Stages, table};
use crate::ranks::carried::Carried;
use crate::ranks::footprint::Footprint;
use crate::ranks::settings::Settings;
use crate::ranks::units::size_text;
use crate::ranks::{self, bursts, cpus, job, ucp, ucp_job};

#[derive(Serialize)]
struct Findings {
    ranks: usize,
    ucx: String,
    message_bytes: usize,
    #[serde(flatten)]
    plugin: Stages,
    stock: Stages,
    /// The plugin's mean Pss over stock UCX's, after all pairs have talked.
    pss_ratio: f64,
    pss_ratio_after_bursts: f64,
    carried: Carried,
}

struct Run {
    ucx: String,
    stages: Stages,
    reports: Vec<String>,
}

pub fn probe(args: &Args) -> Result<()> {
    ensure!(
        !args.stock && args.mpi_library.is_none(),
        "--stock and --mpi-library are for `mpirun xpshm memprobe`"
    );
    crate::plugin::locate()?;
    job::catch_interrupts()?;
    ranks::allow_many_descriptors()?;
    let library = ucp::library(args.ucx.as_deref())?;
    let ranks = args.ranks.unwrap_or(cpus::cores()?.len().max(2));
    args.check_room(ranks, ranks)?;

    // One after the other: pages that both jobs had mapped would be shared out between them.
    let run = |settings| run(&settings, &library, ranks, args.size);
    let stock = run(Settings::default()).context("stock UCX")?;
    let plugin = run(Settings::plugin().and(&args.env)).context("with the plugin")?;
    let mut carried = Carried::default();
    carried.add(&plugin.reports)?;
    carried.confirm((ranks * (ranks - 1) * args.size + bursts::bytes(ranks)) as u64)?;

    let (ours, theirs) = (&plugin.stages, &stock.stages);
    let findings = Findings {
        ranks,
        message_bytes: args.size,
        pss_ratio: ours.after_wireup.pss_kib.avg / theirs.after_wireup.pss_kib.avg,
        pss_ratio_after_bursts: ours.after_bursts.pss_kib.avg / theirs.after_bursts.pss_kib.avg,
        ucx: plugin.ucx,
        plugin: plugin.stages,
        stock: stock.stages,
        carried,
    };
    args.print(&findings, &text(&findings))
}

fn run(settings: &Settings, library: &Path, ranks: usize, bytes: usize) -> Result<Run> {
    let mut job = ucp_job::start(settings, library, ranks)?;
    let pids = job.pids()?;
    let ucx = ucp_job::open(&mut job, &vec![1; ranks])?;
    let after_init = Footprint::of_each(&pids)?;
    ucp_job::greet(&mut job, bytes, |_| ranks)?;
    let after_wireup = Footprint::of_each(&pids)?;
    ucp_job::burst(&mut job)?;
    let after_bursts = Footprint::of_each(&pids)?;
    let history = |rank: usize| [after_init[rank], after_wireup[rank], after_bursts[rank]];
    Ok(Run {
        ucx,
        stages: Stages::of((0..ranks).map(history)),
        reports: job.finish()?,
    })
}

fn text(findings: &Findings) -> String {
    format!(
        "{} ranks on UCX {}; each sent {} to each other\n{}\
         With xpshm a rank's Pss is {:.2}× stock UCX's, and {:.2}× after the bursts\n{}\n",
        findings.ranks,
        findings.ucx,
        size_text(findings.message_bytes),
        table(&[("xpshm", &findings.plugin), ("stock", &findings.stock)]),
        findings.pss_ratio,
        findings.pss_ratio_after_bursts,
        findings.carried,
    )
}
