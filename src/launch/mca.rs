//! Open MPI's parameters, as a rank will have them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::job::{Job, is_option};

type Values = BTreeMap<String, String>;

/// The MCA parameters of a job.
pub(super) struct Parameters<'a> {
    job: &'a Job,
    in_users_files: Values,
    in_sites_file: Values,
}

impl<'a> Parameters<'a> {
    pub fn read(job: &'a Job) -> Self {
        let named = |name| job.variable(&format!("OMPI_MCA_{name}"));
        let paths = |list: &String| {
            list.split([',', ':'])
                .map(PathBuf::from)
                .collect::<Vec<_>>()
        };
        let mut tuning = job.options(&["tune", "am"]);
        tuning.extend(named("mca_base_envar_file_prefix"));
        tuning.extend(named("mca_base_param_file_prefix"));
        let mut users: Vec<PathBuf> = tuning.iter().flat_map(paths).collect();
        let mut sites = None;
        match named("mca_base_param_files").or_else(|| named("mca_param_files")) {
            Some(list) => users.extend(paths(&list)),
            None => {
                users.extend(env::home_dir().map(|home| home.join(".openmpi/mca-params.conf")));
                sites = sites_file(job);
            }
        }
        Self {
            job,
            in_users_files: values_in(&users),
            in_sites_file: values_in(sites.as_slice()),
        }
    }

    /// The value from the command line, the environment or the user's files.
    pub fn users(&self, name: &str) -> Option<String> {
        (self.job.variable(&format!("OMPI_MCA_{name}")))
            .or_else(|| self.in_users_files.get(name).cloned())
    }

    /// The value in force, unless it is empty.
    pub fn get(&self, name: &str) -> Option<String> {
        (self.users(name))
            .or_else(|| self.in_sites_file.get(name).cloned())
            .filter(|value| !value.is_empty())
    }

    /// Whether a framework may use the component that has these names.
    pub fn allows(&self, framework: &str, names: &[&str]) -> bool {
        let list = self.get(framework).unwrap_or_else(|| "^".into());
        let mut named = list.trim_start_matches('^').split(',');
        list.starts_with('^') != named.any(|it| names.contains(&it))
    }
}

fn sites_file(job: &Job) -> Option<PathBuf> {
    let prefix = (job.variable("OPAL_PREFIX").map(PathBuf::from)).or_else(|| job.mpi_prefix());
    let folders = [
        job.variable("OPAL_SYSCONFDIR").map(PathBuf::from),
        prefix.map(|prefix| prefix.join("etc")),
        // Debian's, and Red Hat's.
        Some("/etc/openmpi".into()),
        Some(format!("/etc/openmpi-{}", env::consts::ARCH).into()),
    ];
    (folders.into_iter().flatten())
        .map(|folder| folder.join("openmpi-mca-params.conf"))
        .find(|file| file.exists())
}

/// The first file wins, and within a file the last line. One that cannot be read sets nothing.
fn values_in(files: &[PathBuf]) -> Values {
    let read = |file: &Path| fs::read(file).unwrap_or_default();
    let mut values = Values::new();
    for file in files.iter().rev() {
        let text = String::from_utf8_lossy(&read(file)).into_owned();
        values.extend(text.lines().flat_map(assignments));
    }
    values
}

/// Reads `name = value`, or each `--mca name value` of a tuning file's line.
fn assignments(line: &str) -> Vec<(String, String)> {
    let line = line.split('#').next().unwrap_or(line).trim();
    let words: Vec<&str> = line.split_whitespace().collect();
    let pairs: Vec<(&str, &str)> = match line.starts_with('-') {
        true => (words.windows(3))
            .filter(|three| is_option(three[0], &["mca", "omca"]))
            .map(|three| (three[1], three[2]))
            .collect(),
        false => line.split_once('=').into_iter().collect(),
    };
    let bare = |text: &str| text.trim().trim_matches(['"', '\'']).to_owned();
    (pairs.into_iter())
        .map(|(name, value)| (bare(name), bare(value)))
        .collect()
}
