//! Finds the build machine's libxpmem, and learns its variant by a link test.
//!
//! Nothing is linked into the crate. The result only says what run-time detection tries first.

use std::path::{Path, PathBuf};
use std::{env, fs, process};

#[path = "src/places.rs"]
mod places;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=XPMEM_DIR");
    let (variant, library) = choose().unwrap_or_else(|message| {
        eprintln!("error: {message}");
        process::exit(1);
    });
    println!("cargo::rustc-env=XPMEM_SHIM_BUILD_VARIANT={variant}");
    println!(
        "cargo::rustc-env=XPMEM_SHIM_BUILD_LIBRARY={}",
        library.display()
    );
}

/// The variant's name, and the library's path, which is empty when there is none.
fn choose() -> Result<(&'static str, PathBuf), String> {
    let wants_library = enabled("hjelmn") || enabled("hpe");
    let found = match env::var_os("XPMEM_DIR").filter(|dir| !dir.is_empty()) {
        Some(prefix) => Some(under_prefix(Path::new(&prefix))?),
        None if wants_library => on_this_machine(),
        None => None,
    };
    match found {
        _ if !wants_library && enabled("device") => Ok(("device", PathBuf::new())),
        Some((variant, library)) if enabled(variant) => {
            println!("cargo::rerun-if-changed={}", library.display());
            Ok((variant, library))
        }
        Some((variant, library)) => Err(format!(
            "{} is of the {variant} variant (it {} xpmem_init), but the Cargo feature `{variant}` \
             is off. Add `--features {variant}`, or set XPMEM_DIR to the prefix of a library that \
             matches the features, or build with the feature `device` alone.",
            library.display(),
            if variant == "hjelmn" {
                "exports"
            } else {
                "lacks"
            },
        )),
        None => Ok(("none", PathBuf::new())),
    }
}

fn enabled(feature: &str) -> bool {
    env::var_os(format!("CARGO_FEATURE_{}", feature.to_uppercase())).is_some()
}

fn under_prefix(prefix: &Path) -> Result<(&'static str, PathBuf), String> {
    let folders = [
        "lib64",
        "lib",
        &format!("lib/{}-linux-gnu", target_arch()),
        "",
    ];
    // Cargo runs this script in the package's folder, not where the user typed the path.
    if prefix.is_relative() {
        return Err(format!(
            "XPMEM_DIR is {}, a relative path. Set it to an absolute one, or unset it.",
            prefix.display()
        ));
    }
    first_library(folders.map(|folder| prefix.join(folder))).ok_or_else(|| {
        format!(
            "XPMEM_DIR is {}, but no libxpmem that can be linked is in it, or in its lib64 or lib. \
             Set XPMEM_DIR to the prefix that holds lib/libxpmem.so, or unset it: the library is \
             then looked for at run time.",
            prefix.display()
        )
    })
}

fn on_this_machine() -> Option<(&'static str, PathBuf)> {
    let from_pkg_config = ["cray-xpmem", "xpmem"].into_iter().flat_map(|package| {
        let mut config = pkg_config::Config::new();
        config.cargo_metadata(false).env_metadata(true);
        config
            .probe(package)
            .map_or(Vec::new(), |found| found.link_paths)
    });
    let system = places::system_folders(&target_arch());
    let usual = places::FOLDERS.map(PathBuf::from);
    first_library(from_pkg_config.chain(usual).chain(system))
}

fn target_arch() -> String {
    env::var("CARGO_CFG_TARGET_ARCH").expect("Cargo names the target")
}

fn first_library(folders: impl IntoIterator<Item = PathBuf>) -> Option<(&'static str, PathBuf)> {
    folders
        .into_iter()
        .flat_map(|folder| places::NAMES.map(|name| folder.join(name)))
        .filter(|library| library.is_file())
        .find_map(|library| Some((variant_of(&library)?, library)))
}

fn variant_of(library: &Path) -> Option<&'static str> {
    if links(library, "xpmem_init") {
        Some("hjelmn")
    } else if links(library, "xpmem_make_2") || links(library, "xpmem_make") {
        Some("hpe")
    } else {
        None
    }
}

/// Whether a program that calls `symbol` links against `library`. It is never run.
fn links(library: &Path, symbol: &str) -> bool {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let source = out.join("probe.c");
    let program = format!("int {symbol}(void);\nint main(void) {{ return {symbol}(); }}\n");
    fs::write(&source, program).expect("OUT_DIR is writable");
    cc::Build::new()
        .cargo_metadata(false)
        .get_compiler()
        .to_command()
        .args([&source, library])
        .args(["-Wl,--allow-shlib-undefined", "-o"])
        .arg(out.join("probe"))
        .output()
        .is_ok_and(|linker| linker.status.success())
}
