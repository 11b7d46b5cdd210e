//! The MPI and UCX that a user's program loads. The program itself is never run.

use std::ffi::{CStr, OsStr, OsString, c_int};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::probe::{Probe, say};
use crate::launch::{Job, real_program};
use crate::mpi::{self, Build, Mpi, OPEN_MPI};
use crate::programs;

const LIBMPI: [&str; 4] = ["libmpi", "libmpich", "libmpi_cray", "libmpi_abi"];
/// mpi4py chooses its MPI when it is imported.
const LIST_PYTHONS_LIBRARIES: &str = "\
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(open('/proc/self/maps', errors='replace').read())";

/// What a program loads.
pub struct Program {
    pub mpi: Option<Mpi>,
    pub libucp: Option<PathBuf>,
}

impl Program {
    /// The first program in `command` that uses MPI or UCX.
    pub fn examine(command: &[OsString]) -> Result<Self> {
        let job = Job::of(command);
        let library_path = job.variable("LD_LIBRARY_PATH");
        let library_path = library_path.as_deref().map(|it| ("LD_LIBRARY_PATH", it));
        let (libmpi, libucp) = (command.iter())
            .flat_map(|word| std::iter::once(word.clone()).chain(interpreter(word)))
            .filter_map(|word| listing(&word, library_path))
            .map(|listing| (find(&listing, &LIBMPI), find(&listing, &["libucp"])))
            .find(|(libmpi, libucp)| libmpi.is_some() || libucp.is_some())
            .with_context(|| {
                format!(
                    "`{}` names no program that links MPI or UCX, and no Python that has mpi4py",
                    command.join(OsStr::new(" ")).display()
                )
            })?;
        let Some(libmpi) = libmpi else {
            return Ok(Self { mpi: None, libucp });
        };

        let mut trial = Probe::command(&[])?;
        // Open MPI does not load a component that is excluded.
        trial.envs(library_path).env("OMPI_MCA_pml", "^xpshm");
        let (description, loaded): (String, Option<PathBuf>) =
            Probe::start(trial.arg("mpi").arg(&libmpi))?.answer()?;
        let libucp = libucp.or(loaded);
        let (name, version) = mpi::identify(&description)
            .with_context(|| format!("{} is of an unknown MPI", libmpi.display()))?;
        let build = match name {
            OPEN_MPI if libucp.is_some() => Some(Build::WithUcx),
            OPEN_MPI => Some(Build::WithoutUcx),
            "MPICH" => mpi::mpich(&description),
            _ => Some(Build::Vendors),
        };
        let launcher = launcher_of(&libmpi, name);
        let mpi = Some(Mpi {
            name,
            version,
            launcher,
            build,
        });
        Ok(Self { mpi, libucp })
    }
}

/// The words of a script's `#!` line.
fn interpreter(word: &OsStr) -> Vec<OsString> {
    let mut start = Vec::new();
    if let Some(Ok(file)) = program_file(word).map(File::open) {
        let _ = file.take(256).read_to_end(&mut start);
    }
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!").and_then(|it| it.lines().next());
    let words = line.unwrap_or_default().split_whitespace();
    words.map(OsString::from).collect()
}

fn program_file(word: &OsStr) -> Option<PathBuf> {
    real_program(Path::new(word)).filter(|file| file.is_file())
}

/// Lines that end in the path of a library of the program `word`, or in that and an address.
fn listing(word: &OsStr, library_path: Option<(&str, &str)>) -> Option<String> {
    let file = program_file(word)?;
    let name = file.file_name()?.to_str()?;
    let version = ["python", "pypy"]
        .iter()
        .find_map(|it| name.strip_prefix(it));
    let is_python = version.is_some_and(|it| it.chars().all(|c| "0123456789.t".contains(c)));
    // A virtual environment's Python knows its packages by the path that it was started with.
    let mut command = Command::new(if is_python { word } else { "ldd".as_ref() });
    match is_python {
        true => command.args(["-c", LIST_PYTHONS_LIBRARIES]),
        false => command.arg(file),
    };
    let output = command.envs(library_path).stdin(Stdio::null()).output();
    Some(String::from_utf8_lossy(&output.ok()?.stdout).into_owned())
}

/// The library that has one of `names`, followed by a dot or, as in a wheel, a dash.
pub fn find(listing: &str, names: &[&str]) -> Option<PathBuf> {
    listing.lines().find_map(|line| {
        let path = Path::new(line[line.find('/')?..].split(" (0x").next()?);
        let name = path.file_name()?.to_str()?.split(['.', '-']).next()?;
        names.contains(&name).then(|| path.into())
    })
}

/// The one beside the library, or else the system's for that MPI.
fn launcher_of(libmpi: &Path, name: &str) -> Option<PathBuf> {
    let beside = libmpi.parent()?.with_file_name("bin").join("mpiexec");
    let debians = format!("mpirun.{}", name.to_lowercase().replace(' ', ""));
    (Some(beside).filter(|launcher| launcher.exists())).or_else(|| programs::on_path(debians))
}

/// In the trial: gives the library's description of itself, and the libucp that it loads.
#[allow(unsafe_code)]
pub fn try_mpi(library: &Path) -> Result<()> {
    // The largest `MPI_MAX_LIBRARY_VERSION_STRING` is MPICH's 8192.
    let mut text = vec![0u8; 1 << 16];
    let mut number: c_int = 0;
    // SAFETY: this process is there to run the library's code, and never unloads it. The standard
    // gives both signatures, and allows both calls before `MPI_Init`.
    let status = unsafe {
        let mpi = Box::leak(Box::new(Library::open(
            Some(library),
            RTLD_LAZY | RTLD_GLOBAL,
        )?));
        type Describe = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
        type StartTools = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
        // This makes Open MPI load its components, with no launcher and no network.
        if let Ok(start_tools) = mpi.get::<StartTools>(b"MPI_T_init_thread") {
            start_tools(0, &mut number);
        }
        mpi.get::<Describe>(b"MPI_Get_library_version")?(text.as_mut_ptr(), &mut number)
    };
    ensure!(
        status == 0,
        "{} does not describe itself",
        library.display()
    );
    let description = CStr::from_bytes_until_nul(&text)?.to_string_lossy();
    let maps = fs::read_to_string("/proc/self/maps")?;
    say(&(description, find(&maps, &["libucp"])))
}
