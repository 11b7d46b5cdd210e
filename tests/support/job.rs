//! Runs a command with a deadline, and collects its output and the plugin's reports.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};

use super::{Bytes, Report, Ucx, heap, plugin, setting, vm};

/// A command to run. It inherits no UCX or MPI setting, and gets network and PID namespaces of
/// its own: whatever listens has only loopback, and no process outlives the job.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    words: Vec<String>,
    env: BTreeMap<String, String>,
    deadline: Duration,
    isolated: bool,
}

fn text(word: impl AsRef<OsStr>) -> String {
    word.as_ref().to_str().expect("UTF-8").into()
}

impl Job {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            words: vec![text(program)],
            // So that each message takes the same path on every processor.
            env: BTreeMap::from([("UCX_XPSHM_SWITCH_POINTS".into(), "zen".into())]),
            deadline: Duration::from_secs(setting("XPSHM_TEST_DEADLINE", 120)),
            // The VM has no network, and ends with the test.
            isolated: !vm::inside(),
        }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args<S: AsRef<OsStr>>(mut self, args: impl IntoIterator<Item = S>) -> Self {
        self.words.extend(args.into_iter().map(text));
        self
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.envs([(name, value)])
    }

    pub fn envs<'a, S: AsRef<OsStr>>(
        mut self,
        vars: impl IntoIterator<Item = (&'a str, S)>,
    ) -> Self {
        self.env.extend(
            vars.into_iter()
                .map(|(name, value)| (name.into(), text(value))),
        );
        self
    }

    /// Takes back an earlier [`Job::env`].
    pub fn unset(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    /// Preloads the plugin.
    pub fn plugin(self) -> Self {
        self.env("LD_PRELOAD", plugin())
    }

    /// Preloads the plugin and the shared heap, and turns that on.
    pub fn heap(self) -> Self {
        let preload = format!("{}:{}", heap().display(), plugin().display());
        self.envs([("LD_PRELOAD", &*preload), ("UCX_XPSHM_HEAP", "y")])
    }

    /// Runs on `ucx`, in place of the one that the program was linked with.
    pub fn ucx(self, ucx: Ucx) -> Self {
        self.env("LD_LIBRARY_PATH", ucx.lib()).quick_start(ucx)
    }

    /// UCX 1.22 spins for 0.4 s as it patches libc. This gives it the pace of earlier releases,
    /// which would warn of the setting.
    pub fn quick_start(self, ucx: Ucx) -> Self {
        const GRACE: &str = "UCX_MEM_BISTRO_GRACE_DURATION";
        match ucx >= Ucx(22) {
            true => self.env(GRACE, "5ms"),
            false => self.unset(GRACE),
        }
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Stays in the test's namespaces. Only for a command that listens on nothing.
    pub fn unisolated(mut self) -> Self {
        self.isolated = false;
        self
    }

    /// Runs the job, which must succeed.
    #[track_caller]
    pub fn run(self) -> Outcome {
        let outcome = self.try_run();
        assert_eq!(outcome.code, 0, "{outcome}");
        outcome
    }

    /// Runs the job, which may fail but must end.
    #[track_caller]
    pub fn try_run(self) -> Outcome {
        let folder = tempfile::tempdir().unwrap();
        // A rank may become another user.
        fs::set_permissions(folder.path(), Permissions::from_mode(0o1777)).unwrap();
        let (stdout, stderr) = (folder.path().join("stdout"), folder.path().join("stderr"));
        let mut child = self
            .command()
            .env("UCX_XPSHM_REPORT", folder.path())
            // Launchers name their files by pid, and jobs that run side by side have the same pids.
            .env("TMPDIR", folder.path())
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .process_group(0)
            .spawn()
            .unwrap();

        let start = Instant::now();
        while child.try_wait().unwrap().is_none() && start.elapsed() < self.deadline {
            thread::sleep(Duration::from_millis(5));
        }
        let hung = child.try_wait().unwrap().is_none();
        if hung {
            killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL).unwrap();
        }
        let status = child.wait().unwrap();
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
        let outcome = Outcome {
            command: self.to_string(),
            code: status
                .code()
                .unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: read(stdout),
            stderr: read(stderr),
            reports: Report::read_all(folder.path()),
        };
        assert!(!hung, "no end after {:?}: {outcome}", self.deadline);
        outcome
    }

    fn command(&self) -> Command {
        let mut command = Command::new("env");
        if self.isolated {
            command.arg("unshare");
            if !geteuid().is_root() {
                command.arg("--map-root-user");
            }
            // The shell stays as PID 1, which takes signals differently from other processes.
            let init = r#"PATH=$PATH:/usr/sbin ip link set lo up &&
                mount -t tmpfs none /dev/shm && "$@"; exit $?"#;
            command.args(["--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
            command.args(["sh", "-c", init, "sh", "env"]);
        }
        command.args(
            self.env
                .iter()
                .map(|(name, value)| format!("{name}={value}")),
        );
        command.args(&self.words);
        let inherited = ["UCX_", "OMPI_", "PRTE_", "MPIR_", "LD_"];
        for (name, _) in env::vars_os() {
            if inherited
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
            {
                command.env_remove(name);
            }
        }
        command
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in &self.env {
            write!(f, "{name}={value} ")?;
        }
        f.write_str(&self.words.join(" "))
    }
}

/// How a job ended. Displayed, it has all that a failed assertion should show.
pub struct Outcome {
    command: String,
    /// The exit status, or 128 and the signal's number.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub reports: Vec<Report>,
}

impl Outcome {
    /// The sum over all processes.
    pub fn bytes(&self) -> Bytes {
        self.reports.iter().map(|report| report.bytes).sum()
    }

    pub fn helped_bytes(&self) -> u64 {
        self.reports.iter().map(|report| report.helped_bytes).sum()
    }

    pub fn staged_bytes(&self) -> u64 {
        self.reports.iter().map(|report| report.staged_bytes).sum()
    }

    /// Both streams: UCX logs to standard output.
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    /// The sum of N over the lines `name=N` that the job printed. There must be one.
    #[track_caller]
    pub fn figure(&self, name: &str) -> u64 {
        self.stdout
            .lines()
            .filter_map(|line| {
                line.strip_prefix(name)?
                    .strip_prefix('=')?
                    .parse::<u64>()
                    .ok()
            })
            .reduce(|sum, value| sum + value)
            .unwrap_or_else(|| panic!("no figure {name}: {self}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\n$ {}\n{}exit status {}",
            self.command,
            self.output(),
            self.code
        )?;
        self.reports
            .iter()
            .try_for_each(|report| writeln!(f, "{report:?}"))
    }
}
