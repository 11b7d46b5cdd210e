//! Dead and stopped peers, bad keys and addresses, bad memory, and scarcity.

mod support;

use nix::sys::signal::Signal;
use support::cases::{self, ucp, ucp_on, uct};
use support::{Fixture, Job, Library, Mpi, Route, Ucx, each, fixtures, vm};

/// The operations that a route serves.
fn ops(route: Route) -> &'static str {
    if route.is_mapped() {
        "ops=copy,queue"
    } else {
        "ops=copy"
    }
}

/// The case checks the refusals. That something moved shows that they were not for want of a path.
fn guards(route: Route, cases: &[&str]) {
    each(cases, |case| {
        route.assert_carried(&route.force(uct(case).arg(ops(route))).run(), 1)
    });
}

const BAD_KEYS: &[&str] = &[
    "out_of_range",
    "without_rights",
    "stale_key",
    "corrupt_cards",
];

#[test]
fn bad_keys_and_addresses_are_refused() {
    guards(Route::Cma, BAD_KEYS);
    // An allocation cannot be registered with fewer rights for short operations.
    guards(
        Route::Memfd,
        &["out_of_range", "stale_key", "corrupt_cards"],
    );
    Route::Memfd.assert_carried(&Route::Memfd.force(uct("without_rights ops=copy")).run(), 1);
    uct("stale_address").run();
}

#[test]
fn an_unreadable_range_is_an_error() {
    guards(
        Route::Cma,
        &["unreadable side=local", "unreadable side=remote"],
    );
    guards(Route::Memfd, &["unreadable side=local"]);
}

fn own_faults_reach_their_handler(route: Route, signal: Signal) {
    let job = route
        .force(uct("own_fault"))
        .arg(format!("signal={}", signal as i32));
    let under_ucx = job.clone().env("UCX_HANDLE_ERRORS", "bt").try_run();
    // Otherwise UCX keeps the program from setting a handler.
    let job = job.env("UCX_ERROR_SIGNALS", "");
    for option in ["sent=0", "sent=1"] {
        let outcome = job.clone().args(["handler=own", option]).run();
        assert_eq!(outcome.figure("guarded"), 2, "{outcome}");
    }
    assert!(under_ucx.stderr.contains("Caught signal"), "{under_ucx}");
    let unhandled = job.try_run();
    assert!(!unhandled.stderr.contains("Caught signal"), "{unhandled}");
    for outcome in [under_ucx, unhandled] {
        assert_eq!(
            (outcome.code, outcome.figure("guarded")),
            (128 + signal as i32, 1),
            "{outcome}"
        );
    }
}

#[test]
fn the_guard_passes_on_faults_to_the_program_and_to_ucx() {
    each([Signal::SIGBUS, Signal::SIGSEGV], |&signal| {
        own_faults_reach_their_handler(Route::Memfd, signal)
    });
}

#[test]
fn the_guard_passes_on_faults_to_open_mpi_and_python() {
    let launch = Mpi::OpenMpi.launch_over_ucx(2).plugin();
    let launch = launch.envs([("UCX_TLS", "xpshm,self"), ("UCX_ERROR_SIGNALS", "")]);
    let program = Mpi::OpenMpi.build(Fixture::new("mpi_fault", &["mpi_fault.c"]));
    let python = launch
        .clone()
        .args(["/usr/bin/python3", "-X", "faulthandler"]);
    let rows = [
        (launch.arg(program), "Failing at address: (nil)"),
        (
            python.arg(fixtures().join("python_fault.py")),
            "Fatal Python error: Segmentation fault",
        ),
    ];
    each(rows, |(job, words)| {
        let outcome = job.clone().try_run();
        assert!(
            outcome.code != 0 && outcome.stderr.contains(words),
            "{outcome}"
        );
    });
}

#[test]
fn a_half_written_message_holds_up_nobody_else() {
    let queues = [
        "",
        "UCX_XPSHM_LANES=0",
        "UCX_XPSHM_SLOTS=2 UCX_XPSHM_CELLS=2",
    ];
    each(queues, |queue| {
        for case in [
            "half_written fate=kill",
            "half_written fate=stop",
            "dead_receiver",
        ] {
            assert!(uct(&format!("{case} {queue}")).run().bytes().queue > 0);
        }
    });
    // The dead sender holds the only buffer.
    let job = uct("half_written fate=kill UCX_XPSHM_LANES=0 UCX_XPSHM_SLOTS=2 UCX_XPSHM_CELLS=1");
    assert!(job.run().bytes().queue > 0);
}

const DEAD_OWNERS: &[&str] = &[
    "dead_owner fate=exit",
    "dead_owner fate=kill",
    "dead_owner confine=linux_4_18",
    "pid_reuse",
];

#[test]
fn a_dead_owner_is_an_error_even_if_its_pid_is_reused() {
    each(Route::HOST_ZERO_COPY, |&route| guards(route, DEAD_OWNERS));
}

/// The victim's report may be missing, so this asks only that the route was in use.
fn survives(route: Route, job: Job) {
    route.assert_carried(&route.force(job.arg("failures=1")).run(), 1 << 20);
}

const DEATHS: [&str; 7] = [
    "idle_peer_dies fate=kill",
    "idle_peer_dies fate=exit",
    "idle_peer_dies heir=1",
    "idle_peer_dies confine=linux_4_18",
    "peer_dies_with_backlog",
    "idle_peer_dies sleeping=1",
    "peer_dies_with_backlog sleeping=1",
];

#[test]
fn a_dead_peer_fails_only_its_own_endpoint() {
    each(Route::HOST, |&route| {
        each(DEATHS, |case| survives(route, ucp(case)))
    });
    each(Ucx::all(), |&ucx| {
        survives(Route::Cma, ucp_on(ucx, DEATHS[0]));
        survives(Route::Cma, ucp_on(ucx, DEATHS[4]));
    });
    survives(
        Route::Queue,
        ucp("idle_peer_dies confine=user,pid fate=exit"),
    );
}

/// Only UCP's older protocols have atomics in peer-failure mode.
#[test]
fn an_atomic_that_waits_for_a_dead_peer_fails() {
    each([Ucx::OLDEST, Ucx(18)], |&ucx| {
        each(["noticed_by=queue", "noticed_by=copy"], |lane| {
            let job = ucp_on(ucx, &format!("peer_dies_before_atomic {lane}"));
            let job = Route::Cma.force(job.arg("failures=1").env("UCX_PROTO_ENABLE", "n"));
            assert!(job.run().bytes().queue > 0);
        })
    });
}

/// The witness is a segment, and wake-ups go by the bell.
#[test]
fn peers_that_share_only_an_ipc_namespace_are_outlived_too() {
    let only_ipc = |case: &str| format!("{case} confine=user,net UCX_XPSHM_SYSV=y shm=empty");
    each(
        DEATHS.iter().filter(|case| !case.contains("confine")),
        |case| survives(Route::Queue, ucp(&only_ipc(case))),
    );
    each(["resume", "kill", "close"], |then| {
        let case = format!("stopped_in_chunk victim=sender then={then} sleeping=1");
        survives(Route::Memfd, ucp(&only_ipc(&case)));
    });
    let only_buffer = "half_written fate=kill UCX_XPSHM_LANES=0 UCX_XPSHM_CELLS=1";
    assert!(uct(&only_ipc(only_buffer)).run().bytes().queue > 0);
    let put = ucp(&only_ipc(&format!("put_to_idle_owner sleeping=1 {PUTS}")));
    the_owner_fetches_a_put(Route::Memfd, Route::Memfd.force(put));
}

/// The victim is the helper where the other side starts the copy, and else starts it itself.
fn stops_in_a_chunk(route: Route, ucx: Ucx, schemes: &[&str]) {
    let mut rows = Vec::new();
    for scheme in schemes {
        for victim in ["sender", "receiver"] {
            rows.extend(["resume", "kill", "close"].map(|then| {
                format!("stopped_in_chunk UCX_RNDV_SCHEME={scheme} victim={victim} then={then}")
            }));
        }
    }
    each(rows, |case| survives(route, ucp_on(ucx, case)));
}

const SCHEMES: &[&str] = &["get_zcopy", "put_zcopy"];

#[test]
fn a_peer_stopped_in_a_chunk_resumes_dies_or_is_cut_off() {
    each(Route::HOST_ZERO_COPY, |&route| {
        stops_in_a_chunk(route, Ucx::NEWEST, SCHEMES)
    });
    each(["resume", "kill", "close"], |then| {
        survives(
            Route::Cma,
            ucp(&format!(
                "stopped_in_chunk victim=sender then={then} sleeping=1"
            )),
        );
    });
    // In peer-failure mode, the older protocols have no put scheme.
    stops_in_a_chunk(Route::Cma, Ucx::OLDEST, &SCHEMES[..1]);
}

const PUTS: &str = "failures=1 UCX_RNDV_SCHEME=put_zcopy";

/// Nobody else writes its buffer, so that no stopped writer can hold up a forced close.
fn the_owner_fetches_a_put(route: Route, job: Job) {
    let outcome = job.run();
    route.assert_carried_large(&outcome);
    assert_eq!(
        outcome.helped_bytes(),
        outcome.bytes().zero_copy(),
        "{outcome}"
    );
}

#[test]
fn a_put_in_peer_failure_mode_is_fetched_by_the_owner_even_if_it_is_idle() {
    let job = |words: &str| ucp(&format!("{words} {PUTS}"));
    each(Route::HOST_ZERO_COPY, |&route| {
        let cases = [
            "tags ranks=3",
            "put_to_idle_owner",
            "put_to_idle_owner sleeping=1",
            "put_to_idle_owner confine=net sleeping=1",
        ];
        each(cases, |case| {
            the_owner_fetches_a_put(route, route.force(job(case)))
        });
        // The owner gets as far as the bad page, and leaves the rest to the writer.
        let outcome = route
            .force(job("put_to_idle_owner target=unwritable"))
            .run();
        route.assert_carried(&outcome, 1);
        assert!(outcome.helped_bytes() > 0, "{outcome}");
    });
    // The owner cannot read the writer's memory. The writer could write the owner's, and must not.
    each(["1:confine=undumpable", "0:confine=eperm"], |how| {
        let job = Route::Cma.force(job(&format!("one_way sender=1 {how}")));
        Route::Queue.assert_carried_large(&job.run());
    });
}

#[test]
fn a_receive_outlasts_the_chunk_that_is_fetched_from_a_dead_writer() {
    each(
        [(Ucx::NEWEST, "y"), (Ucx(18), "y"), (Ucx(18), "n")],
        |&(ucx, newer)| {
            let case = format!("writer_dies_while_fetched {PUTS} UCX_PROTO_ENABLE={newer}");
            let outcome = Route::Cma.force(ucp_on(ucx, &case)).run();
            Route::Cma.assert_carried(&outcome, 1);
        },
    );
}

/// `process_vm_*` on a peer that dies with windows would get the caller killed.
fn outlives_a_peer_with_windows() {
    each([500, 3000, 20_000], |microseconds| {
        let case = format!("dies_while_read failures=1 after={microseconds}");
        let outcome = Library::Open.offer(ucp(&case)).run();
        // The victim leaves no report. What the queue did not carry of its 6 MiB, its windows did.
        assert!(
            outcome.bytes().cma == 0 && (1 << 20..6 << 20).contains(&outcome.bytes().queue),
            "{outcome}"
        );
    });
}

/// The buffer counts as reused, so the writer could reach it through a window.
fn a_put_to_a_read_only_page_fails() {
    let case = format!("put_to_idle_owner target=unwritable earlier_puts=5 {PUTS}");
    let outcome = Library::Open.offer(ucp(&case)).run();
    assert!(outcome.bytes().xpmem > 0, "{outcome}");
}

/// How many of the two ranks got through set-up and a transfer. The rest must have got an error.
fn set_up(route: Route, options: &str) -> u64 {
    let outcome = route.force(uct(&format!("set_up {options}"))).run();
    outcome.figure("succeeded")
}

/// A resource, amounts of it that may be too little, and one that is enough.
type Shortage = (&'static str, &'static [u64], u64);

fn scarcity(route: Route, shortages: &[Shortage]) {
    each(shortages, |(resource, too_little, enough)| {
        for spare in *too_little {
            set_up(
                route,
                &format!("shm=empty 1:scarce={resource} spare={spare}"),
            );
        }
        assert_eq!(
            set_up(
                route,
                &format!("shm=empty scarce={resource} spare={enough}")
            ),
            2
        );
    });
}

#[test]
fn scarcity_gives_a_set_up_error_at_worst() {
    let shortages: [Shortage; 4] = [
        ("descriptors", &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10], 32),
        (
            "mappings",
            &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 20],
            200,
        ),
        ("address_space", &[1, 4, 16, 64, 256], 2048),
        ("file_size", &[1, 2, 64], 1 << 30),
    ];
    each(Route::HOST_ZERO_COPY, |&route| scarcity(route, &shortages));
    // A segment takes more mappings, a second thread, and for a moment much address space.
    each(["scarce=mappings", "scarce=address_space"], |scarce| {
        for spare in 0..24 {
            set_up(
                Route::Memfd,
                &format!("UCX_XPSHM_SYSV=y shm=empty 1:{scarce} spare={spare}"),
            );
        }
    });
}

#[test]
fn dev_shm_is_not_needed() {
    each(["shm=full", "shm=absent"], |shm| {
        each(Route::HOST, |route| {
            route.assert_carried_large(&route.force(ucp("tags").arg(shm)).run())
        });
    });
}

fn killed_during_set_up(route: Route, microseconds: impl Iterator<Item = u64>) {
    each(microseconds, |delay| {
        set_up(route, &format!("shm=empty 1:kill_after={delay}"));
    });
}

#[test]
fn sigkill_during_set_up_leaves_nothing_behind() {
    each(Route::HOST_ZERO_COPY, |&route| {
        killed_during_set_up(route, (1..=40).map(|step| 3 * step * step))
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_faults() {
    cases::build();
    Library::build_all();
    vm::run(|| {
        let route = Route::XPMEM;
        let suites: [&dyn Fn(); 11] = [
            &|| guards(route, BAD_KEYS),
            &|| guards(route, &["unreadable side=local", "unreadable side=remote"]),
            &|| own_faults_reach_their_handler(route, Signal::SIGBUS),
            &|| {
                guards(route, DEAD_OWNERS);
                guards(Route::Xpmem(Library::HpeRanges), &DEAD_OWNERS[1..2]);
            },
            &|| each([DEATHS[0], DEATHS[4]], |case| survives(route, ucp(case))),
            &|| stops_in_a_chunk(route, Ucx::NEWEST, SCHEMES),
            &|| {
                the_owner_fetches_a_put(
                    route,
                    route.force(ucp(&format!("put_to_idle_owner {PUTS}"))),
                )
            },
            &outlives_a_peer_with_windows,
            &a_put_to_a_read_only_page_fails,
            &|| {
                scarcity(
                    route,
                    &[("descriptors", &[4], 32), ("address_space", &[64], 2048)],
                )
            },
            &|| killed_during_set_up(route, (1..=4).map(|step| 9000 * step * step)),
        ];
        each(0..suites.len(), |&index| suites[index]());
        let [pinned, unpinned] = vm::page_counts();
        assert!(
            pinned > 0 && pinned == unpinned,
            "{pinned} pages pinned, {unpinned} unpinned"
        );
    });
}
