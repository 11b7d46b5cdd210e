//! `xpshm doctor`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::no_harm::program;
use crate::support::{Fixture, Mpi, Ucx, each, prefix, vm};
use crate::{User, XPSHM, source, stdout};

/// The findings of `command`, which ends in the path of xpshm.
#[track_caller]
fn findings(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.args(["doctor", "--json"]))).unwrap()
}

#[track_caller]
fn with(variables: &[(&str, &str)]) -> Value {
    findings(User::new().command(XPSHM).envs(variables.to_vec()))
}

#[track_caller]
fn assert_usable(finding: &Value) {
    assert_eq!(finding["usable"], true, "{finding}");
}

#[track_caller]
fn assert_explains(finding: &Value, cause: &str, remedy: &str) {
    let says = |field: &str, words| finding[field].as_str().is_some_and(|it| it.contains(words));
    assert_eq!(finding["usable"], false, "{finding}");
    assert!(says("reason", cause) && says("remedy", remedy), "{finding}");
}

fn text(path: PathBuf) -> String {
    path.display().to_string()
}

fn open_library() -> String {
    text(prefix("xpmem").join("lib/libxpmem.so"))
}

fn shim_fixture(name: &str) -> String {
    let file = text(source("xpmem-shim/tests/fixtures").join(name));
    text(Fixture::new("libstand_in.so", &[&file]).shared().build())
}

#[test]
fn finds_what_works_here() {
    let found = with(&[]);
    for part in ["plugin", "ucx", "mpi", "settings", "carried"] {
        assert_usable(&found[part]);
    }
    assert_usable(&found["paths"]["queue"]);
    assert_usable(&found["paths"]["memfd"]);
    assert_eq!(found["paths"]["shared_by"], "proc");
    let built = xpmem_shim::BUILD_VARIANT.map_or("none", |variant| variant.name());
    assert_eq!(found["build"]["variant"], built);
}

#[test]
fn the_text_gives_cause_and_remedy() {
    let user = User::new();
    let page = stdout(user.command(XPSHM).env("UCX_XPSHM_CMA", "n").arg("doctor"));
    let words = page.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains("queue ok") && words.contains("cma no"),
        "{page}"
    );
    let explanation = "cause: UCX_XPSHM_CMA is off remedy: Set UCX_XPSHM_CMA=y.";
    assert!(words.contains(explanation), "{page}");
}

#[test]
fn names_the_ucx_that_the_loader_would_take() {
    each([Ucx::OLDEST, Ucx(17), Ucx::NEWEST], |ucx| {
        let found = with(&[("LD_LIBRARY_PATH", &text(ucx.lib()))]);
        assert_eq!(found["ucx"]["version"], ucx.release());
        let library = Path::new(found["ucx"]["library"].as_str().unwrap());
        assert!(library.starts_with(ucx.lib().canonicalize().unwrap()));
        assert_usable(&found["plugin"]);
    });
}

#[test]
fn explains_a_ucx_that_does_not_load() {
    let user = User::new();
    user.write("libucp.so.0", "not a library");
    let found = with(&[("LD_LIBRARY_PATH", &text(user.path("")))]);
    assert_explains(&found["ucx"], "libucp.so.0", "1.13 to 1.23");
    assert_explains(&found["plugin"], "no UCX", "1.13 to 1.23");
}

#[test]
fn explains_settings_that_keep_the_plugin_out() {
    each(["tcp,self", "^xpshm"], |list| {
        assert_explains(&with(&[("UCX_TLS", list)])["plugin"], list, "Allow xpshm");
    });
    let user = User::new();
    user.write("ucx.conf", "UCX_XPSHM_ENABLE=n\n");
    let found = findings(&mut user.command(XPSHM));
    assert_explains(&found["plugin"], "ENABLE is off", "ENABLE=y");

    user.write("ucx.conf", "UCX_XPSHM_SLOTS=3\n");
    let output = user
        .command(XPSHM)
        .args(["doctor", "--json"])
        .output()
        .unwrap();
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_explains(&found["settings"], "UCX_XPSHM_SLOTS", "ucx.conf");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn knows_which_mpis_go_through_ucx() {
    let path = |name| format!("{}/bin:/usr/bin", text(prefix(name)));
    let found = with(&[("PATH", &path("openmpi"))]);
    assert_usable(&found["mpi"]);
    assert_eq!(found["mpi"]["name"], "Open MPI");
    assert_eq!(found["ucx"]["version"], Ucx::NEWEST.release());
    let found = with(&[("PATH", &path("openmpi")), ("OMPI_MCA_pml", "ob1")]);
    assert_explains(&found["mpi"], "pml = ob1", "OMPI_MCA_pml=ucx");

    let found = with(&[("PATH", &path("mpich"))]);
    assert_explains(&found["mpi"], "own shared memory", "MPIR_CVAR_NOLOCAL=1");
    assert_usable(&with(&[("PATH", &path("mpich")), ("MPIR_CVAR_NOLOCAL", "1")])["mpi"]);

    let user = User::new();
    std::os::unix::fs::symlink("/usr/bin/mpirun.mpich", user.path("mpirun")).unwrap();
    let found = with(&[("PATH", &text(user.path("")))]);
    assert_eq!(found["mpi"]["name"], "MPICH");
    assert_usable(&found["mpi"]);
    assert_explains(&with(&[("PATH", "")])["mpi"], "no mpirun", "module");
}

#[test]
fn judges_what_the_program_loads() {
    let user = User::new();
    let judge = |path: &str, command: &[&str]| {
        let mut doctor = user.command(XPSHM);
        doctor.args(["doctor", "--json", "--check", "--"]);
        let output = doctor.args(command).env("PATH", path).output().unwrap();
        let found: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(found["carried"]["usable"], output.status.success());
        found
    };
    let found = judge("/usr/bin", &[&text(program(Mpi::CondaOpenMpi))]);
    assert!(found["mpi"]["version"].as_str().unwrap().starts_with("5."));
    assert_eq!(found["ucx"]["version"], Ucx::NEWEST.release());
    assert_usable(&found["carried"]);

    let found = judge("/usr/bin", &[&text(program(Mpi::CondaMpich))]);
    assert_explains(&found["carried"], "own shared memory", "NOLOCAL");

    let script = user.write("job.py", "#!/usr/bin/python3\nopen('ran', 'w')\n");
    let path = format!("{}/bin:/usr/bin", text(prefix("openmpi")));
    let launch = ["mpirun.openmpi", "--mca", "pml", "ob1", &text(script)];
    let found = judge(&path, &launch);
    let library = found["ucx"]["library"].as_str().unwrap();
    assert!(library.starts_with("/usr/lib") && !user.path("ran").exists());
    assert_explains(&found["carried"], "pml = ob1", "pml=ucx");

    let output = user.command(XPSHM).args(["doctor", "true"]).output();
    let complaint = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(
        complaint.contains("no program that links MPI"),
        "{complaint}"
    );
}

#[test]
fn says_when_the_mpi_does_not_go_through_ucx() {
    let modules = [("CRAY_MPICH_DIR", "Cray MPICH"), ("MPT_VERSION", "HPE MPT")];
    each(modules, |(variable, name)| {
        assert_explains(&with(&[(variable, "1")])["mpi"], name, "built with UCX");
    });
    let stand_ins = [
        ("HPE MPT 2.25", "HPE MPT has its own"),
        ("mpirun (Open MPI) 4.1.6", "built without UCX"),
    ];
    each(stand_ins, |(banner, cause)| {
        let user = User::new();
        for tool in ["mpirun", "ompi_info"] {
            let tool = user.write(tool, &format!("#!/bin/sh\necho '{banner}'\n"));
            fs::set_permissions(tool, Permissions::from_mode(0o755)).unwrap();
        }
        let found = with(&[("PATH", &text(user.path("")))]);
        assert_explains(&found["mpi"], cause, "built with UCX");
    });
}

#[test]
fn names_a_library_whether_or_not_it_works() {
    let libraries = [
        ("hjelmn", open_library()),
        ("hpe", shim_fixture("stand_in.c")),
    ];
    each(libraries, |(variant, library)| {
        let found = with(&[("UCX_XPSHM_LIBRARY", library)]);
        assert_eq!(found["xpmem"]["variant"], *variant);
        assert_eq!(found["xpmem"]["library"], **library);
        if !Path::new("/dev/xpmem").exists() {
            assert_explains(&found["xpmem"], "does not exist", "modprobe xpmem");
        }
    });
}

#[test]
fn explains_seccomp() {
    let filter = Fixture::new("deny_cma", &["deny_cma.c"]).build();
    let rows = [
        (libc::EPERM, "profile"),
        (libc::ENOSYS, "profile"),
        (0, "UCX_XPSHM_CMA=n"),
    ];
    each(rows, |&(errno, remedy)| {
        let found = findings(
            User::new()
                .command(&filter)
                .args([&errno.to_string(), XPSHM]),
        );
        assert_explains(&found["paths"]["cma"], "seccomp", remedy);
        assert_eq!(found["paths"]["queue"]["usable"], errno != 0);
    });
}

#[test]
fn explains_namespaces() {
    // A PID namespace alone takes root, if only a user namespace's.
    let found = findings(User::new().command("unshare").args(["-ri", XPSHM]));
    let causes = ["user namespace", "PID namespace", "PID namespace"];
    for (index, cause) in causes.into_iter().enumerate() {
        let paths = &found["containers"][index]["paths"];
        assert_usable(&paths["queue"]);
        assert_eq!(paths["shared_by"], "socket");
        assert_explains(&paths["cma"], cause, "one container");
    }
    let own_network = &found["containers"][3]["paths"];
    assert_explains(&own_network["queue"], "no memory", "UCX_XPSHM_SYSV=y");
    let found = findings(User::new().command(XPSHM).env("UCX_XPSHM_SYSV", "y"));
    assert_eq!(found["containers"][3]["paths"]["shared_by"], "sysv");
}

#[test]
#[ignore = "needs the VM"]
fn vm_doctor_explains_the_module_and_yama() {
    let (hpe, other_major) = (shim_fixture("stand_in.c"), shim_fixture("other_major.c"));
    // With root's capabilities, the kernel would waive the checks that users meet.
    let powerless = |variables: &[(&str, &str)]| {
        let user = User::new();
        let mut command = user.command("/usr/bin/setpriv");
        command.args(["--bounding-set=-all", XPSHM]);
        // Without an MPI or `unshare` to try, the doctor is done sooner.
        findings(command.envs(variables.to_vec()).env("PATH", ""))
    };
    vm::run(|| {
        let rows = [
            ("hjelmn", ("UCX_XPSHM_LIBRARY", &*open_library())),
            ("hpe", ("UCX_XPSHM_LIBRARY", &hpe)),
            ("device", ("UCX_XPSHM_VARIANT", "device")),
        ];
        each(rows, |&(variant, setting)| {
            let found = powerless(&[setting]);
            assert_eq!(found["xpmem"]["variant"], variant);
            let version = found["xpmem"]["module_version"].as_str();
            assert!(version.unwrap().starts_with("2."));
            assert_usable(&found["xpmem"]);
            assert_usable(&found["paths"]["xpmem"]);
        });
        let found = powerless(&[("LD_PRELOAD", &other_major)]);
        assert_explains(&found["xpmem"], "major version 3", "version 2");

        let set_scope = |scope| fs::write("/proc/sys/kernel/yama/ptrace_scope", scope).unwrap();
        set_scope("1");
        assert_usable(&powerless(&[])["paths"]["cma"]);
        let found = powerless(&[("UCX_XPSHM_PTRACER", "n")]);
        assert_explains(&found["paths"]["cma"], "scope 1", "PTRACER=y");
        for scope in ["2", "3"] {
            set_scope(scope);
            let paths = &powerless(&[])["paths"];
            assert_explains(&paths["cma"], &format!("scope {scope}"), "ptrace_scope=1");
            assert_usable(&paths["xpmem"]);
        }

        fs::set_permissions("/dev/xpmem", Permissions::from_mode(0o000)).unwrap();
        assert_explains(&powerless(&[])["xpmem"], "no permission", "chmod 666");
    });
}
