//! What the tests of `xpmem-shim` and of the drop-in share.
#![allow(dead_code, reason = "each test program uses a part")]

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

mod real;
pub use real::real_prefix;

pub fn workspace() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders
        .find(|folder| folder.join("ci/vm").exists())
        .expect("the tests run in a checkout")
}

pub fn fixture(name: &str) -> PathBuf {
    workspace().join("xpmem-shim/tests/fixtures").join(name)
}

/// conda-forge's build of the open library.
pub fn real_library() -> PathBuf {
    real_prefix().join("lib/libxpmem.so.0")
}

/// Compiles `source` as `name`, once for each text and set of flags: the VM finds it ready.
pub fn compile(source: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let mut key = DefaultHasher::new();
    (fs::read(source).unwrap(), flags).hash(&mut key);
    let built =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("xpmem-{:x}/{name}", key.finish()));
    if !built.exists() {
        let folder = built.parent().unwrap();
        fs::create_dir_all(folder).unwrap();
        // Another test may be making the same file.
        let unfinished = tempfile::NamedTempFile::new_in(folder)
            .unwrap()
            .into_temp_path();
        stdout_of(
            Command::new("cc")
                .args(["-Wall", "-Werror", "-O1", "-o"])
                .args([&unfinished, source])
                .args(flags),
        );
        unfinished.persist(&built).unwrap();
    }
    built
}

/// A stand-in for HPE's library, as `PREFIX/lib/libxpmem.so.0`. Its source lists the switches.
pub fn stand_in(switches: &[&str]) -> PathBuf {
    let flags = [&["-shared", "-fPIC", "-Wl,-soname,libxpmem.so.0"], switches].concat();
    compile(&fixture("stand_in.c"), "lib/libxpmem.so.0", &flags)
}

/// Runs a command that must succeed.
pub fn stdout_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    stdout.into()
}

/// Starts the calling test again under `wrapper`, with more variables, and waits for it to pass.
fn rerun(wrapper: &[&OsStr], variables: &[(&str, &OsStr)]) {
    let mut command = Command::new(wrapper[0]);
    command
        .args(&wrapper[1..])
        .arg(env::current_exe().unwrap())
        .envs(variables.iter().copied());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    let stdout = stdout_of(&mut command);
    assert!(
        stdout.contains("1 passed"),
        "{command:?} ran no test:\n{stdout}"
    );
}

/// Runs `body` in the VM. Compile fixtures before the call, so that the host does it.
pub fn in_vm(body: impl FnOnce()) {
    const MARK: &str = "XPMEM_TEST_IN_VM";
    if env::var_os(MARK).is_some() {
        return body();
    }
    rerun(
        &[workspace().join("ci/vm").as_ref(), "--".as_ref()],
        &[(MARK, "1".as_ref())],
    );
}

/// A part of a test that needs a process of its own, because libraries stay loaded.
///
/// That process runs the test from the top, and skips the other cases. A test's cases must
/// therefore have different names, and what lies between them must be harmless to repeat.
pub struct Case<'a> {
    name: String,
    wrapper: Vec<&'a OsStr>,
    variables: Vec<(&'a str, &'a OsStr)>,
}

const CASE: &str = "XPMEM_TEST_CASE";

/// Whether this process was started for one [`Case`].
pub fn in_case() -> bool {
    env::var_os(CASE).is_some()
}

impl<'a> Case<'a> {
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            wrapper: ["timeout", "120"].map(OsStr::new).into(),
            variables: Vec::new(),
        }
    }

    pub fn env(mut self, name: &'a str, value: &'a (impl AsRef<OsStr> + ?Sized)) -> Self {
        self.variables.push((name, value.as_ref()));
        self
    }

    /// Puts a command, such as `strace`, in front of the process.
    pub fn under(mut self, wrapper: &[&'a str]) -> Self {
        self.wrapper
            .extend(wrapper.iter().map(|word| OsStr::new(*word)));
        self
    }

    pub fn run(self, body: impl FnOnce()) {
        match env::var(CASE) {
            Ok(chosen) if chosen == self.name => body(),
            Ok(_) => {}
            Err(_) => rerun(
                &self.wrapper,
                &[&self.variables[..], &[(CASE, self.name.as_ref())]].concat(),
            ),
        }
    }
}
