//! One suite, at the levels of UCT and UCP, over every path. The C cases check the bytes, and
//! these drivers check which path carried them.

mod support;

use support::cases::{self, run_quietly, ucp, ucp_on, uct, uct_on};
use support::{Job, Library, Route, Ucx, each, vm};

/// Shapes of the queue: the default for near and for distant cores, the smallest, no per-sender rings, and too few of them.
const QUEUES: [&str; 5] = [
    "UCX_XPSHM_DISTANT=n",
    "UCX_XPSHM_DISTANT=y",
    "UCX_XPSHM_SLOTS=2 UCX_XPSHM_CELLS=1",
    "UCX_XPSHM_LANES=0",
    "UCX_XPSHM_LANES=1 UCX_XPSHM_SLOTS=2 UCX_XPSHM_CELLS=2",
];
const PROTOCOLS: [&str; 2] = ["UCX_PROTO_ENABLE=y", "UCX_PROTO_ENABLE=n"];

fn messages(job: Job) {
    let outcome = run_quietly(job);
    assert_eq!(outcome.bytes().queue, outcome.figure("sent"), "{outcome}");
    assert_eq!(outcome.bytes().zero_copy(), 0, "{outcome}");
}

fn on_every_queue(cases: &[&str]) {
    let rows = cases
        .iter()
        .flat_map(|case| QUEUES.map(|queue| format!("{case} {queue}")));
    each(rows, |words| messages(uct(words)));
}

#[test]
fn messages_arrive_whole_and_in_order() {
    on_every_queue(&[
        "messages ranks=1",
        "messages ranks=6 count=300",
        "messages ranks=3 count=20 reconnect=40",
    ]);
}

#[test]
fn long_messages_go_past_the_caches_only_to_distant_cores() {
    let programs = [
        uct("messages"),
        ucp("tags"),
        ucp_on(Ucx::OLDEST, "tags"),
        // These fragments are written by UCP's callback.
        ucp_on(
            Ucx::OLDEST,
            "one_way size=50000 count=200 UCX_ZCOPY_THRESH=inf",
        ),
    ];
    each(
        programs.iter().flat_map(|job| [(job, "y"), (job, "n")]),
        |&(job, distant)| {
            let job = Route::Queue
                .force(job.clone())
                .env("UCX_XPSHM_DISTANT", distant);
            let outcome = run_quietly(job);
            let uncached: u64 = outcome
                .reports
                .iter()
                .map(|report| report.uncached_bytes)
                .sum();
            let queue = outcome.bytes().queue;
            let expected = if distant == "y" {
                queue / 10..=queue
            } else {
                0..=0
            };
            assert!(queue > 0 && expected.contains(&uncached), "{outcome}");
        },
    );
}

#[test]
fn a_handler_may_keep_descriptors_with_headroom_and_alignment() {
    on_every_queue(&[
        "messages keep=3 headroom=104",
        "messages ranks=5 count=300 keep=4096 headroom=24",
    ]);
    each([(64, 0), (64, 8), (512, 24)], |(alignment, offset)| {
        messages(uct(&format!(
            "messages keep=50 headroom=40 alignment={alignment} align_offset={offset}"
        )));
    });
}

#[test]
fn pending_requests_are_served_in_order_or_purged() {
    on_every_queue(&["pending"]);
}

#[test]
fn a_message_wakes_a_sleeping_receiver() {
    on_every_queue(&["wakeup count=600", "arm_then_progress count=600"]);
}

#[test]
fn a_forked_child_does_not_take_its_parents_messages() {
    on_every_queue(&["child_progresses"]);
}

#[test]
fn a_flush_in_a_callback_covers_that_callbacks_put() {
    each(Route::HOST_ZERO_COPY, |&route| {
        tagged(route, ucp("flush_in_callback"))
    });
}

/// Each byte must count exactly once, on its route.
fn moves(route: Route, job: Job) {
    let outcome = run_quietly(route.force(job));
    route.assert_carried(&outcome, outcome.figure("moved"));
    assert_eq!(
        outcome.bytes().total(),
        outcome.figure("moved"),
        "{outcome}"
    );
}

fn uct_suite(route: Route) {
    if route == Route::Queue {
        run_quietly(route.force(uct("honest_offers")));
        return;
    }
    let mut cases = vec!["zcopy", "iovs", "fence_and_flush count=4"];
    if route != Route::Memfd {
        cases.extend(["zcopy remap=1", "odd_buffers"]);
    }
    if route.is_mapped() {
        cases.push("short_and_bcopy");
        run_quietly(route.force(uct("atomics")));
    }
    each(cases, |case| moves(route, uct(case)));
}

#[test]
fn uct_puts_gets_and_atomics() {
    each(Route::HOST, |&route| uct_suite(route));
}

#[test]
fn uct_on_the_oldest_release_without_libucp() {
    messages(uct_on(
        Ucx::OLDEST,
        "messages keep=10 headroom=16 alignment=64",
    ));
    moves(Route::Memfd, uct_on(Ucx::OLDEST, "short_and_bcopy"));
    each(Route::HOST_ZERO_COPY, |&route| {
        moves(route, uct_on(Ucx::OLDEST, "iovs"))
    });
}

fn tagged(route: Route, job: Job) {
    route.assert_carried_large(&run_quietly(route.force(job)));
}

fn one_sided(route: Route, job: Job) {
    let outcome = run_quietly(route.force(job));
    assert_eq!(
        outcome.figure("mapped"),
        if route.is_mapped() { 2 } else { 0 },
        "{outcome}"
    );
    if route == Route::Cma {
        // UCP's older protocols want short puts of a transport, and use messages otherwise.
        assert!(
            outcome.bytes().total() >= outcome.figure("large"),
            "{outcome}"
        );
    } else {
        route.assert_carried_large(&outcome);
    }
}

fn ucp_suite(route: Route, protocols: &str) {
    let mut cases = vec![
        "tags ranks=3",
        "tags ranks=1 UCX_TLS=xpshm",
        "tags failures=1",
        "sleepers",
        "sleepers UCX_XPSHM_SLOTS=2 UCX_XPSHM_CELLS=1",
        "threads threads=3",
        "threads threads=2 workers=shared",
        "forks",
    ];
    if route != Route::Queue {
        cases.extend([
            "absent_sender",
            "tags UCX_RNDV_SCHEME=put_zcopy",
            "sleepers UCX_RNDV_SCHEME=put_zcopy",
        ]);
    }
    each(cases, |case| tagged(route, ucp(case).arg(protocols)));
    // The newest release has dropped its older protocols for one-sided calls.
    let ucx = if protocols == PROTOCOLS[0] {
        Ucx::NEWEST
    } else {
        Ucx(18)
    };
    one_sided(route, ucp_on(ucx, "one_sided").arg(protocols));
}

#[test]
fn ucp_with_the_newer_protocols() {
    each(Route::HOST, |&route| ucp_suite(route, PROTOCOLS[0]));
}

#[test]
fn ucp_with_the_older_protocols() {
    each(Route::HOST, |&route| ucp_suite(route, PROTOCOLS[1]));
}

#[test]
fn every_release_carries_every_path() {
    each(Ucx::all(), |&ucx| {
        each(Route::HOST, |&route| {
            tagged(route, ucp_on(ucx, "tags"));
            one_sided(route, ucp_on(ucx, "one_sided"));
        });
        tagged(Route::Cma, ucp_on(ucx, "sleepers failures=1"));
        tagged(Route::Cma, ucp_on(ucx, "tags UCX_RNDV_SCHEME=put_zcopy"));
    });
}

#[test]
fn every_release_prefers_the_plugin_to_its_own_transports() {
    let rows = Ucx::all().flat_map(|ucx| [(ucx, ""), (ucx, "failures=1")]);
    each(
        rows.chain([(Ucx::NEWEST, PROTOCOLS[1])]),
        |&(ucx, option)| {
            let job = ucp_on(ucx, &format!("tags {option}"))
                .unset("UCX_TLS")
                .unset("UCX_MODULES");
            let outcome = run_quietly(Route::Cma.force(job));
            Route::Cma.assert_carried_large(&outcome);
            assert!(
                outcome.bytes().queue > 10_000,
                "small messages went elsewhere: {outcome}"
            );
            assert!(
                outcome
                    .reports
                    .iter()
                    .all(|report| report.ucx == ucx.release()),
                "{outcome}"
            );
        },
    );
}

#[test]
fn the_switch_to_rendezvous_is_where_the_two_were_measured_to_meet() {
    let protocols = [
        (Ucx::OLDEST, PROTOCOLS[1]),
        (Ucx(18), PROTOCOLS[1]),
        (Ucx(18), PROTOCOLS[0]),
        (Ucx::NEWEST, PROTOCOLS[0]),
    ];
    each(protocols, |&(ucx, protocols)| {
        for (size, route) in [(48 << 10, Route::Queue), (96 << 10, Route::Cma)] {
            let job = ucp_on(ucx, &format!("one_way size={size} count=20 {protocols}"));
            route.assert_carried(&run_quietly(Route::Cma.force(job)), 20 * size);
        }
    });
}

/// A sender helps only while it has a core, so on a busy machine this takes several tries.
fn gets_help(route: Route, job: Job) {
    let helped = (0..100).any(|_| {
        let outcome = run_quietly(route.force(job.clone()));
        route.assert_carried_large(&outcome);
        assert_eq!(
            outcome.bytes().zero_copy(),
            outcome.figure("large"),
            "{outcome}"
        );
        outcome.helped_bytes() > 0
    });
    assert!(helped, "no help in {job}");
}

#[test]
fn the_other_side_helps_with_one_way_sends() {
    each(Route::HOST_ZERO_COPY, |&route| {
        each(Ucx::all(), |&ucx| gets_help(route, ucp_on(ucx, "one_way")));
        gets_help(route, ucp("one_way UCX_RNDV_SCHEME=put_zcopy"));
    });
}

#[test]
fn help_can_be_turned_off() {
    each(
        ["UCX_XPSHM_COOPERATE=n", "UCX_XPSHM_COOPERATE_MIN=8m"],
        |setting| {
            let outcome = run_quietly(Route::Cma.force(ucp("one_way").arg(setting)));
            Route::Cma.assert_carried_large(&outcome);
            assert_eq!(outcome.helped_bytes(), 0, "{outcome}");
        },
    );
}

#[test]
fn allocations_that_come_and_go_leave_few_mappings() {
    each([Ucx::OLDEST, Ucx::NEWEST], |&ucx| {
        let job = ucp_on(ucx, "one_way buffers=reallocated size=1048576 count=300");
        let outcome = run_quietly(Route::Memfd.force(job));
        Route::Memfd.assert_carried_large(&outcome);
        assert!(outcome.figure("mappings") <= 80, "{outcome}");
    });
}

#[test]
fn two_gibibytes_and_a_page() {
    let size = format!("size={}", (2u64 << 30) + 4096);
    each(Route::HOST_ZERO_COPY, |&route| {
        tagged(route, ucp("one_way count=1").arg(&size))
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_conformance() {
    cases::build();
    Library::build_all();
    vm::run(|| {
        each(Library::ALL, |&library| {
            let route = Route::Xpmem(library);
            uct_suite(route);
            one_sided(route, ucp("one_sided"));
            gets_help(route, ucp("one_way count=8"));
        });
        ucp_suite(Route::XPMEM, PROTOCOLS[0]);
        // This one has the older protocols.
        tagged(Route::XPMEM, ucp_on(Ucx::OLDEST, "tags"));
        one_sided(Route::XPMEM, ucp_on(Ucx::OLDEST, "one_sided"));
    });
}

#[test]
fn the_longest_header_that_ucp_allows_arrives_whole() {
    each([Ucx::OLDEST, Ucx::NEWEST], |&ucx| {
        // `self` would shorten the header by itself.
        let job = ucp_on(ucx, "longest_header").env("UCX_TLS", "xpshm");
        Route::Queue.assert_carried_large(&Route::Queue.force(job).run());
    });
}

/// What UCP packs in one call, unless it is given more room.
const PIECE: u64 = (8 << 10) - 16;
/// Each kind of protocol, and the longest piece that it unpacks: from a cell, and from a ring.
const PACKINGS: [(&str, [u64; 2]); 4] = [
    (
        "UCX_PROTO_ENABLE=y UCX_RNDV_THRESH=inf",
        [(16 << 10) + 48; 2],
    ),
    (
        "UCX_PROTO_ENABLE=y UCX_RNDV_THRESH=20k",
        [(16 << 10) + 48, 64 << 10],
    ),
    ("UCX_PROTO_ENABLE=n", [2 * PIECE; 2]),
    (
        "UCX_PROTO_ENABLE=n UCX_RNDV_THRESH_FALLBACK=256k",
        [2 * PIECE, 8 * PIECE],
    ),
];

fn packs(ucx: Ucx, queue: &str) {
    let has_rings = !queue.contains("LANES=0");
    // The new protocols of 1.13 have no rendezvous for packed messages.
    let rows = (PACKINGS.into_iter()).filter(|row| ucx != Ucx::OLDEST || *row != PACKINGS[1]);
    each(rows, |&(protocol, longest)| {
        let outcome = run_quietly(ucp_on(ucx, &format!("packed {protocol} {queue}")));
        Route::Queue.assert_carried_large(&outcome);
        let longest = longest[usize::from(has_rings)];
        assert_eq!(outcome.figure("longest"), longest, "{outcome}");
    });
}

#[test]
fn a_packed_message_goes_in_long_fragments_on_every_release() {
    Ucx::all().for_each(|ucx| packs(ucx, ""));
}

#[test]
fn packed_fragments_fit_every_queue() {
    for queue in QUEUES.into_iter().chain(["UCX_XPSHM_MAX_UNEXPECTED=1m"]) {
        packs(Ucx::NEWEST, queue);
    }
}
