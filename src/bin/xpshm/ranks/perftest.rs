//! A rank that runs both ends of `ucx_perftest` for each turn.
#![allow(unsafe_code)]

use std::fs;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::unistd::{getgid, getuid};

use super::link::{Link, Timing, Turn};
use super::{Unavailable, cpus};

/// Free, as the network namespace is new.
const FIRST_PORT: u16 = 13337;
/// So that XPMEM windows are in place before the clock starts.
const EXTRA_WARM_UP: usize = 3;

pub(super) fn serve(link: &mut Link, program: &Path, test: &str) -> Result<()> {
    let isolated = isolate();
    let mut ports = (FIRST_PORT..=u16::MAX).cycle();
    while let Some(command) = link.command()? {
        if let Err(error) = &isolated {
            let why = format!(
                "ucx_perftest needs a network namespace, so that its server is not exposed: {error}"
            );
            return Err(Unavailable(why).into());
        }
        let port = ports.next().unwrap_or(FIRST_PORT);
        link.answer(take_turn(program, test, port, &Turn::parse(&command)?)?)?;
    }
    Ok(())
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

fn take_turn(program: &Path, test: &str, port: u16, turn: &Turn) -> Result<Timing> {
    let cores = cpus::cores()?;
    let end = |index: usize| {
        let mut command = Command::new(program);
        command.args(["-p", &port.to_string(), "-c"]);
        command.arg(cores[index % cores.len()].to_string());
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        command
    };
    let mut server = end(1).spawn()?;
    wait_until_listening(&mut server, port)?;
    let mut client = end(0)
        .args(["127.0.0.1", "-f", "-v", "-t", test])
        .args(["-s", &turn.bytes.to_string()])
        .args(["-n", &turn.iterations.to_string()])
        .args(["-w", &(turn.warm_up() + EXTRA_WARM_UP).to_string()])
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = String::new();
    if let Some(mut pipe) = client.stdout.take() {
        pipe.read_to_string(&mut output)?;
    }
    ensure!(
        client.wait()?.success() && server.wait()?.success(),
        "ucx_perftest failed: {output}"
    );
    let latency = overall_latency(&output)
        .with_context(|| format!("ucx_perftest printed no result: {output}"))?;
    let messages = turn.iterations * if test.ends_with("_lat") { 2 } else { 1 };
    Ok(Timing {
        seconds: latency * messages as f64,
        messages,
        payload: messages * turn.bytes,
    })
}

fn wait_until_listening(server: &mut Child, port: u16) -> Result<()> {
    let listening = format!(":{port:04X} 00000000:0000 0A");
    while !fs::read_to_string("/proc/self/net/tcp")?.contains(&listening) {
        ensure!(server.try_wait()?.is_none(), "ucx_perftest did not start");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// In seconds. A line of results is the iterations and then the median, recent and overall latency.
fn overall_latency(output: &str) -> Option<f64> {
    let microseconds = |line: &str| line.split(',').nth(3)?.trim().parse::<f64>().ok();
    Some(output.lines().rev().find_map(microseconds)? * 1e-6)
}
