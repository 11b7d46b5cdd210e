//! Namespaces, seccomp, Yama and other users: each pair gets the best path that works for it.

mod support;

use std::fs;

use support::cases::{self, run_quietly, ucp, ucp_on, uct};
use support::{Job, Library, Route, Ucx, each, is_in_nodes_ipc_namespace, vm};

/// Confinements that leave `process_vm_*` working.
const MILD: [&str; 4] = [
    "confine=net",
    "confine=ipc",
    "confine=net,ipc",
    "confine=linux_4_18",
];

/// Those that do not. Under `pid`, both ranks are PID 1 and have the same addresses.
const STRICT: [&str; 10] = [
    "confine=user",
    "confine=user,renumbered",
    "confine=pid",
    "confine=pid,outer_proc",
    "confine=user,pid",
    "confine=user,pid,ipc,linux_4_18",
    "confine=eperm",
    "confine=enosys",
    "confine=undumpable",
    "confine=eperm,net",
];

/// Those under which one rank can use `process_vm_*` on the other, but not the reverse.
const ONE_WAY: [&str; 3] = [
    "1:confine=eperm",
    "1:confine=undumpable",
    "1:confine=enosys",
];

/// Leaves `process_vm_*` on, for the plugin to find out whether it works.
fn without_xpmem(job: Job) -> Job {
    job.env("UCX_XPSHM_VARIANT", "none")
}

fn takes(route: Route, job: Job) {
    route.assert_carried_large(&run_quietly(job));
}

#[test]
fn private_memory_goes_by_cma_where_allowed_and_else_through_the_queue() {
    let rows = MILD
        .map(|how| (how, Route::Cma))
        .into_iter()
        .chain(STRICT.map(|how| (how, Route::Queue)));
    each(rows, |&(how, route)| {
        for ucx in [Ucx::OLDEST, Ucx::NEWEST] {
            takes(route, without_xpmem(ucp_on(ucx, "tags").arg(how)));
        }
        takes(route, without_xpmem(ucp("sleepers").arg(how)));
    });
}

#[test]
fn allocated_memory_stays_mapped() {
    each(MILD.iter().chain(&STRICT), |how| {
        for case in ["tags", "one_sided"] {
            takes(
                Route::Memfd,
                without_xpmem(Route::allocate(ucp(case).arg(how))),
            );
        }
    });
}

/// One direction of a ring of two goes by cma, and the other may have to use the queue.
fn takes_cma_one_way(job: Job) {
    let outcome = run_quietly(without_xpmem(job));
    Route::Cma.assert_carried(&outcome, outcome.figure("large") / 2);
    assert!(
        outcome.bytes().total() >= outcome.figure("large"),
        "{outcome}"
    );
}

#[test]
fn each_direction_is_probed_by_itself() {
    each(ONE_WAY, |how| {
        takes_cma_one_way(ucp("tags").arg(how));
        // Here the side that cannot copy is idle, and so is asked to help.
        for sender in ["sender=0", "sender=1"] {
            let outcome = run_quietly(without_xpmem(ucp("one_way").args([how, sender])));
            assert!(
                outcome.bytes().total() >= outcome.figure("large"),
                "{outcome}"
            );
        }
    });
    takes(Route::Cma, without_xpmem(ucp("tags ranks=3 confine=net")));
}

/// Those that leave only the IPC namespace in common.
const ONLY_IPC: [&str; 3] = [
    "confine=user,net",
    "confine=pid,net",
    "confine=user,pid,net,linux_4_18",
];

#[test]
fn an_ipc_namespace_is_enough() {
    each(ONLY_IPC, |how| {
        let job = |case| without_xpmem(ucp(case).args([how, "UCX_XPSHM_SYSV=y", "shm=empty"]));
        each(["tags ranks=3", "sleepers"], |&case| {
            takes(Route::Queue, job(case))
        });
        each(["tags", "one_sided"], |&case| {
            takes(Route::Memfd, Route::allocate(job(case)))
        });
    });
    // It costs neither `process_vm_*` nor the peers that do without it.
    each(["UCX_XPSHM_SYSV=y", "1:UCX_XPSHM_SYSV=y"], |who| {
        each(["tags", "sleepers", "sleepers confine=net"], |case| {
            takes(Route::Cma, without_xpmem(ucp(case).arg(who)))
        })
    });
}

#[test]
#[ignore = "needs the node's own IPC namespace"]
fn node_ipc_containers_need_no_setting() {
    assert!(is_in_nodes_ipc_namespace());
    // Each rank makes its own network namespace.
    takes(
        Route::Queue,
        without_xpmem(ucp("sleepers confine=user,pid,net").unisolated()),
    );
    takes(
        Route::Queue,
        without_xpmem(ucp("tags confine=user,net").unisolated()),
    );
}

#[test]
fn where_no_memory_can_be_shared_the_peer_is_unreachable() {
    let cases = ["confine=user,net", "confine=user,net,ipc UCX_XPSHM_SYSV=y"];
    each(cases, |how| {
        let alone = ucp(&format!("tags {how}")).try_run();
        assert!(
            alone.code == 1 && alone.stderr.contains("unreachable"),
            "{alone}"
        );
    });
    // In the last two, one rank could reach the other, but not the reverse.
    let rows = [
        ("confine=user,net", "sysv"),
        ("confine=user,net 0:UCX_XPSHM_SYSV=y", "sysv"),
        ("confine=ipc 0:UCX_XPSHM_SYSV=y", "tcp"),
    ];
    each(rows, |(how, other)| {
        let job = ucp(&format!("tags {how}")).env("UCX_TLS", format!("xpshm,{other},self"));
        let outcome = job.run();
        assert_eq!(outcome.bytes().total(), 0, "{outcome}");
    });
}

#[test]
#[ignore = "needs root"]
fn root_becomes_another_user_and_is_refused() {
    each(Route::HOST_ZERO_COPY, |route| {
        each(["n", "y"], |sysv| {
            let job = uct("another_user 0:confine=nobody").env("UCX_XPSHM_SYSV", sysv);
            let outcome = route.force(job).run();
            assert_eq!(outcome.bytes().total(), 0, "{outcome}");
        })
    });
}

fn under_yama() {
    let set_scope = |scope| fs::write("/proc/sys/kernel/yama/ptrace_scope", scope).unwrap();
    set_scope("1");
    takes(Route::Cma, without_xpmem(ucp("tags")));
    takes(Route::Queue, without_xpmem(ucp("tags UCX_XPSHM_PTRACER=n")));
    takes_cma_one_way(ucp("tags 1:UCX_XPSHM_PTRACER=n"));
    // There is no way back from scope 3.
    each(["2", "3"], |scope| {
        set_scope(scope);
        takes(Route::Queue, without_xpmem(ucp("tags")));
        takes(Route::Memfd, without_xpmem(Route::allocate(ucp("tags"))));
        takes(Route::XPMEM, Library::Open.offer(ucp("tags")));
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_containers() {
    cases::build();
    vm::run(|| {
        each(
            [
                "confine=user,pid",
                "confine=pid",
                "confine=eperm",
                "confine=undumpable",
                "confine=user,pid,net",
            ],
            |how| {
                takes(Route::XPMEM, Library::Open.offer(ucp("tags").arg(how)));
            },
        );

        Route::XPMEM
            .force(uct("another_user 0:confine=nobody"))
            .run();
        // Another user may not be able to reach the library where it is installed.
        let library = "/dev/shm/libxpmem.so.0";
        fs::copy(Library::Open.path().unwrap(), library).unwrap();
        let ids = Route::XPMEM
            .force(ucp("segment_ids"))
            .arg(format!("library={library}"));
        assert!(ids.clone().run().figure("admitted") > 0);
        assert_eq!(ids.arg("0:confine=nobody").run().figure("admitted"), 0);

        under_yama();
    });
}
