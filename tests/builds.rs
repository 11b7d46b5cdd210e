//! Builds of UCX other than the packaged ones: snapshots, and those with a GPU, huge pages or xpmem.

mod support;

use std::path::PathBuf;
use std::{env, fs};

use support::cases::{self, run_quietly, ucp_on};
use support::{Fixture, Job, Library, Outcome, Route, Ucx, each, plugin, vm};

const MIB: u64 = 1 << 20;
const BOTH_ENDS: [Ucx; 2] = [Ucx::OLDEST, Ucx::NEWEST];

fn preloading(job: Job, library: PathBuf) -> Job {
    let both = env::join_paths([plugin(), library]).unwrap();
    job.env("LD_PRELOAD", both)
}

fn stand_in_component() -> PathBuf {
    Fixture::new("component.so", &["stand_in_component.c"])
        .shared()
        .ucx(Ucx::OLDEST)
        .build()
}

fn beside(component: &str, job: Job) -> Job {
    // The stand-in has no transport of that name for `UCX_TLS` to exclude.
    preloading(job, stand_in_component())
        .envs([("STAND_IN", component), ("UCX_WARN_INVALID_CONFIG", "n")])
}

#[test]
fn a_version_that_is_ahead_of_the_abi_keeps_the_plugin_out() {
    each([(22, true), (23, false)], |&(minor, is_taken)| {
        let libucp = Fixture::new("libucp-stand-in.so", &["stand_in_version.c"])
            .shared()
            .flags([format!("-DMINOR={minor}"), "-Wl,--no-as-needed".into()])
            .ucx(Ucx::NEWEST)
            .build();
        let info = Job::new(Ucx::NEWEST.prefix().join("bin/ucx_info")).arg("-d");
        let outcome = preloading(info, libucp).run();
        assert!(outcome.stdout.contains("Transport: posix"), "{outcome}");
        let is_there = outcome.stdout.contains("Transport: xpshm");
        assert_eq!(is_there, is_taken, "{outcome}");
    });
}

/// Tagged messages between buffers that UCP allocates.
fn allocating(ucx: Ucx, transports: &str) -> Job {
    first_to_allocate(ucp_on(ucx, "tags memory=allocated"), transports)
}

fn first_to_allocate(job: Job, transports: &str) -> Job {
    job.envs([
        ("UCX_TLS", transports),
        ("UCX_ALLOC_PRIO", "md:xpshm,md:sysv,md:posix,mmap"),
        ("UCX_XPSHM_VARIANT", "none"),
    ])
}

#[test]
fn beside_a_gpu_messages_and_allocation_are_left_to_ucx() {
    each(BOTH_ENDS, |&ucx| {
        each(["cuda_cpy", "rocm_cpy"], |gpu| {
            let job = beside(gpu, allocating(ucx, "^tcp"));
            let outcome = run_quietly(job);
            Route::Cma.assert_carried_large(&outcome);
            assert_eq!(outcome.bytes().queue, 0, "{outcome}");
        });
        // Both ends pick the same lane, though only one sees a GPU.
        let job = beside("cuda_cpy", allocating(ucx, "^tcp")).arg("1:UCX_TLS=^tcp,cuda");
        let outcome = run_quietly(job);
        assert_eq!(outcome.bytes().queue, 0, "{outcome}");
        each(["", "1:UCX_TLS=^tcp,cuda"], |who| {
            let job = ucp_on(ucx, &format!("one_sided memory=allocated {who}"));
            run_quietly(beside("cuda_cpy", first_to_allocate(job, "^tcp")));
        });
    });
}

#[test]
fn a_gpu_that_is_absent_or_has_no_pipeline_changes_nothing() {
    each(BOTH_ENDS, |&ucx| {
        let job = |transports| beside("cuda_cpy", allocating(ucx, transports));
        let site = tempfile::tempdir().unwrap();
        fs::write(site.path().join("ucx.conf"), "UCX_TLS=^tcp,cuda\n").unwrap();
        for job in [
            job("^tcp").env("STAND_IN_HAS_NO_DEVICE", "1"),
            job("sm,xpshm,self"),
            job("^tcp,sm"),
            job("").unset("UCX_TLS").env("HOME", site.path()),
        ] {
            let outcome = run_quietly(job);
            Route::Memfd.assert_carried_large(&outcome);
            assert!(outcome.bytes().queue > 0, "{outcome}");
        }
    });
}

#[test]
#[ignore = "needs the VM"]
fn vm_huge_pages_are_left_to_sysv() {
    cases::build();
    vm::run(|| {
        let job = |transports| allocating(Ucx::NEWEST, transports);
        Route::Memfd.assert_carried_large(&run_quietly(job("^tcp")));
        fs::write("/proc/sys/vm/nr_hugepages", "256").unwrap();
        Route::Cma.assert_carried_large(&run_quietly(job("^tcp")));
        Route::Memfd.assert_carried_large(&run_quietly(job("xpshm,self")));
    });
}

fn assert_reused_buffers_went_by_windows(outcome: &Outcome) {
    let bytes = outcome.bytes();
    assert!(
        bytes.zero_copy() == 40 * MIB && bytes.xpmem >= 30 * MIB,
        "{outcome}"
    );
}

fn sending(ucx: Ucx, protocols: &str) -> Job {
    let job = ucp_on(ucx, &format!("one_way size={MIB} count=40 buffers=reused"));
    let settings = [("UCX_TLS", "^tcp"), ("UCX_PROTO_ENABLE", protocols)];
    Library::Open.offer(job).envs(settings)
}

/// No package has UCX's xpmem transport, so this shows only that these releases put up with the decoy.
#[test]
#[ignore = "needs the VM"]
fn vm_the_decoy_lane_carries_nothing() {
    cases::build();
    stand_in_component();
    vm::run(|| {
        each([Ucx::OLDEST, Ucx(16), Ucx::NEWEST], |&ucx| {
            each(["n", "y"], |protocols| {
                let job = beside("xpmem", sending(ucx, protocols));
                let outcome = job.env("UCX_LOG_LEVEL", "debug").run();
                assert_reused_buffers_went_by_windows(&outcome);
                assert!(outcome.stdout.contains(" rkey_ptr"), "{outcome}");
            })
        })
    });
}

#[test]
#[ignore = "needs the VM, and XPSHM_UCX_WITH_XPMEM"]
fn own_ucx_with_its_xpmem_transport() {
    let prefix = env::var_os("XPSHM_UCX_WITH_XPMEM").expect("the prefix of a UCX with xpmem");
    let lib = PathBuf::from(prefix).join("lib");
    cases::build();
    vm::run(|| {
        each(["n", "y"], |protocols| {
            let job = sending(Ucx::NEWEST, protocols).quick_start(Ucx::OLDEST);
            let job = job.env("LD_LIBRARY_PATH", &lib);
            assert_reused_buffers_went_by_windows(&run_quietly(job.clone()));

            // Where one end does without the plugin, UCX's xpmem carries all, as it did.
            for rank in ["0", "1"] {
                let [pinned, _] = vm::page_counts();
                let outcome = run_quietly(job.clone().arg(format!("{rank}:UCX_XPSHM_ENABLE=n")));
                assert_eq!(outcome.bytes().total(), 0, "{outcome}");
                assert!((vm::page_counts()[0] - pinned) * 4096 >= MIB, "{outcome}");
            }

            for case in [
                "tags",
                "tags failures=1",
                "sleepers",
                "tags 1:UCX_XPSHM_VARIANT=none",
            ] {
                let job = Library::Open.offer(ucp_on(Ucx::NEWEST, case));
                let job = job.quick_start(Ucx::OLDEST).env("LD_LIBRARY_PATH", &lib);
                let outcome =
                    run_quietly(job.envs([("UCX_TLS", "^tcp"), ("UCX_PROTO_ENABLE", protocols)]));
                let least = if case.contains('=') {
                    1
                } else {
                    outcome.figure("large")
                };
                assert!(outcome.bytes().total() >= least, "{outcome}");
            }
        });
        // By the release's own protocols: the old ones of 1.23 have no put.
        let job = Library::Open.offer(ucp_on(Ucx::NEWEST, "one_sided").quick_start(Ucx::OLDEST));
        let outcome = run_quietly(job.env("LD_LIBRARY_PATH", &lib).env("UCX_TLS", "^tcp"));
        assert!(
            outcome.bytes().zero_copy() >= outcome.figure("large"),
            "{outcome}"
        );
    });
}
