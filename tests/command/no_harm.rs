//! Jobs that pass under plain `mpirun` pass under `xpshm run`: carried if they can be, else not.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::launchers::on_two_nodes;
use crate::support::{Fixture, Job, Mpi, Outcome, each};
use crate::{User, XPSHM, assert_carried, source, variables, xpshm_run};

const OPEN_MPIS: [Mpi; 2] = [Mpi::OpenMpi, Mpi::CondaOpenMpi];
const RING_BYTES: u64 = 1 << 20;

pub fn program(mpi: Mpi) -> PathBuf {
    mpi.build(Fixture::new("mpi_host", &["mpi_host.c"]))
}

/// `xpshm run -- mpirun -n 2`.
fn before(mpi: Mpi) -> Job {
    mpi.permit(xpshm_run()).arg(mpi.mpirun()).args(["-n", "2"])
}

/// As [`before`], with a job script that hides mpirun from `xpshm run`.
fn in_script(mpi: Mpi) -> Job {
    let script = format!(r#"exec {} "$@""#, mpi.mpirun().display());
    (mpi.permit(xpshm_run())).args(["sh", "-c", &script, "sh", "-n", "2"])
}

#[track_caller]
fn assert_ran_without_us(outcome: &Outcome, ranks: u64) {
    assert_eq!(outcome.figure("large"), ranks * RING_BYTES, "{outcome}");
    assert_eq!(outcome.bytes().total(), 0, "{outcome}");
}

/// The job printed one line of ours, which has `words`.
#[track_caller]
fn assert_says_once(outcome: &Outcome, words: &str) {
    let ours = |line: &&str| line.starts_with("xpshm:");
    let lines: Vec<&str> = outcome.stderr.lines().filter(ours).collect();
    assert!(lines.len() == 1 && lines[0].contains(words), "{outcome}");
}

#[test]
fn one_sided_calls_keep_their_component() {
    each(OPEN_MPIS, |&mpi| {
        let outcome = before(mpi).arg(program(mpi)).arg("one_sided").run();
        assert_carried(&outcome, 2);
        assert_eq!(outcome.stderr, "");
    });
}

#[test]
fn one_sided_calls_cross_nodes() {
    let run = |mpi, setting| {
        let job = on_two_nodes(mpi, "node-a:2,node-b:1", 3).envs([setting]);
        job.arg(program(mpi)).arg("one_sided").run()
    };
    let by_slot = ("PRTE_MCA_rmaps_default_mapping_policy", "slot");
    let outcome = run(Mpi::CondaOpenMpi, by_slot);
    assert_eq!(outcome.figure("large"), 3 * RING_BYTES);
    assert_eq!(outcome.bytes().total() / RING_BYTES, 1, "{outcome}");

    // Debian turns off each component that could cross, so a user has to name one.
    let outcome = run(Mpi::OpenMpi, ("OMPI_MCA_osc", "pt2pt"));
    assert_ran_without_us(&outcome, 3);
    assert_says_once(&outcome, "osc/pt2pt");
}

#[test]
fn the_programs_signal_handlers_stay() {
    let mpi = Mpi::OpenMpi;
    assert_carried(&before(mpi).arg(program(mpi)).arg("signals").run(), 2);
}

#[test]
fn a_node_without_system_v_ids() {
    let mpi = Mpi::OpenMpi;
    let script = r#"echo 0 >/proc/sys/kernel/shmmni && exec "$@""#;
    let job = mpi.permit(Job::new("sh")).args(["-c", script, "sh"]);
    let job = job.args([XPSHM, "run"]).arg(mpi.mpirun()).args(["-n", "2"]);
    assert_carried(&job.arg(program(mpi)).run(), 2);
}

fn stand_in_libucp(flags: &[&str]) -> PathBuf {
    Fixture::new("libucp-stand-in.so", &["other_ucp.c"])
        .shared()
        .flags(flags)
        .build()
}

#[test]
fn a_ucx_without_threads() {
    let mpi = Mpi::OpenMpi;
    let job = before(mpi).env("LD_PRELOAD", stand_in_libucp(&["-DWITHOUT_THREADS"]));
    assert_ran_without_us(&job.arg(program(mpi)).arg("threads").run(), 2);
}

#[test]
fn a_ucx_that_we_do_not_support() {
    let mpi = Mpi::OpenMpi;
    let later = stand_in_libucp(&["-Wl,--no-as-needed", "-luct"]);
    let script = r#"LD_PRELOAD=$0:$LD_PRELOAD exec "$1""#;
    let job = mpi.launch(3).args([XPSHM, "run", "sh", "-c", script]);
    let outcome = job.arg(later).arg(program(mpi)).run();
    assert_ran_without_us(&outcome, 3);
    assert_says_once(&outcome, "1.99");
}

#[test]
fn an_open_mpi_without_ucx() {
    let (mpi, user) = (Mpi::OpenMpi, User::new());
    let arch = std::env::consts::ARCH;
    let components = format!("/usr/lib/{arch}-linux-gnu/openmpi/lib/openmpi3");
    for component in fs::read_dir(components).unwrap().map(Result::unwrap) {
        let name = component.file_name().into_string().unwrap();
        if !name.contains("_uc") {
            symlink(component.path(), user.path(&name)).unwrap();
        }
    }
    let job = before(mpi).env("OMPI_MCA_mca_base_component_path", user.path(""));
    assert_ran_without_us(&job.arg(program(mpi)).run(), 2);
}

#[test]
fn transports_that_the_node_lacks() {
    let mpi = Mpi::OpenMpi;
    let outcome = before(mpi).env("UCX_TLS", "rc,ud").arg(program(mpi)).run();
    assert_ran_without_us(&outcome, 2);
    assert_says_once(&outcome, "UCX_TLS=rc,ud");
    assert!(!outcome.output().contains("UCX  "), "{outcome}");
}

#[test]
fn a_tuning_file_holds() {
    let user = User::new();
    let file = user.write("tuning", "--mca pml ob1\n");
    each(OPEN_MPIS, |&mpi| {
        for job in [before(mpi), in_script(mpi)] {
            let outcome = job.arg("--tune").arg(&file).arg(program(mpi)).run();
            assert_ran_without_us(&outcome, 2);
            assert_says_once(&outcome, "pml = ob1");
        }
    });
}

#[test]
fn fault_tolerance_holds() {
    let mpi = Mpi::CondaOpenMpi;
    // With Debian's mpirun on PATH, we lift its site's choice, which would also beat ULFM's.
    let job = in_script(mpi).args(["--with-ft", "ulfm"]);
    let outcome = job.arg(program(mpi)).arg("revoke").run();
    assert_ran_without_us(&outcome, 2);
    assert_says_once(&outcome, "fault tolerance");
}

#[test]
fn a_choice_of_interface_holds_between_nodes() {
    let mpi = Mpi::OpenMpi;
    let choice = ["--mca", "btl_tcp_if_include", "eth0"];
    let job = on_two_nodes(mpi, "node-a:2,node-b:1", 3).args(choice);
    let outcome = job.arg(program(mpi)).run();
    assert_ran_without_us(&outcome, 3);
    assert_says_once(&outcome, "btl_tcp_if_include");

    let on_one = before(mpi).env("OMPI_MCA_btl_tcp_if_include", "lo");
    assert_carried(&on_one.arg(program(mpi)).run(), 2);
}

#[test]
fn what_a_job_script_does_holds_on_every_node() {
    let mpi = Mpi::OpenMpi;
    let rows = [
        ("UCX_XPSHM_ENABLE=n mpirun.openmpi", "ENABLE"),
        ("UCX_TLS=xpshm,self mpirun.openmpi", "no way to other nodes"),
        ("mpirun.openmpi --mca mca_base_env_list HOME", "own list"),
    ];
    each(rows, |(launch, cause)| {
        let script = format!(r#"{launch} -host node-a,node-b "$0""#);
        let job = mpi.permit(Job::new(source("tests/cluster/two-nodes")));
        let job = job.args([XPSHM, "run", "sh", "-c", &script]);
        let outcome = job.arg(program(mpi)).run();
        assert_ran_without_us(&outcome, 2);
        assert_says_once(&outcome, cause);
        assert_eq!(outcome.stderr.lines().count(), 1, "{outcome}");
    });
}

#[test]
fn says_once_when_the_mpi_or_its_options_leave_us_out() {
    let (open_mpi, mpich) = (before(Mpi::OpenMpi), before(Mpi::CondaMpich));
    let rows = [
        (open_mpi.clone().args(["--mca", "pml", "ob1"]), "pml = ob1"),
        (open_mpi.clone().args(["-x", "UCX_TLS=sm"]), "UCX_TLS=sm"),
        (open_mpi.args(["-x", "LD_PRELOAD="]), "LD_PRELOAD"),
        (mpich.clone(), "MPIR_CVAR_NOLOCAL=1"),
        (Mpi::CondaMpich.launch(2).args([XPSHM, "run"]), "NOLOCAL"),
    ];
    each(rows, |(job, cause)| {
        assert_says_once(&job.clone().arg("true").run(), cause);
    });
    let quiet = Job::new(XPSHM).args(["run", "--quiet"]);
    let quiet = quiet.arg(Mpi::CondaMpich.mpirun());
    for job in [quiet, mpich.args(["-genv", "MPIR_CVAR_NOLOCAL", "1"])] {
        assert_eq!(job.arg("true").run().stderr, "");
    }
}

#[test]
fn several_programs_agree() {
    each(OPEN_MPIS, |&mpi| {
        let wrapped = |job: Job| job.args([XPSHM, "run"]).arg(program(mpi));
        let plain = |job: Job| job.arg(program(mpi));
        let then = |job: Job| job.args([":", "-n", "1"]);
        assert_ran_without_us(&wrapped(then(plain(mpi.launch(1)))).run(), 2);
        assert_carried(&wrapped(then(wrapped(mpi.launch(1)))).run(), 2);
    });
    let mpi = Mpi::OpenMpi;
    let job = before(mpi).args(["env", "UCX_XPSHM_ENABLE=n"]);
    let job = job.arg(program(mpi)).args([":", "-n", "1"]);
    assert_ran_without_us(&job.arg(program(mpi)).run(), 3);
}

#[test]
fn a_rank_and_what_it_spawns_agree() {
    let mpi = Mpi::OpenMpi;
    // Without a network, Open MPI cannot spawn.
    let run = |words: &[&str]| {
        let job = mpi.permit(Job::new(source("tests/cluster/two-nodes")));
        job.args(words).arg(program(mpi)).arg("spawn").run()
    };
    assert_carried(&run(&[XPSHM, "run", "mpirun.openmpi", "-n", "1"]), 2);
    assert_ran_without_us(&run(&["mpirun.openmpi", "-n", "1", XPSHM, "run"]), 2);
}

#[test]
fn ranks_that_cannot_agree_name_the_cause() {
    let mpi = Mpi::OpenMpi;
    let script = r#"[ "$OMPI_COMM_WORLD_RANK" != 0 ] || export UCX_XPSHM_ENABLE=n; exec "$0""#;
    let job = before(mpi).args(["bash", "-c", script]).arg(program(mpi));
    let outcome = job.try_run();
    assert_ne!(outcome.code, 0, "{outcome}");
    assert_says_once(&outcome, "rank 0 is not carried, because UCX_XPSHM_ENABLE");
}

#[test]
fn a_program_built_with_address_sanitizer() {
    let mpi = Mpi::OpenMpi;
    let checked = Fixture::new("mpi_host", &["mpi_host.c"]).flags(["-fsanitize=address"]);
    let checked = mpi.build(checked);
    // Open MPI leaks, so these pass only if the user's option holds.
    let inherited = before(mpi).env("ASAN_OPTIONS", "detect_leaks=0");
    let replaced = before(mpi).args(["-x", "ASAN_OPTIONS=detect_leaks=0"]);
    for job in [inherited, replaced] {
        assert_carried(&job.arg(&checked).run(), 2);
    }
}

#[test]
fn ranks_that_outnumber_the_cpus_yield_sooner_unless_told_otherwise() {
    const POLLS: &str = "OMPI_MCA_opal_common_ucx_progress_iterations";
    let rows = [
        (1, "", None),
        (1, "--mca mpi_yield_when_idle 1", Some("32")),
        (2, "", Some("32")),
        (2, "--mca mpi_yield_when_idle 0", None),
        (2, "--mca pml_ucx_progress_iterations 50", None),
    ];
    each(OPEN_MPIS, |&mpi| {
        each(rows, |&(ranks, options, expected)| {
            let on_one_cpu = "env -u OMPI_MCA_mpi_yield_when_idle taskset -c 0".split(' ');
            let job = mpi.permit(xpshm_run()).args(on_one_cpu).arg(mpi.mpirun());
            let job = job.args(["-n", &ranks.to_string()]);
            let outcome = job.args(options.split_whitespace()).arg("env").run();
            let set = variables(&outcome.output());
            assert_eq!(set.get(POLLS).map(String::as_str), expected);
        });
    });
}
