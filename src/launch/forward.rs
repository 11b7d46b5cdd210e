//! Makes launchers carry our variables to other nodes. MPICH's carries everything unasked.

use std::collections::BTreeSet;
use std::env;

use super::job::{Job, text_of};
use super::mca::Parameters;
use super::plan::{QUIET, Variables};

/// Open MPI 4 collects the `-x` lines of tuning files here. Unlike `mca_base_env_list`, this
/// list does not forbid `-x` on the command line.
pub(super) const OPEN_MPI_4_LIST: &str = "OMPI_MCA_mca_base_env_list_internal";
const USERS_LIST: &str = "OMPI_MCA_mca_base_env_list";
const OPEN_MPI_5_LIST: &str = "PMIX_MCA_pmdl_ompi_include_envars";

/// What makes Open MPI and Slurm pass on `ours`, and the plugin's settings.
pub(super) fn variables(job: &Job, ours: &Variables) -> Variables {
    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names: BTreeSet<String> = inherited
        .filter(|name| concerns_plugin(name))
        .chain(ours.keys().cloned())
        .collect();

    let mut lists = Variables::new();
    // `sbatch --export=NONE` hands its choice down to `srun` in these.
    for variable in ["SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"] {
        if let Some(list) = text_of(variable).and_then(|list| for_slurm(&list, &names)) {
            lists.insert(variable.into(), list.into());
        }
    }

    names.retain(|name| !name.starts_with("OMPI_"));
    let list = text_of(OPEN_MPI_5_LIST).unwrap_or_else(|| "OMPI_*,OPAL_*".into());
    lists.insert(OPEN_MPI_5_LIST.into(), extended(&list, ",", &names).into());

    // Open MPI 4 takes a value that has `=` for an assignment to another variable.
    let value = |name: &String| ours.get(name).cloned().or_else(|| env::var_os(name));
    names.retain(|name| value(name).is_some_and(|it| !it.as_encoded_bytes().contains(&b'=')));
    if job.has_own_export_list() {
        return lists;
    }
    let parameters = Parameters::read(job);
    let (variable, list) = match parameters.get("mca_base_env_list") {
        Some(list) => (USERS_LIST, extended(&list, &delimiter(&parameters), &names)),
        None => {
            let list = text_of(OPEN_MPI_4_LIST).unwrap_or_default();
            (OPEN_MPI_4_LIST, extended(&list, ";", &names))
        }
    };
    lists.insert(variable.into(), list.into());
    lists
}

/// Open MPI's lists without `names`. It complains of a listed variable that is not set.
pub(super) fn without(job: &Job, names: &[String]) -> Variables {
    let users = delimiter(&Parameters::read(job));
    let shortened = |(variable, delimiter): (&str, &str)| {
        let list = text_of(variable)?;
        let is_kept = |entry: &&str| !names.iter().any(|name| name == entry);
        let kept: Vec<&str> = list.split(delimiter).filter(is_kept).collect();
        Some((variable.into(), kept.join(delimiter).into()))
    };
    [(OPEN_MPI_4_LIST, ";"), (USERS_LIST, &users)]
        .into_iter()
        .filter_map(shortened)
        .collect()
}

fn delimiter(parameters: &Parameters) -> String {
    let chosen = parameters.get("mca_base_env_list_delimiter");
    chosen.unwrap_or_else(|| ";".into())
}

fn concerns_plugin(name: &str) -> bool {
    name.starts_with("UCX_XPSHM_") || ["UCX_TLS", "UCX_ALLOC_PRIO", QUIET].contains(&name)
}

fn for_slurm(list: &str, names: &BTreeSet<String>) -> Option<String> {
    match list.split(',').next()?.to_ascii_uppercase().as_str() {
        "ALL" => None,
        "NONE" | "NIL" => Some(extended("", ",", names)),
        _ => Some(extended(list, ",", names)),
    }
}

/// `list`, whose entries are `NAME` or `NAME=VALUE`, with those of `names` that it lacks.
fn extended(list: &str, delimiter: &str, names: &BTreeSet<String>) -> String {
    let mut entries: Vec<&str> = list.split(delimiter).filter(|e| !e.is_empty()).collect();
    for name in names {
        if !entries.iter().any(|e| e.split('=').next() == Some(name)) {
            entries.push(name);
        }
    }
    entries.join(delimiter)
}
