//! `xpshm install` and `uninstall`. No file names the prefix, so it can be moved.

mod prefix;

use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap_complete::Shell;
use nix::sys::stat::{Mode, umask};

use crate::{heap, plugin};
use prefix::Prefix;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const HEADERS: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/headers.rs"));
const LINK_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/link.o"));
const PKG_CONFIG: &str = include_str!("../../../../packaging/xpshm.pc");
const MODULEFILE: &str = include_str!("../../../../packaging/modulefile");
const LICENSE: &str = include_str!("../../../../LICENSE");

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: Place,
    /// Add a libxpmem with the open interface, which works over any XPMEM
    #[arg(long)]
    with_libxpmem: bool,
}

#[derive(clap::Args)]
pub struct Place {
    /// The folder that holds bin, lib, include and share
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// A staging folder that stands for /, as packagers use
    #[arg(long, value_name = "DIR")]
    destdir: Option<OsString>,
}

impl Place {
    fn root(&self) -> Result<PathBuf> {
        // Makefiles pass an empty DESTDIR.
        let Some(destdir) = self.destdir.as_ref().filter(|it| !it.is_empty()) else {
            return Ok(self.prefix.clone());
        };
        ensure!(
            self.prefix.is_absolute()
                && !self
                    .prefix
                    .components()
                    .any(|it| it == Component::ParentDir),
            "with --destdir, the prefix must be an absolute path without `..`"
        );
        Ok(Path::new(destdir).join(self.prefix.strip_prefix("/")?))
    }
}

/// `whole` is the command line that the completions and man pages describe.
pub fn main(args: Args, whole: &clap::Command) -> Result<ExitCode> {
    // A site's users must be able to read it all, so the umask decides only who may write.
    umask(umask(Mode::empty()) & (Mode::S_IWGRP | Mode::S_IWOTH));
    let root = args.place.root()?;
    let mut prefix = Prefix::open(root.clone())?;
    // What a failed install leaves can be uninstalled too.
    install(&mut prefix, &public_command(whole), args.with_libxpmem).and(prefix.save())?;
    println!("Installed xpshm {VERSION} in {}", root.display());
    Ok(ExitCode::SUCCESS)
}

pub fn uninstall(place: Place) -> Result<ExitCode> {
    let root = place.root()?;
    for file in Prefix::open(root.clone())?.remove()? {
        eprintln!(
            "xpshm: kept {}, which has changed since it was installed",
            file.display()
        );
    }
    println!("Removed xpshm from {}", root.display());
    Ok(ExitCode::SUCCESS)
}

fn install(prefix: &mut Prefix, public: &clap::Command, with_libxpmem: bool) -> Result<()> {
    let command = fs::read("/proc/self/exe").context("cannot read this command's own file")?;
    prefix.executable(&format!("lib/{}", plugin::FILE_NAME), plugin::IMAGE)?;
    prefix.executable(&format!("lib/{}", heap::FILE_NAME), heap::IMAGE)?;
    // The name that UCX_PLUGIN_PATH looks for.
    prefix.link(&format!("lib/{}.0", plugin::FILE_NAME), plugin::FILE_NAME)?;
    prefix.executable("bin/xpshm", &command)?;

    let plugin_above = format!("../{}", plugin::FILE_NAME);
    prefix.link(&format!("lib/xpshm/{}", plugin::FILE_NAME), &plugin_above)?;
    prefix.file("lib/xpshm/link.o", LINK_OBJECT)?;
    prefix.file("lib/pkgconfig/xpshm.pc", &versioned(PKG_CONFIG))?;
    for (name, text) in HEADERS {
        prefix.file(&format!("include/{name}"), text.as_bytes())?;
    }
    prefix.file(
        &format!("share/modulefiles/xpshm/{VERSION}"),
        &versioned(MODULEFILE),
    )?;
    prefix.file("share/doc/xpshm/LICENSE", LICENSE.as_bytes())?;
    install_completions(prefix, public)?;
    install_man_pages(prefix, public)?;
    if with_libxpmem {
        install_libxpmem(prefix)?;
    }
    Ok(())
}

fn versioned(template: &str) -> Vec<u8> {
    template.replace("@VERSION@", VERSION).into()
}

fn install_libxpmem(prefix: &mut Prefix) -> Result<()> {
    const HEADER: &[u8] = include_bytes!(concat!(env!("DEP_XPMEM_DROPIN_INCLUDE"), "/xpmem.h"));
    const PKG_CONFIG: &[u8] = include_bytes!(env!("DEP_XPMEM_DROPIN_PKGCONFIG"));
    prefix.executable("lib/libxpmem.so.0", xpshm_embed::shared_library!(xpmem))?;
    prefix.link("lib/libxpmem.so", "libxpmem.so.0")?;
    prefix.file("include/xpmem.h", HEADER)?;
    prefix.file("lib/pkgconfig/cray-xpmem.pc", PKG_CONFIG)
}

/// The command without its hidden subcommands, which clap would offer as completions.
fn public_command(whole: &clap::Command) -> clap::Command {
    let public = whole.get_subcommands().filter(|sub| !sub.is_hide_set());
    clap::Command::new("xpshm")
        .version(VERSION)
        .about(whole.get_about().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(public.cloned())
}

fn install_completions(prefix: &mut Prefix, public: &clap::Command) -> Result<()> {
    for (shell, path) in [
        (Shell::Bash, "share/bash-completion/completions/xpshm"),
        (Shell::Zsh, "share/zsh/site-functions/_xpshm"),
        (Shell::Fish, "share/fish/vendor_completions.d/xpshm.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut public.clone(), "xpshm", &mut script);
        prefix.file(path, &script)?;
    }
    Ok(())
}

fn install_man_pages(prefix: &mut Prefix, public: &clap::Command) -> Result<()> {
    let mut root = public.clone().disable_help_subcommand(true);
    root.build();
    for command in root.get_subcommands().chain([&root]) {
        let page = clap_mangen::Man::new(command.clone()).source(format!("xpshm {VERSION}"));
        let mut text = Vec::new();
        page.render(&mut text)?;
        prefix.file(&format!("share/man/man1/{}", page.get_filename()), &text)?;
    }
    Ok(())
}
