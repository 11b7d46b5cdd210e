//! One rank of `mpirun xpshm memprobe`. Rank 0 prints what all of them found.

use std::collections::BTreeMap;
use std::env;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::mpi::Mpi;
use super::summary::{History, Stages, table};
use super::{Args, launcher};
use crate::exec;
use crate::ranks::footprint::Footprint;
use crate::ranks::settings::{OPEN_MPI_OVER_UCX, forget_plugin, forget_plugin_settings};
use crate::ranks::{self, bursts, pattern};

/// Set once the environment is ready, so that it is prepared only once.
const PREPARED: &str = "XPSHM_MEMPROBE_PREPARED";
const LONGEST_SAMPLE: usize = 2048;

/// What one rank found.
#[derive(Deserialize, Serialize)]
struct Sample {
    host: String,
    uses_plugin: bool,
    history: History,
    daemon: Option<Daemon>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Daemon {
    name: String,
    /// Absent when the daemon is another user's, as Slurm's is.
    #[serde(flatten)]
    footprint: Option<Footprint>,
}

#[derive(Serialize)]
struct Findings {
    ranks: usize,
    message_bytes: usize,
    /// Over all nodes.
    #[serde(flatten)]
    stages: Stages,
    nodes: Vec<Node>,
}

#[derive(Serialize)]
struct Node {
    host: String,
    ranks: usize,
    ranks_with_plugin: usize,
    #[serde(flatten)]
    stages: Stages,
    daemon: Option<Daemon>,
}

pub fn probe(args: &Args, launched_ranks: usize) -> Result<()> {
    ensure!(
        args.ranks.is_none_or(|ranks| ranks == launched_ranks) && args.ucx.is_none(),
        "under mpirun, the launcher sets the number of ranks and the MPI chooses its UCX; \
         leave out --ranks and --ucx"
    );
    if env::var_os(PREPARED).is_none() {
        args.check_room(launcher::ranks_on_node().unwrap_or(1), launched_ranks)?;
        return start_again(args);
    }
    let named = args.mpi_library.clone().map(|library| vec![library]);
    let mpi = Mpi::init(&named.unwrap_or_else(launcher::library_candidates))?;
    ensure!(
        mpi.size == launched_ranks,
        "this MPI library is not the launcher's; name the right one with --mpi-library"
    );
    let samples = gather(&mpi, &sample(&mpi, args.size)?)?;
    mpi.finalize();
    if samples.is_empty() {
        return Ok(());
    }
    let findings = sum_up(&samples, args.size);
    let blocks: String = findings.nodes.iter().map(block).collect();
    args.print(&findings, &blocks)
}

/// Preloading takes a new program. Without the plugin, Open MPI must be told to use UCX.
fn start_again(args: &Args) -> Result<()> {
    let (mut command, xpshm) = (Command::new("env"), ranks::executable()?);
    if args.stock {
        forget_plugin(command.args(OPEN_MPI_OVER_UCX));
        forget_plugin_settings(&mut command);
    } else {
        command.args(&args.env).arg(&xpshm).args(["run", "--"]);
    }
    command.arg(xpshm).args(env::args_os().skip(1));
    command.env(PREPARED, "1");
    // UCX's warnings would otherwise land in the middle of the JSON.
    if env::var_os("UCX_LOG_FILE").is_none() {
        command.env("UCX_LOG_FILE", "stderr");
    }
    Err(exec::replace_process(&mut command)).context("cannot start again with the plugin")
}

fn sample(mpi: &Mpi, bytes: usize) -> Result<Sample> {
    let pid = nix::unistd::getpid().as_raw();
    let after_init = Footprint::of(pid)?;
    mpi.barrier();
    talk_to_everyone(mpi, bytes)?;
    mpi.barrier();
    let after_wireup = Footprint::of(pid)?;
    mpi.barrier();
    bursts::of_rank(mpi.rank, mpi.size).try_for_each(|burst| mpi.burst(&burst))?;
    mpi.barrier();
    mpi.poll_for(bursts::LULL);
    let after_bursts = Footprint::of(pid)?;
    let maps = fs::read("/proc/self/maps")?;
    Ok(Sample {
        host: nix::unistd::gethostname()?.to_string_lossy().into(),
        uses_plugin: crate::ranks::footprint::is_arena(&String::from_utf8_lossy(&maps)),
        history: [after_init, after_wireup, after_bursts],
        daemon: launcher::daemon().map(|(pid, name)| Daemon {
            name,
            footprint: Footprint::of(pid).ok(),
        }),
    })
}

fn talk_to_everyone(mpi: &Mpi, bytes: usize) -> Result<()> {
    let others = || (1..mpi.size).map(|step| (mpi.rank + step) % mpi.size);
    let (mut message, mut inboxes) = (vec![0; bytes], vec![0; bytes * (mpi.size - 1)]);
    pattern::fill(&mut message, mpi.rank as u64);
    let outgoing = others().map(|peer| (peer, &message[..]));
    mpi.exchange(outgoing, others().zip(inboxes.chunks_mut(bytes)));
    let mut received = others().zip(inboxes.chunks(bytes));
    received.try_for_each(|(peer, inbox)| pattern::check(inbox, peer as u64))
}

/// Rank 0 gets every rank's sample, and the others get none.
fn gather(mpi: &Mpi, sample: &Sample) -> Result<Vec<Sample>> {
    let senders = if mpi.rank == 0 { mpi.size } else { 0 };
    // JSON may end in spaces.
    let mut texts = vec![b' '; senders * LONGEST_SAMPLE];
    let own = serde_json::to_vec(sample)?;
    // Nobody's memory changes until all have been measured.
    mpi.barrier();
    mpi.exchange(
        [(0, &own[..])],
        texts.chunks_mut(LONGEST_SAMPLE).enumerate(),
    );
    let samples = texts.chunks(LONGEST_SAMPLE).map(serde_json::from_slice);
    Ok(samples.collect::<Result<_, _>>()?)
}

fn sum_up(samples: &[Sample], message_bytes: usize) -> Findings {
    let mut by_host: BTreeMap<&str, Vec<&Sample>> = BTreeMap::new();
    for sample in samples {
        by_host.entry(&sample.host).or_default().push(sample);
    }
    let node = |(host, samples): (&str, Vec<&Sample>)| Node {
        host: host.into(),
        ranks: samples.len(),
        ranks_with_plugin: samples.iter().filter(|sample| sample.uses_plugin).count(),
        daemon: samples[0].daemon.clone(),
        stages: Stages::of(samples.iter().map(|sample| sample.history)),
    };
    Findings {
        ranks: samples.len(),
        message_bytes,
        stages: Stages::of(samples.iter().map(|sample| sample.history)),
        nodes: by_host.into_iter().map(node).collect(),
    }
}

fn block(node: &Node) -> String {
    let daemon = match &node.daemon {
        Some(Daemon { name, footprint }) => match footprint {
            Some(found) => format!(
                "{name}, Pss {} KiB, Rss {} KiB, {} descriptors",
                found.pss_kib, found.rss_kib, found.descriptors
            ),
            None => format!("{name}, whose memory this user may not read"),
        },
        None => "not found".into(),
    };
    let (host, ranks, with_plugin) = (&node.host, node.ranks, node.ranks_with_plugin);
    let table = table(&[(
        if with_plugin > 0 { "xpshm" } else { "stock" },
        &node.stages,
    )]);
    format!(
        "{host}: {ranks} ranks, {with_plugin} of them with the plugin open\n\
         {table}  launcher daemon: {daemon}\n\n"
    )
}
