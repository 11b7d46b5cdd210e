//! Settings as people type them, which the launcher and UCX must read alike.

use std::fs;

use crate::support::{Ucx, each, plugin};
use crate::{User, XPSHM, stdout, variables};

/// Whether `xpshm run` takes the plugin to be on, and what it says.
fn by_launcher(user: &User, given: &[(&str, &str)]) -> (bool, String) {
    let mut command = user.command(XPSHM);
    command.envs(given.to_vec());
    let output = command.args(["run", "--quiet", "env"]).output().unwrap();
    let set = variables(&String::from_utf8_lossy(&output.stdout));
    let said = String::from_utf8(output.stderr).unwrap();
    (set.contains_key("UCX_ALLOC_PRIO"), said)
}

fn is_on_in(ucx: Ucx, user: &User) -> bool {
    let mut info = user.command(ucx.prefix().join("bin/ucx_info"));
    info.env("LD_PRELOAD", plugin()).env("UCX_MODULES", "none");
    stdout(info.args(["-p", "-u", "t"])).contains("xpshm/memory")
}

#[test]
fn the_launcher_and_ucx_read_a_file_alike() {
    let utf16: Vec<u8> = b"UCX_XPSHM_ENABLE=n".iter().flat_map(|&c| [c, 0]).collect();
    let rows: [(&[u8], bool, &str); 11] = [
        (b"UCX_XPSHM_ENABLE=n # off\n", false, ""),
        (b"UCX_XPSHM_ENABLE = \"n\"\t; off", false, ""),
        (b"\xef\xbb\xbfUCX_XPSHM_ENABLE=n\r\n", false, ""),
        (b"# caf\xe9\n[site]\n  UCX_XPSHM_ENABLE: No\n", false, ""),
        (b"UCX_XPSHM_ENABLE=y\n n\n", false, ""),
        (b"#UCX_XPSHM_ENABLE=n\nUCX_XPSHM_MAX_PINNED=1.5g", true, ""),
        (
            b"\nexport UCX_XPSHM_ENABLE=n\n",
            true,
            "line 2: UCX passes over",
        ),
        (
            b"A=1\n  UCX_XPSHM_ENABLE=n\n",
            true,
            "line 2: UCX takes an indented",
        ),
        (b"UCX_XPSHM_ENABLE n\n", true, "line 1: it has no `=`"),
        (
            b"ucx_xpshm_enable=n\n",
            true,
            "did you mean UCX_XPSHM_ENABLE?",
        ),
        (&utf16, true, "line 1: UCX cannot read UTF-16"),
    ];
    each(rows, |&(text, is_on, message)| {
        let user = User::new();
        fs::write(user.path("ucx.conf"), text).unwrap();
        let (steered, said) = by_launcher(&user, &[]);
        assert_eq!(steered, is_on);
        assert_eq!(said.lines().count(), usize::from(!message.is_empty()));
        assert!(said.is_empty() || said.contains("/ucx.conf, ") && said.contains(message));
        for ucx in [Ucx::OLDEST, Ucx::NEWEST] {
            assert_eq!(is_on_in(ucx, &user), is_on, "{ucx:?}");
        }
    });
}

#[test]
fn a_refused_value_is_given_with_its_file_and_line() {
    let user = User::new();
    let file = user.write("ucx.conf", "\n\nUCX_XPSHM_SLOTS=3\n");
    let wanted = format!("{}, line 3: UCX_XPSHM_SLOTS cannot be '3'", file.display());
    assert!(by_launcher(&user, &[]).1.contains(&wanted));
}

#[test]
fn only_the_environment_keeps_a_hash_in_a_path() {
    let user = User::new();
    user.write("ucx.conf", "UCX_XPSHM_REPORT=run #1\n");
    for (given, folder) in [
        (None, "run"),
        (Some(("UCX_XPSHM_REPORT", "run #1")), "run #1"),
    ] {
        let mut command = user.command(XPSHM);
        let set = variables(&stdout(command.envs(given).args(["run", "env"])));
        assert_eq!(set["UCX_XPSHM_REPORT"], user.path(folder).to_str().unwrap());
    }
}

#[test]
fn a_misspelt_name_gets_a_suggestion() {
    let rows = [
        ("UCX_XPSHM_COPERATE", "UCX_XPSHM_COOPERATE?"),
        ("UCX_XPSHM_ENABLED", "UCX_XPSHM_ENABLE?"),
        ("XPSHM_REPORT", "UCX_XPSHM_REPORT?"),
        ("UCX_XPSHM_QUITE_ANOTHER", "is not a setting\n"),
    ];
    each(rows, |&(name, ending)| {
        let said = by_launcher(&User::new(), &[(name, "n")]).1;
        assert!(said.contains(name) && said.contains(ending), "{said}");
    });

    let user = User::new();
    let listing = stdout(user.command(XPSHM).args(["run", "ucx_info", "-c"]));
    let all = variables(&listing);
    let all: Vec<(&str, &str)> = all.iter().map(|(k, v)| (&**k, &**v)).collect();
    assert_eq!(by_launcher(&user, &all).1, "");

    let mut doctor = user.command(XPSHM);
    let page = stdout(doctor.env("UCX_XPSHM_ENABLED", "n").arg("doctor"));
    assert!(page.contains("did you mean UCX_XPSHM_ENABLE?"), "{page}");
}
