//! `xpshm compare`. No test here depends on how long a run takes.

use serde_json::Value;

use crate::launchers::checked_program;
use crate::support::{Job, Mpi};
use crate::{User, XPSHM};

fn compare(options: &[&str]) -> Job {
    Mpi::OpenMpi
        .permit(Job::new(XPSHM))
        .arg("compare")
        .args(options)
}

/// A script that does `step`, and then runs a job of two ranks.
fn then_a_job(job: Job, step: &str) -> Job {
    let script = format!(r#"{step}; exec "$0" -n 2 "$1""#);
    let job = job.args(["--", "sh", "-c", &script]);
    job.arg(Mpi::OpenMpi.mpirun())
        .arg(checked_program(Mpi::OpenMpi))
}

#[test]
fn interleaves_the_runs_and_gives_each_the_whole_input() {
    let input = User::new();
    let job = Job::new("sh")
        .args(["-c", r#""$@" <"$0""#])
        .arg(input.write("input", "deck\n"));
    let job = Mpi::OpenMpi
        .permit(job)
        .args([XPSHM, "compare", "--pairs", "2", "--json"]);
    let outcome = then_a_job(
        job,
        r#"read -r line; echo "saw $line${LD_PRELOAD:+ and plugin}""#,
    )
    .run();

    assert!(
        outcome
            .stderr
            .starts_with("xpshm: the job will run 4 times"),
        "{outcome}"
    );
    let seen: Vec<&str> = outcome
        .stderr
        .lines()
        .filter(|it| it.starts_with("saw"))
        .collect();
    let (with, without) = ("saw deck and plugin", "saw deck");
    assert_eq!(seen, [with, without, without, with]);
    assert_eq!(outcome.reports.len(), 4, "{outcome}");

    let result: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let figure = |value: &Value| value.as_f64().unwrap();
    let ratio = |pair: usize| {
        figure(&result["seconds_without"][pair]) / figure(&result["seconds_with"][pair])
    };
    let middle = (ratio(0) + ratio(1)) / 2.0;
    assert!((figure(&result["ratio"]["median"]) - middle).abs() < 1e-9);
    let cma = figure(&result["bytes"]["cma"]);
    assert!(0.0 < cma && cma < outcome.bytes().cma as f64, "{outcome}");
}

#[test]
fn gives_no_ratio_if_a_run_fails_or_nothing_is_carried() {
    let rows = [
        (compare(&["true"]), "carried nothing"),
        (
            compare(&["sh", "-c", "exit 3"]),
            "with the plugin: it failed (exit status: 3)",
        ),
        (compare(&["no-such-program"]), "cannot run no-such-program"),
        (compare(&["true"]).plugin(), "no run would be a plain one"),
        (
            then_a_job(compare(&[]), r#"[ "$LD_PRELOAD" ] || exit 4"#),
            "run 2 of 10, without the plugin: it failed",
        ),
    ];
    for (job, message) in rows {
        let outcome = job.try_run();
        assert!(
            outcome.code == 1 && outcome.stderr.contains(message),
            "{outcome}"
        );
        assert!(!outcome.stdout.contains("ratio"), "{outcome}");
    }
}

#[test]
fn ends_when_interrupted_even_if_the_job_succeeds() {
    let script = "trap 'exit 0' TERM; kill $PPID; while :; do sleep 0.05; done";
    let outcome = compare(&["sh", "-c", script]).try_run();
    assert_eq!(outcome.code, 128 + 15, "{outcome}");
}
