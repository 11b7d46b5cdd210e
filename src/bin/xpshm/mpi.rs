//! Which MPI a job has, and whether its build can send on-node traffic through UCX.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::launch::{Job, LeftOut, real_program};
use crate::programs;

pub const OPEN_MPI: &str = "Open MPI";
const ANOTHER_MPI: &str = "Use an Open MPI or MPICH that was built with UCX.";

pub struct Mpi {
    pub name: &'static str,
    pub version: Option<String>,
    pub launcher: Option<PathBuf>,
    /// `None` if it could not be asked.
    pub build: Option<Build>,
}

/// What serves the ranks of one node.
#[derive(Clone, Copy)]
pub enum Build {
    /// UCX can.
    WithUcx,
    WithoutUcx,
    /// MPICH's shared memory, unless the user turns that off for UCX.
    UcxBetweenNodes,
    /// The vendor's shared memory, always.
    Vendors,
}

impl Mpi {
    /// The one on `PATH`, or of a vendor's module.
    pub fn at_hand() -> Option<Self> {
        let launcher = programs::mpirun();
        let by_launcher = launcher.as_deref().and_then(Self::by_launcher);
        // A vendor's module outranks an MPI that came with the operating system.
        let from_system = |path: &Path| path.starts_with("/usr/bin") || path.starts_with("/bin");
        match launcher.as_deref().is_some_and(from_system) {
            true => by_module().or(by_launcher),
            false => by_launcher.or_else(by_module),
        }
    }

    /// The one whose launcher starts `job`.
    pub fn of(job: &Job) -> Option<Self> {
        match job.launcher()? {
            srun if srun.ends_with("srun") => by_module(),
            launcher if job.is_before_launcher() => Self::by_launcher(launcher),
            proxy if job.is_under_hydra() => {
                Self::by_launcher(&proxy.with_file_name("mpiexec.hydra"))
            }
            daemon => Some(Self {
                name: OPEN_MPI,
                version: None,
                launcher: None,
                build: open_mpi(daemon),
            }),
        }
    }

    fn by_launcher(launcher: &Path) -> Option<Self> {
        let (name, version) = identify(&output_of(launcher, &["--version"])?)?;
        // Debian's `mpirun` is a link to the launcher of whichever MPI is the default.
        let real = real_program(launcher)?;
        Some(Self {
            name,
            version,
            launcher: Some(launcher.into()),
            build: match name {
                OPEN_MPI => open_mpi(&real),
                "MPICH" => output_of(&real.with_file_name("mpichversion"), &["-d", "-c"])
                    .and_then(|text| mpich(&text)),
                _ => Some(Build::Vendors),
            },
        })
    }

    /// Why, as it was built, it keeps the on-node traffic of `job` from UCX.
    pub fn left_out(&self, job: &Job) -> Option<LeftOut> {
        let name = self.name;
        let is_on = |value: String| ["1", "yes", "true", "on"].contains(&&*value.to_lowercase());
        Some(match self.build? {
            Build::WithUcx => return None,
            Build::WithoutUcx => {
                LeftOut::new(format!("this {name} was built without UCX"), ANOTHER_MPI)
            }
            Build::UcxBetweenNodes if job.variable("MPIR_CVAR_NOLOCAL").is_some_and(is_on) => {
                return None;
            }
            Build::UcxBetweenNodes => LeftOut::new(
                "this MPICH uses its own shared memory on a node",
                "Set MPIR_CVAR_NOLOCAL=1, which also hides the node's layout from MPICH.",
            ),
            Build::Vendors => LeftOut::new(
                format!("{name} has its own shared memory, and does not go through UCX on a node"),
                ANOTHER_MPI,
            ),
        })
    }
}

/// The name and version in what a launcher or a library says of itself.
pub fn identify(banner: &str) -> Option<(&'static str, Option<String>)> {
    let (name, mark) = [
        (OPEN_MPI, "Open MPI"),
        (OPEN_MPI, "(OpenRTE)"),
        ("Intel MPI", "Intel(R) MPI"),
        ("HPE MPT", "HPE MPT"),
        ("HPE MPT", "SGI MPT"),
        ("Cray MPICH", "CRAY MPICH"),
        ("MPICH", "HYDRA"),
        ("MPICH", "MPICH Version"),
    ]
    .into_iter()
    .find(|(_, mark)| banner.contains(mark))?;
    let words = banner.split_once(mark)?.1.split_whitespace();
    let version = words
        .map(|word| word.trim_start_matches('v').trim_end_matches(','))
        .find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    Some((name, version.map(String::from)))
}

/// `description` has MPICH's device and configure options.
pub fn mpich(description: &str) -> Option<Build> {
    let (_, device) = description.lines().find_map(|l| l.split_once("Device:"))?;
    // With UCX as its only network, MPICH builds no shared memory unless asked to.
    let has_own = match description.split_once("--with-ch4-shmmods=") {
        Some((_, modules)) => !modules.starts_with("no"),
        None => device.trim() != "ch4:ucx",
    };
    Some(match (device.contains("ucx"), has_own) {
        (false, _) => Build::WithoutUcx,
        (true, true) => Build::UcxBetweenNodes,
        (true, false) => Build::WithUcx,
    })
}

/// `tool` is one of its programs.
fn open_mpi(tool: &Path) -> Option<Build> {
    let prefix = programs::prefix_of(tool)?;
    let debians = format!("lib/{}-linux-gnu/openmpi/lib/openmpi3", env::consts::ARCH);
    // ompi_info loads every component, which would delay each job by some tenths of a second.
    let has_file = ["lib/openmpi", &debians]
        .iter()
        .any(|folder| prefix.join(folder).join("mca_pml_ucx.so").exists());
    let is_listed = || {
        let components = output_of(&tool.with_file_name("ompi_info"), &["--parsable"])?;
        Some(components.contains("mca:pml:ucx:"))
    };
    Some(match has_file || is_listed()? {
        true => Build::WithUcx,
        false => Build::WithoutUcx,
    })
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
        name,
        version: env::var(version).ok(),
        launcher: None,
        build: Some(Build::Vendors),
    })
}

fn output_of(program: &Path, options: &[&str]) -> Option<String> {
    let mut command = Command::new(program);
    let output = command.args(options).stdin(Stdio::null()).output().ok()?;
    Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}
