//! What can be seen of a job from here: its launcher, its options and its ranks' environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::rank;

/// Lists the choices that we made for Open MPI, as `NAME:VALUE;...`, so that a rank can tell them
/// from the user's.
pub(super) const STEERED: &str = "XPSHM_STEERED";

/// Says why the plugin may not reach other nodes.
pub(super) const CONFINED: &str = "XPSHM_CONFINED";

const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "orterun", "prterun", "oshrun", "srun"];
const DAEMONS: [&str; 5] = ["orterun", "orted", "prte", "prted", "hydra_pmi_proxy"];

/// A job that is about to start, or the one of which this process is a rank.
#[derive(Default)]
pub struct Job {
    /// The real path of the launcher, or of its daemon that started this rank.
    launcher: Option<PathBuf>,
    /// That daemon's folder in `/proc`.
    daemon: Option<PathBuf>,
    /// The launcher's arguments, if it is still to be run.
    arguments: Option<Vec<String>>,
    /// What the command line puts in the ranks' environment.
    overrides: BTreeMap<String, String>,
    /// Whether there is a command, and no launcher in it.
    wraps_program: bool,
    confined: Option<String>,
}

impl Job {
    /// The job that `command` starts, or is a rank of. It is empty for this process's own.
    pub fn of(command: &[OsString]) -> Self {
        let Some(at) = command.iter().position(|word| is_launcher(word)) else {
            let daemon = rank::number().and_then(|_| daemon());
            return Self {
                launcher: daemon
                    .as_ref()
                    .and_then(|it| it.join("exe").read_link().ok()),
                daemon,
                wraps_program: !command.is_empty(),
                ..Self::default()
            };
        };
        let words: Vec<String> = command.iter().map(|word| text(word)).collect();
        Self {
            launcher: real_program(Path::new(&command[at])),
            overrides: overrides(&words),
            arguments: Some(words[at + 1..].into()),
            ..Self::default()
        }
    }

    /// The job of which this process is a rank or the launcher, with its environment as it stands.
    pub(super) fn in_progress() -> Option<Self> {
        let command: Vec<OsString> = env::args_os().collect();
        let mut job = match is_launcher(command.first()?) {
            true => Self::of(&command),
            false => rank::number().map(|_| Self::of(&[]))?,
        };
        if let Some(list) = text_of("UCX_TLS") {
            job.overrides.entry("UCX_TLS".into()).or_insert(list);
        }
        Some(job)
    }

    /// Notes a variable that the ranks will be given, unless the launcher's options say otherwise.
    pub fn assume(&mut self, name: &str, value: &str) {
        self.overrides.entry(name.into()).or_insert(value.into());
    }

    /// Notes that ranks on other nodes may run without the plugin, and why.
    pub fn confine(&mut self, cause: &str) {
        self.confined = Some(cause.into());
    }

    /// Why ranks on other nodes may run without the plugin.
    pub(super) fn confined(&self) -> Option<String> {
        let own_list = "Open MPI 4 exports only your own list of variables";
        (self.has_own_export_list().then(|| own_list.into()))
            .or_else(|| self.confined.clone())
            .or_else(|| text_of(CONFINED))
    }

    /// Open MPI 4 refuses a job that has two lists of variables to export, or drops the user's.
    pub(super) fn has_own_export_list(&self) -> bool {
        let is_tuned = self
            .variable("OMPI_MCA_mca_base_envar_file_prefix")
            .is_some()
            || !self.options(&["tune"]).is_empty();
        self.is_before_launcher()
            && self.is_under_open_mpi_4()
            && (is_tuned || self.overridden("OMPI_MCA_mca_base_env_list").is_some())
    }

    /// The real path of the launcher that the command names, or of the daemon that started us.
    pub fn launcher(&self) -> Option<&Path> {
        self.launcher.as_deref()
    }

    /// Whether the command names a launcher.
    pub fn is_before_launcher(&self) -> bool {
        self.arguments.is_some()
    }

    /// Whether the command has a further `xpshm`, which will see more than we do.
    pub fn is_wrapped_again(&self) -> bool {
        self.arguments.as_deref().is_some_and(names_xpshm)
    }

    /// Whether the launcher is Hydra, which MPICH and its offspring use.
    pub fn is_under_hydra(&self) -> bool {
        let name = self.launcher().and_then(Path::file_name);
        name.is_some_and(|name| text(name).contains("hydra"))
    }

    /// Whether the launcher is ORTE, which Open MPI had up to 4.
    pub(super) fn is_under_open_mpi_4(&self) -> bool {
        self.launcher()
            .is_some_and(|it| it.ends_with("orterun") || it.ends_with("orted"))
    }

    /// Whether Open MPI has more ranks on this rank's node than CPUs. Its daemon has them all.
    pub(super) fn is_oversubscribed(&self) -> bool {
        let outnumbers = || {
            let ranks: usize = text_of("OMPI_COMM_WORLD_LOCAL_SIZE")?.parse().ok()?;
            let daemon = text(self.daemon.as_ref()?.file_name()?).parse().ok()?;
            let cpus = sched_getaffinity(Pid::from_raw(daemon)).ok()?;
            let allowed = (0..CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true));
            Some(ranks > allowed.count())
        };
        outnumbers() == Some(true)
    }

    /// The prefix of the job's MPI, or else of the one on `PATH`.
    pub(super) fn mpi_prefix(&self) -> Option<PathBuf> {
        let launcher = self.launcher.clone().filter(|path| !path.ends_with("srun"));
        let launcher = launcher.or_else(|| real_program(Path::new("mpirun")))?;
        Some(launcher.parent()?.parent()?.into())
    }

    /// A variable as the ranks will have it, unless the value is our own choice for Open MPI.
    pub fn variable(&self, name: &str) -> Option<String> {
        let inherited = || text_of(name).filter(|_| !steered().iter().any(|ours| ours == name));
        self.overrides.get(name).cloned().or_else(inherited)
    }

    /// The value that the command line gives the ranks for a variable.
    pub fn overridden(&self, name: &str) -> Option<&str> {
        self.overrides.get(name).map(String::as_str)
    }

    /// The values of the launcher's options that have one of `names`, which are without dashes.
    pub fn options(&self, names: &[&str]) -> Vec<String> {
        let arguments = self.arguments.clone().or_else(|| self.daemons_arguments());
        let arguments = arguments.unwrap_or_default();
        let value = |(index, word): (usize, &String)| {
            let option = word.strip_prefix('-')?.trim_start_matches('-');
            let (name, value) = match option.split_once('=') {
                Some(joined) => joined,
                None => (option, arguments.get(index + 1)?.as_str()),
            };
            names.contains(&name).then(|| value.to_owned())
        };
        arguments.iter().enumerate().filter_map(value).collect()
    }

    /// Whether all ranks are known to share a node. Before `mpirun`, no sign of others will do:
    /// each rank looks again.
    pub(super) fn has_one_node(&self) -> bool {
        if self.is_rank_on_one_node() {
            return true;
        }
        if let Some(nodes) = text_of("SLURM_JOB_NUM_NODES") {
            return nodes == "1" && text_of("OMPI_COMM_WORLD_SIZE").is_none();
        }
        let hosts = ["H", "host", "hostfile", "machinefile", "rankfile", "app"];
        self.is_before_launcher()
            && self.launcher().is_some_and(|path| !path.ends_with("srun"))
            && self.options(&hosts).is_empty()
    }

    /// Whether this is a rank of `mpirun a : b`, whose other programs may run without us.
    pub(super) fn may_have_plain_ranks(&self) -> bool {
        let all_wrapped = |words: Vec<String>| words.split(|word| word == ":").all(names_xpshm);
        !self.is_before_launcher()
            && text_of("OMPI_NUM_APP_CTX").is_some_and(|programs| programs != "1")
            && text_of(STEERED).is_none()
            && !self.daemons_arguments().is_some_and(all_wrapped)
    }

    /// Whether `xpshm run` wraps a job's only rank. That gains nothing, and what it spawns, as a pool
    /// of workers, runs without us.
    pub(super) fn is_lone_wrapped_rank(&self) -> bool {
        self.wraps_program
            && text_of("OMPI_COMM_WORLD_SIZE").is_some_and(|ranks| ranks == "1")
            && text_of(STEERED).is_none()
    }

    fn is_rank_on_one_node(&self) -> bool {
        text_of("OMPI_COMM_WORLD_SIZE")
            .is_some_and(|ranks| text_of("OMPI_COMM_WORLD_LOCAL_SIZE") == Some(ranks))
    }

    /// `mpirun`'s arguments. All ranks must see the same, and only on its own node is it the daemon.
    fn daemons_arguments(&self) -> Option<Vec<String>> {
        let mpirun = self
            .daemon
            .as_ref()
            .filter(|_| self.is_rank_on_one_node())?;
        let line = fs::read(mpirun.join("cmdline")).ok()?;
        let words = line.split(|&byte| byte == 0).map(OsStr::from_bytes);
        Some(words.map(text).collect())
    }
}

/// The variables that still have the value that we chose for them.
pub(super) fn steered() -> Vec<String> {
    let list = text_of(STEERED).unwrap_or_default();
    list.split(';')
        .filter_map(|entry| entry.split_once(':'))
        .filter(|(name, value)| text_of(name).as_deref() == Some(value))
        .map(|(name, _)| name.into())
        .collect()
}

/// A variable's value, with any bytes that are not UTF-8 replaced.
pub(super) fn text_of(variable: &str) -> Option<String> {
    env::var_os(variable).map(|value| text(&value))
}

fn text(word: &OsStr) -> String {
    word.to_string_lossy().into_owned()
}

/// The folder in `/proc` of the daemon that started this rank, perhaps through a few scripts.
pub fn daemon() -> Option<PathBuf> {
    let parent = |process: &PathBuf| {
        let status = fs::read_to_string(process.join("status")).ok()?;
        let pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some(Path::new("/proc").join(pid.trim()))
    };
    let is_daemon = |program: PathBuf| DAEMONS.iter().any(|name| program.ends_with(name));
    std::iter::successors(Some("/proc/self".into()), parent)
        .find(|process| process.join("exe").read_link().is_ok_and(is_daemon))
}

fn is_launcher(word: &OsStr) -> bool {
    let file = text(Path::new(word).file_name().unwrap_or_default());
    let (name, suffix) = file.split_once('.').unwrap_or((&file, ""));
    LAUNCHERS.contains(&name)
        && ["", "openmpi", "mpich", "hydra"].contains(&suffix)
        && real_program(Path::new(word)).is_some()
}

fn names_xpshm(words: &[String]) -> bool {
    words.iter().any(|word| Path::new(word).ends_with("xpshm"))
}

/// The file that a shell would run for `program`, with links followed.
pub fn real_program(program: &Path) -> Option<PathBuf> {
    let found = match program.as_os_str().as_bytes().contains(&b'/') {
        true => program.into(),
        false => env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join(program))
            .find(|path| path.is_file())?,
    };
    found.canonicalize().ok()
}

/// Reads `--mca name value` and `-genv NAME VALUE`, and the `NAME=VALUE` of `-x`, `env` and others.
fn overrides(words: &[String]) -> BTreeMap<String, String> {
    let assignment = |at: usize| match &words[at..] {
        [option, name, value, ..] if is_option(option, &["mca", "gmca", "omca"]) => {
            Some((format!("OMPI_MCA_{name}"), value.clone()))
        }
        [option, name, value, ..] if is_option(option, &["genv", "env"]) && !name.contains('=') => {
            Some((name.clone(), value.clone()))
        }
        _ => (words[at].split_once('=')).map(|(name, value)| (name.into(), value.into())),
    };
    (0..words.len()).filter_map(assignment).collect()
}

/// Launchers take their options with one dash or two.
pub(super) fn is_option(word: &str, names: &[&str]) -> bool {
    word.starts_with('-') && names.contains(&word.trim_start_matches('-'))
}
