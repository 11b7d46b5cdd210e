//! Whether it can be seen beforehand that the plugin will not carry a job.

use crate::launch::{self, Job, LeftOut, Plan};
use crate::mpi::{Mpi, OPEN_MPI};

/// The cause and the remedy, for a job under `xpshm run`. `None` promises nothing: only the reports
/// tell for sure.
pub fn why(job: &Job) -> Option<LeftOut> {
    let plan = Plan::new(job);
    (by_options(job).or(plan.left_out_of_ucx.clone()))
        .or_else(|| by_mpi(&Mpi::of(job)?, job, &plan))
}

/// As [`why`], for what lies with the MPI.
pub fn by_mpi(mpi: &Mpi, job: &Job, plan: &Plan) -> Option<LeftOut> {
    let left_alone = plan.open_mpi_left_alone.clone();
    (mpi.left_out(job)).or(left_alone.filter(|_| mpi.name == OPEN_MPI))
}

/// As [`why`], for what lies with the launcher's options.
pub fn by_options(job: &Job) -> Option<LeftOut> {
    let replaced =
        (job.overridden("LD_PRELOAD")).is_some_and(|it| !launch::has_plugin(it.as_ref()));
    (replaced || !job.options(&["genvnone", "envnone"]).is_empty()).then(|| {
        LeftOut::new(
            "the launcher's options replace LD_PRELOAD",
            "Put `xpshm run --` after them.",
        )
    })
}
