//! How the command turns the heap on.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::XPSHM;
use crate::support::{Job, Mpi, each, heap, plugin};

/// The files in the `LD_PRELOAD` that `job`, an `xpshm run`, gives its command.
fn preloaded(job: Job) -> Vec<String> {
    let outcome = job.args(["--", "printenv", "LD_PRELOAD"]).run();
    let name = |entry| Path::new(entry).file_name().unwrap().display().to_string();
    outcome.stdout.trim().split(':').map(name).collect()
}

#[test]
fn it_is_preloaded_first_and_once_and_only_when_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ucx.conf"), "UCX_XPSHM_HEAP=y\n").unwrap();
    let run = || Job::new(XPSHM).arg("run").env("LD_PRELOAD", "libm.so.6");
    let all = ["libxpshm_heap.so", "libm.so.6", "libuct_xpshm.so"];
    let on = [
        run().arg("--heap"),
        run().arg("--heap").env("UCX_XPSHM_HEAP", "n"),
        run().env("UCX_XPSHM_HEAP", "Yes"),
        run().env("UCX_CONFIG_DIR", folder.path()),
        run().args(["--heap", "--", XPSHM, "run"]),
    ];
    each(on, |job| assert_eq!(preloaded(job.clone()), all));
    let off = [run(), run().arg("--heap").env("UCX_XPSHM_ENABLE", "n")];
    each(off, |job| assert_eq!(preloaded(job.clone()), all[1..]));
}

#[test]
fn it_reaches_another_node() {
    let two_nodes = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cluster/two-nodes");
    let expected = format!("{}:{}\ny\n", heap().display(), plugin().display());
    each([Mpi::OpenMpi, Mpi::CondaOpenMpi], |mpi| {
        let job = mpi.permit(Job::new(&two_nodes).args([XPSHM, "run", "--heap", "--"]));
        let job = job.arg(mpi.mpirun()).args(["-host", "node-b", "-n", "1"]);
        let outcome = job.args(["printenv", "LD_PRELOAD", "UCX_XPSHM_HEAP"]).run();
        assert_eq!(outcome.stdout, expected, "{outcome}");
    });
}

#[test]
fn a_lone_command_unpacks_it_and_a_prefix_has_it() {
    let folder = tempfile::tempdir().unwrap();
    let (lone, prefix) = (folder.path().join("xpshm"), folder.path().join("prefix"));
    Job::new("cp").arg(XPSHM).arg(&lone).run();
    Job::new(XPSHM)
        .args(["install", "--prefix"])
        .arg(&prefix)
        .run();
    let places = [
        (lone, "cache/xpshm"),
        (prefix.join("bin/xpshm"), "prefix/lib"),
    ];
    each(places, |(command, place)| {
        let job = Job::new(command).env("XDG_CACHE_HOME", folder.path().join("cache"));
        let maps = job
            .args(["run", "--heap", "--", "cat", "/proc/self/maps"])
            .run();
        let is_there = |line: &str| line.contains(place) && line.ends_with("/libxpshm_heap.so");
        assert!(maps.stdout.lines().any(is_there), "{maps}");
    });
}

#[test]
fn doctor_says_whether_it_is_on_and_would_serve() {
    let finding = |job: Job| {
        let outcome = job.args(["doctor", "--json"]).run();
        serde_json::from_str::<Value>(&outcome.stdout).unwrap()["heap"].take()
    };
    let off = finding(Job::new(XPSHM));
    assert!(off["on"] == false && off["usable"] == true, "{off}");
    let filter = r#"echo 0x31 >/proc/self/coredump_filter && exec "$@""#;
    let job = Job::new("sh").args(["-c", filter, "sh", XPSHM]);
    let on = finding(job.env("UCX_XPSHM_HEAP", "y"));
    assert!(on["on"] == true && on["usable"] == false, "{on}");
    assert!(
        on["reason"].as_str().unwrap().contains("core dumps"),
        "{on}"
    );
}
