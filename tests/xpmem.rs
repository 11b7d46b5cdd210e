//! When XPMEM is used, within which bounds, and beside whom.

mod support;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use support::cases::{self, run_quietly, ucp, ucp_on, uct};
use support::{Library, Route, Ucx, each, setting, vm};

const MIB: u64 = 1 << 20;

fn only_reused_pages_get_a_window() {
    let send = |buffers| {
        let job = ucp(&format!("one_way size={MIB} count=40 buffers={buffers}"));
        run_quietly(Library::Open.offer(job))
    };
    let reused = send("reused");
    assert!(
        reused.bytes().xpmem >= 30 * MIB && reused.bytes().cma > 0,
        "{reused}"
    );
    each(["new", "remapped"], |buffers| {
        let [before, _] = vm::page_counts();
        let outcome = send(buffers);
        assert_eq!(
            (
                outcome.bytes().xpmem,
                outcome.bytes().cma + outcome.staged_bytes()
            ),
            (0, 40 * MIB),
            "{outcome}"
        );
        // Each probe pins a page, or up to 49 with openucx's module. Windows would pin 40 MiB.
        assert!(
            (vm::page_counts()[0] - before) * 4096 < 4 * MIB,
            "{outcome}"
        );
    });
}

/// In peer-failure mode, messages take the place of `process_vm_*`.
fn only_peer_failure_mode_shuns_cma(ucx: Ucx) {
    let send = |options| {
        let job = ucp_on(ucx, &format!("one_way size={MIB} count=12 {options}"));
        run_quietly(Library::Open.offer(job))
    };
    let usual = send("buffers=new");
    assert_eq!(usual.bytes().cma, 12 * MIB, "{usual}");
    let new = send("buffers=new failures=1");
    assert!(
        new.bytes().zero_copy() == 0 && new.bytes().queue >= 12 * MIB,
        "{new}"
    );
    let reused = send("buffers=reused failures=1");
    assert!(
        reused.bytes().cma == 0 && reused.bytes().xpmem >= 8 * MIB,
        "{reused}"
    );
}

/// Both ends must pick the same lanes, or the older releases abort.
fn ranks_that_differ_agree_in_peer_failure_mode() {
    each(["1:UCX_XPSHM_CMA=n", "1:UCX_XPSHM_VARIANT=none"], |other| {
        each([Ucx::OLDEST, Ucx(18)], |&ucx| {
            let job = ucp_on(ucx, &format!("tags failures=1 {other}"));
            let outcome = run_quietly(Library::Open.offer(job));
            assert!(
                outcome.bytes().total() >= outcome.figure("large"),
                "{outcome}"
            );
        })
    });
}

fn a_mapped_file_is_read_afresh_and_never_written() {
    let outcome = Library::Open.offer(uct("mapped_file")).run();
    assert_eq!(
        outcome.bytes().total(),
        outcome.figure("moved"),
        "{outcome}"
    );
    // The helper may map the reader's private buffer, but the reader must not map the file.
    assert_eq!(outcome.reports[0].bytes.xpmem, 0, "{outcome}");
}

fn a_read_only_target_is_never_written() {
    each(["copy=xpshm_copy", "copy=xpshm_safe"], |domain| {
        let outcome = Library::Open
            .offer(uct("read_only_target").arg(domain))
            .run();
        // The writable half of the get shows that there was a path.
        assert!(outcome.bytes().zero_copy() >= MIB, "{outcome}");
    });
}

/// With `process_vm_*` to fall back on, and without.
fn what_the_owner_changes_later_is_respected() {
    each(["protected_later", "file_mapped_later"], |case| {
        each(
            ["UCX_XPSHM_CMA=y", "UCX_XPSHM_CMA=n", "copy=xpshm_safe"],
            |option| {
                let outcome = Library::Open.offer(uct(case).arg(option)).run();
                assert!(outcome.bytes().xpmem >= MIB, "{outcome}");
            },
        );
    });
}

fn pinning_is_bounded(library: Library) {
    let route = Route::Xpmem(library);
    let case =
        format!("scattered size={MIB} stride={MIB} places=40 count=80 UCX_XPSHM_MAX_PINNED=8m");
    let outcome = run_quietly(route.force(ucp(&case)));
    route.assert_carried_large(&outcome);
    // The bound is for each of three workers, and senders that help pin the one receive buffer.
    assert!(
        (MIB..=(8 + 2) * MIB).contains(&outcome.figure("pinned")),
        "{outcome}"
    );
}

fn mappings_are_bounded(library: Library) {
    // `XPSHM_SCATTERED=100000` is the size at which other transports ran out of mappings.
    let count = setting("XPSHM_SCATTERED", 1500);
    let route = Route::Xpmem(library);
    let job = ucp("scattered ranks=4 size=16384 stride=0x10000000 places=300 look_every=50 UCX_RNDV_THRESH=8k")
        .args([format!("count={count}"), "UCX_XPSHM_MAX_WINDOWS=16".into()])
        .deadline(std::time::Duration::from_secs(3000));
    let outcome = run_quietly(route.force(job));
    route.assert_carried(&outcome, count * 16384);
    assert!((1..=16).contains(&outcome.figure("windows")), "{outcome}");
}

fn a_neighbour_is_not_disturbed() {
    let theirs = format!("library={}", Library::Open.path().unwrap().display());
    let rows = [
        (Library::Open, "around"),
        (Library::Open, "within"),
        (Library::Hpe, "around"),
        (Library::Absent, "within"),
    ];
    each(rows, |&(ours, when)| {
        let route = Route::Xpmem(ours);
        let job = ucp(&format!("neighbour neighbour={when}")).arg(&theirs);
        route.assert_carried_large(&run_quietly(route.force(job)));
    });
}

fn an_unusable_device_is_passed_over_in_silence() {
    // Ranks have no capabilities, so this keeps root out too.
    fs::set_permissions("/dev/xpmem", Permissions::from_mode(0o000)).unwrap();
    Route::Cma.assert_carried_large(&run_quietly(Library::Open.offer(ucp("tags"))));
    let forced = ucp("tags UCX_XPSHM_VARIANT=device").try_run();
    assert!(
        forced.code == 1 && forced.output().contains("/dev/xpmem"),
        "{forced}"
    );
    fs::remove_file("/dev/xpmem").unwrap();
    Route::Cma.assert_carried_large(&run_quietly(Library::Open.offer(ucp("tags"))));
}

fn a_peer_without_xpmem_is_served() {
    let outcome = run_quietly(Library::Open.offer(ucp("tags 1:UCX_XPSHM_VARIANT=none")));
    assert!(outcome.bytes().cma >= outcome.figure("large"), "{outcome}");
}

#[test]
#[ignore = "needs the VM"]
fn vm_xpmem_windows_and_neighbours() {
    cases::build();
    Library::build_all();
    vm::run(|| {
        let checks: [&dyn Fn(); 11] = [
            &only_reused_pages_get_a_window,
            &|| {
                // One for each way in which UCP ranks transports or packs keys.
                each([13, 15, 16, 18, 22].map(Ucx), |&ucx| {
                    only_peer_failure_mode_shuns_cma(ucx)
                })
            },
            &|| {
                each([Library::Open, Library::HpeRanges], |&library| {
                    pinning_is_bounded(library)
                })
            },
            &|| mappings_are_bounded(Library::Open),
            &a_mapped_file_is_read_afresh_and_never_written,
            &a_read_only_target_is_never_written,
            &what_the_owner_changes_later_is_respected,
            &ranks_that_differ_agree_in_peer_failure_mode,
            &a_neighbour_is_not_disturbed,
            &a_peer_without_xpmem_is_served,
            &an_unusable_device_is_passed_over_in_silence,
        ];
        each(0..checks.len(), |&index| checks[index]());
    });
}
