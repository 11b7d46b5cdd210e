//! How the plugin gets into a process, when it stays out, and its settings.

mod support;

use std::fs;

use support::cases::{complaints, run_quietly, ucp, ucp_fixture, ucp_on, with_case};
use support::{Fixture, Job, Library, Route, Ucx, each, plugin};

fn carries_tags(job: Job) {
    let outcome = run_quietly(Route::Cma.force(job));
    Route::Cma.assert_carried_large(&outcome);
    assert_eq!(outcome.reports.len(), 2, "{outcome}");
}

/// UCX's own transports are there to fall back on.
fn with_fallback(job: Job) -> Job {
    job.env("UCX_TLS", "all")
}

#[test]
fn ucx_loaded_late_and_locally() {
    let loader = Fixture::new("late_load", &["late_load.c"])
        .flags(["-ldl"])
        .build();
    let library = ucp_fixture("ucp_cases.so").shared().build();
    each(Ucx::all(), |&ucx| {
        carries_tags(with_case(Job::new(&loader).arg(&library), "tags").ucx(ucx))
    });
}

#[test]
fn through_ucx_plugin_path_alone_and_beside_a_preloaded_copy() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(plugin(), folder.path().join("libuct_xpshm.so.0")).unwrap();
    let job = ucp("tags").env("UCX_PLUGIN_PATH", folder.path());
    carries_tags(job.clone().unset("LD_PRELOAD"));
    carries_tags(job);
}

#[test]
fn an_unknown_ucx_is_left_alone_and_the_user_told_once() {
    each([12, 24], |minor| {
        let flags = [format!("-DMINOR={minor}"), "-Wl,-soname,libuct.so.0".into()];
        let stand_in = Fixture::new("libuct.so.0", &["unknown_ucx.c"])
            .shared()
            .flags(flags)
            .build();
        let program = Fixture::new("unknown_ucx", &["unknown_ucx.c"])
            .flags([&stand_in])
            .build();
        let outcome = Job::new(program)
            .env("LD_LIBRARY_PATH", stand_in.parent().unwrap())
            .plugin()
            .run();
        assert_eq!(outcome.figure("components"), 3 * minor, "{outcome}");
        let said = complaints(&outcome);
        assert!(
            said.len() == 1 && said[0].contains("xpshm") && said[0].contains("UCX"),
            "{outcome}"
        );
    });
}

#[test]
fn a_process_that_never_uses_ucx_is_untouched() {
    let script = "grep -E '^(Threads|Sig(Blk|Ign|Cgt))' /proc/self/status; ls /proc/$$/fd; \
                  grep -E 'memfd|xpmem|libuc[mpst][.]' /proc/$$/maps; env | grep -v -e LD_PRELOAD -e TMPDIR -e _REPORT";
    let job = Job::new("sh")
        .args(["-c", script])
        .env("UCX_XPSHM_LOG", "trace");
    let (without, with) = (job.clone().run(), job.plugin().run());
    assert_eq!(with.output(), without.output());
    assert!(
        with.stdout.contains("Threads:\t1\n") && with.reports.is_empty(),
        "{with}"
    );
}

#[test]
fn it_can_be_turned_off_by_variable_or_for_a_whole_site() {
    let site = tempfile::tempdir().unwrap();
    fs::write(site.path().join("ucx.conf"), "UCX_XPSHM_ENABLE=n\n").unwrap();
    each([Ucx::OLDEST, Ucx::NEWEST], |&ucx| {
        let job = with_fallback(ucp_on(ucx, "tags"));
        let by_file = job.clone().env("HOME", site.path());
        for off in [job.env("UCX_XPSHM_ENABLE", "n"), by_file.clone()] {
            let outcome = run_quietly(off);
            assert_eq!(outcome.bytes().total(), 0, "{outcome}");
        }
        carries_tags(by_file.env("UCX_XPSHM_ENABLE", "y"));
    });
}

#[test]
fn ucx_info_lists_the_transport_and_its_settings() {
    each(Ucx::all(), |&ucx| {
        let info = Job::new(ucx.prefix().join("bin/ucx_info")).plugin();
        let outcome = info
            .args(["-d", "-c"])
            .env("UCX_XPSHM_MAX_WINDOWS", "77")
            .run();
        for wanted in [
            "Transport: xpshm",
            "UCX_XPSHM_ENABLE=y",
            "UCX_XPSHM_VARIANT=auto",
            "UCX_XPSHM_MAX_WINDOWS=77",
        ] {
            assert!(outcome.stdout.contains(wanted), "no {wanted}: {outcome}");
        }
    });
}

#[test]
fn the_transport_can_take_another_name() {
    carries_tags(ucp("tags").envs([("UCX_XPSHM_NAME", "other"), ("UCX_TLS", "other,self")]));
}

#[test]
fn a_forced_variant_that_cannot_work_is_an_error_that_says_why() {
    each(["hjelmn", "hpe"], |variant| {
        let settings = [
            ("UCX_XPSHM_VARIANT", *variant),
            ("UCX_XPSHM_LIBRARY", "/nonexistent/libxpmem.so"),
        ];
        let outcome = ucp("tags").envs(settings).try_run();
        assert_eq!(outcome.code, 1, "{outcome}");
        for wanted in ["UCX_XPSHM_VARIANT", "/nonexistent/libxpmem.so"] {
            assert!(outcome.output().contains(wanted), "no {wanted}: {outcome}");
        }
    });
}

#[test]
fn a_broken_libxpmem_is_passed_over_in_silence() {
    each(
        ["-DWILD_ADDRESS", "-DWRONG_BYTES", "-DFAILING=GET"],
        |flaw| {
            let job = ucp("tags").env("UCX_XPSHM_LIBRARY", Library::stand_in(&[flaw]));
            Route::Cma.assert_carried_large(&run_quietly(job));
        },
    );
}

#[test]
fn settings_take_the_spellings_that_ucx_users_type() {
    let rows = [
        "ENABLE=on CMA=YES COOPERATE=1 VARIANT=None COOPERATE_MIN=64k MAX_PINNED=8m LOG=OFF",
        "ENABLE=Y CMA=On PTRACER=off VARIANT=NONE COOPERATE_MIN=64KB MAX_PINNED=2GB",
        "ENABLE=yes PTRACER=No VARIANT=none COOPERATE_MIN=65536 MAX_PINNED=16Mb LANES=32",
    ];
    each(rows, |row| {
        let job = ucp("tags").args(row.split(' ').map(|setting| format!("UCX_XPSHM_{setting}")));
        Route::Cma.assert_carried_large(&run_quietly(job));
    });
}

#[test]
fn a_wrong_setting_is_named_with_what_it_accepts() {
    let rows = [
        ("ENABLE", "maybe", "y"),
        ("VARIANT", "cray", "hjelmn"),
        ("LOG", "loud", "debug"),
        ("CMA", "2x", "y"),
        ("COOPERATE_MIN", "-4", "64k"),
        ("MAX_PINNED", "1m", "8m"),
        ("MAX_PINNED", "99999999999999999999g", "8m"),
        ("MAX_WINDOWS", "0", "from 1"),
        ("LANES", "33", "32"),
        ("SLOTS", "3", "power of two"),
        ("CELLS", "0", "from 1"),
    ];
    each(rows, |(name, value, accepted)| {
        let name = format!("UCX_XPSHM_{name}");
        let outcome = with_fallback(ucp("tags")).env(&name, value).try_run();
        assert!(outcome.code <= 1, "{outcome}");
        let explains =
            |line: &str| line.contains(&name) && line.contains(value) && line.contains(accepted);
        assert!(outcome.output().lines().any(explains), "{outcome}");
    });
}
