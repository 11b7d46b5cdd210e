//! `xpshm env`.

use crate::no_harm::program;
use crate::support::{Job, Mpi, each};
use crate::{User, XPSHM, assert_carried, stdout, variables};

#[test]
fn each_shell_gets_what_run_would_set() {
    let rows = [
        ("dash", r#"eval "$(xpshm env)"; env"#),
        ("tcsh", "eval \"`xpshm env --shell csh`\"; env"),
        ("fish", "xpshm env --shell fish | source; env"),
    ];
    let folder = r#"a  b'c"$HOME`id`$(id)!!\'\\;*{x,y}#é"#;
    each(rows, |&(shell, script)| {
        let user = User::new();
        std::os::unix::fs::symlink(XPSHM, user.path("xpshm")).unwrap();
        let run = |program: &str, arguments: &[&str]| {
            let mut command = user.command(program);
            command.envs([("PATH", ".:/usr/bin"), ("LANG", "C.UTF-8")]);
            command.env("UCX_XPSHM_REPORT", folder);
            variables(&stdout(command.args(arguments)))
        };
        let set = run(shell, &["-c", script]);
        assert_eq!(set["UCX_XPSHM_REPORT"], user.path(folder).to_str().unwrap());
        for (name, value) in run(XPSHM, &["run", "env"]) {
            assert_eq!(set[&name], value);
        }
    });
}

#[test]
fn a_plain_mpirun_is_then_carried() {
    let mpi = Mpi::OpenMpi;
    let script = r#"eval "$("$0" env)" && "$1" -n 2 "$2""#;
    let job = mpi.permit(Job::new("bash")).args(["-c", script, XPSHM]);
    let outcome = job.arg(mpi.mpirun()).arg(program(mpi)).run();
    assert_carried(&outcome, 2);
    assert_eq!(outcome.stderr, "");
}
