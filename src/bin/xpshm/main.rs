//! The `xpshm` command.

mod bench;
mod compare;
mod doctor;
mod environment;
mod exec;
mod folders;
mod heap;
mod install;
mod left_out;
mod memprobe;
mod mpi;
mod plugin;
mod programs;
mod ranks;
mod report;
mod run;
mod supervise;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use uct_xpshm::launch;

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
    ///
    /// Works as `xpshm run -- mpirun app` and as `mpirun xpshm run -- app`. It preloads the plugin,
    /// lets Open MPI choose UCX, and adds xpshm to UCX_TLS and UCX_ALLOC_PRIO. Your own settings are
    /// kept. Arguments, signals and the exit status are the command's own.
    ///
    /// `xpshm run -- ucx_info -cf` describes every UCX_XPSHM_ setting.
    Run(run::Args),
    /// Print what `xpshm run` would set, as commands for a shell
    ///
    /// After `eval "$(xpshm env)"`, a plain mpirun is carried.
    Env(environment::Args),
    /// Sum up the reports of a job: what carried its bytes, and what would be faster
    Report(report::Args),
    /// Time your own job with the plugin and without it, several times each
    Compare(compare::Args),
    /// Say what works on this node, and how to mend what does not
    Doctor(doctor::Args),
    /// Install the command, the plugin and their companion files under a prefix
    Install(install::Args),
    /// Remove from a prefix what `xpshm install` put there, and nothing else
    Uninstall(install::Place),
    /// Time the plugin beside its rivals, on this node
    Bench(bench::Args),
    /// Report what each process costs in memory, beside stock UCX
    Memprobe(memprobe::Args),
    /// One process of a job that bench or memprobe started
    #[command(hide = true)]
    Rank(ranks::Args),
    /// One of doctor's trials
    #[command(hide = true)]
    Probe(doctor::trial::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Env(args) => environment::main(args),
        Command::Report(args) => report::main(args),
        Command::Compare(args) => compare::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Probe(args) => doctor::trial::main(args),
        Command::Install(args) => install::main(args, &Cli::command()),
        Command::Uninstall(place) => install::uninstall(place),
        Command::Bench(args) => bench::main(args),
        Command::Memprobe(args) => memprobe::main(args),
        Command::Rank(args) => ranks::main(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xpshm: {error:#}");
        ExitCode::FAILURE
    })
}
