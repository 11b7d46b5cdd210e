//! The environment in which a job uses the plugin.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

/// Environment variables, by name.
pub type Variables = BTreeMap<String, OsString>;

/// What to add to this process's environment, so that a job uses `plugin`.
pub fn variables(plugin: &Path) -> Variables {
    let mut preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.is_empty() {
        preload.push(":");
    }
    preload.push(plugin);
    let defaults = [
        ("OMPI_MCA_pml", "ucx"),
        ("OMPI_MCA_osc", "ucx"),
        ("OMPI_MCA_pml_ucx_tls", "any"),
        ("OMPI_MCA_pml_ucx_devices", "any"),
        (
            "UCX_ALLOC_PRIO",
            "md:xpshm,md:sysv,md:posix,thp,md:*,mmap,heap",
        ),
    ];
    defaults
        .into_iter()
        .filter(|(name, _)| std::env::var_os(name).is_none())
        .map(|(name, value)| (name.to_owned(), value.into()))
        .chain([("LD_PRELOAD".to_owned(), preload)])
        .collect()
}
