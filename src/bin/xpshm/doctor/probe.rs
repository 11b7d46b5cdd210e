//! The doctor's trials, each in a process of its own: a crash is then one more finding.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ranks;

/// In a trial: answers the doctor.
pub(super) fn say(answer: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(answer)?);
    Ok(())
}

/// In a trial: waits for the doctor. `None` once it has finished with us.
pub(super) fn listen<T: DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&stdin().lines().next()?.ok()?).ok()
}

/// The doctor's end of a trial.
pub(super) struct Probe {
    child: Option<Child>,
    answers: BufReader<ChildStdout>,
}

impl Probe {
    /// `[WRAPPER...] xpshm probe`, to which the caller adds the trial.
    pub fn command(wrapper: &[&str]) -> Result<Command> {
        let executable = ranks::executable()?;
        let mut command = Command::new(wrapper.first().map_or(&*executable, AsRef::as_ref));
        if let Some(options) = wrapper.get(1..) {
            command.args(options).arg(&executable);
        }
        command.arg("probe");
        command.envs([("UCX_XPSHM_REPORT", ""), ("UCX_XPSHM_LOG", "off")]);
        command.envs([("UCX_LOG_FILE", "stderr"), ("UCX_LOG_LEVEL", "error")]);
        Ok(command)
    }

    pub fn start(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = command.stderr(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self {
            answers: BufReader::new(child.stdout.take().context("no pipe")?),
            child: Some(child),
        })
    }

    pub fn tell(&mut self, message: &impl Serialize) -> Result<()> {
        let pipe = self.child.as_mut().and_then(|child| child.stdin.as_mut());
        Ok(writeln!(
            pipe.context("no pipe")?,
            "{}",
            serde_json::to_string(message)?
        )?)
    }

    /// If the trial ends without an answer, the error is its first complaint.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut lines = (&mut self.answers).lines().map_while(Result::ok);
        if let Some(answer) = lines.find_map(|line| serde_json::from_str(&line).ok()) {
            return Ok(answer);
        }
        let output = self.child.take().context("no trial")?.wait_with_output()?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        Err(match complaints.lines().next() {
            Some(first) => anyhow!("{}", first.trim_start_matches("xpshm: ")),
            None => anyhow!("the trial ended with {}", output.status),
        })
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // This closes its input first, which tells it to end.
        let _ = self.child.take().map(Child::wait_with_output);
    }
}
