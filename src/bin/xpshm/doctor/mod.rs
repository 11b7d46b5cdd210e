//! `xpshm doctor`: what works on this node, and for the rest, the cause and the remedy.

mod mpi;
mod paths;
pub mod probe;
mod text;
mod ucx;
mod verdict;
mod xpmem;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use crate::launch::{Job, ucx::Config};
use paths::{Container, Isolation, Paths};
use verdict::Verdict;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Findings {
    version: &'static str,
    build: xpmem::Build,
    settings: Verdict,
    plugin: ucx::Plugin,
    ucx: ucx::Ucx,
    mpi: mpi::Mpi,
    xpmem: xpmem::Xpmem,
    yama_scope: Option<u8>,
    paths: Paths,
    containers: Vec<Container>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let findings = examine();
    let report = match args.json {
        true => serde_json::to_string_pretty(&findings)? + "\n",
        false => text::render(&findings),
    };
    stdout().write_all(report.as_bytes())?;
    Ok(ExitCode::from(u8::from(!findings.settings.usable)))
}

fn examine() -> Findings {
    let job = Job::of(&["mpirun".into()]);
    let config = Config::read(&job);
    let mistakes = config.mistakes();
    let mpi = mpi::Mpi::judge(crate::mpi::Mpi::at_hand(), &job);
    let (ucx, plugin) = ucx::examine(&config, mpi.launcher.as_ref().map(AsRef::as_ref));
    Findings {
        version: env!("CARGO_PKG_VERSION"),
        build: xpmem::Build::describe(),
        settings: match mistakes.is_empty() {
            true => Verdict::yes(),
            false => Verdict::no(
                mistakes.join("; "),
                "Correct it in the environment, or in ucx.conf.",
            ),
        },
        plugin,
        ucx,
        mpi,
        xpmem: xpmem::Xpmem::examine(&config.settings),
        yama_scope: paths::yama_scope(),
        paths: paths::between_ranks(),
        containers: Isolation::CONTAINERS.map(Container::examine).into(),
    }
}
