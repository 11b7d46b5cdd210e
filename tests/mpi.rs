//! Checked MPI jobs, on every UCX release and under every MPI.

mod support;

use std::path::PathBuf;

use support::{Fixture, Job, Library, Mpi, Route, Ucx, each, plugin, vm};

fn program(mpi: Mpi) -> PathBuf {
    mpi.build(Fixture::new("mpi_checked", &["mpi_checked.c"]))
}

fn job(mpi: Mpi, ranks: usize) -> Job {
    mpi.launch_over_ucx(ranks).arg(program(mpi)).plugin()
}

fn on_every_release(mpi: Mpi) {
    each(Ucx::all(), |&ucx| {
        let outcome = Route::Cma.force(job(mpi, 2).ucx(ucx)).run();
        Route::Cma.assert_carried_large(&outcome);
        let releases: Vec<&str> = outcome.reports.iter().map(|report| &*report.ucx).collect();
        assert_eq!(releases, [&ucx.release(); 2], "{outcome}");
    });
}

#[test]
fn open_mpi_on_every_release() {
    on_every_release(Mpi::OpenMpi);
}

#[test]
fn mpich_on_every_release() {
    on_every_release(Mpi::Mpich);
}

#[test]
fn each_mpi_on_its_own_ucx_with_the_plugin_alone() {
    let rows = Mpi::ALL
        .into_iter()
        .flat_map(|mpi| [(mpi, Route::Cma), (mpi, Route::Queue)]);
    each(rows, |&(mpi, route)| {
        let job = job(mpi, 3).envs([
            ("UCX_TLS", "xpshm,self"),
            ("UCX_ALLOC_PRIO", "md:xpshm,mmap,heap"),
        ]);
        let outcome = route.force(job).run();
        assert!(
            route.share_of(outcome.bytes()) >= outcome.figure("large"),
            "{outcome}"
        );
    });
}

#[test]
fn the_plugin_on_only_some_ranks() {
    each([Ucx::OLDEST, Ucx::NEWEST], |&ucx| {
        let preload = format!("LD_PRELOAD={}", plugin().display());
        let program = program(Mpi::OpenMpi);
        let job = Mpi::OpenMpi
            .launch_over_ucx(2)
            .args(["env", &preload])
            .arg(&program);
        let outcome = Route::Cma
            .force(job.args([":", "-n", "1"]).arg(&program).ucx(ucx))
            .run();
        assert_eq!(outcome.reports.len(), 2, "{outcome}");
        // One of the ring's three links has the plugin at both ends.
        Route::Cma.assert_carried(&outcome, outcome.figure("large") / 3);
    });
}

/// Both sides of a `ucx_perftest`. The client tries until the server listens.
fn perftest(arguments: &str) -> Job {
    let script = r#"
        "$0" -p 13337 >/dev/null &
        until "$0" 127.0.0.1 -p 13337 "$@" >/dev/null; do kill -0 $! || exit; sleep 0.2; done
        wait $!"#;
    Job::new("sh")
        .args(["-c", script])
        .arg(Ucx::NEWEST.prefix().join("bin/ucx_perftest"))
        .args(arguments.split(' '))
        .args(["-s", "1048576", "-n", "20", "-w", "1"])
        .plugin()
        .envs([
            ("UCX_TLS", "xpshm,self"),
            ("UCX_MODULES", "^ib,rdmacm,cuda"),
        ])
}

const PERFTEST_BYTES: u64 = 20 << 20;

#[test]
fn ucx_perftest_on_allocated_memory() {
    each(
        ["-t tag_lat", "-t ucp_put_bw", "-t ucp_get", "-t ucp_am_bw"],
        |arguments| {
            let outcome = perftest(arguments)
                .env("UCX_ALLOC_PRIO", "md:xpshm,mmap,heap")
                .run();
            assert!(outcome.bytes().memfd >= PERFTEST_BYTES, "{outcome}");
        },
    );
}

#[test]
#[ignore = "needs the VM"]
fn vm_mpi_and_perftest_through_every_library() {
    program(Mpi::OpenMpi);
    program(Mpi::Mpich);
    Library::build_all();
    vm::run(|| {
        each(Library::ALL, |&library| {
            // With default settings, a buffer moves to XPMEM once it has been reused.
            let mpi = if library == Library::HpeRanges {
                Mpi::Mpich
            } else {
                Mpi::OpenMpi
            };
            let jobs = [
                job(mpi, 2),
                perftest("-t tag_bw").env("UCX_ALLOC_PRIO", "mmap"),
            ];
            for job in jobs {
                let outcome = library.offer(job).run();
                assert!(outcome.bytes().xpmem >= 6 << 20, "{outcome}");
                assert!(
                    outcome
                        .reports
                        .iter()
                        .all(|report| report.variant == library.variant()),
                    "{outcome}"
                );
            }
        });
        Route::XPMEM.assert_carried_large(&Route::XPMEM.force(job(Mpi::Mpich, 2)).run());
    });
}

#[test]
fn mpich_5_takes_a_large_put_in_a_dynamic_window() {
    let mpi = Mpi::CondaMpich;
    let program = mpi.build(Fixture::new("dynamic", &["mpi_dynamic_window.c"]));
    let outcome = mpi.launch_over_ucx(2).plugin().arg(program).run();
    assert_eq!(outcome.bytes().zero_copy(), 16 << 20, "{outcome}");
}
