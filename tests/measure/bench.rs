use std::fs;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Fixture, Job, Mpi, Ucx, each};
use crate::{XPSHM, assert_fails_with, json, list, number, source};

/// The shortest run there can be.
fn bench(mpi: Mpi, cases: &str, sizes: &str) -> Job {
    Job::new(XPSHM)
        .args([
            "bench",
            "--quick",
            "--rounds",
            "3",
            "--turn-ms",
            "1",
            "--mpi",
        ])
        .arg(mpi.mpirun())
        .args(["--cases", cases, "--sizes", sizes])
        .deadline(Duration::from_secs(600))
}

fn median(mut figures: Vec<f64>) -> f64 {
    assert_eq!(figures.len() % 2, 1);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

#[track_caller]
fn assert_near(printed: &Value, expected: f64) {
    let error = number(printed) / expected - 1.0;
    assert!(error.abs() < 1e-9, "{printed} is not {expected}");
}

/// Works each figure out again from the row's samples.
fn check_statistics(row: &Value, against: &[Value]) {
    let samples = |name: &str| list(&row["samples_ns"][name]).iter().map(number);
    assert_near(&row["ns"]["xpshm"], median(samples("xpshm").collect()));
    let mut worst = f64::MAX;
    for name in against.iter().filter_map(Value::as_str) {
        let pairs = samples(name).zip(samples("xpshm"));
        let ratio = median(pairs.map(|(theirs, ours)| theirs / ours).collect());
        assert_near(&row["ratios"][name]["median"], ratio);
        if name != "heap" {
            worst = worst.min(ratio);
        }
    }
    assert_near(&row["ratio"], worst);
}

#[test]
fn every_case_runs_through_the_plugin() {
    let job = bench(Mpi::OpenMpi, "all", "13,300k").args(["--peers", "1,6"]);
    let job = job.args(["--crowd", "5", "--json", "--ucx"]);
    let found = json(&job.arg(Ucx(20).prefix()).run());
    assert_eq!(list(&found["cases"]).len(), 27);
    for case in list(&found["cases"]) {
        assert_eq!(case["status"], "ok", "{case}");
        let ucx = if case["name"] == "slices" {
            "none"
        } else {
            "1.20"
        };
        assert_eq!(case["carried"]["ucx"], ucx, "{case}");
        let rows = match case["name"].as_str().unwrap() {
            "atomic" => 1,
            "idle" | "crowd" | "senders" => 4,
            "slices" => 8,
            _ => 2,
        };
        assert_eq!(list(&case["rows"]).len(), rows, "{case}");
        for row in list(&case["rows"]) {
            assert_eq!(list(&row["samples_ns"]["xpshm"]).len(), 3);
            check_statistics(row, list(&case["against"]));
        }
        for scale in case["scale"].as_array().into_iter().flatten() {
            assert!(number(&scale["peer_pss_kib"]) > 0.0, "{scale}");
            assert!(number(&scale["hub_descriptors"]) > 3.0, "{scale}");
        }
    }
    check_verdict(&found);
}

/// Works the verdict out again from the rows that have stock UCX as a rival.
fn check_verdict(found: &Value) {
    for (against, pointer) in [("ucx", "/ratios/ucx/median"), ("fastest", "/ratio")] {
        let mut cells = Vec::new();
        for case in list(&found["cases"]) {
            let rows = list(&case["rows"])
                .iter()
                .filter(|row| row["ratios"]["ucx"].is_object());
            cells.extend(rows.map(|row| (number(row.pointer(pointer).unwrap()), case, row)));
        }
        cells.sort_by(|a, b| a.0.total_cmp(&b.0));
        let score = &found["verdict"]["overall"][against];
        let roots = cells
            .iter()
            .map(|cell| cell.0.powf(1.0 / cells.len() as f64));
        assert_near(&score["geometric_mean"], roots.product());
        assert_eq!(score["cells"], cells.len());
        assert_near(&score["worst"]["ratio"], cells[0].0);
        assert_eq!(score["worst"]["case"], cells[0].1["name"]);
        assert_eq!(score["worst"]["bytes"], cells[0].2["bytes"]);
    }
}

#[test]
fn the_collectives_take_any_number_of_ranks() {
    let cases = "exchange,alltoall,allgather,allreduce,bcast,alltoallw";
    let job = bench(Mpi::CondaOpenMpi, cases, "100001").args(["--ranks", "3", "--json"]);
    for case in list(&json(&job.run())["cases"]) {
        assert!(case["status"] == "ok" && case["ranks"] == 3, "{case}");
    }
}

#[test]
fn buffers_go_on_huge_pages_if_asked_unless_the_node_has_none() {
    let job = bench(Mpi::OpenMpi, "stream,alltoall", "13,3m").args(["--huge-pages", "--json"]);
    let modes = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    if !modes.is_ok_and(|modes| !modes.contains("[never]")) {
        return assert_fails_with(&job.try_run(), "huge pages turned off");
    }
    let found = json(&job.run());
    assert_eq!(found["huge_pages"], true);
    for case in list(&found["cases"]) {
        assert_eq!(case["status"], "ok", "{case}");
    }
}

#[test]
fn a_job_that_cannot_fit_is_skipped_before_it_starts() {
    let job = bench(Mpi::OpenMpi, "alltoall", "1g").args(["--ranks", "4096"]);
    assert_fails_with(&job.try_run(), "skipped: this needs");
}

#[test]
fn each_mpi_is_timed_beside_its_own_shared_memory() {
    each(Mpi::ALL, |&mpi| {
        // The program builds without a warning.
        let program = source("src/bin/xpshm/bench/mpi_rank.c");
        mpi.build(Fixture::new("mpi_rank", &[&program]).flags(["-U_GNU_SOURCE"]));

        let outcome = bench(mpi, "latency", "1m").run();
        let own = match mpi {
            Mpi::OpenMpi | Mpi::CondaOpenMpi => "vs ob1",
            Mpi::Mpich | Mpi::CondaMpich => "vs mpich",
        };
        for text in [
            "1 MiB",
            "vs ucx",
            own,
            "mean vs fastest",
            "heap vs fastest",
            "variant none; path cma",
        ] {
            assert!(outcome.stdout.contains(text), "no `{text}`: {outcome}");
        }
    });
}

#[test]
fn one_run_gives_markdown_json_and_a_plot() {
    let folder = tempfile::tempdir().unwrap();
    let [json_file, svg_file] = ["out.json", "out.svg"].map(|name| folder.path().join(name));
    let outcome = bench(Mpi::OpenMpi, "put", "8,4k")
        .args([
            "--launches",
            "2",
            "--versus",
            "UCX_XPSHM_LANES=0 UCX_XPSHM_CMA=n",
        ])
        .args(["--markdown", "--json"])
        .arg(&json_file)
        .arg("--svg")
        .arg(&svg_file)
        .run();
    let heading = "| size | rate | xpshm | ucx | posix | alt1 | vs ucx | vs posix | vs alt1 |";
    let unpadded = Vec::from_iter(outcome.stdout.split_whitespace()).join(" ");
    assert!(unpadded.contains(heading), "{outcome}");

    let found: Value = serde_json::from_slice(&fs::read(json_file).unwrap()).unwrap();
    let row = &found["cases"][0]["rows"][1];
    assert_eq!(list(&row["samples_ns"]["alt1"]).len(), 6);
    let printed = format!("| {:.2}× |", number(&row["ratios"]["ucx"]["median"]));
    assert!(unpadded.contains(&printed), "{outcome}");

    let svg = fs::read_to_string(svg_file).unwrap();
    assert_eq!(svg.matches("<circle").count(), 6);
    assert!(svg.starts_with("<svg") && !svg.contains("NaN"));
}

#[test]
fn a_wrong_byte_fails_the_case() {
    let spoiler = Fixture::new("flip_a_bit.so", &[&source("tests/measure/flip_a_bit.c")]);
    let preload = format!(
        "LD_PRELOAD={}",
        Mpi::OpenMpi.build(spoiler.shared()).display()
    );
    let cases =
        "latency,rewrite,fresh,exchange,alltoall,allgather,allreduce,bcast,alltoallw,vector,crowd";
    let job = bench(Mpi::OpenMpi, cases, "4k").args(["--crowd", "3", "--json", "--env", &preload]);
    let outcome = job.try_run();
    assert_fails_with(&outcome, &format!("failed: {}", cases.replace(',', ", ")));
    let found = json(&outcome);
    for case in list(&found["cases"]) {
        let reason = case["reason"].as_str().unwrap();
        assert!(
            reason.starts_with("xpshm at") && reason.contains("4 KiB: wrong bytes arrived"),
            "{case}"
        );
    }
    assert!(found["verdict"]["overall"]["ucx"].is_null(), "{found}");
}

#[test]
fn a_silent_fallback_fails_the_case() {
    let job = bench(Mpi::OpenMpi, "latency", "4k");
    let job = job.args(["-e", "UCX_TLS=sm,self", "-e", "UCX_XPSHM_ENABLE=n"]);
    assert_fails_with(&job.try_run(), "the plugin carried 0 of");
}

#[test]
fn cases_that_lack_a_tool_are_named_as_skipped() {
    let tools = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/usr/bin/env", tools.path().join("env")).unwrap();
    let bench = |cases| {
        let job = Job::new(XPSHM).env("PATH", tools.path());
        job.args(["bench", "--quick", "--turn-ms", "1", "--cases", cases])
    };
    let outcome = bench("latency,mapped,atomic").run();
    for text in ["skipped: no mpirun", "skipped: no ucx_perftest", "vs ucx"] {
        assert!(outcome.stdout.contains(text), "no `{text}`: {outcome}");
    }
    assert_fails_with(&bench("latency").try_run(), "every case was skipped");
}

#[test]
fn bad_options_are_refused_before_anything_runs() {
    let rows = [
        (["--cases", "latncy"], "latency"),
        (["--sizes", "0"], "expected a size"),
        (["--rounds", "0"], "--rounds"),
        (["--env", "UCX_TLS"], "expected NAME=VALUE"),
        (["--mpi", "/nowhere"], "neither a prefix nor an mpirun"),
        (["--ucx", "/nowhere"], "has no lib/libucp.so.0"),
        (["--svg", "/nowhere/x.svg"], "cannot write"),
    ];
    each(rows, |(options, complaint)| {
        let outcome = Job::new(XPSHM).arg("bench").args(options).try_run();
        assert_fails_with(&outcome, complaint);
        assert_eq!(outcome.stdout, "");
    });
}

#[test]
fn an_interrupted_run_leaves_no_process_and_no_file() {
    let script = r#"
        ranks() { grep -lx mpi_rank /proc/[0-9]*/comm 2>/dev/null | wc -l; }
        "$0" bench --mpi mpirun.openmpi --cases latency --rounds 100000 & bench=$!
        until [ "$(ranks)" = 8 ]; do sleep 0.05; done
        kill $bench
        wait $bench
        until [ "$(ranks)" = 0 ]; do sleep 0.05; done"#;
    let folder = tempfile::tempdir().unwrap();
    let job = Job::new("sh").args(["-c", script, XPSHM]);
    let outcome = job.env("TMPDIR", folder.path()).run();
    assert!(outcome.stderr.contains("interrupted"), "{outcome}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
