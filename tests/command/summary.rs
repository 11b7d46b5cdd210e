//! `xpshm run --summary`.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::launchers::{checked_program, on_two_nodes};
use crate::support::{Fixture, Job, Mpi, Outcome, each};
use crate::{User, XPSHM, source};

const SUMMARY: [&str; 4] = [XPSHM, "run", "--summary", "--"];
const NO_FOLDER: [&str; 3] = ["env", "-u", "UCX_XPSHM_REPORT"];

#[track_caller]
fn assert_one_summary(outcome: &Outcome, processes: usize) {
    assert_eq!(
        outcome.stderr.matches("xpshm carried").count(),
        1,
        "{outcome}"
    );
    assert!(
        outcome
            .stderr
            .contains(&format!("MiB in {processes} processes")),
        "{outcome}"
    );
    assert!(!outcome.stdout.contains("xpshm"), "{outcome}");
}

#[test]
fn sums_up_once_on_either_side_of_the_launcher_and_leaves_no_file() {
    each([Mpi::OpenMpi, Mpi::Mpich, Mpi::CondaOpenMpi], |&mpi| {
        let before = mpi.permit(Job::new("env")).args(NO_FOLDER).args(SUMMARY);
        let before = before.arg(mpi.mpirun()).args(["-n", "2"]);
        for job in [before, mpi.launch(2).args(NO_FOLDER).args(SUMMARY)] {
            let user = User::new();
            let job = job.env("XDG_CACHE_HOME", user.path(""));
            assert_one_summary(&job.arg(checked_program(mpi)).run(), 2);
            assert_eq!(fs::read_dir(user.path("xpshm/reports")).unwrap().count(), 0);
        }
    });
}

#[test]
fn sees_the_ranks_of_another_node() {
    let (user, mpi) = (User::new(), Mpi::OpenMpi);
    let ring = mpi.build(Fixture::new("ring", &[]).flags([source("examples/c/ring.c")]));
    let cache = format!("XDG_CACHE_HOME={}", user.path("").display());
    let job = on_two_nodes(mpi, "node-a:2,node-b:2", 4).args(NO_FOLDER);
    let job = job.arg(cache).args(SUMMARY).arg(ring);
    assert_one_summary(&job.run(), 4);
}

#[test]
fn keeps_the_users_folder_and_counts_only_this_job() {
    let mpi = Mpi::Mpich;
    let twice = Job::new("sh").args(["-c", r#""$@" 2>/dev/null && "$@""#, "sh"]);
    let job = twice.args(SUMMARY).arg(mpi.mpirun()).args(["-n", "2"]);
    let outcome = job.arg(checked_program(mpi)).run();
    assert_one_summary(&outcome, 2);
    assert_eq!(outcome.reports.len(), 4);
}

#[test]
fn says_why_nothing_was_carried() {
    let mpi = Mpi::OpenMpi;
    let job = mpi
        .permit(Job::new(XPSHM))
        .args(["run", "--quiet", "--summary", "--"]);
    let job = job
        .arg(mpi.mpirun())
        .args(["--mca", "pml", "ob1", "-n", "2"]);
    let outcome = job.arg(checked_program(mpi)).run();
    let why = outcome.stderr.split_once("xpshm carried nothing, because");
    assert!(why.is_some_and(|(_, why)| why.contains("ob1")), "{outcome}");
}

#[test]
fn ends_as_the_job_did() {
    let status = |script| {
        let user = User::new();
        let mut command = user.command("env");
        let output = command
            .args(SUMMARY)
            .args(["sh", "-c", script])
            .output()
            .unwrap();
        assert!(output.stderr.starts_with(b"xpshm carried nothing"));
        (output.status.code(), output.status.signal())
    };
    assert_eq!(status("exit 42"), (Some(42), None));
    assert_eq!(status("kill -TERM $$"), (None, Some(15)));
    assert_eq!(status("kill -KILL $$"), (None, Some(9)));
    assert_eq!(status("ulimit -c 0; kill -SEGV $$"), (None, Some(11)));
}

/// A job in a group of its own, which prints the number of each signal that it gets.
struct Listener {
    child: Child,
    pid: Pid,
    lines: Lines<BufReader<ChildStdout>>,
    _user: User,
}

impl Listener {
    fn start() -> Self {
        let script = "from signal import *\n\
            heard = {SIGINT, SIGUSR1}\n\
            pthread_sigmask(SIG_BLOCK, heard); alarm(60); print('ready')\n\
            while True: print(int(sigwait(heard)))";
        let user = User::new();
        let mut command = user.command("env");
        command
            .arg("--default-signal")
            .args(SUMMARY)
            .args(["python3", "-uc", script]);
        command
            .process_group(0)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let mut listener = Self {
            pid: Pid::from_raw(child.id() as i32),
            lines: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
            _user: user,
        };
        assert_eq!(listener.next(), "ready");
        listener
    }

    fn next(&mut self) -> String {
        self.lines.next().unwrap().unwrap()
    }

    /// The job must die with us, having heard nothing more.
    fn end(mut self, signal: Signal) {
        kill(self.pid, signal).unwrap();
        assert_eq!(self.child.wait().unwrap().signal(), Some(signal as i32));
        assert!(self.lines.next().is_none());
    }
}

#[test]
fn the_job_gets_each_signal_once() {
    let mut job = Listener::start();
    for send in [killpg::<Signal>, kill::<Signal>, killpg::<Signal>] {
        send(job.pid, Signal::SIGINT).unwrap();
        assert_eq!(job.next(), "2");
        kill(job.pid, Signal::SIGUSR1).unwrap();
        assert_eq!(job.next(), "10");
    }
    job.end(Signal::SIGTERM);
    Listener::start().end(Signal::SIGKILL);
}

#[test]
fn stops_and_continues_with_the_job() {
    let mut job = Listener::start();
    for send in [killpg::<Signal>, kill::<Signal>] {
        send(job.pid, Signal::SIGTSTP).unwrap();
        let stopped = WaitStatus::Stopped(job.pid, Signal::SIGTSTP);
        assert_eq!(waitpid(job.pid, Some(WaitPidFlag::WUNTRACED)), Ok(stopped));
        send(job.pid, Signal::SIGCONT).unwrap();
        kill(job.pid, Signal::SIGUSR1).unwrap();
        assert_eq!(job.next(), "10");
    }
    job.end(Signal::SIGTERM);
}
