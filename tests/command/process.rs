//! `xpshm run` stands between nobody and the command.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Output, Stdio};

use crate::support::each;
use crate::{User, XPSHM, stdout};

fn run<S: AsRef<OsStr>>(user: &User, words: &[S]) -> Output {
    let mut command = user.command(XPSHM);
    command.args(["run", "--"]).args(words).output().unwrap()
}

#[test]
fn passes_on_arguments_and_variables_byte_for_byte() {
    let user = User::new();
    let words: [&[u8]; 7] = [b"printf", b"%s|", b"", b"a b", b"--", b"--help", b"\xff$x"];
    let output = run(&user, &words.map(OsStr::from_bytes));
    assert_eq!(output.stdout, b"|a b|--|--help|\xff$x|");
    assert_eq!(output.stderr, b"");

    let mut command = user.command(XPSHM);
    command.env("ODD", OsStr::from_bytes(b"\xfe"));
    let output = command.args(["run", "printenv", "ODD"]).output().unwrap();
    assert_eq!(output.stdout, b"\xfe\n");
}

#[test]
fn becomes_the_command() {
    let user = User::new();
    let mut command = user.command(XPSHM);
    command.args(["run", "sh", "-c", "echo $$; exit 42"]);
    let child = command.stdout(Stdio::piped()).spawn().unwrap();
    let pid = child.id();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout, format!("{pid}\n").as_bytes());
    assert_eq!(output.status.code(), Some(42));
    assert_eq!(
        run(&user, &["sh", "-c", "kill $$"]).status.signal(),
        Some(15)
    );
}

#[test]
fn keeps_ignored_and_blocked_signals() {
    let settings = [
        "--default-signal",
        "--ignore-signal=PIPE",
        "--ignore-signal=INT,HUP,CHLD,SEGV,BUS",
        "--block-signal=USR1,PIPE",
    ];
    each(settings, |setting| {
        let state = |wrapper: &[&str]| {
            let user = User::new();
            let mut command = user.command("env");
            command.arg(setting).args(wrapper);
            stdout(command.args(["sed", "-En", "/^Sig(Blk|Ign)/p", "/proc/self/status"]))
        };
        assert_eq!(state(&[XPSHM, "run", "--"]), state(&[]));
        assert_eq!(state(&[XPSHM, "run", "--summary", "--"]), state(&[]));
    });
}

#[test]
fn fails_as_a_shell_does() {
    let user = User::new();
    user.write("notes", "");
    each(
        [("no-such-program", 127), ("./notes", 126)],
        |&(program, code)| {
            let output = run(&user, &[program]);
            assert_eq!(output.status.code(), Some(code));
            assert!(String::from_utf8_lossy(&output.stderr).contains(program));
        },
    );
}
