//! Random traffic, forks, remaps and kills among eight processes: see `fixtures/ucp_soak.c`.
//!
//! `XPSHM_SOAK_KILLS` sets the kills for each of UCP's two protocol versions, and
//! `XPSHM_SOAK_SEED` the seed. Run with `--nocapture` to see the figures.

mod support;

use std::time::{Duration, Instant};

use support::cases::{self, ucp_on};
use support::{Bytes, Library, Ucx, each, setting, vm};

fn soak(protocols: &str, default_kills: u64, pace: u64, heap: bool) -> Bytes {
    let kills = setting("XPSHM_SOAK_KILLS", default_kills);
    let seed = setting("XPSHM_SOAK_SEED", 1);
    // The newest release has dropped its older protocols for one-sided calls.
    let ucx = if protocols == "y" {
        Ucx::NEWEST
    } else {
        Ucx(18)
    };
    let job = ucp_on(
        ucx,
        &format!("soak failures=1 shm=empty kills={kills} seed={seed} pace={pace}"),
    )
    .envs([
        ("UCX_PROTO_ENABLE", protocols),
        ("UCX_ALLOC_PRIO", "md:xpshm,mmap,heap"),
    ])
    // UCP reports each dead peer.
    .env("UCX_LOG_LEVEL", "fatal")
    .deadline(Duration::from_secs(300 + 5 * kills));
    let job = match heap {
        true => job.heap(),
        false => job,
    };
    let start = Instant::now();
    let outcome = Library::Open.offer(job).run();
    let figures: Vec<&str> = outcome
        .stdout
        .lines()
        .filter(|line| *line != "large=0")
        .collect();
    println!(
        "UCX_PROTO_ENABLE={protocols}: {} in {:.0?}",
        figures.join(" "),
        start.elapsed()
    );

    assert!(
        outcome.figure("errors") > 0 && outcome.figure("kills") == kills,
        "{outcome}"
    );
    // Rank 0 has outlived every kill, and has seven live peers.
    assert!(
        outcome.figure("descriptors") <= 48 && outcome.figure("mappings") <= 96,
        "a leak: {outcome}"
    );
    assert_eq!(outcome.figure("heap_blocks") > 0, heap, "{outcome}");
    let bytes = outcome.bytes();
    assert!(bytes.memfd > 0 && bytes.queue > 0, "{outcome}");
    bytes
}

#[test]
fn on_the_host() {
    each(["y", "n"], |protocols| {
        assert!(soak(protocols, 40, 600, false).cma > 0)
    });
}

#[test]
fn with_the_shared_heap() {
    each(["y", "n"], |protocols| {
        soak(protocols, 15, 600, true);
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_soak() {
    cases::build();
    vm::run(|| {
        each(["y", "n"], |protocols| {
            let bytes = soak(protocols, 10, 60, false);
            assert!(bytes.xpmem > 0 && bytes.cma == 0, "{bytes:?}");
        });
        let [pinned, unpinned] = vm::page_counts();
        println!("pinned={pinned} unpinned={unpinned}");
        assert_eq!(pinned, unpinned);
    });
}
