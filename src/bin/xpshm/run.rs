//! `xpshm run`: becomes the user's command, with the plugin in its environment.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::{launch, plugin};

#[derive(clap::Args)]
pub struct Args {
    /// The program or launcher, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let error = Command::new(&args.command[0])
        .args(&args.command[1..])
        .envs(launch::variables(&plugin::locate()?))
        .exec();
    Err(error).with_context(|| format!("cannot run {}", args.command[0].display()))
}
