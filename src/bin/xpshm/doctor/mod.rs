//! `xpshm doctor`: what works on this node, and for the rest, the cause and the remedy.

mod mpi;
mod paths;
pub mod probe;
mod text;
mod ucx;
mod xpmem;

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::launch::ucx::Config;
use paths::{Container, Isolation, Paths};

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

/// Whether something works.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Verdict {
    usable: bool,
    reason: Option<String>,
    remedy: Option<String>,
}

impl Verdict {
    fn yes() -> Self {
        Self {
            usable: true,
            reason: None,
            remedy: None,
        }
    }

    fn no(reason: impl ToString, remedy: impl ToString) -> Self {
        Self {
            usable: false,
            reason: Some(reason.to_string()),
            remedy: Some(remedy.to_string()),
        }
    }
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
    let config = Config::read();
    let (settings, mistakes) = config.settings();
    let mistakes: Vec<String> = mistakes.iter().map(ToString::to_string).collect();
    let mpi = mpi::Mpi::examine();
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
        xpmem: xpmem::Xpmem::examine(&settings),
        yama_scope: paths::yama_scope(),
        paths: paths::between_ranks(),
        containers: Isolation::CONTAINERS.map(Container::examine).into(),
    }
}
