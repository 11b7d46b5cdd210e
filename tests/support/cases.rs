//! Jobs that run one case of the C harness (`fixtures/harness.h`) over the plugin.

use std::path::PathBuf;

use super::{Fixture, Job, Outcome, Ucx};

pub const HARNESS: &[&str] = &["harness.c", "confine.c", "trap.c"];
const UCT: &[&str] = &[
    "uct_side.c",
    "uct_messages.c",
    "uct_memory.c",
    "uct_deferred.c",
    "uct_faults.c",
];
const UCP: &[&str] = &[
    "ucp_side.c",
    "ucp_traffic.c",
    "ucp_packed.c",
    "ucp_relay.c",
    "ucp_streams.c",
    "ucp_faults.c",
    "ucp_xpmem.c",
    "ucp_soak.c",
];

fn uct_program(ucx: Ucx) -> PathBuf {
    Fixture::new("uct_cases", &[HARNESS, UCT].concat())
        .ucx(ucx)
        .build()
}

/// UCP's interface is stable, so one build serves every release.
pub fn ucp_fixture(name: &str) -> Fixture {
    // The trap's process_vm_* must take the place of libc's.
    Fixture::new(name, &[HARNESS, UCP].concat())
        .ucx(Ucx::OLDEST)
        .flags(["-rdynamic"])
}

/// Builds the programs that the VM needs.
pub fn build() {
    uct_program(Ucx::NEWEST);
    ucp_fixture("ucp_cases").build();
}

/// `words` are a case's name and options.
pub fn with_case(job: Job, words: &str) -> Job {
    job.args(words.split_whitespace()).plugin().envs([
        ("UCX_TLS", "xpshm,self"),
        ("UCX_KEEPALIVE_INTERVAL", "50ms"),
        // These take long to load, and UCX's cma would relax Yama on our behalf.
        ("UCX_MODULES", "^ib,rdmacm,cuda,cma"),
    ])
}

pub fn uct_on(ucx: Ucx, words: &str) -> Job {
    with_case(Job::new(uct_program(ucx)), words).quick_start(ucx)
}

pub fn uct(words: &str) -> Job {
    uct_on(Ucx::NEWEST, words)
}

pub fn ucp_on(ucx: Ucx, words: &str) -> Job {
    with_case(Job::new(ucp_fixture("ucp_cases").build()), words).ucx(ucx)
}

pub fn ucp(words: &str) -> Job {
    ucp_on(Ucx::NEWEST, words)
}

/// The lines of output that are not the case's own figures.
pub fn complaints(outcome: &Outcome) -> Vec<String> {
    let is_figure = |line: &str| {
        line.split_once('=')
            .is_some_and(|(name, value)| !name.contains(' ') && value.parse::<u64>().is_ok())
    };
    outcome
        .output()
        .lines()
        .filter(|line| !is_figure(line))
        .map(String::from)
        .collect()
}

/// Runs a job that must succeed without a word from UCX or the plugin.
#[track_caller]
pub fn run_quietly(job: Job) -> Outcome {
    let outcome = job.run();
    assert!(complaints(&outcome).is_empty(), "{outcome}");
    outcome
}
