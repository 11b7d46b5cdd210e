//! A rank's end of the socket to its job.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;

use super::Unavailable;

/// Where a rank stands in its job.
#[derive(clap::Args)]
pub struct Place {
    pub directory: PathBuf,
    pub rank: usize,
}

pub struct Link(BufReader<UnixStream>);

/// The words of one line.
pub struct Words(Vec<String>);

impl Words {
    pub fn of(line: &str) -> Self {
        Self(line.split_whitespace().map(String::from).collect())
    }

    pub fn word(&self, index: usize) -> &str {
        self.0.get(index).map_or("", String::as_str)
    }

    pub fn number<T: FromStr>(&self, index: usize) -> Result<T> {
        let number = self.word(index).parse().ok();
        number.with_context(|| format!("`{}` lacks a number", self.0.join(" ")))
    }
}

impl Link {
    pub fn connect(place: &Place) -> Result<Self> {
        // A rank that spins on a peer would not see its socket close.
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        let socket = UnixStream::connect(place.directory.join("control"))?;
        let mut link = Self(BufReader::new(socket));
        link.answer(place.rank)?;
        Ok(link)
    }

    /// Sleeps until the next command, or until the job ends.
    pub fn command(&mut self) -> Result<Option<Words>> {
        let mut line = String::new();
        let length = self.0.read_line(&mut line)?;
        Ok((length > 0).then(|| Words::of(&line)))
    }

    pub fn has_command(&self) -> Result<bool> {
        let socket = PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN);
        Ok(poll(&mut [socket], PollTimeout::ZERO)? > 0)
    }

    pub fn answer(&mut self, answer: impl Display) -> Result<()> {
        let line = format!("ok {answer}\n");
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    pub fn refuse(&mut self, error: &anyhow::Error) {
        let verdict = match error.is::<Unavailable>() {
            true => "skip",
            false => "error",
        };
        let text = format!("{error:#}").replace('\n', " ");
        // If the job has gone, there is nobody to tell.
        let _ = writeln!(self.0.get_mut(), "{verdict} {text}");
    }
}

/// A request to repeat an operation, and to time it.
pub struct Turn {
    pub operation: String,
    pub bytes: usize,
    pub iterations: usize,
}

impl Turn {
    pub fn parse(command: &Words) -> Result<Self> {
        if command.word(0) != "turn" {
            bail!("unknown command `{}`", command.word(0));
        }
        Ok(Self {
            operation: command.word(1).into(),
            bytes: command.number(2)?,
            iterations: command.number(3)?,
        })
    }

    /// Warms up, and returns the seconds that this turn's iterations then take.
    pub fn time(&self, mut repeat: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        repeat(self.warm_up())?;
        let start = Instant::now();
        repeat(self.iterations)?;
        Ok(start.elapsed().as_secs_f64())
    }

    pub fn warm_up(&self) -> usize {
        1 + self.iterations / 4
    }
}

/// What a turn came to.
#[derive(Default)]
pub struct Timing {
    pub seconds: f64,
    /// What `seconds` is divided by.
    pub messages: usize,
    /// Bytes that the transport must account for.
    pub payload: usize,
}

impl Timing {
    pub fn parse(answer: &str) -> Result<Self> {
        let words = Words::of(answer);
        Ok(Self {
            seconds: words.number(0)?,
            messages: words.number(1)?,
            payload: words.number(2)?,
        })
    }
}

impl Display for Timing {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} {} {}", self.seconds, self.messages, self.payload)
    }
}
