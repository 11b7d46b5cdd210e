//! MPI programs under `xpshm run --heap`. Each checks its own data, and these check the path.

use std::path::Path;

use crate::XPSHM;
use crate::support::{Fixture, Job, Mpi, Outcome, each};

/// For a far receiver, a message may be staged in place of being mapped.
fn run_with_heap(job: Job) -> Job {
    job.env("UCX_XPSHM_DISTANT", "n")
        .args(["run", "--heap", "--"])
}

fn with_heap(mpi: Mpi) -> Job {
    run_with_heap(mpi.launch_over_ucx(2).arg(XPSHM))
}

#[track_caller]
fn assert_mapped(outcome: &Outcome) {
    let large = outcome.figure("large");
    assert!(large > 0 && outcome.bytes().memfd >= large, "{outcome}");
}

#[test]
fn c_with_forks_while_messages_arrive() {
    each(Mpi::ALL, |&mpi| {
        let program = mpi.build(Fixture::new("heap_mpi", &["heap_mpi.c"]));
        assert_mapped(&with_heap(mpi).arg(program).run());
    });
}

#[test]
fn cxx_over_each_allocator() {
    let program = Fixture::new("heap_mpi_cxx", &["heap_mpi.cc"]);
    let program = program.compiler("mpicxx.openmpi".into()).build();
    each(
        ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"],
        |allocator| {
            let job = with_heap(Mpi::OpenMpi).env("LD_PRELOAD", allocator);
            assert_mapped(&job.arg(&program).run());
        },
    );
}

#[test]
fn fortran_allocate_with_the_command_before_the_launcher() {
    let program = Fixture::new("heap_mpi_fortran", &["heap_mpi.f90"]);
    let program = program.compiler("mpif90.openmpi".into()).build();
    let job = Mpi::OpenMpi.permit(run_with_heap(Job::new(XPSHM)));
    let job = job.arg(Mpi::OpenMpi.mpirun()).args(["-n", "2"]);
    assert_mapped(&job.arg(program).run());
}

fn blocking_sends(mpi: Mpi, job: Job, kind: &str, size: u64, order: &str) -> Outcome {
    let program = mpi.build(Fixture::new("heap_sends", &["heap_sends.c"]));
    let job = mpi.permit(run_with_heap(job.env("UCX_XPSHM_SWITCH_POINTS", "zen")));
    let job = job.arg(mpi.mpirun()).args(["-n", "2"]).arg(program);
    job.args([kind, &size.to_string(), order]).run()
}

#[test]
fn blocking_sends_of_middle_size_are_mapped_where_that_pays() {
    let rows = [
        (Mpi::CondaOpenMpi, "same", 32 << 10, 4),
        (Mpi::CondaOpenMpi, "fresh", 64 << 10, 0),
        (Mpi::CondaOpenMpi, "fresh", 80 << 10, 5),
        (Mpi::OpenMpi, "fresh", 80 << 10, 5),
    ];
    each(rows, |&(mpi, kind, size, mapped)| {
        let outcome = blocking_sends(mpi, Job::new(XPSHM), kind, size, "prompt");
        assert_eq!(outcome.bytes().memfd, mapped * size, "{outcome}");
        assert!(outcome.bytes().queue >= (5 - mapped) * size, "{outcome}");
    });
}

#[test]
fn other_blocking_sends_stay_buffered() {
    let chosen = [
        ("OMPI_MCA_pml", "ucx"),
        ("OMPI_MCA_pml_ucx_tls", "any"),
        ("OMPI_MCA_pml_ucx_devices", "any"),
    ];
    let early = [&chosen[..], &[("UCX_XPSHM_HEAP_RENDEZVOUS", "y")]].concat();
    let rows = [
        (Mpi::CondaOpenMpi, "static", 128 << 10, &[][..]),
        (Mpi::CondaOpenMpi, "vector", 128 << 10, &[]),
        (Mpi::CondaOpenMpi, "dup", 64 << 10, &[]),
        (Mpi::CondaOpenMpi, "self", 128 << 10, &[]),
        (Mpi::CondaOpenMpi, "same", 128 << 10, &chosen),
        (Mpi::CondaOpenMpi, "foreign", 128 << 10, &early),
        (Mpi::OpenMpi, "static", 128 << 10, &[]),
        (Mpi::OpenMpi, "vector", 128 << 10, &[]),
        (Mpi::OpenMpi, "foreign", 64 << 10, &early),
    ];
    each(rows, |&(mpi, kind, size, settings)| {
        let job = Job::new(XPSHM).envs(settings.iter().copied());
        let outcome = blocking_sends(mpi, job, kind, size, "late");
        let is_ours = !["self", "foreign"].contains(&kind);
        assert_eq!(outcome.bytes().queue >= 5 * size, is_ours, "{outcome}");
    });
}

#[test]
fn numpy_arrays_and_nothing_without_the_heap() {
    let ring = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/python/ring.py");
    let python = |job: Job| job.arg("/usr/bin/python3").arg(&ring).arg("arrays").run();
    assert_mapped(&python(with_heap(Mpi::OpenMpi)));
    let without = python(Mpi::OpenMpi.launch_over_ucx(2).args([XPSHM, "run", "--"]));
    assert!(
        without.bytes().memfd < without.figure("large") / 10,
        "{without}"
    );
}

#[test]
fn it_declines_where_ucx_hooks_by_relocation() {
    const RELOC: (&str, &str) = ("UCX_MEM_MMAP_HOOK_MODE", "reloc");
    let (mpi, folder) = (Mpi::CondaOpenMpi, tempfile::tempdir().unwrap());
    let line = format!("{}={}\n", RELOC.0, RELOC.1);
    std::fs::write(folder.path().join("ucx.conf"), line).unwrap();
    let program = mpi.build(Fixture::new("mpi_ending", &["mpi_ending.c"]));
    let in_file = ("UCX_CONFIG_DIR", folder.path().to_str().unwrap());
    each([RELOC, in_file], |&setting| {
        let job = with_heap(mpi).envs([setting]).arg(&program);
        let outcome = job.args(["1048576", "2", "finalize"]).run();
        assert_eq!(outcome.bytes().cma, 2 << 20, "{outcome}");
        for report in &outcome.reports {
            let declined = report.heap.as_ref().unwrap()["declined"].to_string();
            assert!(declined.contains(RELOC.0), "{outcome}");
        }
    });
}
