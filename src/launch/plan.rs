//! The choices that send a job's traffic to a plugin that is loaded, or the reason to make none.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::job::{Job, STEERED};
use super::left_out::LeftOut;
use super::open_mpi;
use super::ucx::Config;

/// Set and not empty, it keeps us from saying that a job is not carried.
pub const QUIET: &str = "XPSHM_QUIET";

/// Environment variables, by name.
pub type Variables = BTreeMap<String, OsString>;

/// What to do for a job.
pub struct Plan {
    /// What to add to its environment.
    pub variables: Variables,
    /// Why UCX will not use the plugin, whatever the MPI.
    pub left_out_of_ucx: Option<LeftOut>,
    /// Why Open MPI, if that is the job's, is left to its own choice.
    pub open_mpi_left_alone: Option<LeftOut>,
    /// Messages about settings that do not say what their author meant.
    pub mistakes: Vec<String>,
}

impl Plan {
    /// Reads the environment, and UCX's and Open MPI's files.
    pub fn new(job: &Job) -> Self {
        let config = Config::read(job);
        let mut plan = Self {
            variables: Variables::new(),
            left_out_of_ucx: config.left_out(),
            open_mpi_left_alone: None,
            mistakes: config.mistakes(),
        };
        if config.settings.enable {
            plan.set(config.variables());
        }
        if plan.left_out_of_ucx.is_some() || job.is_under_hydra() {
            return plan;
        }
        match open_mpi::steering(job, &config) {
            Ok(mut steering) => {
                if !steering.choices.is_empty() {
                    steering
                        .choices
                        .extend(config.for_steered_job(steering.buffers_more));
                }
                let entries = steering.choices.iter();
                let list: Vec<String> =
                    entries.map(|(it, value)| format!("{it}:{value}")).collect();
                plan.set([(STEERED, list.join(";"))]);
                plan.set(steering.choices);
                plan.set(steering.transports);
                plan.set(steering.yields_sooner.then_some(open_mpi::FEW_POLLS));
            }
            Err(why) => plan.open_mpi_left_alone = Some(why),
        }
        plan
    }

    fn set(&mut self, more: impl IntoIterator<Item = (impl Into<String>, impl Into<OsString>)>) {
        let more = more.into_iter();
        self.variables
            .extend(more.map(|(name, value)| (name.into(), value.into())));
    }
}
