//! Runs a command as a child, which gets signals and the terminal as if it were this process.
//!
//! The child stays in our process group, so job control and pipelines work unaided.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, c_int};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

use crate::exec;

/// A batch system signals a job's processes one by one.
const WITNESS_WAIT: libc::timespec = libc::timespec {
    tv_sec: 0,
    tv_nsec: 20_000_000,
};

/// While it lives, signals are held for the child, and none ends this process.
pub struct Supervisor {
    signals: SignalFd,
    inherited_mask: SigSet,
    inherited_sigchld: SigHandler,
    witness: Witness,
    /// The last signal that asked the job to end, which it may have done with any status.
    pub interruption: Option<c_int>,
}

impl Supervisor {
    /// This process must have one thread.
    pub fn new() -> io::Result<Self> {
        let inherited_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self {
            witness: Witness::start()?,
            signals: SignalFd::with_flags(
                &SigSet::all(),
                nix::sys::signalfd::SfdFlags::SFD_CLOEXEC,
            )?,
            inherited_mask,
            // SAFETY: no handler is installed. While SIGCHLD is ignored, exit statuses are lost.
            inherited_sigchld: unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?,
            interruption: None,
        })
    }

    /// Runs `command` to its end.
    pub fn run(&mut self, command: &mut Command) -> io::Result<ExitStatus> {
        let child = self.spawn(command)?;
        let mut is_suspending = false;
        loop {
            let number = match self.signals.read_signal() {
                Ok(Some(info)) => info.ssi_signo as c_int,
                Ok(None) | Err(Errno::EINTR) => continue,
                Err(error) => return Err(error.into()),
            };
            if number != SIGCHLD {
                is_suspending = number == SIGTSTP || (is_suspending && number != SIGCONT);
                self.forward(number, child);
            } else if let Some(status) = poll(child)? {
                match status.stopped_signal() {
                    None => return Ok(status),
                    // Whoever stopped the child alone will continue it alone.
                    Some(SIGSTOP) if !is_suspending => {}
                    // The shell waits for us, so we must stop too.
                    Some(stop) => take_default_action(stop),
                }
            }
        }
    }

    fn spawn(&self, command: &mut Command) -> io::Result<Pid> {
        let (mask, sigchld) = (self.inherited_mask, self.inherited_sigchld);
        let restore = move || {
            // SIGKILL cannot be forwarded.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            // SAFETY: a handler does not survive `exec`, so this is the default or SIG_IGN.
            unsafe { signal(Signal::SIGCHLD, sigchld) }?;
            exec::restore_signals(mask)
        };
        // SAFETY: `restore` makes only async-signal-safe calls.
        let child = unsafe { command.pre_exec(restore) }.spawn()?;
        Ok(Pid::from_raw(child.id() as i32))
    }

    fn forward(&mut self, number: c_int, child: Pid) {
        if [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&number) {
            self.interruption = Some(number);
        }
        if number == SIGCONT {
            let _ = kill(self.witness.pid, Signal::SIGCONT);
        } else if self.witness.also_got(number) {
            return;
        }
        // SAFETY: a plain system call. nix has no name for real-time signals.
        unsafe { libc::kill(child.as_raw(), number) };
    }
}

/// The child's end or stop, if there has been one.
fn poll(child: Pid) -> io::Result<Option<ExitStatus>> {
    let (mut status, options) = (0, libc::WNOHANG | libc::WUNTRACED);
    // SAFETY: `status` is writable.
    let changed = Errno::result(unsafe { libc::waitpid(child.as_raw(), &mut status, options) })?;
    Ok((changed != 0).then(|| ExitStatus::from_raw(status)))
}

/// Ends as a child did: dies of its signal, or returns its exit status.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // Our core dump would replace the job's.
    let _ = prctl::set_dumpable(false);
    take_default_action(number);
    ExitCode::from(128 + number as u8)
}

fn only(number: c_int) -> libc::sigset_t {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: `set` is initialised.
    unsafe { libc::sigaddset(&mut set, number) };
    set
}

fn take_default_action(number: c_int) {
    // SAFETY: no handler is installed, and the sets are initialised.
    unsafe {
        let previous = libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only(number), std::ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &only(number), std::ptr::null_mut());
        libc::signal(number, previous);
    }
}

/// An idle process of our group. A signal that it got too went to the whole group, so the child
/// has it already: `mpirun` takes a second Ctrl-C as an order to skip its clean-up.
struct Witness {
    pid: Pid,
    socket: UnixStream,
}

impl Witness {
    /// All signals must be blocked.
    fn start() -> io::Result<Self> {
        let (socket, mut theirs) = UnixStream::pair()?;
        // SAFETY: this process has one thread.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { pid: child, socket });
        }
        drop(socket);
        // Under our name, `killall xpshm` would look like a signal to the group.
        let _ = prctl::set_name(c"signal-witness");
        let mut asked = [0];
        while theirs.read_exact(&mut asked).is_ok() {
            let set = only(asked[0].into());
            // SAFETY: the set and the time are initialised, and no details are asked for.
            let taken = unsafe { libc::sigtimedwait(&set, std::ptr::null_mut(), &WITNESS_WAIT) };
            let _ = theirs.write_all(&[u8::from(taken > 0)]);
        }
        // SAFETY: the parent's destructors and buffers are not this process's to run.
        unsafe { libc::_exit(0) }
    }

    fn also_got(&mut self, number: c_int) -> bool {
        let mut answer = [0];
        let asked = self.socket.write_all(&[number as u8]);
        asked
            .and_then(|()| self.socket.read_exact(&mut answer))
            .is_ok()
            && answer == [1]
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}
