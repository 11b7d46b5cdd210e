//! Whether the MPI at hand sends its on-node traffic through UCX.

use serde::Serialize;

use super::verdict::Verdict;
use crate::launch::{Job, Plan};
use crate::{left_out, mpi, programs};

#[derive(Serialize)]
pub struct Mpi {
    pub name: Option<&'static str>,
    pub version: Option<String>,
    pub launcher: Option<String>,
    /// Usable if on-node traffic goes through UCX under `xpshm run`.
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Mpi {
    /// For a program that uses UCX directly.
    pub fn not_needed() -> Self {
        Self {
            name: None,
            version: None,
            launcher: None,
            verdict: Verdict::yes(),
        }
    }

    pub fn judge(found: Option<mpi::Mpi>, job: &Job) -> Self {
        let Some(found) = found else {
            let launcher = programs::mpirun().map(|path| path.display().to_string());
            return Self {
                name: None,
                version: None,
                verdict: Verdict::no(
                    match &launcher {
                        Some(launcher) => format!("{launcher} is of an unknown MPI"),
                        None => "no mpirun or mpiexec is on PATH".into(),
                    },
                    "Load your MPI's module. Programs that use UCX directly need none.",
                ),
                launcher,
            };
        };
        let verdict = match left_out::by_mpi(&found, job, &Plan::new(job)) {
            Some(why) => why.into(),
            None if found.build.is_none() => Verdict::no(
                format!("this {} has no tool to say whether it uses UCX", found.name),
                "Name a program: xpshm doctor -- ./app",
            ),
            None => Verdict::yes(),
        };
        Self {
            name: Some(found.name),
            version: found.version,
            launcher: found.launcher.map(|path| path.display().to_string()),
            verdict,
        }
    }
}
