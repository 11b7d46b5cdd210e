//! The contract of `ci/vm`, on which every test with a module rests.

mod support;

use std::fs;
use std::process::Command;

fn vm() -> Command {
    Command::new(support::workspace().join("ci/vm"))
}

#[test]
fn wrong_use_is_told_from_a_failing_command() {
    for (arguments, module, message) in [
        (&["--"][..], "", "no command"),
        (
            &["--timeout", "soon", "--", "true"],
            "",
            "--timeout takes a number",
        ),
        (
            &["--share", "/nonexistent", "--", "true"],
            "",
            "is not a folder",
        ),
        (&["--", "true"], "", "set XPMEM_KO"),
        (&["--", "true"], "/nonexistent.ko", "is not a file"),
    ] {
        let output = vm()
            .args(arguments)
            .env("XPMEM_KO", module)
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(125) && stderr.contains(message),
            "{stderr}"
        );
    }
}

#[test]
#[ignore = "needs the VM"]
fn vm_passes_everything_on_and_changes_only_shared_folders() {
    let [private, shared] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(private.path().join("file"), "host\n").unwrap();
    let script = r#"cat file; echo guest | tee file "$1/file" >/dev/null; echo "$ODD" >&2; sleep 999 & exit 7"#;
    let output = vm()
        .arg("--share")
        .arg(shared.path())
        .args(["--", "sh", "-c", script, "sh"])
        .arg(shared.path())
        .env("ODD", "a 'b'\n$c")
        .current_dir(&private)
        .output()
        .unwrap();
    assert!(output.stderr.ends_with(b"a 'b'\n$c\n"), "{output:?}");
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(7), &b"host\n"[..])
    );
    assert_eq!(fs::read(private.path().join("file")).unwrap(), b"host\n");
    assert_eq!(fs::read(shared.path().join("file")).unwrap(), b"guest\n");
}
