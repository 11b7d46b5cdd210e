//! What the plugin calls.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::cxx;
use crate::decline::{self, Reason};
use crate::fork;
use crate::heap::{self, Heap, STATS};
use crate::huge::HUGE_PAGE;
use crate::next::Address;
use crate::pages::Pages;

static DECLINED: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

pub fn note_declined(reason: Option<Reason>) {
    let sentence = reason.map_or(ptr::null(), |reason| reason.sentence().as_ptr());
    DECLINED.store(sentence.cast_mut(), Relaxed);
}

fn is_forked() -> bool {
    heap::current().is_some_and(|heap| heap.pages.is_private())
}

/// Serves large blocks from a zeroed shared mapping, which must stay for good. Returns 0, or the
/// number of a [`Reason`]. After a stop it takes the same range at any time, and another once
/// the old one has no blocks.
#[unsafe(no_mangle)]
unsafe extern "C" fn xpshm_heap_start(base: Address, len: usize) -> c_int {
    static STARTING: Mutex<()> = Mutex::new(());
    if is_forked() {
        return Reason::Forked as c_int;
    }
    let _alone = STARTING.lock();
    // SAFETY: the caller's promise.
    let refusal = unsafe { start(base, len) }.err();
    note_declined(refusal);
    refusal.map_or(0, |reason| reason as c_int)
}

unsafe fn start(base: Address, len: usize) -> Result<(), Reason> {
    if base == 0 || !(HUGE_PAGE..=1 << 40).contains(&len) || !(base | len).is_multiple_of(HUGE_PAGE)
    {
        return Err(Reason::BadRange);
    }
    decline::obstacle().map_or(Ok(()), Err)?;
    match heap::current() {
        Some(old) if (old.pages.base, old.pages.len) == (base, len) => old.resume(),
        Some(old) if !old.is_retired() => return Err(Reason::InUse),
        _ => {
            fork::register_handlers();
            cxx::choose();
            // SAFETY: the caller's promise.
            let pages = unsafe { Pages::new(base, len) };
            pages.and_then(Heap::install).ok_or(Reason::NoRoom)?;
        }
    }
    Ok(())
}

/// Serves no new blocks, and gives free pages back. Live blocks stay valid.
#[unsafe(no_mangle)]
extern "C" fn xpshm_heap_stop() {
    if let Some(heap) = heap::current() {
        heap.stop(false);
    }
}

/// Fills in the four counters of [`STATS`].
#[unsafe(no_mangle)]
extern "C" fn xpshm_heap_stats(stats: &mut std::mem::MaybeUninit<[u64; 4]>) {
    stats.write(STATS.each_ref().map(|counter| counter.load(Relaxed)));
}

/// Null, or why the heap serves nothing. Before any start, why it would not.
#[unsafe(no_mangle)]
extern "C" fn xpshm_heap_declined() -> *const c_char {
    let noted = DECLINED.load(Relaxed);
    let reason = match heap::current() {
        _ if is_forked() => Some(Reason::Forked),
        None if noted.is_null() => decline::obstacle(),
        _ => None,
    };
    reason.map_or(noted, |reason| reason.sentence().as_ptr())
}
