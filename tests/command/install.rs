//! `xpshm install`, and programs linked against its prefix.

use std::fs;
use std::path::{Path, PathBuf};

use crate::launchers::checked_program;
use crate::support::{Fixture, Job, Mpi, each, prefix};
use crate::{User, XPSHM, assert_carried, source, stdout, variables};

/// A prefix that is no longer where it was installed.
fn moved_prefix(user: &User) -> PathBuf {
    fs::rename(user.install("first", &[]), user.path("moved")).unwrap();
    user.path("moved")
}

fn pkg_config(user: &User, prefix: &Path, package: &str) -> Vec<String> {
    let mut command = user.command("pkg-config");
    command.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    let flags = stdout(command.args(["--cflags", "--libs", package]));
    flags.split_whitespace().map(String::from).collect()
}

#[test]
fn a_moved_prefix_runs_jobs_with_its_own_plugin() {
    let (user, mpi) = (User::new(), Mpi::OpenMpi);
    let prefix = moved_prefix(&user);
    let xpshm = prefix.join("bin/xpshm");
    let set = variables(&stdout(user.command(&xpshm).args(["run", "env"])));
    let plugin = prefix.join("lib/libuct_xpshm.so");
    assert_eq!(Path::new(&set["LD_PRELOAD"]), plugin);
    let job = mpi.launch(2).arg(xpshm).arg("run");
    assert_carried(&job.arg(checked_program(mpi)).run(), 2);
}

#[test]
fn ucx_finds_the_plugin_by_its_plugin_path() {
    let (user, mpi) = (User::new(), Mpi::CondaOpenMpi);
    let job = mpi.launch_over_ucx(2).arg(checked_program(mpi));
    let job = job.env("UCX_PLUGIN_PATH", moved_prefix(&user).join("lib"));
    assert_carried(&job.run(), 2);
}

#[test]
fn the_modulefile_man_page_and_completions_work() {
    let user = User::new();
    let prefix = moved_prefix(&user);
    let script = r#"
        eval "$(MODULEPATH=$0/share/modulefiles modulecmd bash load xpshm)"
        command -v xpshm
        pkg-config --modversion xpshm
        man -w xpshm xpshm-run
        . "$XPSHM_ROOT/share/bash-completion/completions/xpshm"
        COMP_WORDS=(xpshm ru) COMP_CWORD=1
        _xpshm xpshm ru xpshm
        echo "${COMPREPLY[@]}""#;
    let printed = stdout(user.command("bash").args(["-ec", script]).arg(&prefix));
    let (prefix, version) = (prefix.display(), env!("CARGO_PKG_VERSION"));
    let pages = format!("{prefix}/share/man/man1/xpshm.1\n{prefix}/share/man/man1/xpshm-run.1");
    assert_eq!(
        printed,
        format!("{prefix}/bin/xpshm\n{version}\n{pages}\nrun\n")
    );
}

#[test]
fn the_modulefile_hides_no_man_page() {
    let user = User::new();
    let ours = moved_prefix(&user);
    let lmod = prefix("lmod").join("lmod/lmod/libexec/lmod");
    let script = r#"
        export MODULEPATH=$0/share/modulefiles
        eval "$("$1" bash load xpshm)"
        man -w xpshm
        manpath -q | grep -qE '(^|:)/usr/share/man(:|$)'
        eval "$("$1" bash unload xpshm)"
        echo "${MANPATH-unset}""#;
    each([Path::new("modulecmd"), &lmod], |modules| {
        for manpath in [None, Some("/usr/share/man")] {
            let mut shell = user.command("bash");
            shell.envs(manpath.map(|value| ("MANPATH", value)));
            let printed = stdout(shell.args(["-ec", script]).arg(&ours).arg(modules));
            let (ours, after) = (ours.display(), manpath.unwrap_or("unset"));
            assert_eq!(printed, format!("{ours}/share/man/man1/xpshm.1\n{after}\n"));
        }
    });
}

#[test]
fn a_staged_install_is_readable_by_all_under_any_umask() {
    let user = User::new();
    let script =
        r#"umask 077; "$0" install --destdir staged-here --prefix /opt/xpshm --with-libxpmem"#;
    stdout(user.command("sh").args(["-c", script, XPSHM]));
    let find = "find staged-here ! -type l ! -perm 644 ! -perm 755; ! grep -rl staged-here .";
    assert_eq!(stdout(user.command("sh").args(["-c", find])), "");
    let xpshm = user.path("staged-here/opt/xpshm/bin/xpshm");
    stdout(user.command(xpshm).arg("--version"));
}

#[test]
fn uninstall_removes_only_what_was_installed() {
    let user = User::new();
    user.write("first/bin/other", "");
    fs::create_dir(user.path("first/include")).unwrap();
    user.install("first", &["--with-libxpmem"]);
    let prefix = moved_prefix(&user);
    user.write("moved/lib/pkgconfig/cray-xpmem.pc", "the site's own");
    fs::remove_file(prefix.join("lib/libxpmem.so")).unwrap();

    let job = Job::new(prefix.join("bin/xpshm")).args(["uninstall", "--prefix"]);
    let outcome = job.arg(&prefix).run();
    assert!(outcome.stderr.contains("cray-xpmem.pc"), "{outcome}");
    let left = stdout(user.command("sh").args(["-c", "cd moved; find * | sort"]));
    let others = "bin bin/other include lib lib/pkgconfig lib/pkgconfig/cray-xpmem.pc";
    assert_eq!(left.lines().collect::<Vec<_>>().join(" "), others);

    let whole = user.install("whole", &[]);
    stdout(user.command(XPSHM).args(["uninstall", "--prefix", "whole"]));
    assert!(!whole.exists());
}

#[test]
fn uninstall_needs_a_manifest_that_stays_in_the_prefix() {
    let user = User::new();
    let files = [user.write("notes", ""), user.write("prefix/bin/xpshm", "")];
    let refusal = || {
        let job = Job::new(XPSHM).args(["uninstall", "--prefix"]);
        let outcome = job.arg(user.path("prefix")).try_run();
        assert!(
            outcome.code == 1 && files.iter().all(|it| it.exists()),
            "{outcome}"
        );
        outcome.stderr
    };
    assert!(refusal().contains("manifest.json does not exist"));
    let manifest = r#"{"files": {"../notes": 0}, "folders": []}"#;
    user.write("prefix/share/xpshm/manifest.json", manifest);
    assert!(refusal().contains("../notes is not under the prefix"));
}

#[test]
fn an_installed_command_installs_over_itself() {
    let user = User::new();
    let xpshm = user.install("prefix", &[]).join("bin/xpshm");
    stdout(user.command(&xpshm).args(["install", "--prefix", "prefix"]));
    assert!(fs::read(xpshm).unwrap() == fs::read(XPSHM).unwrap());
}

#[test]
fn names_the_file_that_it_cannot_write() {
    let user = User::new();
    let prefix = user.write("a-file", "kept");
    let job = Job::new(XPSHM).args(["install", "--prefix"]).arg(&prefix);
    let outcome = job.try_run();
    assert_eq!(outcome.code, 1);
    assert!(outcome.stderr.contains("a-file/lib"), "{outcome}");
    assert_eq!(fs::read_to_string(prefix).unwrap(), "kept");
}

#[test]
fn linking_is_as_good_as_preloading() {
    let user = User::new();
    let ours = pkg_config(&user, &moved_prefix(&user), "xpshm");
    let ring = vec![source("examples/c/ring.c").display().to_string()];
    // With libuct first, its own symbols win over the plugin's.
    let ucx = ["-Wl,--no-as-needed", "-lucp", "-luct", "-Wl,--as-needed"].map(String::from);
    let ucx = ucx.to_vec();
    let orders = [
        vec![&ring, &ours],
        vec![&ours, &ring],
        vec![&ring, &ucx, &ours],
        vec![&ours, &ucx, &ring],
    ];
    each([Mpi::OpenMpi, Mpi::Mpich, Mpi::CondaOpenMpi], |&mpi| {
        for order in &orders {
            let fixture = Fixture::new("ring", &[]).flags(["-Wl,--as-needed"]);
            let program = mpi.build(fixture.flags(order.iter().copied().flatten()));
            let job = mpi.launch(2).env("UCX_TLS", "sm,self");
            assert_carried(&job.arg(&program).run(), 2);
            // It names a temporary prefix, so no later run can use it.
            fs::remove_dir_all(program.parent().unwrap()).unwrap();
        }
    });
}

#[test]
fn libxpmem_comes_on_request_and_stays_out_of_the_plugin() {
    let user = User::new();
    assert!(!user.install("plain", &[]).join("lib/libxpmem.so").exists());
    let prefix = user.install("full", &["--with-libxpmem"]);
    let client = "#include <xpmem.h>\nint main(void) { return xpmem_init(); }\n";
    let mut compile = user.command("cc");
    compile
        .args(["-Wall", "-Werror"])
        .arg(user.write("client.c", client));
    stdout(compile.args(pkg_config(&user, &prefix, "cray-xpmem")));

    let headers = |file: &Path| stdout(user.command("readelf").args(["-Wds"]).arg(file));
    assert!(headers(&user.path("a.out")).contains("[libxpmem.so.0]"));
    let plugin = headers(&prefix.join("lib/libuct_xpshm.so"));
    assert!(plugin.contains("soname: [libuct_xpshm.so]") && plugin.contains("NODELETE"));
    for file in [plugin, headers(&prefix.join("bin/xpshm"))] {
        assert!(!file.contains(" xpmem_init\n") && !file.contains("[libxpmem"));
    }
}

#[test]
fn a_linked_program_keeps_the_nodes_own_libxpmem() {
    let user = User::new();
    let ours = pkg_config(&user, &user.install("full", &["--with-libxpmem"]), "xpshm");
    let real = prefix("xpmem").join("lib").display().to_string();
    let client = "int xpmem_version(void);\nint main(void) { return xpmem_version(); }\n";
    let mut compile = user.command("cc");
    compile.arg(user.write("client.c", client)).args(ours);
    stdout(compile.args([
        format!("-L{real}"),
        format!("-Wl,-rpath,{real}"),
        "-lxpmem".into(),
    ]));
    let loaded = stdout(user.command("ldd").arg(user.path("a.out")));
    assert!(
        loaded.contains(&format!("libxpmem.so.0 => {real}/")),
        "{loaded}"
    );
    assert!(loaded.contains("libuct_xpshm.so => /"), "{loaded}");
}
