//! Finds the MPI and the UCX that are to be measured.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use uct_xpshm::diagnose;

use crate::programs::{self, on_path, prefix_of};
use crate::ranks::job::private_directory;
use crate::ranks::{Unavailable, ucp};

const SOURCE: &str = include_str!("mpi_rank.c");

pub struct Tools {
    mpirun: Option<PathBuf>,
    ucx_prefix: Option<PathBuf>,
    /// The libucp to put in place of the MPI's own.
    pub ucx_for_mpi: Option<PathBuf>,
    pub libucp: PathBuf,
    huge_pages: bool,
    mpi: OnceCell<Result<Mpi, String>>,
}

pub struct Mpi {
    mpirun: PathBuf,
    pub flavour: Flavour,
    pub version: String,
    build: TempDir,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    OpenMpi,
    /// MPICH, and others that use its launcher.
    Hydra,
}

/// How a job's ranks get their cores.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// A core each.
    Bound,
    /// More ranks than cores, which yield when they wait.
    Shared,
    /// The two that take turns bind themselves, and the others sleep.
    Crowd,
}

impl Tools {
    pub fn new(mpi: Option<&Path>, ucx: Option<&Path>, huge_pages: bool) -> Result<Self> {
        ensure!(
            !huge_pages || diagnose::allows_huge_pages(),
            "--huge-pages: this node has transparent huge pages turned off"
        );
        let mpirun = match mpi {
            Some(named) => Some(named_mpirun(named)?),
            None => programs::mpirun(),
        };
        let mpi_prefix = mpirun.as_deref().and_then(prefix_of);
        let bundled = mpi_prefix.filter(|prefix| ucp::library_in(prefix).is_some());
        let ucx_prefix = ucx.or(bundled).map(Path::to_owned);
        let libucp = ucp::library(ucx_prefix.as_deref())?;
        Ok(Self {
            mpirun,
            ucx_prefix,
            ucx_for_mpi: ucx.map(|_| libucp.clone()),
            libucp,
            huge_pages,
            mpi: OnceCell::new(),
        })
    }

    /// Compiles the MPI program when it is first needed.
    pub fn mpi(&self) -> Result<&Mpi> {
        let build = || {
            let mpirun = self.mpirun.as_deref();
            let mpirun = mpirun.context("no mpirun on PATH; load an MPI, or name one with --mpi");
            mpirun
                .and_then(|it| Mpi::new(it, self.huge_pages))
                .map_err(|why| format!("{why:#}"))
        };
        let mpi = self.mpi.get_or_init(build).as_ref();
        mpi.map_err(|why| Unavailable(why.clone()).into())
    }

    pub fn mpi_version(&self) -> Option<String> {
        Some(self.mpi.get()?.as_ref().ok()?.version.clone())
    }

    pub fn perftest(&self) -> Result<PathBuf> {
        let found = match &self.ucx_prefix {
            Some(prefix) => Some(prefix.join("bin/ucx_perftest")).filter(|path| path.is_file()),
            None => on_path("ucx_perftest"),
        };
        let why = "no ucx_perftest; install UCX's tools, or name a UCX that has them with --ucx";
        found.ok_or_else(|| Unavailable(why.into()).into())
    }
}

fn named_mpirun(named: &Path) -> Result<PathBuf> {
    let candidates = [
        named.join("bin/mpirun"),
        named.join("bin/mpiexec"),
        named.into(),
    ];
    let found = candidates.into_iter().find(|path| path.is_file());
    let found = found.or_else(|| on_path(named));
    let what = || format!("--mpi {}: neither a prefix nor an mpirun", named.display());
    Ok(std::path::absolute(found.with_context(what)?)?)
}

impl Mpi {
    fn new(mpirun: &Path, huge_pages: bool) -> Result<Self> {
        let output = Command::new(mpirun).arg("--version").output();
        let output = output.with_context(|| format!("cannot run {}", mpirun.display()))?;
        let identity = identify(&String::from_utf8_lossy(&output.stdout));
        let (flavour, version) = identity
            .with_context(|| format!("{} is neither Open MPI's nor MPICH's", mpirun.display()))?;
        let mpi = Self {
            mpirun: mpirun.into(),
            flavour,
            version,
            build: private_directory()?,
        };
        mpi.compile(huge_pages)?;
        Ok(mpi)
    }

    pub fn program(&self) -> PathBuf {
        self.build.path().join("mpi_rank")
    }

    /// `mpirun.mpich` goes with `mpicc.mpich`.
    fn compiler(&self) -> Result<PathBuf> {
        let mut mpicc = self.mpirun.with_file_name("mpicc");
        if let Some(suffix) = self.mpirun.extension() {
            mpicc.set_extension(suffix);
        }
        ensure!(
            mpicc.is_file(),
            "no {}; install the MPI's development package",
            mpicc.display()
        );
        Ok(mpicc)
    }

    fn compile(&self, huge_pages: bool) -> Result<()> {
        let source = self.program().with_extension("c");
        fs::write(&source, SOURCE)?;
        let mut command = Command::new(self.compiler()?);
        command.args(["-O3", "-o"]).args([self.program(), source]);
        command.args(huge_pages.then_some("-DHUGE_PAGES=1"));
        // Not every MPI's wrapper records where its library is.
        if let Some(lib) = prefix_of(&self.mpirun).map(|prefix| prefix.join("lib"))
            && lib.join("libmpi.so").exists()
        {
            command.arg(format!("-Wl,-rpath,{}", lib.display()));
        }
        let first = command.output().context("cannot run mpicc")?;
        // A packaged wrapper may name a compiler that was not installed with it.
        let with_cc = command.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        if !first.status.success() && !with_cc.output()?.status.success() {
            let complaint = String::from_utf8_lossy(&first.stderr);
            bail!("mpicc cannot compile the MPI program: {}", complaint.trim());
        }
        Ok(())
    }

    /// Starts `ranks` ranks on this node, whatever allocation we are in.
    pub fn launcher(&self, ranks: usize, placement: Placement) -> Vec<OsString> {
        let binding = if placement == Placement::Bound {
            "core"
        } else {
            "none"
        };
        let options = match self.flavour {
            Flavour::OpenMpi => format!(
                "--allow-run-as-root --oversubscribe --host localhost:{ranks} --bind-to {binding} \
                 --mca mpi_yield_when_idle {}",
                u8::from(placement == Placement::Shared)
            ),
            Flavour::Hydra => format!("-launcher fork -hosts 127.0.0.1 -bind-to {binding}"),
        };
        let options = format!("{options} -n {ranks}");
        let options = options.split_whitespace().map(OsString::from);
        [self.mpirun.clone().into()]
            .into_iter()
            .chain(options)
            .collect()
    }
}

/// From the output of `mpirun --version`.
fn identify(banner: &str) -> Option<(Flavour, String)> {
    let version_after = |mark| banner.split_once(mark)?.1.split_whitespace().next();
    if let Some(version) = version_after("(Open MPI)").or_else(|| version_after("(OpenRTE)")) {
        return Some((Flavour::OpenMpi, format!("Open MPI {version}")));
    }
    let version = version_after("Version:").filter(|_| banner.contains("HYDRA"))?;
    Some((Flavour::Hydra, format!("MPICH {version}")))
}
