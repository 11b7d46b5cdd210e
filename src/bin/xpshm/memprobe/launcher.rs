//! What a rank can learn about the launcher that started it.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

/// What each kind of launcher runs on a node, as /proc/PID/comm starts.
const DAEMONS: [&str; 8] = [
    "mpirun",
    "mpiexec",
    "orte",
    "prte",
    "hydra_",
    "slurmstepd",
    "palsd",
    "apshepherd",
];
const OPEN_MPI_LIBRARIES: &[&str] = &["libmpi.so.40"];
const MPICH_LIBRARIES: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"];

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}

/// Slurm has no such figure for one node.
pub fn ranks_on_node() -> Option<usize> {
    number("OMPI_COMM_WORLD_LOCAL_SIZE").or_else(|| number("MPI_LOCALNRANKS"))
}

/// How many ranks the launcher started, if there is one.
pub fn world_size() -> Option<usize> {
    // Slurm also sets its variable in steps that have no MPI.
    let by_slurm = || env::var_os("PMIX_RANK").and_then(|_| number("SLURM_STEP_NUM_TASKS"));
    (number("OMPI_COMM_WORLD_SIZE").or_else(|| number("PMI_SIZE"))).or_else(by_slurm)
}

/// The nearest ancestor that is a launcher's daemon, as a wrapper script may stand between.
pub fn daemon() -> Option<(i32, String)> {
    let status = |pid: i32, field: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.map(|value| value.trim().to_owned())
    };
    let parent = nix::unistd::getppid().as_raw();
    std::iter::successors(Some(parent), |&pid| status(pid, "PPid:")?.parse().ok())
        .filter_map(|pid| Some((pid, status(pid, "Name:")?)))
        .find(|(_, name)| DAEMONS.iter().any(|daemon| name.starts_with(daemon)))
}

/// Where this launcher's MPI library may be, likeliest first.
pub fn library_candidates() -> Vec<PathBuf> {
    let names = if env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
        OPEN_MPI_LIBRARIES.to_vec()
    } else if env::var_os("MPI_LOCALRANKID").is_some() {
        MPICH_LIBRARIES.to_vec()
    } else {
        [OPEN_MPI_LIBRARIES, MPICH_LIBRARIES].concat()
    };
    let program = daemon().and_then(|(pid, _)| fs::read_link(format!("/proc/{pid}/exe")).ok());
    let prefix = program.as_deref().and_then(|path| path.ancestors().nth(2));
    let mut directories: Vec<_> = (prefix.iter())
        .flat_map(|prefix| [prefix.join("lib"), prefix.join("lib64")])
        .collect();
    directories.extend(
        env::var_os("LD_LIBRARY_PATH")
            .iter()
            .flat_map(env::split_paths),
    );
    let in_directories = (directories.iter())
        .flat_map(|directory| names.iter().map(|name| directory.join(name)))
        .filter(|path| path.exists());
    let for_the_loader = names.iter().map(|name| Path::new(name).to_owned());
    in_directories.chain(for_the_loader).collect()
}
