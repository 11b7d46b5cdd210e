//! All that the doctor finds.

use std::ffi::OsString;

use anyhow::Result;
use serde::Serialize;

use super::paths::{self, Container, Isolation, Paths};
use super::program::Program;
use super::verdict::Verdict;
use super::{heap, mpi, ucx, xpmem};
use crate::launch::{Job, ucx::Config};
use crate::left_out;

#[derive(Serialize)]
pub struct Findings {
    pub version: &'static str,
    pub build: xpmem::Build,
    pub settings: Verdict,
    /// Whether a value is one that the plugin refuses, and not only misspelt or misplaced.
    #[serde(skip)]
    pub has_malformed_value: bool,
    pub plugin: ucx::Plugin,
    pub ucx: ucx::Ucx,
    pub mpi: mpi::Mpi,
    pub xpmem: xpmem::Xpmem,
    pub heap: heap::Heap,
    /// Where rendezvous begins: `zen`, `zen-huge`, `intel` or `ucx`.
    pub switch_points: &'static str,
    pub yama_scope: Option<u8>,
    pub paths: Paths,
    pub containers: Vec<Container>,
    /// Usable if a job would be carried. Otherwise, the first finding that stands in its way.
    pub carried: Verdict,
}

impl Findings {
    /// For the program in `command`, or if that is empty, for the MPI and UCX at hand.
    pub fn examine(command: &[OsString]) -> Result<Self> {
        let program = (!command.is_empty()).then(|| Program::examine(command));
        let (found, libucp) = match program.transpose()? {
            Some(Program { mpi, libucp }) => (mpi, libucp),
            None => (crate::mpi::Mpi::at_hand(), None),
        };
        let needs_mpi = found.is_some() || command.is_empty();
        let launcher = found.as_ref().and_then(|mpi| mpi.launcher.clone());
        let mut job = Job::of(command);
        if let Some(launcher) = launcher.as_ref().filter(|_| !job.is_before_launcher()) {
            job = Job::of(&[&[launcher.into()], command].concat());
        }

        let config = Config::read(&job);
        let settings = match config.mistakes().join("; ") {
            mistakes if mistakes.is_empty() => Verdict::yes(),
            mistakes => Verdict::no(mistakes, "Correct it in the environment, or in ucx.conf."),
        };
        let has_malformed_value = !config.refused.is_empty();
        let mpi = match needs_mpi {
            true => mpi::Mpi::judge(found, &job),
            false => mpi::Mpi::not_needed(),
        };
        let libucp = libucp.map_or_else(|| ucx::library_at_hand(launcher.as_deref()), Ok);
        let (ucx, plugin) = ucx::examine(&config, libucp);
        let paths = paths::between_ranks();

        let by_options = left_out::by_options(&job).map(Verdict::from);
        let needed = [&mpi.verdict, &ucx.verdict, &plugin.verdict, &paths.queue];
        let obstacle = (has_malformed_value.then_some(&settings).into_iter())
            .chain(&by_options)
            .chain(needed)
            .find(|verdict| !verdict.usable);
        Ok(Self {
            carried: obstacle.cloned().unwrap_or_else(Verdict::yes),
            version: env!("CARGO_PKG_VERSION"),
            build: xpmem::Build::describe(),
            settings,
            has_malformed_value,
            plugin,
            ucx,
            mpi,
            xpmem: xpmem::Xpmem::examine(&config.settings),
            heap: heap::Heap::examine(&config.settings),
            switch_points: config.settings.switch_points.name(),
            yama_scope: paths::yama_scope(),
            paths,
            containers: Isolation::CONTAINERS.map(Container::examine).into(),
        })
    }
}
