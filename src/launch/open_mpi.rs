//! Lets Open MPI choose UCX where the plugin is there, and its own layer everywhere else.
//!
//! Open MPI asks UCX for its transports, and gives pml/ucx the priority 19 if one is on a list. We
//! join that list, and lower pml/ob1 from 20. Nothing is forced, and `osc` is never touched.

use super::job::{CONFINED, Job};
use super::left_out::LeftOut;
use super::mca::Parameters;
use super::node;
use super::ucx::Config;
use crate::rank;

/// One parameter under three names.
const TRANSPORT_LISTS: [&str; 3] = ["opal_common_ucx_tls", "pml_ucx_tls", "osc_ucx_tls"];
const DEFAULT_TRANSPORTS: &str = "rc_verbs,ud_verbs,rc_mlx5,dc_mlx5,ud_mlx5,cuda_ipc,rocm_ipc";
const UCX_PRIORITY: i32 = 19;
/// Choices of a network, which only pml/ob1 heeds.
const NETWORK_CHOICES: [&str; 6] = [
    "btl",
    "btl_tcp_if_include",
    "btl_tcp_if_exclude",
    "btl_tcp_port_min_v4",
    "btl_openib_if_include",
    "btl_openib_if_exclude",
];
/// How often a blocking call polls UCX before it yields, under three names. The default is 100.
const POLL_COUNTS: [&str; 3] = [
    "opal_common_ucx_progress_iterations",
    "pml_ucx_progress_iterations",
    "osc_ucx_progress_iterations",
];
/// For a rank that shares its core, and may be keeping its peer from it. A near peer that runs still answers in time.
pub(super) const FEW_POLLS: (&str, &str) = ("OMPI_MCA_opal_common_ucx_progress_iterations", "32");
const GO_FIRST: &str = "Put `xpshm run --` before mpirun.";
const INSIST: &str = "Set OMPI_MCA_pml=ucx to use UCX all the same.";

/// What makes Open MPI prefer UCX if the plugin is there.
pub(super) struct Steering {
    /// The list of transports, with ours. It changes no choice by itself.
    pub transports: Option<(String, String)>,
    /// Parameters and their values, which a rank may have to take back.
    pub choices: Vec<(&'static str, String)>,
    /// Whether the job's own layer would have buffered longer sends than it does by default.
    pub buffers_more: bool,
    /// Whether this is a rank that gets [`FEW_POLLS`].
    pub yields_sooner: bool,
}

/// How to steer `job` to the plugin, or why it must be left alone.
pub(super) fn steering(job: &Job, ucx: &Config) -> Result<Steering, LeftOut> {
    let parameters = Parameters::read(job);
    let mut steering = Steering {
        transports: transports(&parameters, &ucx.settings.name)?,
        choices: Vec::new(),
        buffers_more: buffers_more(&parameters),
        yields_sooner: yields_sooner(job, &parameters),
    };
    let pml = parameters.get("pml").unwrap_or_else(|| "^".into());
    let chosen = || LeftOut::new(format!("Open MPI is set to pml = {pml}"), INSIST);
    let Some(excluded) = pml.strip_prefix('^') else {
        // Open MPI heeds only the first name.
        let is_ucx = pml.split(',').next() == Some("ucx");
        return is_ucx.then_some(steering).ok_or_else(chosen);
    };
    if excluded.split(',').any(|pml| pml == "ucx") {
        if parameters.users("pml").is_some() {
            return Err(chosen());
        }
        // The site's file says so, as Debian's does. An exclusion needs a name, and may have any.
        let others = excluded.split(',').filter(|pml| *pml != "ucx");
        let list: Vec<&str> = others.chain(["xpshm"]).collect();
        let lifted = format!("^{}", list.join(","));
        steering.choices.push(("OMPI_MCA_pml", lifted));
    }
    match parameters.get("pml_ob1_priority") {
        None => {
            let below = (UCX_PRIORITY - 1).to_string();
            steering.choices.push(("OMPI_MCA_pml_ob1_priority", below));
        }
        Some(value) if value.parse().is_ok_and(|ob1: i32| ob1 < UCX_PRIORITY) => {}
        Some(value) => {
            let cause = format!("Open MPI is set to pml_ob1_priority = {value}");
            return Err(LeftOut::new(cause, INSIST));
        }
    }
    steering
        .choices
        .extend(job.confined().map(|cause| (CONFINED, cause)));
    needs_own_layer(job, &parameters, ucx).map_or(Ok(steering), Err)
}

/// What the job would lose to pml/ucx.
fn needs_own_layer(job: &Job, parameters: &Parameters, ucx: &Config) -> Option<LeftOut> {
    let mut tolerance = job.options(&["with-ft"]);
    tolerance.extend(parameters.get("mpi_ft_enable"));
    if tolerance.iter().any(|value| is_on(value)) {
        let cause = "Open MPI's fault tolerance needs pml/ob1";
        return Some(LeftOut::new(cause, "Drop --with-ft to use xpshm."));
    }
    // With such a card, Open MPI takes UCX whatever we do.
    if node::has_mellanox_card() && parameters.get("pml").is_none() {
        return None;
    }
    if job.may_have_plain_ranks() {
        let cause = "the job has several programs, which must all make one choice";
        return Some(LeftOut::new(cause, GO_FIRST));
    }
    if job.is_lone_wrapped_rank() {
        let cause = "it has one rank, and processes that it spawns would lack the plugin";
        return Some(LeftOut::new(cause, GO_FIRST));
    }
    if node::has_gpu() {
        let cause = "this node has a GPU, which Open MPI's choice of layer may be for";
        return Some(LeftOut::new(cause, INSIST));
    }
    if needs_osc_pt2pt(job, parameters) {
        let cause = "one-sided calls would go to osc/pt2pt, which hangs over pml/ucx";
        return Some(LeftOut::new(cause, INSIST));
    }
    if job.has_one_node() {
        return None;
    }
    if let Some(fabric) = node::fabric() {
        let cause = format!("UCX could take traffic between nodes off {fabric}");
        return Some(LeftOut::new(cause, INSIST));
    }
    // Before a job script, the rest can wait until mpirun shows whether there are other nodes.
    if !job.is_before_launcher() && rank::number().is_none() {
        return None;
    }
    if let Some(cause) = job.confined() {
        let cause = format!("{cause}, so ranks on other nodes may lack the plugin");
        let remedy = "Put `xpshm run --` after the launcher's options.";
        return Some(LeftOut::new(cause, remedy));
    }
    if let Some(setting) = ucx.setting_that_bars_network() {
        let cause = format!("{setting} may leave UCX no way to other nodes");
        return Some(LeftOut::new(cause, INSIST));
    }
    NETWORK_CHOICES.into_iter().find_map(|name| {
        let value = parameters.get(name)?;
        // Excluding other components, as sites do, chooses no network.
        let is_choice = !value.starts_with('^') || value.contains("tcp");
        let cause = format!("UCX would not heed {name} = {value} between nodes");
        is_choice.then(|| LeftOut::new(cause, INSIST))
    })
}

fn is_on(value: &str) -> bool {
    !["0", "f", "false", "n", "no", "disabled"].contains(&&*value.to_ascii_lowercase())
}

/// Unless told otherwise, Open MPI yields where ranks outnumber cores.
fn yields_sooner(job: &Job, parameters: &Parameters) -> bool {
    let told = parameters.get("mpi_yield_when_idle");
    !job.is_before_launcher()
        && rank::number().is_some()
        && POLL_COUNTS
            .iter()
            .all(|name| parameters.get(name).is_none())
        && told.map_or_else(|| job.is_oversubscribed(), |value| is_on(&value))
}

fn buffers_more(parameters: &Parameters) -> bool {
    let has_limit = |btl| parameters.get(&format!("btl_{btl}_eager_limit")).is_some();
    !parameters.allows("btl", &["vader", "sm"])
        || ["vader", "sm", "tcp", "self"].into_iter().any(has_limit)
}

/// Open MPI 4 turns to it where it has neither osc/ucx nor shared memory for osc/rdma.
fn needs_osc_pt2pt(job: &Job, parameters: &Parameters) -> bool {
    let allows = |framework, component| parameters.allows(framework, &[component]);
    let has_rdma = job.has_one_node() && allows("osc", "rdma") && allows("btl", "vader");
    job.is_under_open_mpi_4() && allows("osc", "pt2pt") && !allows("osc", "ucx") && !has_rdma
}

/// The variable that adds `name` to the list of transports, if the list needs it.
fn transports(parameters: &Parameters, name: &str) -> Result<Option<(String, String)>, LeftOut> {
    let given = TRANSPORT_LISTS
        .into_iter()
        .find_map(|parameter| Some((parameter, parameters.get(parameter)?)));
    let (parameter, list) = given.unwrap_or((TRANSPORT_LISTS[0], DEFAULT_TRANSPORTS.into()));
    let named = list.trim_start_matches('^').split(',').any(|it| it == name);
    let list = match (list.starts_with('^'), named) {
        (true, true) => {
            let cause = format!("Open MPI is set to {parameter} = {list}");
            return Err(LeftOut::new(cause, format!("Take {name} off that list.")));
        }
        (true, false) => return Ok(None),
        _ if list == "any" => return Ok(None),
        (false, true) => list,
        (false, false) => format!("{list},{name}"),
    };
    Ok(Some((format!("OMPI_MCA_{parameter}"), list)))
}
