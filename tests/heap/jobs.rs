//! MPI programs under `xpshm run --heap`. Each checks its own data, and these check the path.

use std::path::Path;

use crate::XPSHM;
use crate::support::{Fixture, Job, Mpi, Outcome, each};

fn with_heap(mpi: Mpi) -> Job {
    mpi.launch_over_ucx(2).args([XPSHM, "run", "--heap", "--"])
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
    let job = Mpi::OpenMpi.permit(Job::new(XPSHM).args(["run", "--heap", "--"]));
    let job = job.arg(Mpi::OpenMpi.mpirun()).args(["-n", "2"]);
    assert_mapped(&job.arg(program).run());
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
