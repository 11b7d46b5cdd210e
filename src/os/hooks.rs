//! Process-wide events: fork, exit, and threads of our own.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::mpsc;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::error::{During, Result};

pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the hook stays valid.
    unsafe { libc::atexit(hook) };
}

/// The hook may only do what is allowed in a signal handler.
pub fn in_forked_child(hook: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the hook stays valid.
    unsafe { libc::pthread_atfork(None, None, Some(hook)) };
}

/// Makes descriptor `old` a copy of `new`. That lets go of its file, and keeps its number taken.
pub fn replace_descriptor(old: RawFd, new: RawFd) {
    // SAFETY: `old` stays open, so its owner is left with a valid descriptor.
    unsafe { libc::dup3(new, old, libc::O_CLOEXEC) };
}

/// Starts a small thread that takes none of the application's signals.
pub fn spawn_without_signals(work: impl FnOnce() + Send + 'static) -> Result<()> {
    check_room_for_thread().during("starting a thread (see ulimit -v and vm.max_map_count)")?;
    let before = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .during("blocking signals")?;
    let (tell, started) = mpsc::sync_channel(1);
    let thread = std::thread::Builder::new()
        .name("xpshm".into())
        .stack_size(128 << 10)
        .spawn(move || {
            let _ = tell.send(());
            work();
        });
    // Until then it still needs the room that was checked.
    let _ = started.recv();
    before.thread_set_mask().during("unblocking signals")?;
    thread.map(drop).during("starting a thread (see ulimit -u)")
}

/// A new thread maps a stack and a heap. If only the stack fits, its first allocation aborts us.
fn check_room_for_thread() -> nix::Result<()> {
    const MAPPINGS: usize = 8;
    const EACH: usize = 64 << 10;
    let len = const { NonZeroUsize::new(MAPPINGS * EACH).unwrap() };
    // SAFETY: the range is new, only ours, and never accessed.
    unsafe {
        let room = mmap_anonymous(None, len, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE)?;
        // Parts whose rights differ from their neighbours' count as mappings.
        let outcome = (1..MAPPINGS)
            .step_by(2)
            .try_for_each(|part| mprotect(room.byte_add(part * EACH), EACH, ProtFlags::PROT_READ));
        let _ = munmap(room, len.get());
        outcome
    }
}

/// In such a thread, runs work that makes guarded copies. A panic does not end the thread.
pub fn taking_faults(work: impl FnOnce()) {
    let faults = SigSet::from_iter([Signal::SIGBUS, Signal::SIGSEGV]);
    if faults.thread_unblock().is_ok() {
        let _ = catch_unwind(AssertUnwindSafe(work));
        let _ = faults.thread_block();
    }
}

/// A static reference that a fork hook can read and clear, as it takes no lock.
pub struct StaticSlot<T: 'static>(AtomicPtr<T>, PhantomData<&'static T>);

impl<T> StaticSlot<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: only `set` stores here: null, or a static reference.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub fn set(&self, value: Option<&'static T>) {
        let pointer = value.map_or(std::ptr::null(), std::ptr::from_ref);
        self.0.store(pointer.cast_mut(), Ordering::Release);
    }
}
