//! `xpshm env`: what `xpshm run` would set, as commands for a shell.

use std::io::{Write, stdout};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::run;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the commands
    #[arg(long, value_enum, default_value = "sh")]
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    #[value(aliases = ["bash", "zsh", "ksh", "dash"])]
    Sh,
    #[value(alias = "tcsh")]
    Csh,
    Fish,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (job, variables) = run::prepare(&[])?;
    run::warn(&job, false);
    let mut script = Vec::new();
    for (name, value) in variables {
        let command = args.shell.set(&name, value.as_bytes());
        script
            .extend(command.with_context(|| format!("csh cannot take the line break in {name}"))?);
    }
    stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

impl Shell {
    /// Each command ends in `;`, since `eval` may get all of them as one line.
    fn set(self, name: &str, value: &[u8]) -> Option<Vec<u8>> {
        let mut command = match self {
            Self::Sh => format!("export {name}='"),
            Self::Csh => format!("setenv {name} '"),
            Self::Fish => format!("set -gx {name} '"),
        }
        .into_bytes();
        for &byte in value {
            match (self, byte) {
                (Self::Csh, b'\n') => return None,
                // These keep a meaning between the quotes, so they go outside, behind a backslash.
                (_, b'\'') | (Self::Csh, b'!' | b'\\') | (Self::Fish, b'\\') => {
                    command.extend([b'\'', b'\\', byte, b'\'']);
                }
                _ => command.push(byte),
            }
        }
        command.extend(b"';\n");
        Some(command)
    }
}
