//! This process's place in its job, as launchers tell it.

use std::env;

/// This process's rank, if Open MPI, Hydra or Slurm started it as one.
pub fn number() -> Option<u32> {
    let by_slurm = env::var_os("SLURM_STEP_ID").map(|_| "SLURM_PROCID");
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"]
        .into_iter()
        .chain(by_slurm)
        .find_map(|name| env::var(name).ok()?.parse().ok())
}

/// How many ranks the launcher of [`number`] started.
pub fn count() -> Option<u32> {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
        .into_iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
}

/// Whether it falls to this process to say what every rank could.
pub fn speaks_for_job() -> bool {
    number().is_none_or(|rank| rank == 0)
}
