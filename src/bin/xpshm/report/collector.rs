//! Gathers the reports of a job that this command starts.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use anyhow::{Context, Result};
use uct_xpshm::rank;

use super::advice::ASK_DOCTOR;
use super::record;
use super::summary::Summary;
use crate::launch::{self, Job, Variables, ucx};
use crate::{folders, left_out};

const SETTING: &str = "UCX_XPSHM_REPORT";
/// How long rank 0 waits for the other ranks to end.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Collector {
    folder: PathBuf,
    /// Whether the folder is ours to remove.
    is_scratch: bool,
    /// Whether the job's other processes may outlive our command.
    is_rank: bool,
    /// What other jobs had left there. A rank that was quicker than us writes its file again.
    earlier: BTreeSet<(PathBuf, Option<SystemTime>)>,
}

impl Collector {
    /// Uses the folder that the user has set, or else one that other nodes are likely to see.
    pub fn new(job: &Job) -> Result<Self> {
        let is_rank = !job.is_before_launcher() && rank::number().is_some();
        let chosen = ucx::Config::read(job).settings.report;
        let is_scratch = chosen.is_none();
        let folder = match chosen {
            Some(folder) => path::absolute(folder)?,
            None if is_rank => scratch_folder(job_key())?,
            None => scratch_folder(fastrand::u64(..))?,
        };
        let files = record::list(&folder).unwrap_or_default();
        Ok(Self {
            earlier: files.into_iter().map(with_time).collect(),
            folder,
            is_scratch,
            is_rank,
        })
    }

    /// What sends the job's reports here.
    pub fn variables(&self) -> Variables {
        [(SETTING.into(), self.folder.clone().into())].into()
    }

    /// Whether it falls to this process to sum up. Of a job's ranks, only the first does.
    pub fn speaks(&self) -> bool {
        !self.is_rank || rank::speaks_for_job()
    }

    /// Sums up, once our command has ended. A launcher must hear of a failure at once.
    pub fn finish(self, succeeded: bool) -> Summary {
        let start = Instant::now();
        let mut summary = self.read();
        let others_run = |summary: &Summary| self.is_rank && summary.totals.unfinished > 0;
        while succeeded && others_run(&summary) && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(50));
            summary = self.read();
        }
        if self.is_scratch && folders::is_node_local(&self.folder) {
            summary.advice.push(format!(
                "This is only what ran on this node, as your cache folder could not be used. For \
                 the others, set {SETTING} to a folder that all nodes see."
            ));
        }
        if others_run(&summary) {
            let folder = self.folder.display();
            let note = format!("Other ranks were still running. Their reports are in {folder}.");
            summary.advice.push(note);
        } else if self.is_scratch {
            let _ = fs::remove_dir_all(&self.folder);
        }
        summary
    }

    /// As [`Collector::finish`], in words.
    pub fn conclude(self, job: &Job, succeeded: bool) -> String {
        let summary = self.finish(succeeded);
        summary.damage()
            + &match why_nothing(job, &summary) {
                Some(why) => format!("xpshm carried nothing, because {why}\n"),
                None => summary.to_string(),
            }
    }

    fn read(&self) -> Summary {
        let mut files = record::list(&self.folder).unwrap_or_default();
        files.retain(|file| !self.earlier.contains(&with_time(file.clone())));
        Summary::of(&files)
    }
}

/// The cause and the remedy, if the plugin carried nothing of `job`.
pub fn why_nothing(job: &Job, summary: &Summary) -> Option<String> {
    let totals = &summary.totals;
    if totals.bytes.total() > 0 {
        return None;
    }
    let mut stepped_aside = totals.reasons.iter().filter(|it| it.path == "queue");
    if let Some(why) = stepped_aside.find_map(|it| it.reason.with_remedy()) {
        return Some(why);
    }
    Some(match (left_out::why(job), totals.processes) {
        (Some(why), _) => why.to_string(),
        (None, 0) => {
            format!("no process that we could see opened UCX with the plugin. {ASK_DOCTOR}")
        }
        (None, processes) if processes == totals.hosts.len() => {
            "no two processes shared a node. Run several ranks on each.".into()
        }
        (None, _) => format!(
            "the processes opened UCX, but sent nothing to each other through the plugin. \
             {ASK_DOCTOR}"
        ),
    })
}

fn with_time(file: PathBuf) -> (PathBuf, Option<SystemTime>) {
    let modified = fs::metadata(&file).and_then(|it| it.modified()).ok();
    (file, modified)
}

/// The plugin makes the folder itself, so a job that is not carried leaves none.
fn scratch_folder(key: u64) -> Result<PathBuf> {
    let is_usable = |parent: &PathBuf| {
        folders::make_private(parent).is_ok() && tempfile::tempfile_in(parent).is_ok()
    };
    let parent = folders::candidates("reports").find(is_usable);
    let parent =
        parent.with_context(|| format!("no folder can take the reports; set {SETTING}"))?;
    Ok(parent.join(format!("job-{key:016x}")))
}

/// The same in all ranks of a job, on every node.
fn job_key() -> u64 {
    let names = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"];
    let mut hasher = DefaultHasher::new();
    match hydra_address() {
        Some(address) => address.hash(&mut hasher),
        None => names.map(env::var_os).hash(&mut hasher),
    }
    hasher.finish()
}

/// Hydra names the job in no variable, but each of its proxies is told where `mpiexec` listens.
fn hydra_address() -> Option<String> {
    let line = fs::read_to_string(launch::daemon()?.join("cmdline")).ok()?;
    let mut words = line
        .split('\0')
        .skip_while(|word| *word != "--control-port");
    words.nth(1).map(String::from)
}
