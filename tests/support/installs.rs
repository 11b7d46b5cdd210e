//! Where the plugin, and the UCX and MPI installs of `ci/setup`, are.

use std::env;
use std::path::PathBuf;

use super::{Fixture, Job};

/// The plugin that Cargo built for these tests.
pub fn plugin() -> PathBuf {
    let path = env::current_exe()
        .unwrap()
        .with_file_name("libuct_xpshm.so");
    assert!(path.exists(), "{} was not built", path.display());
    path
}

/// The shared heap's allocator, likewise.
pub fn heap() -> PathBuf {
    plugin().with_file_name("libxpshm_heap.so")
}

/// One of the conda-forge prefixes that `ci/setup` installs, such as `ucx-1.22` or `xpmem`.
pub fn prefix(name: &str) -> PathBuf {
    let var = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let cache = var("XPSHM_CACHE").unwrap_or_else(|| {
        var("XDG_CACHE_HOME")
            .unwrap_or_else(|| var("HOME").expect("HOME is set").join(".cache"))
            .join("xpshm")
    });
    let path = cache.join(name);
    assert!(path.is_dir(), "{} is missing: run ci/setup", path.display());
    path
}

/// conda-forge's build of UCX 1.x, by minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ucx(pub u32);

impl Ucx {
    pub const OLDEST: Self = Self(13);
    pub const NEWEST: Self = Self(22);

    /// Every minor release that conda-forge has. It never built 1.21.
    pub fn all() -> impl Iterator<Item = Self> {
        (Self::OLDEST.0..=Self::NEWEST.0)
            .filter(|&minor| minor != 21)
            .map(Self)
    }

    /// The release as the report spells it: `1.22`.
    pub fn release(self) -> String {
        format!("1.{}", self.0)
    }

    pub fn prefix(self) -> PathBuf {
        prefix(&format!("ucx-{}", self.release()))
    }

    pub fn lib(self) -> PathBuf {
        self.prefix().join("lib")
    }
}

/// An MPI that can run over UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)] // Their own names end so.
pub enum Mpi {
    /// Debian's Open MPI. It runs on any [`Ucx`] through `Job::ucx`, else on Debian's.
    OpenMpi,
    /// Debian's MPICH, likewise.
    Mpich,
    /// conda-forge's Open MPI 5, with its own UCX.
    CondaOpenMpi,
    /// conda-forge's MPICH 5, with its own UCX.
    CondaMpich,
}

impl Mpi {
    pub const ALL: [Self; 4] = [
        Self::OpenMpi,
        Self::Mpich,
        Self::CondaOpenMpi,
        Self::CondaMpich,
    ];

    fn tool(self, name: &str) -> PathBuf {
        match self {
            Self::OpenMpi => format!("{name}.openmpi").into(),
            Self::Mpich => format!("{name}.mpich").into(),
            Self::CondaOpenMpi => prefix("openmpi").join("bin").join(name),
            Self::CondaMpich => prefix("mpich").join("bin").join(name),
        }
    }

    pub fn mpirun(self) -> PathBuf {
        self.tool("mpirun")
    }

    /// Builds `fixture` with this MPI's compiler wrapper.
    pub fn build(self, fixture: Fixture) -> PathBuf {
        // This wrapper leaves the program no way to find its library.
        let rpath = (self == Self::CondaMpich)
            .then(|| format!("-Wl,-rpath,{}/lib", prefix("mpich").display()));
        fixture.compiler(self.tool("mpicc")).flags(rpath).build()
    }

    /// `mpirun -n RANKS`, to which the caller adds the program. The MPI picks its own transport.
    pub fn launch(self, ranks: usize) -> Job {
        self.permit(Job::new(self.mpirun()))
            .args(["-n", &ranks.to_string()])
    }

    /// Lets this MPI run in `job` as root, with more ranks than cores, on a busy machine.
    pub fn permit(self, job: Job) -> Job {
        match self {
            Self::OpenMpi | Self::CondaOpenMpi => job.envs([
                ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
                ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
                ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
                ("OMPI_MCA_hwloc_base_binding_policy", "none"),
                ("OMPI_MCA_mpi_yield_when_idle", "1"),
                ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
                ("PRTE_MCA_hwloc_default_binding_policy", "none"),
            ]),
            Self::Mpich | Self::CondaMpich => job,
        }
    }

    /// As [`Mpi::launch`], with on-node traffic sent through UCX.
    pub fn launch_over_ucx(self, ranks: usize) -> Job {
        let job = self.launch(ranks);
        match self {
            Self::OpenMpi | Self::CondaOpenMpi => job.envs([
                ("OMPI_MCA_pml", "ucx"),
                ("OMPI_MCA_osc", "ucx"),
                ("OMPI_MCA_pml_ucx_tls", "any"),
                ("OMPI_MCA_pml_ucx_devices", "any"),
            ]),
            Self::Mpich => job,
            Self::CondaMpich => job.env("MPIR_CVAR_NOLOCAL", "1"),
        }
    }
}
