//! `xpshm run`: becomes the user's command, with the plugin in its environment.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::launch::{self, forward};
use crate::{exec, plugin};

#[derive(clap::Args)]
pub struct Args {
    /// The program or launcher, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (program, arguments) = (Path::new(&args.command[0]), &args.command[1..]);
    let plugin = plugin::locate()?;
    let mut variables = launch::variables(&plugin);
    if is_launcher(program) {
        if has_own_export_list(arguments) {
            variables.remove(forward::OPEN_MPI_4_LIST);
            warn_of_other_nodes("Open MPI 4 exports only your own list of variables");
        } else if plugin::is_node_local(&plugin) {
            warn_of_other_nodes("the plugin could only be unpacked to a temporary folder");
        }
    }

    let error = exec::replace_process(Command::new(program).args(arguments).envs(variables));
    eprintln!("xpshm: cannot run {}: {error}", program.display());
    // As shells and env(1) report it.
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::NotFound => 127,
        _ => 126,
    }))
}

fn is_launcher(program: &Path) -> bool {
    let name = program.file_stem().unwrap_or_default();
    ["mpirun", "mpiexec", "orterun", "oshrun", "srun"]
        .map(AsRef::as_ref)
        .contains(&name)
}

/// Open MPI 4 refuses a job that has two lists, or drops the user's.
fn has_own_export_list(arguments: &[OsString]) -> bool {
    env::var_os("OMPI_MCA_mca_base_envar_file_prefix").is_some()
        || arguments
            .iter()
            .any(|a| a == "mca_base_env_list" || a == "--tune" || a == "-tune")
}

fn warn_of_other_nodes(cause: &str) {
    eprintln!(
        "xpshm: {cause}, so ranks on other nodes may run without the plugin; \
         to reach them, put `xpshm run --` after the launcher's options instead"
    );
}
