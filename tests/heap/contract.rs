//! The allocator alone, over each of the allocators that programs bring. The cases start it on a
//! memfd of their own.

use std::fs;
use std::path::PathBuf;

use crate::support::cases::{HARNESS, run_quietly};
use crate::support::{Fixture, Job, Ucx, each, heap, setting};

const JEMALLOC: &str = "libjemalloc.so.2";
const ALLOCATORS: [&str; 3] = ["", JEMALLOC, "libtcmalloc_minimal.so.4"];
/// The compiler must not reason about `malloc`, nor mind how the cases use a freed address.
const FLAGS: [&str; 6] = [
    "-fno-builtin-malloc",
    "-fno-builtin-calloc",
    "-fno-builtin-realloc",
    "-fno-builtin-aligned_alloc",
    "-fno-builtin-free",
    "-Wno-use-after-free",
];

fn program(sources: &[&str]) -> Fixture {
    Fixture::new("heap_cases", &[HARNESS, &["heap_side.c"], sources].concat()).flags(FLAGS)
}

fn preloaded(program: PathBuf, allocator: &str) -> Job {
    Job::new(program)
        .env("LD_PRELOAD", format!("{} {allocator}", heap().display()))
        .unisolated()
}

fn case(name: &str, allocator: &str) -> Job {
    let program = program(&["heap_blocks.c", "heap_forks.c"]).build();
    preloaded(program, allocator).arg(name)
}

fn passes(names: &[&str]) {
    each(names, |name| {
        each(ALLOCATORS, |allocator| {
            run_quietly(case(name, allocator));
        });
    });
}

#[test]
fn the_malloc_family_serves_large_blocks() {
    passes(&["family", "vendors", "restart"]);
}

#[test]
fn blocks_behave_as_ordinary_memory() {
    passes(&["zeros", "memory", "core_dump", "locked_later"]);
}

#[test]
fn each_side_of_a_fork_has_its_own_blocks() {
    passes(&["snapshot", "handlers", "stacks", "protected", "no_room"]);
}

#[test]
fn threads_and_forks_agree_with_a_model() {
    let first = setting("XPSHM_SOAK_SEED", 1);
    each((first..).zip(ALLOCATORS), |(seed, allocator)| {
        run_quietly(case("model", allocator).arg(format!("seed={seed}")));
    });
}

#[test]
fn new_and_delete_serve_large_blocks_and_still_throw() {
    let extension = Fixture::new("heap_new.so", &["heap_new.cc"])
        .compiler("c++".into())
        .flags(["-std=c++17"])
        .shared()
        .build();
    each(ALLOCATORS.iter().chain(&["libstdc++.so.6"]), |allocator| {
        let job = case("operators", allocator).arg(format!("library={}", extension.display()));
        // tcmalloc reports the allocation that is meant to fail.
        job.run();
    });
}

#[test]
fn a_large_block_gets_huge_pages_where_ordinary_memory_would() {
    let modes = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let wanted = modes.is_ok_and(|modes| !modes.contains("[never]"));
    let outcome = run_quietly(case("huge_pages", ""));
    let (served, huge) = (outcome.figure("served") == 1, outcome.figure("huge_kib"));
    match wanted {
        true => assert!(!served || huge >= 14 << 10, "{outcome}"),
        false => assert!(served, "{outcome}"),
    }
}

#[test]
fn ucx_learns_when_pages_go() {
    let program = program(&["heap_hooks.c"]).flags(["-Wl,--no-as-needed"]);
    let program = program.ucx(Ucx::OLDEST).flags(["-lucm"]).build();
    each([Ucx::OLDEST, Ucx::NEWEST], |&ucx| {
        // UCX cannot set its hooks beside tcmalloc, which has an mmap of its own.
        each(["", JEMALLOC], |allocator| {
            for order in ["late=0", "late=1"] {
                let job = preloaded(program.clone(), allocator).ucx(ucx);
                run_quietly(job.args(["hooks", order]));
            }
        });
    });
}

#[test]
fn it_declines_and_says_why() {
    let program = |flags: &[&str]| {
        Fixture::new("declines", &["heap_declines.c"])
            .flags(flags)
            .build()
    };
    let plain = |preparation| preloaded(program(&[]), "").arg(preparation);
    let under = |tool: &str| preloaded(tool.into(), "");
    let sanitized = |flag| {
        let job = preloaded(program(&[flag]), "").arg("-");
        job.env("ASAN_OPTIONS", "verify_asan_link_order=0")
    };
    let filter = r#"echo 0x31 >/proc/self/coredump_filter && exec "$0" -"#;
    let rows = [
        ("mlockall", plain("lock")),
        ("no room", plain("limit")),
        (
            "comes first",
            plain("-").env("LD_PRELOAD", format!("{JEMALLOC} {}", heap().display())),
        ),
        ("sanitizer", sanitized("-fsanitize=address")),
        ("sanitizer", sanitized("-fsanitize=leak")),
        (
            "Valgrind",
            under("valgrind").arg("-q").arg(program(&[])).arg("-"),
        ),
        (
            "core dumps",
            under("sh").args(["-c", filter]).arg(program(&[])),
        ),
    ];
    each(rows, |(reason, job)| {
        let outcome = job.clone().run();
        assert!(outcome.stderr.contains(reason), "{outcome}");
    });
}
