//! Whether the MPI at hand sends its on-node traffic through UCX.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Serialize;

use super::Verdict;
use crate::launch::open_mpi::{LeftAlone, Parameters};
use crate::programs;

const ANOTHER_MPI: &str = "Use an Open MPI or MPICH that was built with UCX.";

#[derive(Serialize)]
pub struct Mpi {
    pub name: Option<&'static str>,
    pub version: Option<String>,
    pub launcher: Option<String>,
    /// Usable if on-node traffic goes through UCX under `xpshm run`.
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Mpi {
    pub fn examine() -> Self {
        let launcher = programs::mpirun();
        let by_launcher = launcher.as_deref().and_then(by_launcher);
        // A vendor's module outranks an MPI that came with the operating system.
        let from_system = |path: &Path| path.starts_with("/usr/bin") || path.starts_with("/bin");
        let found = match launcher.as_deref().is_some_and(from_system) {
            true => by_module().or(by_launcher),
            false => by_launcher.or_else(by_module),
        };
        found.unwrap_or_else(|| Self {
            name: None,
            version: None,
            verdict: Verdict::no(
                match &launcher {
                    Some(launcher) => format!("{} is of an unknown MPI", launcher.display()),
                    None => "no mpirun or mpiexec is on PATH".into(),
                },
                "Load your MPI's module. Programs that use UCX directly need none.",
            ),
            launcher: launcher.map(|path| path.display().to_string()),
        })
    }
}

fn by_module() -> Option<Mpi> {
    let set = |name| env::var_os(name).is_some();
    let (name, version) = if set("CRAY_MPICH_DIR") || set("CRAY_MPICH_VERSION") {
        ("Cray MPICH", "CRAY_MPICH_VERSION")
    } else if set("MPT_VERSION") || programs::on_path("mpiexec_mpt").is_some() {
        ("HPE MPT", "MPT_VERSION")
    } else {
        return None;
    };
    Some(Mpi {
        name: Some(name),
        version: env::var(version).ok(),
        launcher: None,
        verdict: own_shared_memory(name),
    })
}

fn by_launcher(launcher: &Path) -> Option<Mpi> {
    let banner = output_of(launcher, "--version")?;
    let (name, mark) = [
        ("Open MPI", "(Open MPI)"),
        ("Open MPI", "(OpenRTE)"),
        ("Intel MPI", "Intel(R) MPI"),
        ("HPE MPT", "HPE MPT"),
        ("HPE MPT", "SGI MPT"),
        ("MPICH", "HYDRA"),
    ]
    .into_iter()
    .find(|(_, mark)| banner.contains(mark))?;
    let mut words = banner.split_once(mark)?.1.split_whitespace();
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));

    // Debian's `mpirun` is a link to the launcher of whichever MPI is the default.
    let real = launcher.canonicalize().ok()?;
    let tool = |name, option| output_of(&real.with_file_name(name), option);
    Some(Mpi {
        name: Some(name),
        version: version.map(String::from),
        launcher: Some(launcher.display().to_string()),
        verdict: match name {
            "Open MPI" => open_mpi(tool("ompi_info", "--parsable")),
            "MPICH" => mpich(&tool("mpichversion", "-d -c").unwrap_or_default()),
            _ => own_shared_memory(name),
        },
    })
}

fn output_of(program: &Path, option: &str) -> Option<String> {
    let mut command = Command::new(program);
    let options = option.split(' ');
    let output = command.args(options).stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn own_shared_memory(name: &str) -> Verdict {
    Verdict::no(
        format!("{name} has its own shared memory, and does not go through UCX on a node"),
        ANOTHER_MPI,
    )
}

fn open_mpi(components: Option<String>) -> Verdict {
    if components.is_some_and(|list| !list.contains("mca:pml:ucx:")) {
        return Verdict::no("this Open MPI was built without UCX", ANOTHER_MPI);
    }
    match Parameters::read().left_alone() {
        None => Verdict::yes(),
        Some(why) => Verdict::no(
            format!("`xpshm run` does not make Open MPI use UCX, because {why}"),
            match why {
                LeftAlone::Chosen(..) => "Set OMPI_MCA_pml=ucx.",
                LeftAlone::Fabric(_) => "For a job on one node, set OMPI_MCA_pml=ucx.",
            },
        ),
    }
}

/// `build` is what `mpichversion` says of the device and the configure options.
fn mpich(build: &str) -> Verdict {
    let device = build.lines().find_map(|l| l.split_once("Device:"));
    let Some(device) = device.map(|(_, device)| device.trim()) else {
        return Verdict::no(
            "there is no mpichversion to say whether this MPICH uses UCX",
            "Run a job with UCX_XPSHM_REPORT=DIR, and look at the counters.",
        );
    };
    if !device.contains("ucx") {
        let reason = format!("this MPICH has the device {device}, without UCX");
        return Verdict::no(reason, ANOTHER_MPI);
    }
    // With UCX as its only network, MPICH builds no shared memory unless asked to.
    let has_own = match build.split_once("--with-ch4-shmmods=") {
        Some((_, modules)) => !modules.starts_with("no"),
        None => device != "ch4:ucx",
    };
    let unused = env::var("MPIR_CVAR_NOLOCAL")
        .is_ok_and(|value| ["1", "yes", "true", "on"].contains(&value.to_lowercase().as_str()));
    if has_own && !unused {
        return Verdict::no(
            "this MPICH uses its own shared memory on a node",
            "Set MPIR_CVAR_NOLOCAL=1, which also hides the node's layout from MPICH.",
        );
    }
    Verdict::yes()
}
