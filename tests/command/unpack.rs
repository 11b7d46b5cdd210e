//! A command that has no plugin beside it, as after `cargo install`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::support::{each, plugin};
use crate::{User, XPSHM, stdout};

const SHOW: [&str; 3] = ["run", "printenv", "LD_PRELOAD"];

fn lone_command(user: &User) -> PathBuf {
    let command = user.install("prefix", &[]).join("bin/xpshm");
    fs::remove_dir_all(user.path("prefix/lib")).unwrap();
    command
}

/// The file that `xpshm` preloads, which must be the plugin.
#[track_caller]
fn preloaded(xpshm: &mut Command) -> PathBuf {
    let output = xpshm.args(SHOW).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let path = String::from_utf8(output.stdout).unwrap();
    let path = Path::new(path.trim_end());
    assert!(fs::read(path).unwrap() == fs::read(plugin()).unwrap());
    path.into()
}

#[test]
fn many_ranks_unpack_one_file_at_once() {
    let user = User::new();
    let xpshm = lone_command(&user);
    let start = |_| {
        let mut rank = user.command(&xpshm);
        rank.args(SHOW)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        rank.spawn().unwrap()
    };
    let ranks: Vec<_> = (0..128).map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|r| r.wait_with_output()).collect();

    let file = preloaded(&mut user.command(&xpshm));
    assert!(file.starts_with(user.path(".cache/xpshm/plugins")));
    assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    for output in outputs.into_iter().map(Result::unwrap) {
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert_eq!(output.stdout, format!("{}\n", file.display()).as_bytes());
    }
}

#[test]
fn replaces_a_damaged_copy() {
    let user = User::new();
    let xpshm = lone_command(&user);
    let file = preloaded(&mut user.command(&xpshm));
    fs::write(&file, "cut short").unwrap();
    assert_eq!(preloaded(&mut user.command(&xpshm)), file);
}

#[test]
fn passes_over_a_cache_that_others_can_write_to() {
    let user = User::new();
    let xpshm = lone_command(&user);
    let cache = user.path(".cache/xpshm/plugins");
    fs::create_dir_all(&cache).unwrap();
    fs::set_permissions(&cache, Permissions::from_mode(0o777)).unwrap();
    let file = preloaded(user.command(&xpshm).env("TMPDIR", user.path("tmp")));
    assert!(file.starts_with(user.path("tmp")));
}

#[test]
fn passes_over_a_read_only_or_noexec_home() {
    each(["ro", "noexec"], |option| {
        let user = User::new();
        let xpshm = lone_command(&user);
        let script = r#"mkdir .cache && mount -t tmpfs -o "$0" none .cache && "$@""#;
        let mut command = user.command("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script, option]);
        let file = preloaded(command.arg(xpshm).env("TMPDIR", user.path("tmp")));
        assert!(file.starts_with(user.path("tmp")));
    });
}

#[test]
fn works_from_a_path_that_ld_preload_cannot_hold() {
    each(["my prefix", "a:b", "$LIB"], |name| {
        let user = User::new();
        let xpshm = user.install(name, &[]).join("bin/xpshm");
        assert!(preloaded(&mut user.command(&xpshm)).starts_with(user.path(".cache")));

        let mut command = user.command(&xpshm);
        command.envs([("HOME", user.path(name)), ("TMPDIR", user.path("tmp"))]);
        assert!(preloaded(&mut command).starts_with(user.path("tmp")));
    });
}

#[test]
fn unpacks_nothing_when_the_plugin_is_at_hand() {
    let user = User::new();
    stdout(user.command(XPSHM).args(SHOW));
    assert!(!user.path(".cache").exists());
}
