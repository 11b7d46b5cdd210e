//! The `xpshm` command.

mod launch;
mod plugin;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Fast transfers between the MPI and UCX processes of one node, over whichever XPMEM it has.
#[derive(Parser)]
#[command(name = "xpshm", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command with the plugin
    Run(run::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xpshm: {error:#}");
        ExitCode::FAILURE
    })
}
