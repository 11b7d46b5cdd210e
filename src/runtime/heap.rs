//! Gives the shared heap its memory: one allocation, which peers map whole.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::resource::Resource;

use crate::os::heap_library::HeapLibrary;
use crate::os::limits;
use crate::rma::context::Context;
use crate::settings::conf::Conf;

/// A limited address space must have room for the heaps of so many peers.
const PEERS: u64 = 256;

static BASE: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);

/// Whether an address lies in the heap that was started last. It is only a hint.
#[inline]
pub fn holds(address: usize) -> bool {
    address.wrapping_sub(BASE.load(Relaxed)) < LEN.load(Relaxed)
}

/// Returns the library once it serves, or why it does not.
pub fn start(context: &Context) -> Result<HeapLibrary, &'static str> {
    let library = HeapLibrary::find().ok_or("libxpshm_heap.so is not preloaded")?;
    let (arena, len) = (&context.local.arena, context.local.settings.heap_max);
    library.declined().map_or(Ok(()), Err)?;
    if may_hook_by_relocation() {
        return Err("UCX_MEM_MMAP_HOOK_MODE=reloc hides madvise from the heap");
    }
    if limits::overcommit_is_strict() {
        return Err("overcommit is strict");
    }
    if limits::limit(Resource::RLIMIT_AS) / PEERS < len as u64 {
        return Err("ulimit -v leaves no room for the peers' heaps");
    }
    if arena.store().file().is_none() {
        return Err("memory is shared through System V");
    }
    let allocation = (context.registry.allocate(len))
        .map_err(|_| "the node or ulimit -f allows no block of UCX_XPSHM_HEAP_MAX")?;
    // SAFETY: the allocation is new, and is kept for good if it is taken.
    if !unsafe { library.start(allocation.span()) } {
        return Err(library.declined().unwrap_or("it refused its memory"));
    }
    BASE.store(allocation.span().as_ptr() as usize, Relaxed);
    LEN.store(len, Relaxed);
    allocation.keep_for_good();
    Ok(library)
}

fn may_hook_by_relocation() -> bool {
    const NAME: &str = "UCX_MEM_MMAP_HOOK_MODE";
    let is_reloc = |mode: &str| mode.trim().eq_ignore_ascii_case("reloc");
    let in_files = || {
        let mut entries = Conf::read(None).entries.into_iter();
        entries.any(|entry| entry.name == NAME && is_reloc(&entry.value))
    };
    std::env::var(NAME).map_or_else(|_| in_files(), |mode| is_reloc(&mode))
}
