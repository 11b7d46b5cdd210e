//! Telling a forked child from its parent, with no system call.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

/// How many forks lie between the process that loaded us and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);
static FORKS_BEGUN: AtomicU64 = AtomicU64::new(0);
static FORKS_ENDED: AtomicU64 = AtomicU64::new(0);

fn watch() {
    extern "C" fn before() {
        FORKS_BEGUN.fetch_add(1, SeqCst);
    }
    extern "C" fn in_parent() {
        FORKS_ENDED.fetch_add(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS_ENDED.store(FORKS_BEGUN.load(Relaxed), Relaxed);
        DEPTH.fetch_add(1, Relaxed);
    }
    // Not a `Once`, which a child could inherit locked.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Relaxed) && !WATCHING.swap(true, Relaxed) {
        // SAFETY: the library is never unloaded, so the hooks stay valid.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}

/// Calls `hook` in each forked child. It may only do what is allowed in a signal handler.
pub fn in_child(hook: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the hook stays valid.
    unsafe { libc::pthread_atfork(None, None, Some(hook)) };
}

/// When something was made, relative to the process's forks.
#[derive(Clone, Copy, Debug)]
pub struct Birth {
    depth: u64,
    forks: u64,
}

impl Birth {
    pub fn now() -> Self {
        watch();
        Self {
            depth: DEPTH.load(Relaxed),
            forks: FORKS_ENDED.load(SeqCst),
        }
    }

    /// Whether it is the parent's, seen from a forked child.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.depth != DEPTH.load(Relaxed)
    }

    /// Whether some child may have a copy.
    pub fn has_seen_a_fork(self) -> bool {
        self.forks != FORKS_BEGUN.load(SeqCst)
    }
}

/// A static value that a forked child makes anew, since the parent's may be locked or half-changed.
pub struct PerProcess<T>(AtomicPtr<(Birth, T)>, PhantomData<T>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    #[inline(always)]
    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: it is null, or a box that is never freed.
            if let Some((birth, value)) = unsafe { current.as_ref() }
                && !birth.is_inherited()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Birth::now(), T::default())));
            if (self.0.compare_exchange(current, new, AcqRel, Acquire)).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
