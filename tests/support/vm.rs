//! Runs the body of a test in the VM, where the XPMEM module is loaded.

use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

const MARK: &str = "XPSHM_TEST_IN_VM";

/// Whether this process is the copy of the test that runs in the VM.
pub fn inside() -> bool {
    env::var_os(MARK).is_some()
}

/// Boots the VM and starts the calling test again there, where this runs `body`. Build fixtures
/// before the call, so that the host compiles them.
pub fn run(body: impl FnOnce()) {
    if inside() {
        return body();
    }
    let test = thread::current()
        .name()
        .expect("a test's thread")
        .to_owned();
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("ci/vm"))
        .args(["--timeout", "3600", "--", "env", &format!("{MARK}=1")])
        .arg(env::current_exe().unwrap())
        .args([&test, "--exact", "--include-ignored", "--nocapture"])
        .output()
        .expect("ci/vm starts");
    let stdout = String::from_utf8_lossy(&output.stdout);
    println!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{test} failed in the VM");
    assert!(stdout.contains("1 passed"), "{test} did not run in the VM");
}

/// The module's counts, since boot, of the pages that it pinned and of those that it unpinned.
pub fn page_counts() -> [u64; 2] {
    let text = fs::read_to_string("/proc/xpmem/global_pages").unwrap();
    let counts: Vec<u64> = text
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect();
    counts.try_into().unwrap()
}
