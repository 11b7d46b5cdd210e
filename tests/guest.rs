//! The plugin as a guest in someone else's process: descriptors, limits, signals, floods and tools.

mod support;

use std::path::PathBuf;

use support::cases::{run_quietly, with_case};
use support::{Fixture, Job, Library, Mpi, Outcome, Route, Ucx, each, vm};

const MIB: u64 = 1 << 20;

fn ucp_program() -> PathBuf {
    let sources = ["harness.c", "confine.c", "ucp_side.c", "ucp_guest.c"];
    Fixture::new("ucp_guest", &sources).ucx(Ucx::OLDEST).build()
}

fn ucp(words: &str) -> Job {
    with_case(Job::new(ucp_program()), words)
        .ucx(Ucx::NEWEST)
        .env("UCX_ALLOC_PRIO", "md:xpshm,mmap,heap")
}

/// A helper would take part of each transfer along a path of its own.
fn unhelped(words: &str) -> Job {
    ucp(words).env("UCX_XPSHM_COOPERATE", "n")
}

fn mpi_program(mpi: Mpi) -> PathBuf {
    mpi.build(Fixture::new("mpi_guest", &["mpi_guest.c"]))
}

/// With default settings. `wrapper` comes before each rank's program.
fn under_xpshm_run(mpi: Mpi, wrapper: &[&str], words: &str) -> Job {
    mpi.permit(Job::new(env!("CARGO_BIN_EXE_xpshm")))
        .args(["run", "--"])
        .arg(mpi.mpirun())
        .args(["-n", "2"])
        .args(wrapper)
        .arg(mpi_program(mpi))
        .args(words.split(' '))
}

const MPIS: [Mpi; 3] = [Mpi::OpenMpi, Mpi::Mpich, Mpi::CondaOpenMpi];

#[test]
fn files_that_take_our_descriptors_numbers_are_left_alone() {
    // UCX complains of the two that it was watching.
    let outcome = ucp("replaced_descriptors").run();
    assert!(outcome.figure("replaced") >= 3, "{outcome}");
    Route::Cma.assert_carried_large(&outcome);
    Route::Cma.assert_carried_large(&run_quietly(ucp("closed_streams")));
}

#[test]
fn nothing_of_ours_outlasts_ucx() {
    let outcome = run_quietly(unhelped("nothing_remains memory=allocated"));
    assert!(
        outcome.bytes().memfd >= 6 * MIB && outcome.bytes().cma >= 6 * MIB,
        "{outcome}"
    );
    each(MPIS, |&mpi| {
        let outcome = under_xpshm_run(mpi, &[], "pthread_exit").run();
        assert!(outcome.bytes().cma >= 8 * MIB, "{outcome}");
    });
}

#[test]
fn memory_address_space_and_offsets_follow_what_is_live() {
    let outcome = run_quietly(unhelped("departed_peers"));
    assert!(outcome.bytes().memfd >= 3 * MIB, "{outcome}");
    each(["", "confine=user,pid"], |confine| {
        let outcome = run_quietly(unhelped(&format!("allocations_come_and_go {confine}")));
        assert_eq!(outcome.bytes().memfd, 30 * 20 * MIB, "{outcome}");
    });
    assert!(ucp("workers_come_and_go failures=1").run().bytes().queue >= 400);
}

#[test]
fn a_worker_that_has_no_room_for_us_works_without_us() {
    each([Ucx::OLDEST, Ucx::NEWEST], |&ucx| {
        let job = ucp("more_workers_than_fit")
            .ucx(ucx)
            .env("UCX_TLS", "xpshm,sysv,self");
        let outcome = run_quietly(job.unset("UCX_ALLOC_PRIO"));
        assert!(outcome.bytes().cma >= outcome.figure("large"), "{outcome}");
    });
}

#[test]
fn a_want_of_descriptors_is_not_held_against_a_peer() {
    each(["", "limit=3"], |limit| {
        let outcome = run_quietly(unhelped(&format!("descriptors_run_out {limit}")));
        let bytes = outcome.bytes();
        assert!(
            bytes.cma == outcome.figure("large") && bytes.memfd == MIB,
            "{outcome}"
        );
    });
}

#[test]
fn under_a_tight_limit_the_job_runs_without_us() {
    let limited = |limit: &str| {
        let script = format!(r#"ulimit {limit} && exec "$@""#);
        under_xpshm_run(Mpi::Mpich, &["bash", "-c", &script, "bash"], "fresh").run()
    };
    each(["-v 200000", "-f 8000", "-n 48"], |limit| {
        assert_eq!(limited(limit).bytes().total(), 0);
    });
    each(["-v 600000", "-f 20000", "-n 200"], |limit| {
        assert!(limited(limit).bytes().cma >= 8 * MIB);
    });
}

#[test]
fn a_flood_does_not_grow_a_busy_receiver() {
    let rows = [
        (Mpi::CondaOpenMpi, "isend 60000"),
        (Mpi::CondaOpenMpi, "send 6000"),
        (Mpi::CondaOpenMpi, "strided 200000"),
        (Mpi::OpenMpi, "send 200000"),
        (Mpi::OpenMpi, "send 12000"),
        (Mpi::OpenMpi, "isend 30000"),
        (Mpi::Mpich, "send 30000"),
    ];
    each(rows, |&(mpi, how)| {
        let outcome = under_xpshm_run(mpi, &[], &format!("flood_{how}")).run();
        assert!(
            outcome.bytes().total() >= outcome.figure("sent"),
            "{outcome}"
        );
        assert!(outcome.figure("grown_kib") < 60 << 10, "{outcome}");
    });
}

#[test]
fn a_message_behind_a_flood_still_arrives() {
    each([Mpi::CondaOpenMpi, Mpi::Mpich], |&mpi| {
        each([12_000, 40_000], |size| {
            let outcome = under_xpshm_run(mpi, &[], &format!("flood_at_once {size}")).run();
            assert!(
                outcome.bytes().total() >= outcome.figure("sent"),
                "{outcome}"
            );
        });
    });
}

#[test]
fn a_flush_behind_a_flood_waits_for_every_send() {
    assert!(run_quietly(ucp("flush_behind_flood")).bytes().queue >= 60_000_000);
}

#[test]
fn progress_returns_though_each_get_starts_another() {
    assert!(run_quietly(unhelped("chain_of_gets")).bytes().cma >= 2 * MIB);
}

#[test]
fn rendezvous_begins_at_the_processors_switch_point() {
    let rows = [
        ("zen", 44_000, 52_000),
        ("zen-huge", 20_000, 24_000),
        ("intel", 16_000, 24_000),
        ("ucx", 4_000, 9_000),
    ];
    each(rows, |&(points, eager, by_rendezvous)| {
        let run = |size: u64| {
            let job = under_xpshm_run(Mpi::CondaOpenMpi, &[], &format!("exchange {size}"));
            job.env("UCX_XPSHM_SWITCH_POINTS", points).run()
        };
        let fetched = |outcome: &Outcome| outcome.bytes().cma + outcome.staged_bytes();
        let outcome = run(eager);
        assert!(
            fetched(&outcome) == 0 && outcome.bytes().queue >= 80 * eager,
            "{outcome}"
        );
        assert_eq!(fetched(&run(by_rendezvous)), 80 * by_rendezvous);
    });
}

#[test]
fn ranks_that_are_both_busy_do_not_share_their_copies() {
    let outcome = under_xpshm_run(Mpi::CondaOpenMpi, &[], "exchange").run();
    assert_eq!(
        outcome.bytes().cma + outcome.staged_bytes(),
        80 * MIB,
        "{outcome}"
    );
    assert!(outcome.helped_bytes() < 16 * MIB, "{outcome}");
}

#[test]
fn a_message_to_itself_takes_no_system_call() {
    let outcome = under_xpshm_run(Mpi::CondaOpenMpi, &[], "to_itself 4000000").run();
    assert!(
        outcome.reports.len() == 2 && outcome.bytes().cma == 0,
        "{outcome}"
    );
}

#[test]
fn the_fallback_is_small_unless_we_stay_out_or_it_is_asked_for() {
    let sizes = |name, value| {
        let job = under_xpshm_run(Mpi::CondaOpenMpi, &[], "fallback");
        let job = job.envs([("OMPI_MCA_pml", "ucx"), ("OMPI_MCA_pml_ucx_tls", "any")]);
        let outcome = (job.envs([("OMPI_MCA_pml_ucx_devices", "any"), (name, value)])).run();
        assert_eq!(outcome.bytes().queue > 0, value != "n", "{outcome}");
        ["posix_kib", "sysv_kib"].map(|figure| outcome.figure(figure))
    };
    let [whole_posix, whole_sysv] = sizes("UCX_XPSHM_ENABLE", "n");
    assert!(whole_posix > 4096 && whole_sysv > 4096);
    let [posix, sysv] = sizes("UCX_XPSHM_ENABLE", "y");
    assert!(posix == 0 && (2048..2560).contains(&sysv), "{posix} {sysv}");
    assert!(sizes("UCX_TLS", "posix,sysv,self")[0] > 2048);
}

#[test]
fn the_programs_handler_serves_faults_on_its_own_buffers() {
    each(
        ["collector 64", "collector 30000", "checkpointer 1000000"],
        |case| {
            let outcome = under_xpshm_run(Mpi::CondaOpenMpi, &[], case).run();
            let size: u64 = case.split(' ').nth(1).unwrap().parse().unwrap();
            assert!(outcome.bytes().total() >= 40 * size, "{outcome}");
        },
    );
}

#[test]
fn a_send_from_a_bad_pointer_crashes_as_it_does_without_us() {
    let outcome = under_xpshm_run(Mpi::CondaOpenMpi, &[], "bad_pointer").try_run();
    assert!(
        outcome.code == 139 && outcome.stderr.contains("0x8"),
        "{outcome}"
    );
}

#[test]
fn valgrind_sees_the_bytes_that_a_helper_wrote() {
    let valgrind = ["valgrind", "-q", "--error-exitcode=9"];
    let outcome = under_xpshm_run(Mpi::Mpich, &valgrind, "fresh 4000000").run();
    assert!(
        outcome.bytes().cma >= 32_000_000 && outcome.helped_bytes() > 0,
        "{outcome}"
    );
}

#[test]
fn a_corrupt_message_ends_the_process_with_a_word() {
    let outcome = ucp("corrupt_message").try_run();
    assert!(
        outcome.code != 0 && outcome.stderr.contains("a message is corrupt"),
        "{outcome}"
    );
}

#[test]
#[ignore = "needs the VM"]
fn vm_guest() {
    ucp_program();
    Library::build_all();
    vm::run(|| {
        each([Library::Open, Library::Absent], |&library| {
            let outcome = library.offer(ucp("replaced_descriptors")).run();
            assert!(outcome.bytes().xpmem > 0, "{outcome}");
        });
        // A page that the node cannot spare must be refused at once, and not at its first touch.
        std::fs::write("/proc/sys/vm/overcommit_ratio", "10").unwrap();
        std::fs::write("/proc/sys/vm/overcommit_memory", "2").unwrap();
        let job = ucp(&format!("allocate_until_refused size={}", 32 * MIB));
        let outcome = job.env("UCX_ALLOC_PRIO", "md:xpshm").run();
        assert!((1..16).contains(&outcome.figure("granted")), "{outcome}");
    });
}
