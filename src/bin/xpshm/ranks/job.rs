//! A set of ranks that sleep until they are told what to do.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::Unavailable;
pub use super::link::Timing;
use super::settings::Settings;

const PATIENCE: Duration = Duration::from_secs(180);
const PATIENCE_WHEN_KILLING: Duration = Duration::from_secs(3);
const LOG_LINES_SHOWN: usize = 12;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Turns Ctrl-C into an error, so that jobs are ended and their directories removed.
pub fn catch_interrupts() -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn check_interrupts() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub struct Job {
    directory: TempDir,
    listener: UnixListener,
    children: Vec<Child>,
    ranks: Vec<BufReader<UnixStream>>,
}

impl Job {
    pub fn new() -> Result<Self> {
        let directory = private_directory()?;
        let listener = UnixListener::bind(directory.path().join("control"))
            .context("cannot make a socket in the temporary directory; try a shorter TMPDIR")?;
        fs::create_dir(directory.path().join("reports"))?;
        Ok(Self {
            directory,
            listener,
            children: Vec::new(),
            ranks: Vec::new(),
        })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn spawn(&mut self, mut command: Command) -> Result<()> {
        let path = self.directory().join("log");
        let log = File::options().create(true).append(true).open(path)?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?);
        let child = command.stderr(log).process_group(0).spawn();
        let program = command.get_program().display();
        let child = child.with_context(|| format!("cannot run {program}"))?;
        self.children.push(child);
        Ok(())
    }

    /// Starts `count` ranks of this executable.
    pub fn spawn_own(
        &mut self,
        settings: &Settings,
        role: &[std::ffi::OsString],
        count: usize,
    ) -> Result<()> {
        for rank in 0..count {
            let mut command = settings.command(&[], self.directory())?;
            command.args(role).arg(self.directory());
            command.arg(rank.to_string());
            self.spawn(command)?;
        }
        Ok(())
    }

    /// Waits until `count` ranks have started, unless they are known to have.
    pub fn gather(&mut self, count: usize) -> Result<()> {
        if self.ranks.len() >= count {
            return Ok(());
        }
        let start = Instant::now();
        while self.ranks.len() < count {
            if readable(&[&self.listener])?.is_empty() {
                self.check_health(start)?;
            } else {
                self.ranks.push(BufReader::new(self.listener.accept()?.0));
            }
        }
        let numbers = self.answers(count)?;
        let numbers = numbers.iter().map(|number| number.parse::<usize>().ok());
        let mut ranks: Vec<_> = numbers.zip(self.ranks.drain(..)).collect();
        ranks.sort_by_key(|(number, _)| *number);
        self.ranks = ranks.into_iter().map(|(_, socket)| socket).collect();
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn pids(&self) -> Result<Vec<i32>> {
        let sockets = self.ranks.iter().map(BufReader::get_ref);
        sockets
            .map(|socket| Ok(getsockopt(socket, PeerCredentials)?.pid()))
            .collect()
    }

    /// Gives each of the first `count` ranks its command, and waits for all their answers.
    pub fn ask(&mut self, count: usize, command: impl Fn(usize) -> String) -> Result<Vec<String>> {
        check_interrupts()?;
        for rank in 0..count {
            let line = command(rank) + "\n";
            // A rank that has gone is found out below, with its last words.
            let _ = self.ranks[rank].get_mut().write_all(line.as_bytes());
        }
        self.answers(count)
    }

    /// Tells the ranks to end.
    pub fn dismiss(&mut self) {
        self.ranks.clear();
    }

    /// Ends the ranks in good order, and returns the plugin's reports.
    pub fn finish(mut self) -> Result<Vec<String>> {
        self.dismiss();
        let start = Instant::now();
        while !self.all_ended() {
            check_interrupts()?;
            if start.elapsed() > PATIENCE {
                return Err(self.explain("the job does not end"));
            }
            sleep(Duration::from_millis(2));
        }
        for index in 0..self.children.len() {
            let status = self.children[index].wait()?;
            if !status.success() {
                return Err(self.explain(&format!("the job ended with {status}")));
            }
        }
        fs::read_dir(self.directory().join("reports"))?
            .map(|entry| Ok(fs::read_to_string(entry?.path())?))
            .collect()
    }

    fn answers(&mut self, count: usize) -> Result<Vec<String>> {
        let start = Instant::now();
        let mut answers = vec![String::new(); count];
        let mut awaited: Vec<usize> = (0..count).collect();
        while !awaited.is_empty() {
            let sockets: Vec<_> = awaited.iter().map(|&r| self.ranks[r].get_ref()).collect();
            let ready = readable(&sockets)?;
            if ready.is_empty() {
                self.check_health(start)?;
            }
            for index in ready.into_iter().rev() {
                let rank = awaited.swap_remove(index);
                answers[rank] = self.answer(rank)?;
            }
        }
        Ok(answers)
    }

    fn answer(&mut self, rank: usize) -> Result<String> {
        let mut line = String::new();
        match self.ranks[rank].read_line(&mut line) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => return Err(error.into()),
            _ => {}
        }
        match line.split_once(' ').map(|(word, rest)| (word, rest.trim())) {
            Some(("ok", answer)) => Ok(answer.into()),
            Some(("skip", why)) => bail!(Unavailable(why.into())),
            Some((_, why)) => Err(self.explain(why)),
            None => Err(self.explain("a rank died")),
        }
    }

    fn check_health(&mut self, waiting_since: Instant) -> Result<()> {
        check_interrupts()?;
        let mut children = self.children.iter_mut();
        if let Some(status) = children.find_map(|child| child.try_wait().ok()?) {
            return Err(self.explain(&format!("the job ended early, with {status}")));
        }
        if waiting_since.elapsed() > PATIENCE {
            return Err(self.explain(&format!("no answer in {PATIENCE:?}")));
        }
        Ok(())
    }

    fn all_ended(&mut self) -> bool {
        let mut children = self.children.iter_mut();
        children.all(|child| !matches!(child.try_wait(), Ok(None)))
    }

    /// An error with the start of what the job printed, which is where the cause is.
    fn explain(&self, what: &str) -> anyhow::Error {
        let log = fs::read(self.directory().join("log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines = log
            .lines()
            .filter(|line| line.contains(char::is_alphabetic));
        let lines = lines.take(LOG_LINES_SHOWN);
        anyhow!(lines.fold(what.to_owned(), |text, line| text + "\n    " + line))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // SIGTERM comes first, so that mpirun takes its ranks with it.
        for child in &mut self.children {
            if let (Ok(None), Ok(pid)) = (child.try_wait(), child.id().try_into()) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
            }
        }
        self.ranks.clear();
        let start = Instant::now();
        while !self.all_ended() && start.elapsed() < PATIENCE_WHEN_KILLING {
            sleep(Duration::from_millis(5));
        }
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

pub fn private_directory() -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    tempfile::Builder::new()
        .prefix("xpshm-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir()
        .context("cannot make a temporary directory")
}

/// The indexes of the sockets that have something to read, after a short wait for any.
fn readable(sockets: &[&impl AsFd]) -> Result<Vec<usize>> {
    let mut polled: Vec<_> = sockets
        .iter()
        .map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
        .collect();
    match poll(&mut polled, 250u16) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(error) => return Err(error.into()),
    }
    let indexes = 0..polled.len();
    Ok(indexes.filter(|&i| polled[i].any() == Some(true)).collect())
}
