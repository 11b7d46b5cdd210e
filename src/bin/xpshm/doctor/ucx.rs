//! The UCX at hand, and whether the plugin gets into it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use uct_xpshm::diagnose::loaded_ucx_release;

use super::probe::{Probe, say};
use super::program;
use super::verdict::Verdict;
use crate::launch::{self, Job, ucx::Config};
use crate::ranks::ucp;
use crate::{plugin, programs};

const GET_UCX: &str = "Put the lib folder of a UCX from 1.13 to 1.23 on LD_LIBRARY_PATH.";

#[derive(Serialize, Deserialize)]
pub struct Ucx {
    pub library: Option<String>,
    pub version: Option<String>,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Serialize)]
pub struct Plugin {
    pub path: Option<String>,
    /// Usable if that UCX starts with no other transport.
    #[serde(flatten)]
    pub verdict: Verdict,
}

pub fn examine(config: &Config, library: Result<PathBuf>) -> (Ucx, Plugin) {
    let settings = &config.settings;
    let plugin = plugin::locate();
    let mut started = Ok(());
    let trial = Probe::command(&[]).and_then(|mut command| {
        command.envs(
            plugin
                .iter()
                .flat_map(|plugin| launch::variables(&Job::default(), plugin, Default::default())),
        );
        command.env("UCX_TLS", &settings.name);
        let mut probe = Probe::start(command.arg("ucx").arg(library?))?;
        let ucx = probe.answer()?;
        started = probe.answer();
        Ok(ucx)
    });
    let ucx = trial.unwrap_or_else(|error| Ucx {
        library: None,
        version: None,
        verdict: Verdict::no(format!("{error:#}"), GET_UCX),
    });

    let verdict = if let Err(error) = &plugin {
        Verdict::no(error, "Install it with `xpshm install --prefix DIR`.")
    } else if let Some(why) = config.left_out() {
        why.into()
    } else if !ucx.verdict.usable {
        Verdict::no("there is no UCX that it knows", GET_UCX)
    } else if let Err(error) = started {
        Verdict::no(
            format!("UCX does not start on it: {error:#}"),
            "Mend what the other findings name, or run a job with UCX_XPSHM_LOG=debug.",
        )
    } else {
        Verdict::yes()
    };
    let path = plugin.ok().map(|path| path.display().to_string());
    (ucx, Plugin { path, verdict })
}

/// One that came with the MPI, or that the loader is pointed to, or whose tools are on `PATH`.
pub fn library_at_hand(mpirun: Option<&Path>) -> Result<PathBuf> {
    let by_loader = ucp::library(None)?;
    let beside = |program: &Path| ucp::library_in(programs::prefix_of(program)?);
    let on_library_path = || {
        env::split_paths(&env::var_os("LD_LIBRARY_PATH")?)
            .map(|folder| folder.join(&by_loader))
            .find(|library| library.is_absolute() && library.exists())
    };
    let found = (mpirun.and_then(beside))
        .or_else(on_library_path)
        .or_else(|| beside(&programs::on_path("ucx_info")?));
    Ok(found.unwrap_or(by_loader))
}

/// In the trial: says which UCX `library` is, and then that it started.
pub fn try_library(library: &Path) -> Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: this process is there to run UCX's constructors, and never unloads it.
    std::mem::forget(unsafe { libloading::Library::new(library) }?);
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let release = loaded_ucx_release().unwrap_or(Err("a UCX without libuct".into()));
    say(&Ucx {
        library: program::find(&maps, &["libucp"]).map(|path| path.display().to_string()),
        version: release.clone().ok(),
        verdict: match release {
            Ok(_) => Verdict::yes(),
            Err(unknown) => Verdict::no(format!("the plugin stays out of {unknown}"), GET_UCX),
        },
    })?;
    ucp::Context::open(library)?.worker()?;
    say(&())
}
