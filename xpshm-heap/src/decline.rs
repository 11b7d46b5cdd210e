//! Why the heap may serve nothing in a process.

use std::ffi::CStr;
use std::{env, fs};

use crate::{next, pages};

/// Its number is what `xpshm_heap_start` returns.
#[derive(Clone, Copy)]
pub enum Reason {
    Sanitizer = 1,
    Valgrind,
    NotFirst,
    NoSizes,
    Locked,
    CoreDumps,
    Forked,
    InUse,
    BadRange,
    NoRoom,
}

impl Reason {
    pub fn sentence(self) -> &'static CStr {
        match self {
            Self::Sanitizer => c"the program runs under a sanitizer",
            Self::Valgrind => c"the program runs under Valgrind",
            Self::NotFirst => c"another allocator comes first in the lookup order",
            Self::NoSizes => c"the program's allocator has no malloc_usable_size",
            Self::Locked => c"the program has locked its memory with mlockall",
            Self::CoreDumps => c"coredump_filter leaves shared memory out of core dumps",
            Self::Forked => c"this process is a forked child",
            Self::InUse => c"an earlier heap is still in use",
            Self::BadRange => c"the heap's range is not made of whole 2 MiB pages",
            Self::NoRoom => c"there is no room for the copy that a fork needs",
        }
    }
}

/// What rules the heap out in this process, if anything does.
pub fn obstacle() -> Option<Reason> {
    let sanitizers = [
        c"__asan_init",
        c"__hwasan_init",
        c"__lsan_init",
        c"__msan_init",
        c"__tsan_init",
    ];
    let family = [
        c"malloc",
        c"calloc",
        c"realloc",
        c"free",
        c"posix_memalign",
        c"malloc_usable_size",
    ];
    let is_loaded = |name| next::find(libc::RTLD_DEFAULT, name).is_some();
    let next_definer = |name| next::definer(libc::RTLD_NEXT, name);
    Some(if sanitizers.into_iter().any(is_loaded) {
        Reason::Sanitizer
    } else if env::var("LD_PRELOAD").is_ok_and(|list| list.contains("/vgpreload_")) {
        Reason::Valgrind
    } else if !family.into_iter().all(next::is_ours) {
        Reason::NotFirst
    } else if next_definer(c"malloc") != next_definer(c"malloc_usable_size") {
        Reason::NoSizes
    } else if pages::new_mappings_are_locked() {
        Reason::Locked
    } else if dumps_only_private_memory() {
        Reason::CoreDumps
    } else {
        return None;
    })
}

fn dumps_only_private_memory() -> bool {
    let filter = fs::read_to_string("/proc/self/coredump_filter").unwrap_or_default();
    u32::from_str_radix(filter.trim(), 16).is_ok_and(|filter| filter & 0b11 == 0b01)
}
