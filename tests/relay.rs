//! Long gets, which their owner copies through a ring where that is faster.

mod support;

use support::cases::{run_quietly, ucp, ucp_on};
use support::{Job, Outcome, Route, Ucx, each};

const SIZE: u64 = (1 << 20) + 3;
const COUNT: u64 = 40;

fn run(job: &Job) -> Outcome {
    let job = job.clone().env("UCX_XPSHM_VARIANT", "none");
    run_quietly(
        job.args([format!("size={SIZE}"), format!("count={COUNT}")])
            .arg("naps=1"),
    )
}

/// The bytes that went through a ring. The kernel copied all others.
fn relayed(job: &Job) -> u64 {
    let outcome = run(job);
    let relayed = outcome.staged_bytes();
    assert_eq!(
        relayed + outcome.bytes().cma,
        outcome.figure("large"),
        "{outcome}"
    );
    relayed
}

/// An owner feeds only while it has a core, so a busy machine takes several tries.
fn soon(holds: impl Fn() -> bool) -> bool {
    (0..100).any(|_| holds())
}

#[test]
fn a_send_is_relayed_on_every_release() {
    each(Ucx::all(), |&ucx| {
        assert!(soon(|| relayed(&ucp_on(ucx, "one_way")) > 0));
    });
}

#[test]
fn so_are_sends_both_ways_round_a_ring_of_ranks_and_one_sided_gets() {
    let cases = [
        "shifts",
        "shifts ranks=3",
        "shifts failures=1",
        "shifts sleeping=1",
        "gets",
    ];
    each(cases, |case| assert!(soon(|| relayed(&ucp(case)) > 0)));
}

#[test]
fn a_sender_that_stays_away_holds_up_nothing() {
    let outcome = run(&ucp("absent_sender"));
    assert_eq!(outcome.staged_bytes(), 0, "{outcome}");
    assert!(outcome.bytes().cma >= COUNT * SIZE, "{outcome}");
}

#[test]
fn nothing_is_relayed_where_a_setting_of_either_end_says_so() {
    let settings = [
        "0:UCX_XPSHM_STAGE=n",
        "1:UCX_XPSHM_STAGE=n",
        "0:UCX_XPSHM_COOPERATE=n",
        "UCX_XPSHM_COOPERATE_MIN=8m",
        "UCX_XPSHM_SWITCH_POINTS=intel",
    ];
    each(settings, |setting| {
        assert!((0..5).all(|_| relayed(&ucp("one_way").arg(setting)) == 0));
    });
}

#[test]
fn a_bad_page_at_either_end_fails_the_get_and_no_process() {
    each(["gets bad=source", "gets bad=target"], |case| {
        let outcome = (ucp(case).env("UCX_XPSHM_VARIANT", "none"))
            .args(["count=16", "failures=1"])
            .run();
        assert_eq!(outcome.figure("refused"), 1, "{outcome}");
        Route::Cma.assert_carried(&outcome, 16 * SIZE);
    });
}

#[test]
fn the_ring_of_a_reader_that_died_serves_the_next() {
    let job = ucp("reader_dies_in_relay failures=1");
    assert!(soon(|| run(&job).staged_bytes() > 0));
}
