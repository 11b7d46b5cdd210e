//! The processes that `bench` and `memprobe` start, and the means to steer them.
//!
//! A rank connects to its job's socket, says `ok RANK`, and sleeps. It answers each line that it
//! is sent with `ok ...`, `error TEXT` or `skip TEXT`, and ends when the socket closes.

pub mod bare;
pub mod bursts;
pub mod carried;
pub mod cpus;
pub mod footprint;
pub mod grid;
pub mod job;
mod link;
mod own;
pub mod pattern;
mod perftest;
pub mod room;
pub mod settings;
pub mod slices;
pub mod ucp;
pub mod ucp_job;
mod ucp_rank;
mod ucp_turns;
mod unavailable;
pub mod units;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use link::{Link, Place};
pub use own::{allow_many_descriptors, command_line, executable};
pub use unavailable::Unavailable;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    role: Role,
}

#[derive(clap::Subcommand)]
enum Role {
    /// UCP workers
    Ucp {
        library: PathBuf,
        #[command(flatten)]
        place: Place,
    },
    /// Copies with no transport in the way
    Bare {
        method: bare::Method,
        copiers: usize,
        #[command(flatten)]
        place: Place,
    },
    /// An array, and a reader of its slices
    Slices {
        method: slices::Method,
        #[command(flatten)]
        place: Place,
    },
    /// Both ends of a ucx_perftest
    Perftest {
        program: PathBuf,
        test: String,
        #[command(flatten)]
        place: Place,
    },
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (Role::Ucp { place, .. }
    | Role::Bare { place, .. }
    | Role::Slices { place, .. }
    | Role::Perftest { place, .. }) = &args.role;
    let mut link = Link::connect(place)?;
    let served = match &args.role {
        Role::Ucp { library, .. } => ucp_rank::serve(&mut link, place, library),
        Role::Bare {
            method, copiers, ..
        } => bare::serve(&mut link, place, *method, *copiers),
        Role::Slices { method, .. } => slices::serve(&mut link, place, *method),
        Role::Perftest { program, test, .. } => perftest::serve(&mut link, program, test),
    };
    if let Err(error) = &served {
        link.refuse(error);
    }
    served.map(|()| ExitCode::SUCCESS)
}
