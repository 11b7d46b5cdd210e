//! `xpshm run` before and after real launchers.

use std::path::PathBuf;

use crate::support::{Fixture, Job, Mpi, each, plugin};
use crate::{XPSHM, assert_carried, source, variables, xpshm_run};

pub fn checked_program(mpi: Mpi) -> PathBuf {
    mpi.build(Fixture::new("mpi_checked", &["mpi_checked.c"]))
}

/// `xpshm run -- mpirun` on the first node of tests/cluster, with ranks placed as `hosts` says.
pub fn on_two_nodes(mpi: Mpi, hosts: &str, ranks: usize) -> Job {
    mpi.permit(Job::new(source("tests/cluster/two-nodes")))
        .args([XPSHM, "run", "--"])
        .arg(mpi.mpirun())
        .args(["-host", hosts, "-n", &ranks.to_string()])
}

#[test]
fn works_on_either_side_of_mpirun() {
    each(Mpi::ALL, |&mpi| {
        let before = mpi.permit(xpshm_run()).arg(mpi.mpirun()).args(["-n", "2"]);
        let after = mpi.launch(2).args([XPSHM, "run", "--"]);
        for mut job in [before, after.env("UCX_TLS", "sm,self")] {
            if mpi == Mpi::CondaMpich {
                job = job.env("MPIR_CVAR_NOLOCAL", "1");
            }
            assert_carried(&job.arg(checked_program(mpi)).run(), 2);
        }
    });
}

#[test]
fn variables_reach_another_node() {
    each(Mpi::ALL, |&mpi| {
        let job = on_two_nodes(mpi, "node-b", 1)
            .envs([("UCX_TLS", "sm,tcp"), ("UCX_XPSHM_LOG", "warn")])
            .args(["sh", "-c", "echo NODE=$(hostname); env"]);
        let set = variables(&job.run().stdout);
        assert_eq!(set["NODE"], "node-b");
        assert_eq!(set["LD_PRELOAD"], plugin().display().to_string());
        assert_eq!(set["UCX_TLS"], "sm,tcp,xpshm");
        assert_eq!(set["UCX_XPSHM_LOG"], "warn");
        let is_open_mpi = matches!(mpi, Mpi::OpenMpi | Mpi::CondaOpenMpi);
        assert_eq!(set.contains_key("OMPI_MCA_pml_ob1_priority"), is_open_mpi);
        assert!(set["UCX_ALLOC_PRIO"].starts_with("md:xpshm,"));
    });
}

#[test]
fn the_users_own_exports_still_reach_another_node() {
    each([Mpi::OpenMpi, Mpi::CondaOpenMpi], |&mpi| {
        let job = on_two_nodes(mpi, "node-b", 1).env("MINE", "1");
        let listed = job.clone().env("OMPI_MCA_mca_base_env_list", "MINE");
        for job in [job.clone().args(["-x", "MINE"]), listed] {
            let set = variables(&job.arg("env").run().stdout);
            assert!(set.contains_key("MINE") && set.contains_key("LD_PRELOAD"));
        }

        let outcome = job
            .args(["--mca", "mca_base_env_list", "MINE", "env"])
            .run();
        let set = variables(&outcome.stdout);
        assert!(set.contains_key("MINE"));
        // Open MPI 4 takes one list. Ranks that lack the plugin must not be steered to it.
        let reaches = mpi != Mpi::OpenMpi;
        assert_eq!(set.contains_key("LD_PRELOAD"), reaches);
        assert_eq!(set.contains_key("OMPI_MCA_pml_ob1_priority"), reaches);
        assert_eq!(
            outcome.stderr.contains("other nodes"),
            !reaches,
            "{outcome}"
        );
    });
}
