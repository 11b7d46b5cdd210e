//! Many slices in one call, between real processes: from Rust, from C, and through UCX 1.22.

mod rust;
#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;

use support::cases::{run_quietly, with_case};
use support::{Fixture, Job, Library, Route, Ucx, each, plugin, vm};

const HARNESS: [&str; 3] = ["harness.c", "confine.c", "trap.c"];
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn linked(name: &str, sources: &[&str]) -> PathBuf {
    let folder = plugin().parent().unwrap().display().to_string();
    // A change to the header rebuilds the program.
    let header = format!("{ROOT}/include/xpshm.h");
    let length = std::fs::metadata(header).unwrap().len();
    Fixture::new(name, sources)
        .flags([format!("-I{ROOT}/include"), format!("-DHEADER={length}")])
        .flags([format!("-L{folder}"), format!("-Wl,-rpath,{folder}")])
        .flags(["-luct_xpshm"])
        .build()
}

fn c_case(words: &str) -> Job {
    let program = linked("slices", &[&HARNESS[..], &["slices.c"]].concat());
    Job::new(program).args(words.split_whitespace())
}

fn guest_case(words: &str) -> Job {
    let program = linked(
        "slices_guest",
        &["harness.c", "confine.c", "slices_guest.c"],
    );
    Job::new(program).args(words.split_whitespace())
}

fn scatter_list() -> Job {
    let sources = [&HARNESS[..], &["ucp_side.c", "ucp_sgl.c"]].concat();
    let program = Fixture::new("ucp_sgl", &sources).ucx(Ucx::NEWEST).build();
    with_case(Job::new(program), "scatter_list")
}

/// The route carried the job's payload, each byte once.
fn check_carried(route: Route, job: Job) {
    let outcome = run_quietly(route.force(job));
    route.assert_carried_large(&outcome);
    assert_eq!(outcome.bytes().zero_copy(), outcome.figure("large"));
}

fn check_c_failures(route: Route) {
    let cases = ["bad_arguments", "read_only", "closed", "killed", "forked"];
    each(cases, |case| drop(run_quietly(route.force(c_case(case)))));
}

#[test]
fn c_keeps_the_order_of_overlapping_ranges() {
    each(Route::HOST_ZERO_COPY, |&route| {
        check_carried(route, c_case("overlaps"));
    });
}

#[test]
fn c_failures_are_errors_that_change_nothing() {
    each(Route::HOST_ZERO_COPY, |&route| check_c_failures(route));
}

#[test]
fn nothing_is_written_into_the_program_that_an_exporter_execs() {
    each([1, 5000], |ranges| {
        let job = guest_case(&format!("exec_during_scatter ranges={ranges}"));
        assert_eq!(run_quietly(Route::Cma.force(job)).bytes().cma, 4 << 20);
    });
}

#[test]
fn a_closed_export_leaves_nothing_behind() {
    assert!(
        run_quietly(guest_case("closed_during_gather"))
            .bytes()
            .memfd
            > 0
    );
    run_quietly(guest_case("last_export_closed"));
}

#[test]
fn a_fault_is_an_error_whatever_the_program_does_to_its_signals() {
    each(Route::HOST_ZERO_COPY, |&route| {
        let job = route.force(guest_case("signals"));
        route.assert_carried(&run_quietly(job), 40 << 20);
    });
}

#[test]
fn what_malloc_would_refuse_is_refused() {
    run_quietly(guest_case("too_large"));
}

#[test]
fn a_bad_setting_or_a_closed_path_is_named() {
    let rows = [
        ("UCX_XPSHM_CMA", "maybe", "UCX_XPSHM_CMA cannot be 'maybe'"),
        ("UCX_XPSHM_CMA", "n", "cannot be reached"),
        ("UCX_XPSHM_VARIANT", "hpe", "VARIANT=hpe cannot work"),
    ];
    each(rows, |&(name, value, message)| {
        let job = Route::Cma.force(c_case("overlaps")).env(name, value);
        let outcome = job.env("UCX_XPSHM_LIBRARY", "/nonexistent").try_run();
        assert!(
            outcome.code == 1 && outcome.output().contains(message),
            "{outcome}"
        );
    });
}

#[test]
fn ucx_conf_holds_without_ucx() {
    let site = tempfile::tempdir().unwrap();
    std::fs::write(site.path().join("ucx.conf"), "UCX_XPSHM_CMA=n\n").unwrap();
    let job = Route::Cma.force(c_case("overlaps")).unset("UCX_XPSHM_CMA");
    let outcome = job.env("UCX_CONFIG_DIR", site.path()).try_run();
    assert!(outcome.output().contains("cannot be reached"), "{outcome}");
}

#[test]
fn the_c_example_runs() {
    let program = linked("example", &[&format!("{ROOT}/examples/c/slices.c")]);
    let outcome = Job::new(program).run();
    let expected = "99999 squared is 9999800001\n12 squared is 144\n500 squared is 250000\n";
    assert!(outcome.stdout.starts_with(expected), "{outcome}");
    assert_eq!(outcome.bytes().memfd, 32, "{outcome}");
}

#[test]
fn ucx_scatters_a_list_through_the_plugin() {
    each(Route::HOST_ZERO_COPY, |&route| {
        check_carried(route, scatter_list());
    });
}

/// `process_vm_readv` on a peer that dies with attachments would get the caller killed.
fn a_reader_outlives_an_exporter_with_attachments() {
    each([500, 3000, 20_000], |microseconds| {
        let job = guest_case(&format!("exporter_killed after={microseconds}"));
        Route::XPMEM.assert_carried(&run_quietly(Library::Open.offer(job)), 4 << 20);
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_slices_through_xpmem() {
    let _ = (c_case(""), guest_case(""), scatter_list());
    Library::build_all();
    vm::run(|| {
        each([Library::Open, Library::HpeRanges], |&library| {
            check_carried(Route::Xpmem(library), c_case("overlaps"));
        });
        check_c_failures(Route::XPMEM);
        a_reader_outlives_an_exporter_with_attachments();
        run_quietly(Route::XPMEM.force(guest_case("signals")));
        check_carried(Route::XPMEM, scatter_list());
        rust::check_against_model(Route::XPMEM, 12);
    });
}
