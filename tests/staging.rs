//! Rendezvous of middle size, which go through a copy in their sender's stage.

mod support;

use support::cases::{run_quietly, ucp_on};
use support::{Job, Ucx, each};

const SIZE: u64 = 150_003;

fn staging(ucx: Ucx, words: &str, distant: &str) -> Job {
    ucp_on(ucx, words).envs([
        ("UCX_XPSHM_VARIANT", "none"),
        ("UCX_XPSHM_SWITCH_POINTS", "zen"),
        ("UCX_XPSHM_DISTANT", distant),
    ])
}

/// How many of 40 messages were staged. The others went by `process_vm_readv`.
fn staged_messages(job: Job) -> u64 {
    let outcome = run_quietly(job.arg(format!("size={SIZE}")).arg("count=40"));
    let staged = outcome.staged_bytes();
    assert_eq!(staged + outcome.bytes().cma, 40 * SIZE, "{outcome}");
    staged / SIZE
}

/// A receiver goes to the buffer itself if the sender loses its core, so a busy machine takes several tries.
fn stages_most(job: Job) {
    assert!((0..20).any(|_| staged_messages(job.clone()) > 20));
}

#[test]
fn new_bytes_are_staged_on_every_release_and_at_either_distance() {
    each(Ucx::all(), |&ucx| {
        let distant = if ucx.0 % 2 == 0 { "y" } else { "n" };
        stages_most(staging(ucx, "one_way", distant));
    });
    stages_most(staging(Ucx::NEWEST, "one_way failures=1", "n"));
}

#[test]
fn many_bytes_that_a_receiver_has_had_are_staged_only_if_it_is_near() {
    let job = |distant| staging(Ucx::NEWEST, "one_way buffers=unchanged", distant);
    stages_most(job("n"));
    assert!(staged_messages(job("y")) <= 1);
}

#[test]
fn mappable_bytes_are_staged_only_if_they_are_new_and_the_receiver_is_far() {
    let job = |buffers, distant| {
        let words = format!("one_way memory=allocated buffers={buffers}");
        staging(Ucx::NEWEST, &words, distant)
    };
    let mapped = |job: Job| {
        let outcome = run_quietly(job.arg(format!("size={SIZE}")).arg("count=40"));
        let mapped = outcome.bytes().memfd;
        assert_eq!(outcome.staged_bytes() + mapped, 40 * SIZE, "{outcome}");
        mapped / SIZE
    };
    for cma in ["y", "n"] {
        assert!((0..20).any(|_| mapped(job("reused", "y").env("UCX_XPSHM_CMA", cma)) < 20));
    }
    // Only the first is staged, and its receiver may go to the buffer itself, as in `stages_most`.
    let mut tries = (0..30).map(|_| mapped(job("unchanged", "y")));
    assert_eq!(tries.find(|&mapped| mapped != 40), Some(39));
    assert_eq!(mapped(job("reused", "n")), 40);
}

#[test]
fn a_staged_buffer_keeps_its_mapping_where_the_system_call_is_denied() {
    each(["0:confine=eperm", "1:confine=eperm"], |how| {
        let words = format!("one_way memory=allocated {how} size={SIZE} count=40");
        let outcome = run_quietly(staging(Ucx::NEWEST, &words, "y"));
        let carried = outcome.staged_bytes() + outcome.bytes().memfd;
        assert_eq!(carried, 40 * SIZE, "{outcome}");
    });
}

#[test]
fn the_longest_staged_message_fits_in_its_key() {
    let job = staging(
        Ucx::NEWEST,
        "one_way count=8 size=524288 memory=allocated",
        "y",
    );
    assert!((0..20).any(|_| run_quietly(job.clone()).staged_bytes() > 0));
}

#[test]
fn nothing_is_staged_where_a_setting_says_so() {
    for (name, value) in [
        ("UCX_XPSHM_STAGE", "n"),
        ("UCX_XPSHM_SWITCH_POINTS", "intel"),
    ] {
        let job = staging(Ucx::NEWEST, "one_way", "n").env(name, value);
        assert_eq!(staged_messages(job), 0);
    }
}

#[test]
fn a_late_receive_gets_its_own_bytes_after_the_stage_has_come_round() {
    const SIZE: u64 = (200 << 10) + 5;
    each(["y", "n"], |distant| {
        let run = |count| {
            let words = format!("late_receive count={count}");
            run_quietly(staging(Ucx::NEWEST, &words, distant))
        };
        assert!(run(0).staged_bytes() >= SIZE);
        assert!(run(12).bytes().cma >= SIZE);
    });
}
