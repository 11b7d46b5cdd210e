//! Networks that MPI drives through libfabric or PSM2, and UCX would leave to TCP.

use std::env;
use std::path::Path;

use super::text_of;

/// Each fabric, with files that exist only on a node that has it.
const FABRICS: [(&str, &[&str]); 2] = [
    ("Slingshot", &["/sys/class/cxi/cxi0", "/dev/cxi0"]),
    (
        "Omni-Path",
        &["/sys/class/infiniband/hfi1_0", "/dev/hfi1_0"],
    ),
];

/// The fabric that this job would lose if it were made to use UCX.
pub fn at_risk() -> Option<&'static str> {
    if job_has_one_node() {
        return None;
    }
    // Slurm sets this for a job on Slingshot, also on a node that only launches it.
    if env::var_os("SLINGSHOT_VNIS").is_some() {
        return Some("Slingshot");
    }
    FABRICS
        .into_iter()
        .find(|(_, signs)| signs.iter().any(|sign| Path::new(sign).exists()))
        .map(|(name, _)| name)
}

fn job_has_one_node() -> bool {
    match text_of("OMPI_COMM_WORLD_SIZE") {
        Some(ranks) => text_of("OMPI_COMM_WORLD_LOCAL_SIZE") == Some(ranks),
        None => text_of("SLURM_JOB_NUM_NODES").as_deref() == Some("1"),
    }
}
