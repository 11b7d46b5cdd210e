//! Makes UCX choose the plugin, starting from what the environment and `ucx.conf` say.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::{Variables, text_in, text_of};
use crate::settings::{self, BadSetting, Setting, Settings};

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

    /// The plugin's settings, and the values that it would refuse. Those keep their defaults.
    pub fn settings(&self) -> (Settings, Vec<BadSetting>) {
        let mut settings = Settings::default();
        let apply = |setting: &Setting| {
            let name = format!("{}{}", settings::PREFIX, setting.name);
            // The plugin needs its name before UCX has read any file.
            let text = match setting.name {
                "NAME" => setting.in_env(),
                _ => self.get(&name, setting.default),
            };
            setting.apply(&mut settings, &text?).err()
        };
        let mistakes = settings::ALL.iter().filter_map(apply).collect();
        (settings, mistakes)
    }

    /// The `UCX_TLS` in force, if it keeps the plugin out even under `xpshm run`.
    pub fn excluding_transports(&self) -> Option<String> {
        let list = self.get("UCX_TLS", "all")?;
        let named = names_any(&list, &[&self.settings().0.name]);
        let allowed = match list.starts_with('^') {
            true => !named,
            false => named || list == "all" || names_any(&list, &SHARED_MEMORY),
        };
        (!allowed).then_some(list)
    }

    pub(super) fn variables(&self) -> Variables {
        let mut variables = Variables::new();
        let name = self.settings().0.name;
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
