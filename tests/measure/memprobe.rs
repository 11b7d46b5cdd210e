use serde_json::Value;

use crate::support::{Job, Mpi, Ucx, each};
use crate::{XPSHM, assert_fails_with, json, list, number, source};

/// Every stage is there, in order, and the plugin has a share exactly when it should.
#[track_caller]
fn check_stages(stages: &Value, with_plugin: bool) {
    for stage in ["after_init", "after_wireup", "after_bursts"].map(|name| &stages[name]) {
        for figure in ["pss_kib", "mappings", "descriptors"] {
            let range = ["min", "avg", "max"].map(|name| number(&stage[figure][name]));
            assert!(range[0] > 0.0 && range.is_sorted(), "{stage}");
        }
        let mean = |figure| number(&stage[figure]["avg"]);
        assert!(mean("plugin_pss_kib") < mean("pss_kib"), "{stage}");
        assert!(mean("pss_kib") <= mean("rss_kib"), "{stage}");
        assert_eq!(mean("plugin_pss_kib") > 0.0, with_plugin, "{stage}");
    }
}

fn memprobe(ranks: &str) -> Job {
    Job::new(XPSHM).args(["memprobe", "--ranks", ranks])
}

#[test]
fn its_own_ranks_are_measured_beside_stock_ucx() {
    each([Ucx::OLDEST, Ucx::NEWEST], |ucx| {
        let job = memprobe("5").args(["--json", "--ucx"]).arg(ucx.prefix());
        let found = json(&job.run());
        assert!(found["ucx"].as_str().unwrap().starts_with(&ucx.release()));
        check_stages(&found, true);
        check_stages(&found["stock"], false);
        assert!(number(&found["carried"]["bytes"]["queue"]) >= 5.0 * 4.0 * 1024.0);
        let share = |stage: &str| number(&found[stage]["plugin_pss_kib"]["avg"]);
        assert!(share("after_bursts") > share("after_wireup"), "{found}");
    });
}

#[test]
fn at_128_ranks_the_plugin_stays_within_its_budget() {
    let job = memprobe("128").arg("--json");
    let found = json(&job.run());
    check_stages(&found, true);
    let mean = |stage: &str, figure: &str| number(&found[stage][figure]["avg"]);
    assert!(mean("after_wireup", "mappings") >= mean("after_init", "mappings") + 127.0);
    assert!(mean("after_wireup", "plugin_pss_kib") <= 1024.0, "{found}");
    assert!(mean("after_bursts", "plugin_pss_kib") <= 1536.0, "{found}");
    assert!(number(&found["pss_ratio"]) <= 0.75, "{found}");
}

#[test]
fn stock_ucx_stays_stock_under_xpshm_run() {
    let job = Job::new(XPSHM).args(["run", "--", XPSHM, "memprobe", "--ranks", "2", "--json"]);
    check_stages(&json(&job.run())["stock"], false);
}

#[test]
fn the_table_says_what_the_plugins_share_leaves_out() {
    let outcome = memprobe("2").run();
    for text in [
        "2 ranks",
        "xpshm: min",
        "stock: min",
        "descriptors",
        "Its heap",
    ] {
        assert!(outcome.stdout.contains(text), "no `{text}`: {outcome}");
    }
}

#[test]
fn under_mpirun_it_measures_that_mpis_ranks_and_daemon() {
    each(Mpi::ALL, |&mpi| {
        for with_plugin in [true, false] {
            let job = mpi.launch(3).args([XPSHM, "memprobe", "--json"]);
            let found = json(&job.args((!with_plugin).then_some("--stock")).run());
            check_stages(&found, with_plugin);
            let [node] = list(&found["nodes"]) else {
                panic!("not one node: {found}");
            };
            assert_eq!(node["ranks"], 3);
            assert_eq!(node["ranks_with_plugin"], if with_plugin { 3 } else { 0 });
            assert!(number(&node["daemon"]["pss_kib"]) > 0.0, "{node}");
        }
    });
}

#[test]
fn each_node_gets_a_block() {
    let cluster = Job::new(source("tests/cluster/two-nodes"));
    let outcome = (Mpi::OpenMpi.permit(cluster).arg(Mpi::OpenMpi.mpirun()))
        .args(["-host", "node-a:2,node-b:3", "-n", "5", XPSHM, "memprobe"])
        .run();
    let texts = [
        "node-a: 2 ranks, 2 of",
        "daemon: mpirun",
        "node-b: 3 ranks, 3 of",
        "daemon: orted",
    ];
    let places = texts.map(|text| outcome.stdout.find(text));
    assert!(places[0].is_some() && places.is_sorted(), "{outcome}");
}

#[test]
fn mistakes_get_a_clear_error() {
    let launched = || Mpi::OpenMpi.launch(2).args([XPSHM, "memprobe"]);
    let rows = [
        (memprobe("1"), "--ranks"),
        (
            memprobe("4096").args(["--size", "1g"]),
            "MiB of memory, and",
        ),
        (
            Mpi::OpenMpi
                .launch(2)
                .args(["env", "OMPI_COMM_WORLD_LOCAL_SIZE=4096"])
                .args([XPSHM, "memprobe", "--size", "1g"]),
            "try fewer ranks",
        ),
        (
            memprobe("2").arg("--stock"),
            "are for `mpirun xpshm memprobe`",
        ),
        (launched().args(["--ranks", "3"]), "leave out --ranks"),
        (
            launched().args(["--mpi-library", "libm.so.6"]),
            "not an MPI library",
        ),
        (
            launched().args(["--mpi-library", "/nowhere"]),
            "cannot load MPI",
        ),
    ];
    each(rows, |(job, complaint)| {
        assert_fails_with(&job.clone().try_run(), complaint);
    });
}
