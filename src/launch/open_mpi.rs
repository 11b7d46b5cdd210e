//! Sends Open MPI's on-node traffic to UCX.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use super::{Variables, fabric, text_in, text_of};

/// Why Open MPI is left to its own choice of messaging layer.
#[derive(Debug, thiserror::Error)]
pub enum LeftAlone {
    /// The user asked for another layer.
    #[error("you set {0} = {1}")]
    Chosen(&'static str, String),
    /// UCX does not drive this node's network.
    #[error("UCX would send traffic between nodes over TCP instead of {0}")]
    Fabric(&'static str),
}

/// The MCA parameters that the user set. The installation's own file does not count: it is there
/// that Debian turns UCX off.
pub struct Parameters {
    in_files: BTreeMap<String, String>,
}

impl Parameters {
    /// Reads the user's parameter files.
    pub fn read() -> Self {
        let named = |variable| {
            let list = text_of(variable)?;
            Some(list.split([',', ':']).map(PathBuf::from).collect())
        };
        let mut files: Vec<PathBuf> =
            named("OMPI_MCA_mca_base_envar_file_prefix").unwrap_or_default();
        files.extend(
            named("OMPI_MCA_mca_base_param_files")
                .or_else(|| named("OMPI_MCA_mca_param_files"))
                .or_else(|| Some(vec![env::home_dir()?.join(".openmpi/mca-params.conf")]))
                .unwrap_or_default(),
        );
        // The first file wins, and within a file the last line.
        let mut in_files = BTreeMap::new();
        for file in files.iter().rev() {
            in_files.extend(text_in(file).lines().filter_map(assignment));
        }
        Self { in_files }
    }

    pub(super) fn get(&self, name: &str) -> Option<String> {
        text_of(&format!("OMPI_MCA_{name}")).or_else(|| self.in_files.get(name).cloned())
    }

    /// Why Open MPI must not be steered to UCX, if so.
    pub fn left_alone(&self) -> Option<LeftAlone> {
        if let Some(pml) = self.get("pml").filter(|pml| !pml.is_empty()) {
            let named = pml.trim_start_matches('^').split(',').any(|n| n == "ucx");
            return match (pml.starts_with('^'), named) {
                (false, true) => None,
                (true, false) => fabric::at_risk().map(LeftAlone::Fabric),
                _ => Some(LeftAlone::Chosen("pml", pml)),
            };
        }
        match self.get("mtl") {
            Some(mtl) if !mtl.is_empty() && !mtl.starts_with('^') => {
                Some(LeftAlone::Chosen("mtl", mtl))
            }
            _ => fabric::at_risk().map(LeftAlone::Fabric),
        }
    }
}

/// Reads `name = value`, or a tuning file's `--mca name value`.
fn assignment(line: &str) -> Option<(String, String)> {
    let line = line.split('#').next()?.trim();
    let (name, value) = match line.trim_start_matches('-').strip_prefix("mca ") {
        Some(rest) => rest.trim_start().split_once(' ')?,
        None => line.split_once('=')?,
    };
    Some((name.trim().into(), value.trim().trim_matches('"').into()))
}

pub(super) fn variables() -> Variables {
    /// Each parameter's value, and its synonyms.
    const DEFAULTS: [(&str, &[&str]); 4] = [
        ("ucx", &["pml"]),
        // Open MPI 4 has shared windows only in `sm`.
        ("ucx,sm", &["osc"]),
        (
            "any",
            &["pml_ucx_tls", "osc_ucx_tls", "opal_common_ucx_tls"],
        ),
        (
            "any",
            &[
                "pml_ucx_devices",
                "osc_ucx_devices",
                "opal_common_ucx_devices",
            ],
        ),
    ];
    let parameters = Parameters::read();
    if parameters.left_alone().is_some() {
        return Variables::new();
    }
    DEFAULTS
        .into_iter()
        .filter(|(_, names)| names.iter().all(|name| parameters.get(name).is_none()))
        .map(|(value, names)| (format!("OMPI_MCA_{}", names[0]), value.into()))
        .collect()
}
