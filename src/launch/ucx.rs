//! Makes UCX choose the plugin, starting from what the environment and `ucx.conf` say.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::{Variables, text_in, text_of};

const SHARED_MEMORY: [&str; 8] = ["sm", "shm", "mm", "posix", "sysv", "xpmem", "cma", "knem"];
const DEFAULT_ALLOC_PRIO: &str = "md:sysv,md:posix,thp,md:*,mmap,heap";

/// UCX's settings, as a process started from here would see them.
pub struct Config {
    /// `None` for a setting that applies only to some machines, which UCX alone can resolve.
    in_files: BTreeMap<String, Option<String>>,
}

impl Config {
    /// Reads each `ucx.conf` that UCX would.
    pub fn read() -> Self {
        let mut config = Self {
            in_files: BTreeMap::new(),
        };
        for folder in config_folders() {
            config.add_file(&text_in(&folder.join("ucx.conf")));
        }
        config
    }

    fn add_file(&mut self, text: &str) {
        let mut conditional = false;
        for line in text.lines().map(str::trim) {
            if line.starts_with('[') {
                conditional = false;
            } else if !line.starts_with(['#', ';'])
                && let Some((name, value)) = line.split_once(['=', ':'])
            {
                let name = name.trim();
                let value = value.split(" ;").next().unwrap_or(value).trim();
                conditional |= ["CPU vendor", "CPU model", "Product name"].contains(&name);
                self.in_files
                    .insert(name.into(), (!conditional).then(|| value.into()));
            }
        }
    }

    /// A setting's value, or `default`; `None` if it depends on the machine.
    fn get(&self, name: &str, default: &str) -> Option<String> {
        text_of(name).or_else(|| match self.in_files.get(name) {
            Some(value) => value.clone(),
            None => Some(default.into()),
        })
    }

    /// The plugin's settings that come from a file.
    pub fn plugin_settings_in_files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.in_files
            .iter()
            .filter(|(name, _)| name.starts_with("UCX_XPSHM_") && env::var_os(name).is_none())
            .filter_map(|(name, value)| Some((name.as_str(), value.as_deref()?)))
    }

    /// False if `UCX_XPSHM_ENABLE` turns the plugin off.
    pub fn plugin_enabled(&self) -> bool {
        let value = self.get("UCX_XPSHM_ENABLE", "y").unwrap_or_default();
        !["n", "no", "off", "false", "0"].contains(&value.trim().to_ascii_lowercase().as_str())
    }

    fn transport_name(&self) -> String {
        self.get("UCX_XPSHM_NAME", "xpshm")
            .unwrap_or_else(|| "xpshm".into())
    }

    /// The `UCX_TLS` in force, if it keeps the plugin out even under `xpshm run`.
    pub fn excluding_transports(&self) -> Option<String> {
        let list = self.get("UCX_TLS", "all")?;
        let named = names_any(&list, &[&self.transport_name()]);
        let allowed = match list.starts_with('^') {
            true => !named,
            false => named || list == "all" || names_any(&list, &SHARED_MEMORY),
        };
        (!allowed).then_some(list)
    }

    pub(super) fn variables(&self) -> Variables {
        let mut variables = Variables::new();
        let name = self.transport_name();
        if let Some(list) = self.get("UCX_TLS", "all")
            && !list.starts_with('^')
            && names_any(&list, &SHARED_MEMORY)
            && !names_any(&list, &[&name])
        {
            variables.insert("UCX_TLS".into(), format!("{list},{name}").into());
        }

        let domain = format!("md:{name}");
        if let Some(list) = self.get("UCX_ALLOC_PRIO", DEFAULT_ALLOC_PRIO) {
            let others = list.split(',').filter(|m| !m.is_empty() && *m != domain);
            let methods: Vec<&str> = [domain.as_str()].into_iter().chain(others).collect();
            variables.insert("UCX_ALLOC_PRIO".into(), methods.join(",").into());
        }
        variables
    }
}

/// A leading backslash only tells UCX that a name is no alias.
fn names_any(list: &str, names: &[&str]) -> bool {
    list.trim_start_matches('^')
        .split(',')
        .any(|entry| names.contains(&entry.trim_start_matches('\\')))
}

/// In rising order of priority.
fn config_folders() -> Vec<PathBuf> {
    let mut folders = vec![PathBuf::from("/etc/ucx")];
    // UCX looks beside its own library. Which one a program will load is not known yet, and the
    // one whose tools are on PATH is the best guess.
    let path = env::var_os("PATH").unwrap_or_default();
    if let Some(bin) = env::split_paths(&path).find(|bin| bin.join("ucx_info").exists()) {
        folders.extend([bin.join("../etc"), bin.join("../etc/ucx")]);
    }
    let chosen = ["HOME", "UCX_CONFIG_DIR"].map(env::var_os);
    folders.extend(chosen.into_iter().flatten().map(PathBuf::from));
    folders.push(Path::new(".").into());
    folders
}
