//! Gets by the kernel, which are left for the next poll.

mod support;

use support::cases::{run_quietly, ucp_on, uct};
use support::{Route, Ucx, each};

#[test]
fn nothing_overtakes_a_deferred_get_and_a_cancelled_one_writes_nothing() {
    let rows = [
        ("flush", 1),
        ("iface_flush", 1),
        ("fence", 1),
        ("iface_fence", 1),
        ("put", 2),
        ("arm", 1),
        ("release", 1),
        ("fork", 1),
        ("cancel", 0),
        ("destroy", 0),
    ];
    each(rows, |&(by, transfers)| {
        let outcome = run_quietly(Route::Cma.force(uct(&format!("interrupted_get by={by}"))));
        assert_eq!(outcome.bytes().cma, transfers * 8003, "{outcome}");
    });
}

#[test]
fn the_rendezvous_of_a_stream_share_system_calls() {
    const SIZE: u64 = 50_003;
    const WINDOW: u64 = 40;
    let newest = [("late=1", 1), ("failures=1", 1), ("sleeping=1", 1), ("", 3)];
    let rows = (Ucx::all().map(|ucx| (ucx, ("", 1)))).chain(newest.map(|row| (Ucx::NEWEST, row)));
    each(rows, |&(ucx, (words, senders))| {
        let words = format!("window size={SIZE} ranks={} {words}", senders + 1);
        let outcome = run_quietly(ucp_on(ucx, &words).envs([
            ("UCX_XPSHM_VARIANT", "none"),
            ("UCX_XPSHM_SWITCH_POINTS", "intel"),
        ]));
        assert_eq!(
            outcome.bytes().cma,
            senders * (WINDOW + 1) * SIZE,
            "{outcome}"
        );
        assert!(outcome.figure("reads") <= senders * WINDOW / 2, "{outcome}");
    });
}
