//! Who runs in each case, and how each is started.

use std::ffi::OsString;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::cases::Setup;
use super::results::{Cost, Role, SUBJECT};
use super::tools::{Flavour, Tools};
use crate::ranks::footprint::Footprint;
use crate::ranks::job::Job;
use crate::ranks::room::Needs;
use crate::ranks::settings::Settings;
use crate::ranks::{self, bare, cpus, ucp_job};

/// Idle workers live in at most this many processes.
const IDLE_HOSTS: usize = 4;
const MOST_FAN_IN_RANKS: usize = 16;

/// Open MPI declines UCX on a node with no network adapter, unless it is told otherwise.
const OPEN_MPI_OVER_UCX: [&str; 3] = [
    "OMPI_MCA_pml=ucx",
    "OMPI_MCA_pml_ucx_tls=any",
    "OMPI_MCA_pml_ucx_devices=any",
];
/// Its shared memory was renamed in 5.0, so it is selected by leaving out the rest.
const OPEN_MPI_ALONE: [&str; 2] = ["OMPI_MCA_pml=ob1", "OMPI_MCA_btl=^tcp,uct,ofi,openib,usnic"];

pub struct Contender {
    pub name: String,
    pub role: Role,
    settings: Settings,
    program: Program,
}

#[derive(Clone)]
enum Program {
    Mpi {
        ranks: usize,
        crowded: bool,
    },
    Ucp {
        idle_peers: usize,
    },
    Perftest {
        test: &'static str,
    },
    Bare {
        method: &'static str,
        copiers: usize,
    },
    Slices {
        method: &'static str,
    },
}

/// A job that is ready for turns.
pub struct Entrant {
    pub job: Job,
    /// How many of its ranks take turns.
    pub players: usize,
    pub cost: Option<Cost>,
}

/// What the user asked of the plugin's runs.
pub struct Tuning<'a> {
    pub settings: &'a [String],
    pub alternatives: &'a [Vec<String>],
}

/// The plugin comes first.
pub fn contenders(
    setup: Setup,
    idle_peers: usize,
    tools: &Tools,
    tuning: &Tuning,
) -> Result<Vec<Contender>> {
    let program = program(setup, idle_peers)?;
    let shared = match program {
        Program::Mpi { .. } => through_ucx(tools)?,
        _ => Vec::new(),
    };
    let contender = |name: &str, role, settings| Contender {
        name: name.into(),
        role,
        settings,
        program: program.clone(),
    };
    let rival = |name, settings| contender(name, Role::Rival, settings);
    let plugin = Settings::plugin().and(&shared).and(tuning.settings);
    let mut all = vec![contender(SUBJECT, Role::Subject, plugin.clone())];
    if !matches!(setup, Setup::MpiCeiling | Setup::UcpCeiling | Setup::Slices) {
        all.push(rival("ucx", Settings::stock().and(&shared)));
    }
    match setup {
        Setup::MpiPair | Setup::MpiCrowd | Setup::MpiFanIn => {
            all.push(match tools.mpi()?.flavour {
                Flavour::OpenMpi => rival("ob1", Settings::stock().and(OPEN_MPI_ALONE)),
                Flavour::Hydra => rival("mpich", Settings::stock().and(["MPIR_CVAR_NOLOCAL=0"])),
            })
        }
        Setup::Perftest => all.push(Contender {
            program: Program::Perftest { test: "ucp_put_bw" },
            ..rival("put-posix", posix_alone())
        }),
        Setup::MpiCeiling => all.extend([bare("cma", 1), bare("cma", 2)]),
        Setup::UcpCeiling => {
            all.extend([bare("map", 1), bare("map", 2)]);
            all.extend(bare::can_stream().then(|| bare("stream", 2)));
        }
        // Given the choice, UCX prefers cma even where its mapping is faster.
        Setup::UcpPair => all.push(rival("posix", posix_alone())),
        Setup::Slices => all.push(Contender {
            program: Program::Slices { method: "singly" },
            ..rival("syscalls", Settings::default())
        }),
        Setup::UcpIdle => {}
    }
    for (number, changes) in (1..).zip(tuning.alternatives) {
        let settings = plugin.clone().and(changes);
        all.push(contender(
            &format!("alt{number}"),
            Role::Alternative,
            settings,
        ));
    }
    Ok(all)
}

fn posix_alone() -> Settings {
    Settings::default().and(["UCX_TLS=posix,self"])
}

fn bare(method: &'static str, copiers: usize) -> Contender {
    Contender {
        name: format!("{method}-{copiers}"),
        role: Role::Rival,
        settings: Settings::default(),
        program: Program::Bare { method, copiers },
    }
}

fn program(setup: Setup, idle_peers: usize) -> Result<Program> {
    let cores = cpus::cores()?.len();
    let mpi = |ranks| Program::Mpi {
        ranks,
        crowded: ranks > cores,
    };
    Ok(match setup {
        Setup::MpiPair | Setup::MpiCeiling => mpi(2),
        Setup::MpiCrowd => mpi(2 * cores),
        Setup::MpiFanIn => mpi(cores.clamp(4, MOST_FAN_IN_RANKS)),
        Setup::UcpPair | Setup::UcpIdle | Setup::UcpCeiling => Program::Ucp { idle_peers },
        Setup::Perftest => Program::Perftest { test: "tag_lat" },
        Setup::Slices => Program::Slices { method: "together" },
    })
}

fn through_ucx(tools: &Tools) -> Result<Vec<String>> {
    let mut settings: Vec<String> = match tools.mpi()?.flavour {
        Flavour::OpenMpi => OPEN_MPI_OVER_UCX.map(String::from).into(),
        Flavour::Hydra => vec!["MPIR_CVAR_NOLOCAL=1".into()],
    };
    // An MPI's RPATH would win over LD_LIBRARY_PATH.
    let preload = tools.ucx_for_mpi.as_ref();
    settings.extend(preload.map(|library| format!("LD_PRELOAD={}", library.display())));
    Ok(settings)
}

impl Contender {
    pub fn uses_plugin(&self) -> bool {
        self.settings.with_plugin
    }

    pub fn ranks(&self) -> usize {
        match self.program {
            Program::Mpi { ranks, .. } => ranks,
            _ => 2,
        }
    }

    /// MPI's ranks are left to start in the background, until [`Job::gather`].
    pub fn start(&self, tools: &Tools, largest_message: usize) -> Result<Entrant> {
        let job = match self.program {
            Program::Ucp { idle_peers } => return self.start_ucp(&tools.libucp, idle_peers),
            Program::Mpi { ranks, crowded } => {
                let (mpi, mut job) = (tools.mpi()?, Job::new()?);
                let launcher = mpi.launcher(ranks, crowded);
                let mut command = self.settings.command(&launcher, job.directory())?;
                command.arg(mpi.program()).arg(job.directory());
                // The launcher's session directory then goes with ours, however it ends.
                command.env("TMPDIR", job.directory());
                job.spawn(command)?;
                let (players, cost) = (ranks, None);
                return Ok(Entrant { job, players, cost });
            }
            Program::Perftest { test } => {
                let arguments = [&tools.perftest()?, Path::new(test)];
                self.start_own(&ranks::command_line("perftest", &arguments)?, 1)?
            }
            Program::Slices { method } => {
                let mut job =
                    self.start_own(&ranks::command_line("slices", &[method.as_ref()])?, 2)?;
                job.ask(2, |_| "prepare".into())?;
                job
            }
            Program::Bare { method, copiers } => {
                let copiers = copiers.to_string();
                let arguments = [method.as_ref(), copiers.as_ref()];
                let mut job = self.start_own(&ranks::command_line("bare", &arguments)?, 2)?;
                job.ask(2, |_| format!("reserve {largest_message}"))?;
                job
            }
        };
        Ok(Entrant {
            players: job.size(),
            job,
            cost: None,
        })
    }

    fn start_own(&self, role: &[OsString], ranks: usize) -> Result<Job> {
        let mut job = Job::new()?;
        job.spawn_own(&self.settings, role, ranks)?;
        job.gather(ranks)?;
        Ok(job)
    }

    /// Rank 0 talks once with every other worker, and then takes turns with rank 1.
    fn start_ucp(&self, library: &Path, idle_peers: usize) -> Result<Entrant> {
        let needs = Needs {
            workers: idle_peers,
            ..Needs::default()
        };
        needs.check("try fewer --peers")?;
        let hosts = idle_peers.min(IDLE_HOSTS);
        let mut workers = vec![1, 1];
        workers.extend((0..hosts).map(|host| (idle_peers + host) / hosts));
        let mut job = ucp_job::start(&self.settings, library, workers.len())?;
        job.ask(2, |_| "bind".into())?;

        let start = Instant::now();
        ucp_job::open(&mut job, &workers)?;
        let everyone = 2 + idle_peers;
        ucp_job::greet(&mut job, 8, |rank| if rank == 0 { everyone } else { 1 })?;
        let start_up = start.elapsed();
        let footprints = Footprint::of_each(&job.pids()?)?;
        Ok(Entrant {
            job,
            players: 2,
            cost: (idle_peers > 0).then(|| Cost::new(start_up, &footprints, idle_peers)),
        })
    }
}
