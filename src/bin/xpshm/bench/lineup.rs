//! Who runs in each case, and how each is started.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::args::Args;
use super::cases::Setup;
use super::rows::{Cost, HEAP, Role, STOCK, SUBJECT};
use super::tools::{Flavour, Placement, Tools};
use crate::ranks::footprint::Footprint;
use crate::ranks::job::Job;
use crate::ranks::room::Needs;
use crate::ranks::settings::{OPEN_MPI_OVER_UCX, Settings};
use crate::ranks::{self, bare, cpus, ucp_job};

/// Idle workers live in at most this many processes.
const IDLE_HOSTS: usize = 4;
const MOST_FAN_IN_RANKS: usize = 16;

/// libfabric would carry nothing here, and its search for networks takes each rank a second.
const OPEN_MPI_WITHOUT_FABRICS: [&str; 2] =
    ["OMPI_MCA_mtl=^ofi", "OMPI_MCA_btl=^uct,ofi,openib,usnic"];
/// Open MPI's shared memory was renamed in 5.0, so it is selected by leaving out the rest.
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
        placement: Placement,
        /// The most messages that a rank's outbox holds, and its inbox.
        blocks: usize,
    },
    Ucp {
        idle_peers: usize,
    },
    UcpSenders {
        senders: usize,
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

/// The plugin comes first.
pub fn contenders(
    setup: Setup,
    idle_peers: usize,
    tools: &Tools,
    args: &Args,
) -> Result<Vec<Contender>> {
    let program = program(setup, idle_peers, args)?;
    let (mut shared, mut forced) = (Vec::new(), &[][..]);
    if let Program::Mpi { .. } = program {
        match tools.mpi()?.flavour {
            Flavour::OpenMpi => {
                shared.extend(OPEN_MPI_WITHOUT_FABRICS.map(String::from));
                forced = &OPEN_MPI_OVER_UCX;
            }
            // `xpshm run` leaves this choice to MPICH's user.
            Flavour::Hydra => shared.push("MPIR_CVAR_NOLOCAL=1".into()),
        }
        // An MPI's RPATH would win over LD_LIBRARY_PATH.
        let preload = tools.ucx_for_mpi.as_ref();
        shared.extend(preload.map(|library| format!("LD_PRELOAD={}", library.display())));
    }
    let contender = |name: &str, role, settings| Contender {
        name: name.into(),
        role,
        settings,
        program: program.clone(),
    };
    let rival = |name, settings| contender(name, Role::Rival, settings);
    let plugin = Settings::plugin().and(&shared).and(&args.env);
    let with_heap = plugin.clone().and(["UCX_XPSHM_HEAP=y"]);
    let plugin = match setup {
        Setup::Allocator => with_heap.clone(),
        _ => plugin,
    };
    let mut all = vec![contender(SUBJECT, Role::Subject, plugin.clone())];
    if !matches!(
        setup,
        Setup::MpiCeiling | Setup::UcpCeiling | Setup::Slices | Setup::Allocator
    ) {
        all.push(rival(
            STOCK,
            Settings::default().and(&shared).and(forced.iter().copied()),
        ));
    }
    match setup {
        _ if setup.has_mpi_rivals() => all.push(match tools.mpi()?.flavour {
            Flavour::OpenMpi => rival("ob1", Settings::default().and(OPEN_MPI_ALONE)),
            Flavour::Hydra => rival("mpich", Settings::default().and(["MPIR_CVAR_NOLOCAL=0"])),
        }),
        Setup::Allocator => all.push(rival("malloc", plugin.clone().and(["UCX_XPSHM_HEAP=n"]))),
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
        _ => {}
    }
    // A crowd sends small messages, and is slow to start.
    if setup.has_mpi_rivals() && setup != Setup::MpiCrowd {
        all.push(contender(HEAP, Role::Alternative, with_heap));
    }
    for (number, changes) in (1..).zip(&args.versus) {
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

fn program(setup: Setup, idle_peers: usize, args: &Args) -> Result<Program> {
    let cores = cpus::cores()?.len();
    let mpi = |ranks, blocks| Program::Mpi {
        ranks,
        placement: match setup {
            Setup::MpiCrowd => Placement::Crowd,
            _ if ranks > cores => Placement::Shared,
            _ => Placement::Bound,
        },
        blocks,
    };
    Ok(match setup {
        Setup::MpiPair | Setup::MpiCeiling | Setup::Allocator => mpi(2, 2),
        Setup::MpiGroup => mpi(args.ranks, args.ranks),
        Setup::MpiOversubscribed => mpi(2 * cores, 1),
        Setup::MpiCrowd => mpi(args.crowd, 1),
        Setup::MpiFanIn => mpi(cores.clamp(4, MOST_FAN_IN_RANKS), 1),
        Setup::UcpSenders => Program::UcpSenders {
            senders: args.crowd - 1,
        },
        Setup::UcpPair | Setup::UcpIdle | Setup::UcpCeiling => Program::Ucp { idle_peers },
        Setup::Perftest => Program::Perftest { test: "tag_lat" },
        Setup::Slices => Program::Slices { method: "together" },
    })
}

/// All the contenders are alive together, so a case is skipped before any has started.
pub fn check_room(contenders: &[Contender], largest_message: usize) -> Result<()> {
    let (workers, endpoints, buffers) = match contenders[0].program {
        Program::Mpi { ranks, blocks, .. } => {
            (ranks, ranks * ranks, 2 * contenders[0].players() * blocks)
        }
        Program::Ucp { idle_peers: peers } | Program::UcpSenders { senders: peers } => {
            (2 + peers, 2 * peers, 4)
        }
        _ => (2, 2, 4),
    };
    let needs = Needs {
        workers: contenders.len() * workers,
        endpoints: contenders.len() * endpoints,
        buffer_bytes: contenders.len() * buffers * largest_message,
    };
    needs.check("try smaller --sizes, or fewer --peers, --ranks or --crowd")
}

impl Contender {
    pub fn uses_plugin(&self) -> bool {
        self.settings.with_plugin
    }

    pub fn is_mpi(&self) -> bool {
        matches!(self.program, Program::Mpi { .. })
    }

    pub fn ranks(&self) -> usize {
        match self.program {
            Program::Mpi { ranks, .. } => ranks,
            Program::UcpSenders { senders } => 1 + senders,
            _ => 2,
        }
    }

    /// How many of its processes take turns.
    pub fn players(&self) -> usize {
        match self.program {
            Program::Mpi {
                ranks, placement, ..
            } if placement != Placement::Crowd => ranks,
            Program::Perftest { .. } => 1,
            _ => 2,
        }
    }

    /// A small MPI job is left to start in the background, until [`Job::gather`].
    pub fn start(&self, tools: &Tools, largest_message: usize) -> Result<(Job, Option<Cost>)> {
        let job = match self.program {
            Program::Ucp { idle_peers } => {
                let hosts = idle_peers.min(IDLE_HOSTS);
                let idle = (0..hosts).map(|host| (idle_peers + host) / hosts);
                let workers: Vec<_> = [1, 1].into_iter().chain(idle).collect();
                let (job, start_up) = self.start_ucp(&tools.libucp, &workers)?;
                let footprints = Footprint::of_each(&job.pids()?)?;
                let cost = (idle_peers > 0).then(|| Cost::new(start_up, &footprints, idle_peers));
                return Ok((job, cost));
            }
            Program::UcpSenders { senders } => self.start_ucp(&tools.libucp, &[1, senders])?.0,
            Program::Mpi {
                ranks, placement, ..
            } => self.start_mpi(tools, ranks, placement)?,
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
        Ok((job, None))
    }

    fn start_mpi(&self, tools: &Tools, ranks: usize, placement: Placement) -> Result<Job> {
        let (mpi, mut job) = (tools.mpi()?, Job::new()?);
        let launcher = mpi.launcher(ranks, placement);
        let mut command = self.settings.command(&launcher, job.directory())?;
        command.arg(mpi.program()).arg(job.directory());
        // The launcher's session directory then goes with ours, however it ends.
        command.env("TMPDIR", job.directory());
        if placement == Placement::Crowd {
            command.args(cpus::cores()?.iter().cycle().take(2).map(usize::to_string));
        }
        job.spawn(command)?;
        // Ranks poll while they wait for each other, so crowds start sooner one after another.
        if placement == Placement::Crowd {
            job.gather(ranks)?;
        }
        Ok(job)
    }

    fn start_own(&self, role: &[OsString], ranks: usize) -> Result<Job> {
        let mut job = Job::new()?;
        job.spawn_own(&self.settings, role, ranks)?;
        job.gather(ranks)?;
        Ok(job)
    }

    /// Rank 0's worker talks once with every other. Also returns how long that took.
    fn start_ucp(&self, library: &Path, workers: &[usize]) -> Result<(Job, Duration)> {
        let mut job = ucp_job::start(&self.settings, library, workers.len())?;
        job.ask(2, |_| "bind".into())?;
        let start = Instant::now();
        ucp_job::open(&mut job, workers)?;
        let everyone = workers.iter().sum();
        ucp_job::greet(&mut job, 8, |rank| if rank == 0 { everyone } else { 1 })?;
        Ok((job, start.elapsed()))
    }
}
