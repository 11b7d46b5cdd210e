//! Real programs under `xpshm run`. Each checks its own data, and these check who carried it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::launchers::on_two_nodes;
use crate::support::{Fixture, Job, Mpi, Outcome, Ucx, each};
use crate::{User, XPSHM, assert_carried, source, stdout};

/// Debian's mpi4py, h5py and hpcc are built for its Open MPI.
fn ranks_of(program: &str, ranks: usize) -> Job {
    Mpi::OpenMpi.launch(ranks).args([XPSHM, "run", program])
}

fn python(example: &str, ranks: usize) -> Job {
    ranks_of("/usr/bin/python3", ranks).arg(source("examples/python").join(example))
}

#[test]
fn parallel_h5py_with_collective_metadata() {
    let user = User::new();
    let outcome = python("collective_h5.py", 8)
        .arg(user.path("data.h5"))
        .run();
    assert_eq!(outcome.reports.len(), 8, "{outcome}");
    // An aggregator writes for all, so the columns of the seven other ranks travel.
    assert!(
        outcome.bytes().total() >= outcome.figure("large") / 8 * 7,
        "{outcome}"
    );
}

#[test]
fn mpi4py_with_new_arrays_pickles_and_threads() {
    each(["arrays", "objects", "threads"], |style| {
        let outcome = python("ring.py", 3).arg(style).run();
        assert_carried(&outcome, 3);
        assert!(outcome.bytes().zero_copy() > 0, "{outcome}");
    });
}

/// Fills `folder` with Open MPI's components, and a `ucx` renamed as auditwheel does for a wheel.
fn vendor_with_new_names(user: &User, ucx: Ucx, folder: &Path) {
    const LIBRARIES: [&str; 4] = ["libucm", "libucs", "libuct", "libucp"];
    let renamed = |library| format!("{library}-0a1b2c3d.so.0.0.0");
    let copy = |from: PathBuf, name: &str| {
        fs::copy(&from, folder.join(name)).unwrap_or_else(|error| panic!("{from:?}: {error}"));
        let patch = |options: &[&str]| {
            stdout(
                user.command("patchelf")
                    .args(options)
                    .arg(folder.join(name)),
            );
        };
        patch(&["--set-soname", name]);
        patch(&["--set-rpath", &format!("$ORIGIN:{}", ucx.lib().display())]);
        for library in LIBRARIES {
            patch(&[
                "--replace-needed",
                &format!("{library}.so.0"),
                &renamed(library),
            ]);
        }
    };
    for library in LIBRARIES {
        copy(ucx.lib().join(format!("{library}.so.0")), &renamed(library));
    }
    let system = PathBuf::from(format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let components = system.join("openmpi/lib/openmpi3");
    for name in ["mca_pml_ucx.so", "mca_osc_ucx.so"] {
        copy(components.join(name), name);
    }
    let common = "libmca_common_ucx.so.40";
    copy(system.join(common), common);
    for component in fs::read_dir(components).unwrap().map(Result::unwrap) {
        if !component.file_name().to_string_lossy().contains("_uc") {
            symlink(component.path(), folder.join(component.file_name())).unwrap();
        }
    }
}

#[test]
fn mpi4py_over_a_ucx_with_renamed_libraries() {
    let user = User::new();
    let wheel = user.path("");
    vendor_with_new_names(&user, Ucx::NEWEST, &wheel);
    let job = python("ring.py", 2)
        .env("OMPI_MCA_mca_base_component_path", &wheel)
        // UCX's optional modules would bring in the libraries under their old names.
        .env("UCX_MODULE_DIR", &wheel);
    let outcome = job.arg("arrays").run();
    assert_carried(&outcome, 2);
    assert_eq!(outcome.reports[0].ucx, Ucx::NEWEST.release(), "{outcome}");
}

#[test]
fn over_two_nodes_only_the_pairs_on_a_node_use_us() {
    // Debian's MPICH is left out: over UCX's TCP it often hangs in MPI_Finalize, with no plugin too.
    let rows = [
        (Mpi::OpenMpi, "all"),
        (Mpi::OpenMpi, "sm,self,tcp"),
        (Mpi::CondaOpenMpi, "xpshm,self,tcp"),
    ];
    each(rows, |&(mpi, transports)| {
        let ring = source("examples/c/ring.c");
        let ring = mpi.build(Fixture::new("ring", &[ring.to_str().unwrap()]));
        let job = on_two_nodes(mpi, "node-a:2,node-b:2", 4)
            .env("UCX_TLS", transports)
            // Open MPI 5 would crowd all four onto the first node.
            .env("PRTE_MCA_rmaps_default_mapping_policy", "slot");
        let outcome = job.arg(ring).run();
        // Two of the ring's four links cross the cable, where there is nothing but TCP.
        let link = outcome.figure("large") / 4;
        assert_eq!(outcome.reports.len(), 4, "{outcome}");
        assert_eq!(outcome.bytes().total() / link, 2, "{outcome}");
    });
}

/// Runs HPC Challenge on a small problem, and returns its results file too.
fn hpcc(job: Job) -> (Outcome, String) {
    let user = User::new();
    fs::copy(
        source("examples/hpcc/hpccinf.txt"),
        user.path("hpccinf.txt"),
    )
    .unwrap();
    let outcome = job.arg("--chdir").arg(user.path("")).arg("hpcc").run();
    (
        outcome,
        fs::read_to_string(user.path("hpccoutf.txt")).unwrap(),
    )
}

#[test]
fn hpcc_verifies_over_the_plugin_alone() {
    let (outcome, results) = hpcc(ranks_of("env", 4).env("UCX_TLS", "xpshm,self"));
    for line in ["Success=1", "MPIRandomAccess_Errors=0", "PTRANS_residual=0"] {
        assert!(results.lines().any(|found| found == line), "{results}");
    }
    assert!(
        results.contains("PASSED") && !results.contains("FAILED"),
        "{results}"
    );
    let bytes = outcome.bytes();
    assert_eq!(outcome.reports.len(), 4, "{outcome}");
    assert!(bytes.queue > 0 && bytes.zero_copy() > 0, "{outcome}");
}
