//! Tells the process that made a value from its forked children.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use nix::sys::mman::ProtFlags;

use crate::error::Error;
use crate::memory::{Mapping, page_size};

/// A process, unlike any of its ancestors.
///
/// A pid would cost a system call, and a child in a new PID namespace can have its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    /// The calling process.
    pub fn current() -> Self {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        let Some(generation) = wiped_on_fork() else {
            return Self(std::process::id().into());
        };
        if generation.load(Acquire) == 0 {
            let next = GENERATIONS.fetch_add(1, Relaxed) + 1;
            // Losing means that another thread has just set it.
            let _ = generation.compare_exchange(0, next, AcqRel, Acquire);
        }
        Self(generation.load(Acquire))
    }

    pub(crate) fn check(self) -> Result<(), Error> {
        (self == Self::current()).then_some(()).ok_or(Error::Forked)
    }
}

/// A word that reads as zero in a forked child. No lock guards it, as a child could inherit it held.
fn wiped_on_fork() -> Option<&'static AtomicU64> {
    static WORD: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());
    const UNAVAILABLE: *mut AtomicU64 = std::ptr::dangling_mut();

    if WORD.load(Acquire).is_null() {
        let page = Mapping::new(page_size(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)
            .ok()
            .filter(Mapping::wipe_on_fork);
        let word = page
            .as_ref()
            .map_or(UNAVAILABLE, |page| page.address() as *mut AtomicU64);
        if WORD
            .compare_exchange(std::ptr::null_mut(), word, AcqRel, Acquire)
            .is_ok()
        {
            std::mem::forget(page);
        }
    }
    let word = WORD.load(Acquire);
    // SAFETY: any other value is the start of a zeroed page that is never unmapped.
    (word != UNAVAILABLE).then(|| unsafe { &*word })
}
