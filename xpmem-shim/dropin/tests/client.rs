//! A C client, built against the real open header and library, runs on the drop-in.

#[path = "../../tests/support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use support::{compile, in_vm, real_library, real_prefix, stand_in, stdout_of};
use tempfile::TempDir;

fn package() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn build_client(flags: &[&str]) -> PathBuf {
    compile(
        &package().join("tests/fixtures/client.c"),
        "client",
        &[flags, &["-pthread"]].concat(),
    )
}

fn client() -> PathBuf {
    let include = format!("-I{}/include", real_prefix().display());
    build_client(&[&include, real_library().to_str().unwrap()])
}

/// A prefix with a copy of the drop-in.
struct Install(TempDir);

impl Install {
    fn new() -> Self {
        let install = Self(tempfile::tempdir().unwrap());
        for (from, to) in [
            (
                env::current_exe().unwrap().with_file_name("libxpmem.so"),
                "lib/libxpmem.so.0",
            ),
            (package().join("include/xpmem.h"), "include/xpmem.h"),
            (
                package().join("cray-xpmem.pc"),
                "lib/pkgconfig/cray-xpmem.pc",
            ),
        ] {
            let to = install.0.path().join(to);
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            fs::copy(from, to).unwrap();
        }
        std::os::unix::fs::symlink("libxpmem.so.0", install.library().with_extension("")).unwrap();
        install
    }

    fn library(&self) -> PathBuf {
        self.0.path().join("lib/libxpmem.so.0")
    }

    /// The client on this drop-in, with the folders of `others` behind it on the loader's path.
    fn run(&self, client: &Path, others: &[&Path]) -> Command {
        let own = self.library();
        let folders = [&[own.as_path()], others]
            .concat()
            .into_iter()
            .map(|library| library.parent().unwrap());
        let mut command = Command::new("timeout");
        command
            .arg("120")
            .arg(client)
            .env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap());
        command
    }
}

#[track_caller]
fn assert_loaded(stdout: &str, library: &Path) {
    assert!(
        stdout.contains(library.canonicalize().unwrap().to_str().unwrap()),
        "no {}:\n{stdout}",
        library.display()
    );
}

#[test]
fn it_exports_the_open_interface_and_nothing_else() {
    let symbols = stdout_of(
        Command::new("nm")
            .args(["-Dj", "--defined-only"])
            .arg(Install::new().library()),
    );
    let expected = [
        "attach",
        "detach",
        "get",
        "init",
        "make",
        "release",
        "remove",
        "shim_drop_in",
        "version",
    ];
    assert_eq!(
        symbols.lines().collect::<Vec<_>>(),
        expected.map(|name| format!("xpmem_{name}"))
    );
}

#[test]
fn a_client_builds_with_its_header_and_pkg_config_file() {
    let install = Install::new();
    let flags = stdout_of(
        Command::new("pkg-config")
            .args(["--cflags", "--libs", "cray-xpmem"])
            .env("PKG_CONFIG_PATH", install.0.path().join("lib/pkgconfig")),
    );
    let client = build_client(&flags.split_whitespace().collect::<Vec<_>>());
    assert_loaded(
        &stdout_of(&mut install.run(&client, &[])),
        &install.library(),
    );
    fs::remove_dir_all(client.parent().unwrap()).unwrap();
}

#[test]
fn it_never_resolves_to_itself_or_to_a_copy() {
    let (install, copy, broken) = (
        Install::new(),
        Install::new(),
        stand_in(&["-DWILD_ADDRESS"]),
    );
    for named in [PathBuf::new(), install.library(), copy.library()] {
        let mut command = install.run(&client(), &[&copy.library(), &broken]);
        let stdout = stdout_of(
            command
                .env("XPMEM_SHIM_LIBRARY", named)
                .env("XPMEM_SHIM_VARIANT", "hpe"),
        );
        assert_loaded(&stdout, &broken);
        assert!(stdout.contains("no XPMEM: "), "{stdout}");
    }
}

#[test]
fn a_wrong_setting_is_named_once() {
    let install = Install::new();
    for (name, value, message) in [
        (
            "XPMEM_SHIM_VARIANT",
            "sgi",
            "XPMEM_SHIM_VARIANT is \"sgi\", but it takes auto, hjelmn",
        ),
        (
            "XPMEM_SHIM_LIBRARY",
            "/nonexistent.so",
            "cannot use /nonexistent.so",
        ),
    ] {
        let output = install
            .run(&client(), &[])
            .env(name, value)
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && stderr.matches(message).count() == 1,
            "{stderr}"
        );
    }
}

#[test]
#[ignore = "needs the VM"]
fn vm_the_client_runs_over_every_variant() {
    let client = client();
    let shapes: [&[&str]; 3] = [&[], &["-DPLAIN"], &["-DNO_MAXADDR", "-DINTERRUPTED"]];
    let libraries = [&shapes.map(stand_in)[..], &[real_library()]].concat();
    in_vm(|| {
        let install = Install::new();
        let passes = |command: &mut Command, variant| {
            let stdout = stdout_of(command.env("XPMEM_SHIM_VARIANT", variant));
            assert!(
                stdout.ends_with("all checks passed\n"),
                "{command:?}: {stdout}"
            );
            stdout
        };
        // The client's expectations are those that the real library meets.
        passes(
            Command::new(&client).env("LD_LIBRARY_PATH", real_prefix().join("lib")),
            "",
        );

        assert_loaded(
            &passes(&mut install.run(&client, &[]), "device"),
            &install.library(),
        );
        for library in &libraries {
            let variant = if *library == real_library() {
                "hjelmn"
            } else {
                "hpe"
            };
            let stdout = passes(&mut install.run(&client, &[library]), variant);
            assert_loaded(&stdout, &install.library());
            assert_loaded(&stdout, library);
        }
        let mut named = install.run(&client, &[]);
        assert_loaded(
            &passes(named.env("UCX_XPSHM_LIBRARY", &libraries[0]), "auto"),
            &libraries[0],
        );
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_it_outlasts_a_shortage_exports_nothing_and_spares_the_programs_files() {
    let client = client();
    let without_remove = stand_in(&["-DMINIMAL"]);
    in_vm(|| {
        let install = Install::new();
        for (variant, library) in [
            ("device", PathBuf::new()),
            ("hjelmn", real_library()),
            ("hpe", without_remove),
        ] {
            let mut command = install.run(&client, &[]);
            command
                .env("XPMEM_SHIM_VARIANT", variant)
                .env("XPMEM_SHIM_LIBRARY", library);
            assert_eq!(stdout_of(command.arg("guest")), "all checks passed\n");
        }
    });
}
