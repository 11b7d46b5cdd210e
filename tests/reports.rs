//! The files that `UCX_XPSHM_REPORT` asks for, from real jobs.

mod support;

use support::{Fixture, Job, Mpi, Outcome, Report, each, plugin};

const MIB: u64 = 1 << 20;

fn program(mpi: Mpi) -> std::path::PathBuf {
    mpi.build(Fixture::new("mpi_ending", &["mpi_ending.c"]))
}

fn job(mpi: Mpi, size: u64, count: u64, ending: &str) -> Job {
    let job = mpi.launch_over_ucx(2).plugin().arg(program(mpi));
    job.args([&size.to_string(), &count.to_string(), ending])
}

/// The messages and bytes of the bucket that holds `size`.
fn bucket(outcome: &Outcome, size: u64) -> (u64, u64) {
    let of = |report: &Report| *report.sizes.iter().rfind(|it| it.from <= size).unwrap();
    let buckets = outcome.reports.iter().map(of);
    buckets.fold((0, 0), |sum, it| (sum.0 + it.messages, sum.1 + it.bytes))
}

#[test]
fn a_report_names_its_rank_its_host_and_why_a_path_was_not_used() {
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    each([Mpi::OpenMpi, Mpi::CondaMpich], |&mpi| {
        let closed = [("UCX_XPSHM_VARIANT", "none"), ("UCX_XPSHM_CMA", "n")];
        let outcome = job(mpi, MIB, 2, "finalize").envs(closed).run();
        let mut ranks: Vec<_> = outcome.reports.iter().map(|it| it.rank).collect();
        ranks.sort();
        assert_eq!(ranks, [Some(0), Some(1)], "{outcome}");
        for report in &outcome.reports {
            assert!(report.finished && report.host == host, "{outcome}");
            assert_eq!(report.job_ranks, Some(2));
            assert!(
                report.reasons.keys().eq(["cma", "memfd", "xpmem"]),
                "{outcome}"
            );
            assert_eq!(report.reasons["xpmem"]["cause"], "XPMEM is switched off");
        }
        let names_setting = |it: &Report| it.reasons["cma"].to_string().contains("UCX_XPSHM_CMA");
        assert!(outcome.reports.iter().any(names_setting), "{outcome}");
    });
}

#[test]
fn the_histogram_has_the_programs_messages_whichever_way_they_go() {
    let (count, rendezvous) = (7, ("UCX_RNDV_THRESH", "16k"));
    let ways = [
        (100, ("UCX_RNDV_THRESH", "inf")),
        (3000, ("UCX_RNDV_THRESH", "inf")),
        (MIB + 5, ("UCX_XPSHM_COOPERATE", "n")),
        (MIB + 5, ("UCX_RNDV_THRESH", "inf")),
        (MIB + 5, rendezvous),
        (MIB + 5, ("UCX_XPSHM_CMA", "n")),
    ];
    each([Mpi::Mpich, Mpi::CondaOpenMpi], |&mpi| {
        for (size, setting) in ways {
            let job = job(mpi, size, count, "finalize").env("UCX_TLS", "xpshm,self");
            let outcome = job.envs([setting]).run();
            assert_eq!(bucket(&outcome, size), (count, count * size), "{outcome}");
            assert_eq!(bucket(&outcome, 64 << 10), (0, 0), "{outcome}");
        }
    });
}

#[test]
fn the_counts_survive_an_abort_and_any_signal() {
    let rows = [
        (Mpi::OpenMpi, "abort", MIB, 9),
        (Mpi::Mpich, "abort", 8, 5000),
        (Mpi::CondaMpich, "15", MIB, 9),
        (Mpi::Mpich, "9", 40_000, 100),
    ];
    each(rows, |&(mpi, ending, size, count)| {
        let outcome = job(mpi, size, count, ending).try_run();
        assert!(outcome.code != 0 && outcome.reports.len() == 2, "{outcome}");
        assert!(outcome.reports.iter().any(|it| !it.finished), "{outcome}");
        let (sent, lag) = (size * count, 32);
        assert!(outcome.bytes().total() >= sent - sent / lag, "{outcome}");
        assert!(size < MIB || outcome.bytes().cma == sent, "{outcome}");
        assert!(bucket(&outcome, size).0 >= count - count / lag, "{outcome}");
    });
}

#[test]
fn a_job_outlives_the_loss_of_its_reports() {
    let outcome = job(Mpi::Mpich, MIB, 9, "truncate").run();
    assert_eq!(outcome.bytes().cma, 9 * MIB, "{outcome}");
}

#[test]
fn a_relative_folder_does_not_follow_chdir() {
    let (mpi, plugins) = (Mpi::CondaOpenMpi, tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(plugin(), plugins.path().join("libuct_xpshm.so.0")).unwrap();
    let ways = [
        ("LD_PRELOAD", plugin()),
        ("UCX_PLUGIN_PATH", plugins.path().into()),
    ];
    each(ways, |way| {
        let start = tempfile::tempdir().unwrap();
        let job = mpi.launch_over_ucx(2).arg("--wdir").arg(start.path());
        // Under the root, this folder cannot be made.
        let job = job
            .env("UCX_XPSHM_REPORT", "proc/reports")
            .envs([way.clone()]);
        job.arg(program(mpi)).args(["8", "1", "finalize"]).run();
        assert_eq!(
            Report::read_all(&start.path().join("proc/reports")).len(),
            2
        );
    });
}

#[test]
fn a_folder_that_cannot_be_written_costs_one_line_a_rank() {
    let job = job(Mpi::Mpich, MIB, 2, "finalize").env("UCX_XPSHM_REPORT", "/proc/reports");
    let outcome = job.run();
    let lines = outcome
        .stderr
        .matches("cannot write to UCX_XPSHM_REPORT=/proc/reports");
    assert_eq!(lines.count(), 2, "{outcome}");
}
