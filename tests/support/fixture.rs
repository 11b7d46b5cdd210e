//! Compiles the C programs and libraries under `tests/fixtures`.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Ucx;

/// The folder that holds the fixtures.
pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// A C program or library. It is built once for each state of its sources, so a test that
/// builds it on the host finds it ready in the VM.
pub struct Fixture {
    name: String,
    compiler: PathBuf,
    sources: Vec<PathBuf>,
    flags: Vec<OsString>,
}

impl Fixture {
    /// `name` is that of the file to make. `sources` are under [`fixtures`], unless absolute.
    pub fn new(name: &str, sources: &[&str]) -> Self {
        Self {
            name: name.into(),
            compiler: "cc".into(),
            sources: sources
                .iter()
                .map(|source| fixtures().join(source))
                .collect(),
            flags: Vec::new(),
        }
    }

    pub fn compiler(mut self, compiler: PathBuf) -> Self {
        self.compiler = compiler;
        self
    }

    pub fn flags<S: AsRef<OsStr>>(mut self, flags: impl IntoIterator<Item = S>) -> Self {
        self.flags
            .extend(flags.into_iter().map(|flag| flag.as_ref().into()));
        self
    }

    pub fn shared(self) -> Self {
        self.flags(["-shared", "-fPIC"])
    }

    /// Compiles and links against `ucx`. The program also runs on a later one: see `Job::ucx`.
    pub fn ucx(self, ucx: Ucx) -> Self {
        let prefix = ucx.prefix().display().to_string();
        self.flags([
            format!("-isystem{prefix}/include"),
            format!("-L{prefix}/lib"),
            format!("-Wl,--enable-new-dtags,-rpath,{prefix}/lib"),
        ])
        .flags(["-lucp", "-luct", "-lucs"])
    }

    /// Returns the path of the built file.
    pub fn build(self) -> PathBuf {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:016x}", self.digest()));
        let built = folder.join(&self.name);
        if built.exists() {
            return built;
        }
        fs::create_dir_all(&folder).unwrap();
        // Another test may be building the same file.
        let scratch = tempfile::tempdir_in(&folder).unwrap();
        let fresh = scratch.path().join(&self.name);
        let output = Command::new(&self.compiler)
            .envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")])
            .args([
                "-D_GNU_SOURCE",
                "-O2",
                "-g",
                "-Wall",
                "-Werror",
                "-pthread",
                "-o",
            ])
            .arg(&fresh)
            .args(&self.sources)
            .args(&self.flags)
            .output()
            .unwrap_or_else(|error| panic!("{}: {error}: run ci/setup", self.compiler.display()));
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "cannot build {}:\n{messages}",
            self.name
        );
        fs::rename(fresh, &built).unwrap();
        built
    }

    fn digest(&self) -> u64 {
        let mut headers: Vec<PathBuf> = fs::read_dir(fixtures())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension() == Some("h".as_ref()))
            .collect();
        headers.sort();
        let mut hasher = DefaultHasher::new();
        (&self.name, &self.compiler, &self.flags).hash(&mut hasher);
        for path in self.sources.iter().chain(&headers) {
            let text = fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            text.hash(&mut hasher);
        }
        hasher.finish()
    }
}
