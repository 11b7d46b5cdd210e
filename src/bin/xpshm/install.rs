//! `xpshm install`: writes a prefix in which no file names the prefix, so that it can be moved.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, plugin};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const HEADERS: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/headers.rs"));
const LINK_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/link.o"));
const PKG_CONFIG: &str = include_str!("../../../packaging/xpshm.pc");
const MODULEFILE: &str = include_str!("../../../packaging/modulefile");
const LICENSE: &str = include_str!("../../../LICENSE");

#[derive(clap::Args)]
pub struct Args {
    /// The folder that gets bin, lib, include and share
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// Add a libxpmem with the open interface, which works over any XPMEM
    #[arg(long)]
    with_libxpmem: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let prefix = Prefix(&args.prefix);
    let command = fs::read("/proc/self/exe").context("cannot read this command's own file")?;
    prefix.executable(&format!("lib/{}", plugin::FILE_NAME), plugin::IMAGE)?;
    // The name that UCX_PLUGIN_PATH looks for.
    prefix.link(&format!("lib/{}.0", plugin::FILE_NAME), plugin::FILE_NAME)?;
    prefix.executable("bin/xpshm", &command)?;

    let plugin_above = format!("../{}", plugin::FILE_NAME);
    prefix.link(&format!("lib/xpshm/{}", plugin::FILE_NAME), &plugin_above)?;
    prefix.file("lib/xpshm/link.o", LINK_OBJECT)?;
    prefix.template("lib/pkgconfig/xpshm.pc", PKG_CONFIG)?;
    for (name, text) in HEADERS {
        prefix.file(&format!("include/{name}"), text.as_bytes())?;
    }
    prefix.template(&format!("share/modulefiles/xpshm/{VERSION}"), MODULEFILE)?;
    prefix.file("share/doc/xpshm/LICENSE", LICENSE.as_bytes())?;
    install_completions(&prefix)?;
    install_man_pages(&prefix)?;
    if args.with_libxpmem {
        install_libxpmem(&prefix)?;
    }

    println!("Installed xpshm {VERSION} in {}", args.prefix.display());
    Ok(ExitCode::SUCCESS)
}

fn install_libxpmem(prefix: &Prefix) -> Result<()> {
    const HEADER: &[u8] = include_bytes!(concat!(env!("DEP_XPMEM_DROPIN_INCLUDE"), "/xpmem.h"));
    const PKG_CONFIG: &[u8] = include_bytes!(env!("DEP_XPMEM_DROPIN_PKGCONFIG"));
    prefix.executable("lib/libxpmem.so.0", xpshm_embed::shared_library!(xpmem))?;
    prefix.link("lib/libxpmem.so", "libxpmem.so.0")?;
    prefix.file("include/xpmem.h", HEADER)?;
    prefix.file("lib/pkgconfig/cray-xpmem.pc", PKG_CONFIG)
}

/// The command without its hidden subcommands, which clap would offer as completions.
fn public_command() -> clap::Command {
    let whole = Cli::command();
    let public = whole.get_subcommands().filter(|sub| !sub.is_hide_set());
    clap::Command::new("xpshm")
        .version(VERSION)
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(public.cloned())
}

fn install_completions(prefix: &Prefix) -> Result<()> {
    for (shell, path) in [
        (Shell::Bash, "share/bash-completion/completions/xpshm"),
        (Shell::Zsh, "share/zsh/site-functions/_xpshm"),
        (Shell::Fish, "share/fish/vendor_completions.d/xpshm.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut public_command(), "xpshm", &mut script);
        prefix.file(path, &script)?;
    }
    Ok(())
}

fn install_man_pages(prefix: &Prefix) -> Result<()> {
    let mut root = public_command().disable_help_subcommand(true);
    root.build();
    for command in root.get_subcommands().chain([&root]) {
        let page = clap_mangen::Man::new(command.clone()).source(format!("xpshm {VERSION}"));
        let mut text = Vec::new();
        page.render(&mut text)?;
        prefix.file(&format!("share/man/man1/{}", page.get_filename()), &text)?;
    }
    Ok(())
}

/// Each file is replaced by a rename, so that running jobs keep the one they have mapped.
struct Prefix<'a>(&'a Path);

impl Prefix<'_> {
    fn file(&self, path: &str, bytes: &[u8]) -> Result<()> {
        self.write(path, bytes, 0o666)
    }

    fn executable(&self, path: &str, bytes: &[u8]) -> Result<()> {
        self.write(path, bytes, 0o777)
    }

    fn template(&self, path: &str, text: &str) -> Result<()> {
        self.file(path, text.replace("@VERSION@", VERSION).as_bytes())
    }

    fn write(&self, path: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.place(path, |folder, path| {
            let mut draft = tempfile::Builder::new()
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(folder)?;
            draft.write_all(bytes)?;
            draft.persist(path)?;
            Ok(())
        })
    }

    fn link(&self, path: &str, target: &str) -> Result<()> {
        self.place(path, |folder, path| {
            let draft = tempfile::Builder::new().make_in(folder, |link| symlink(target, link))?;
            Ok(draft.persist(path)?)
        })
    }

    fn place(&self, path: &str, make: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
        let path = self.0.join(path);
        let folder = path.parent().unwrap_or(self.0);
        fs::create_dir_all(folder)
            .map_err(Into::into)
            .and_then(|()| make(folder, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
