//! A rank that holds both ends of `ucx_perftest`, and feeds them each turn as a batch file's line.
#![allow(unsafe_code)]

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::unistd::{getgid, getuid};

use super::link::{Link, Timing, Turn};
use super::{Unavailable, cpus};

/// Free, as the network namespace is new.
const PORT: u16 = 13337;
/// So that XPMEM windows are in place before the clock starts.
const EXTRA_WARM_UP: usize = 3;
/// A latency is the time from one iteration to the next.
const FEWEST_ITERATIONS: usize = 2;

pub(super) fn serve(link: &mut Link, program: &Path, test: &str) -> Result<()> {
    // The job must be listening for an answer before we can tell it why we cannot start.
    let mut command = link.command()?;
    let why =
        "ucx_perftest's server listens on every address, and no network namespace can be made";
    isolate().map_err(|error| Unavailable(format!("{why} for it: {error}")))?;
    let mut perftest = Perftest::start(program)?;
    while let Some(words) = command {
        link.answer(perftest.take_turn(test, &Turn::parse(&words)?)?)?;
        command = link.command()?;
    }
    perftest.finish()
}

/// Moves into a network namespace that has only loopback.
fn isolate() -> Result<()> {
    if unshare(CloneFlags::CLONE_NEWNET).is_err() {
        let (user, group) = (getuid(), getgid());
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    let socket = UnixDatagram::unbound()?;
    // SAFETY: zeroes are a valid `ifreq`, which is what this ioctl reads.
    Errno::result(unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    })?;
    Ok(())
}

struct Perftest {
    ends: [Child; 2],
    results: BufReader<ChildStdout>,
}

impl Perftest {
    fn start(program: &Path) -> Result<Self> {
        let cores = cpus::cores()?;
        let end = |index: usize| {
            let mut command = Command::new(program);
            let core = cores[index % cores.len()];
            command.args(["-p", &PORT.to_string(), "-c", &core.to_string()]);
            command.args(["-b", "/dev/stdin"]).stdin(Stdio::piped());
            // SAFETY: the closure makes one system call.
            unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
            command
        };
        let mut server = end(1).spawn()?;
        wait_until_listening(&mut server)?;
        let mut client = end(0);
        client
            .args(["127.0.0.1", "-f", "-v"])
            .stdout(Stdio::piped());
        let mut client = client.spawn()?;
        Ok(Self {
            results: BufReader::new(client.stdout.take().context("no pipe")?),
            ends: [server, client],
        })
    }

    fn take_turn(&mut self, test: &str, turn: &Turn) -> Result<Timing> {
        let (bytes, iterations) = (turn.bytes, turn.iterations.max(FEWEST_ITERATIONS));
        let warm_up = turn.warm_up() + EXTRA_WARM_UP;
        let line = format!("turn -t {test} -s {bytes} -n {iterations} -w {warm_up}\n");
        for batch in self.ends.iter_mut().filter_map(|end| end.stdin.as_mut()) {
            batch
                .write_all(line.as_bytes())
                .context("ucx_perftest ended")?;
        }
        let messages = iterations * if test.ends_with("_lat") { 2 } else { 1 };
        Ok(Timing {
            seconds: self.next_latency()? * messages as f64,
            messages,
            payload: messages * bytes,
        })
    }

    fn next_latency(&mut self) -> Result<f64> {
        for line in (&mut self.results).lines() {
            let line = line?;
            // After a test that fails, it would wait for the next.
            ensure!(!line.contains(" ERROR "), "ucx_perftest: {line}");
            if let Some(latency) = overall_latency(&line) {
                return Ok(latency);
            }
        }
        bail!("ucx_perftest ended without a result")
    }

    fn finish(mut self) -> Result<()> {
        self.ends.iter_mut().for_each(|end| end.stdin = None);
        for end in &mut self.ends {
            let status = end.wait()?;
            ensure!(status.success(), "ucx_perftest ended with {status}");
        }
        Ok(())
    }
}

fn wait_until_listening(server: &mut Child) -> Result<()> {
    let listening = format!(":{PORT:04X} 00000000:0000 0A");
    while !fs::read_to_string("/proc/self/net/tcp")?.contains(&listening) {
        ensure!(server.try_wait()?.is_none(), "ucx_perftest did not start");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// In seconds. A result is a name, the iterations, and then the median, recent and overall latency.
fn overall_latency(line: &str) -> Option<f64> {
    let microseconds: f64 = line
        .strip_prefix("turn,")?
        .split(',')
        .nth(3)?
        .parse()
        .ok()?;
    Some(microseconds * 1e-6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_overall_latency_is_read() {
        let result = "turn,  20,1.000,2.000,4.000,9.00,9.00,7,7";
        assert_eq!(overall_latency(result), Some(4e-6));
        assert_eq!(
            overall_latency("/dev/stdin,iterations,50.0_percentile_lat,avg_lat"),
            None
        );
    }
}
