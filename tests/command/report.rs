//! `xpshm report`, on reports written here by hand.

use std::process::Output;

use serde_json::{Value, json};

use crate::{User, XPSHM};

const MIB: u64 = 1 << 20;
/// As release 0.1.0 wrote it.
const RELEASED: &str = r#"{"bytes":{"cma":300,"memfd":20,"queue":1,"xpmem":4000},"helped_bytes":7,"pid":9,"ucx":"1.22","uncached_bytes":0,"variant":"hjelmn"}"#;

fn rank(rank: u32, cma: u64, queue: u64) -> Value {
    json!({
        "rank": rank, "job_ranks": 4, "host": format!("node-{}", rank / 2), "pid": 100 + rank,
        "ucx": "1.22", "variant": "none", "helped_bytes": 0,
        "bytes": {"xpmem": 0, "memfd": 0, "cma": cma, "queue": queue},
        "sizes": [{"from": 0, "messages": 0, "bytes": 0}, {"from": MIB, "messages": 2, "bytes": cma + queue}],
        "reasons": {"xpmem": {"cause": "/dev/xpmem does not exist", "remedy": "Load the module."}},
    })
}

fn user_with(reports: impl IntoIterator<Item = impl ToString>) -> User {
    let user = User::new();
    for (index, report) in reports.into_iter().enumerate() {
        user.write(&format!("reports/{index}.json"), &report.to_string());
    }
    user
}

fn report(user: &User, options: &[&str]) -> Output {
    let mut command = user.command(XPSHM);
    command
        .args(["report", "reports"])
        .args(options)
        .output()
        .unwrap()
}

fn as_json(user: &User) -> Value {
    serde_json::from_slice(&report(user, &["--json"]).stdout).unwrap()
}

fn as_text(user: &User) -> String {
    String::from_utf8(report(user, &[]).stdout).unwrap()
}

#[test]
fn sums_released_reports_and_names_damaged_ones() {
    let user = user_with([RELEASED, &RELEASED[..40], "", "{}", RELEASED]);
    user.write("reports/folder.json/notes", "");
    user.write("reports/notes.txt", "");
    let summary = as_json(&user);
    assert_eq!(summary["processes"], 2);
    let bytes = json!({"xpmem": 8000, "memfd": 40, "cma": 600, "queue": 2});
    assert_eq!(summary["bytes"], bytes);
    let output = report(&user, &[]);
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && errors.lines().count() == 4,
        "{errors}"
    );
    for file in ["1.json", "2.json", "3.json", "folder.json"] {
        assert!(errors.contains(file), "{errors}");
    }
}

#[test]
fn shows_hosts_shares_sizes_and_the_odd_rank() {
    let even = (0..3).map(|number| rank(number, 8 * MIB, 0));
    let user = user_with(even.chain([rank(3, 0, 8 * MIB)]));
    let text = as_text(&user)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for part in [
        "32.00 MiB in 4 processes (4 ranks) on 2 hosts: node-0, node-1",
        "cma 24.00 MiB 75.0%",
        "1 MiB and more 8 32.00 MiB 100.0%",
        "rank 3 on node-1: most bytes by queue, where others have most bytes by cma",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    assert_eq!(as_json(&user)["outliers"].as_array().unwrap().len(), 1);
}

#[test]
fn advice_follows_from_the_counts() {
    let advice = |ranks: &[u32], cma, queue| {
        let user = user_with(ranks.iter().map(|&number| rank(number, cma, queue)));
        as_json(&user)["advice"].to_string()
    };
    let all = [0, 1, 2, 3];
    let by_cma = advice(&all, MIB, 0);
    assert!(by_cma.contains("--heap"), "{by_cma}");
    assert!(by_cma.contains("/dev/xpmem does not exist. Load the module."));
    let queued = advice(&all, 0, MIB);
    assert!(queued.contains("through the queue") && !queued.contains("--heap"));
    assert_eq!(advice(&all, 0, 100), "[]");
    assert!(advice(&all, 0, 0).contains("carried nothing"));
    assert!(advice(&[0, 1], 0, 100).contains("Only 2 of 4 ranks"));
    assert!(advice(&[0, 0, 1, 2, 3], 0, 100).contains("several jobs"));
}

#[test]
fn advice_on_the_heap_follows_what_it_did() {
    let rows = [
        (
            json!({"declined": "overcommit is strict"}),
            "was off because overcommit is strict",
        ),
        (
            json!({"bytes": MIB, "declined_blocks": 3}),
            "declined 3 blocks",
        ),
        (
            json!({"bytes": MIB, "declined": null}),
            "The shared heap served 1.00 MiB",
        ),
    ];
    for (heap, words) in rows {
        let mut report = rank(0, MIB, 0);
        report["heap"] = heap;
        let text = as_text(&user_with([report]));
        assert!(text.contains(words) && !text.contains("--heap"), "{text}");
    }
}

#[test]
fn a_folder_without_reports_is_an_error() {
    let user = User::new();
    let error = || {
        let output = report(&user, &[]);
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(error().contains("cannot read the folder reports"));
    user.write("reports/notes.txt", "");
    assert!(error().contains("holds no report"));
}

#[test]
fn the_text_stays_short_for_a_large_job() {
    let bytes = |number| if number % 10 == 0 { 0 } else { MIB };
    let user = user_with((0..2000).map(|number| rank(number, bytes(number), 0)));
    let text = as_text(&user);
    assert!(
        text.contains("and 194 more: carried nothing") && text.len() < 2000,
        "{text}"
    );
}
