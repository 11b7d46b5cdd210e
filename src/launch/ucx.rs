//! Makes UCX choose the plugin, starting from what the environment and `ucx.conf` say.

use std::ffi::OsString;
use std::{env, path};

use super::job::{Job, text_of};
use super::left_out::LeftOut;
use super::node;
use crate::settings::conf::{Conf, loaded_ucx};
use crate::settings::{self, BadSetting, PREFIX, Settings};

const SHARED_MEMORY: [&str; 8] = ["sm", "shm", "mm", "posix", "sysv", "xpmem", "cma", "knem"];
/// UCX's default up to 1.15. Later releases lack `huge`, which comes into play only without `sysv`
/// and `posix`.
const DEFAULT_ALLOC_PRIO: &str = "md:sysv,md:posix,huge,thp,md:*,mmap,heap";
/// By our costs, UCP's old protocols find no size from which to send a derived datatype by rendezvous.
/// They then take this one, which is else infinite.
const PACKED_RENDEZVOUS: (&str, &str) = ("UCX_RNDV_THRESH_FALLBACK", "256k");
/// When it is loaded, UCX takes SIGHUP and the signals of a crash from the program's handlers.
const KEEP_SIGNALS: [(&str, &str); 2] = [("UCX_DEBUG_SIGNO", "0"), ("UCX_HANDLE_ERRORS", "none")];

/// By default, Open MPI's own layer buffers none of those sends, so no program that ran on it can hang for this.
pub(super) const EARLY_RENDEZVOUS: (&str, &str) = ("UCX_XPSHM_HEAP_RENDEZVOUS", "y");
const OWN_RENDEZVOUS: &str = "UCX_RNDV_SEND_NBR_THRESH";

/// UCX's settings, as the ranks of a job will see them.
pub struct Config<'a> {
    job: &'a Job,
    conf: Conf,
    /// The plugin's own.
    pub settings: Settings,
    /// The values that the plugin refuses. In `settings`, those keep their defaults.
    pub refused: Vec<BadSetting>,
}

impl<'a> Config<'a> {
    /// Reads each `ucx.conf` that the job's UCX would.
    pub fn read(job: &'a Job) -> Self {
        let conf = Conf::read(job.mpi_prefix().map(|mpi| mpi.join("lib")).as_deref());
        let (settings, refused) = Settings::survey(&conf, |setting| {
            job.variable(&format!("{PREFIX}{}", setting.name))
        });
        Self {
            job,
            conf,
            settings,
            refused,
        }
    }

    /// A message for each of our settings that is refused, misspelt, or written so that UCX
    /// passes it over.
    pub fn mistakes(&self) -> Vec<String> {
        let is_ours = |text: &str| text.to_ascii_uppercase().contains(PREFIX);
        let misread = (self.conf.misread.iter())
            .filter(|line| is_ours(&line.text) && !line.text.trim().starts_with(['#', ';']))
            .map(|line| format!("{}: {}", line.place, line.cause));
        let in_files = (self.conf.entries.iter()).filter_map(|it| {
            Some(format!(
                "{}: {}",
                it.place,
                settings::misspelling(&it.name)?
            ))
        });
        let in_env = env::vars_os().filter_map(|(name, _)| settings::misspelling(name.to_str()?));
        let refused = self.refused.iter().map(ToString::to_string);
        misread
            .chain(refused)
            .chain(in_files)
            .chain(in_env)
            .collect()
    }

    /// Why UCX will not offer the plugin, even with the variables that we set.
    pub fn left_out(&self) -> Option<LeftOut> {
        let name = &self.settings.name;
        if !self.settings.enable {
            let cause = "UCX_XPSHM_ENABLE is off";
            return Some(LeftOut::new(cause, "Set UCX_XPSHM_ENABLE=y."));
        }
        let list = match self.job.overridden("UCX_TLS") {
            Some(list) => list.into(),
            None => self.transports()?,
        };
        let allowed = list == "all" || list.starts_with('^') != names_any(&list, &[name]);
        let remedy = format!("Allow {name} in UCX_TLS, or unset it.");
        (!allowed).then(|| LeftOut::new(format!("UCX_TLS={list} leaves it out"), remedy))
    }

    /// What makes UCX use the plugin.
    pub(super) fn variables(&self) -> Vec<(&'static str, OsString)> {
        let mut variables = Vec::new();
        if let Some(list) = self.transports()
            && self.get("UCX_TLS", "all").as_ref() != Some(&list)
        {
            variables.push(("UCX_TLS", list.into()));
        }

        let domain = format!("md:{}", self.settings.name);
        if let Some(list) = self.get("UCX_ALLOC_PRIO", DEFAULT_ALLOC_PRIO) {
            let others = list.split(',').filter(|m| !m.is_empty() && *m != domain);
            let methods: Vec<&str> = [domain.as_str()].into_iter().chain(others).collect();
            variables.push(("UCX_ALLOC_PRIO", methods.join(",").into()));
        }

        let (name, size) = PACKED_RENDEZVOUS;
        variables.extend(self.get(name, size).map(|size| (name, size.into())));

        // The ranks may run in another folder.
        if let Some(folder) = &self.settings.report
            && folder.is_relative()
            && let Ok(folder) = path::absolute(folder)
        {
            variables.push(("UCX_XPSHM_REPORT", folder.into()));
        }
        variables
    }

    /// A setting under which UCX, unlike Open MPI's own layer, may reach no other node.
    pub(super) fn setting_that_bars_network(&self) -> Option<String> {
        let in_force = |name| self.job.variable(name).or_else(|| self.get(name, "all"));
        let list = in_force("UCX_TLS")?;
        let mut entries = list.split(',').map(|entry| entry.trim_start_matches('\\'));
        let is_local =
            |it| SHARED_MEMORY.contains(&it) || ["self", &self.settings.name].contains(&it);
        let has_tcp = list == "all" || list.starts_with('^') != names_any(&list, &["tcp"]);
        if !has_tcp && (entries.all(is_local) || !node::has_card()) {
            return Some(format!("UCX_TLS={list}"));
        }
        let devices = in_force("UCX_NET_DEVICES")?;
        let is_usable = devices == "all"
            || devices.starts_with('^')
            || devices.split(',').any(node::has_network_device);
        (!is_usable).then(|| format!("UCX_NET_DEVICES={devices}"))
    }

    /// UCX's settings for a job that would not have used it.
    pub(super) fn for_steered_job(&self, buffers_more: bool) -> Vec<(&'static str, String)> {
        let short_of_ids = node::is_short_of_sysv_ids().then_some(("UCX_TLS", "^sysv"));
        // A UCX that is loaded has read these already, and would warn that they went unused.
        let signals = loaded_ucx().is_none().then_some(KEEP_SIGNALS);
        let is_unset = |name| self.job.variable(name).is_none() && self.conf.get(name).is_none();
        // With such a card the job would have used UCX.
        let counts_on_buffering =
            || buffers_more || !is_unset(OWN_RENDEZVOUS) || node::has_mellanox_card();
        let early = (self.settings.heap && !counts_on_buffering()).then_some(EARLY_RENDEZVOUS);
        (signals
            .into_iter()
            .flatten()
            .chain(short_of_ids)
            .chain(early))
        .filter(|(name, _)| is_unset(name))
        .map(|(name, value)| (name, value.into()))
        .collect()
    }

    /// `UCX_TLS`, with the plugin wherever it asks for shared memory.
    fn transports(&self) -> Option<String> {
        let (list, name) = (self.get("UCX_TLS", "all")?, &self.settings.name);
        let lacks_us = !list.starts_with('^')
            && names_any(&list, &SHARED_MEMORY)
            && !names_any(&list, &[name]);
        Some(match lacks_us {
            true => format!("{list},{name}"),
            false => list,
        })
    }

    /// A setting's value here, or `default`; `None` if it depends on the machine.
    fn get(&self, name: &str, default: &str) -> Option<String> {
        text_of(name).or_else(|| match self.conf.get(name) {
            Some(entry) => (!entry.conditional).then(|| entry.value.clone()),
            None => Some(default.into()),
        })
    }
}

/// A leading backslash only tells UCX that a name is no alias.
fn names_any(list: &str, names: &[&str]) -> bool {
    list.trim_start_matches('^')
        .split(',')
        .any(|entry| names.contains(&entry.trim_start_matches('\\')))
}
