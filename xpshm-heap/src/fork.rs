//! Gives a forked child its own copy of the blocks.
//!
//! The copy is taken after every other `prepare` handler, and put in place before every other
//! `child` handler. The heap's lock is not held meanwhile: `fork` goes on to take locks of the C
//! library, whose holders may be about to free a block.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use crate::heap::{self, Heap};
use crate::next;
use crate::pages::{errno, set_errno};

/// The signal mask of the thread that is forking, which alone uses this. Thread-local storage
/// might allocate, at a time when the program's allocator has taken all its locks.
static MASK: Mutex<MaybeUninit<libc::sigset_t>> = Mutex::new(MaybeUninit::zeroed());

/// Must come before any other registration, since that sets the handlers' order.
pub fn register_handlers() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed) {
        // SAFETY: a preloaded library is never unloaded.
        unsafe { next::__register_atfork::call(Some(prepare), Some(in_parent), Some(in_child), 0) };
    }
}

pub fn shared_heap() -> Option<&'static Heap> {
    heap::current().filter(|heap| !heap.pages.is_private())
}

fn this_thread() -> usize {
    // SAFETY: no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// Keeps other forks out, and signal handlers too: one might fork, or run in the child before that
/// has its blocks.
fn enter(heap: &Heap) {
    let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: each call fills the set that it is given.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    while heap
        .forker
        .compare_exchange(0, this_thread(), Acquire, Relaxed)
        .is_err()
    {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    *MASK.lock().unwrap_or_else(PoisonError::into_inner) = before;
}

fn leave(heap: &Heap) {
    let before = *MASK.lock().unwrap_or_else(PoisonError::into_inner);
    heap.forker.store(0, Release);
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
}

/// Runs `work` while no thread is forking.
pub fn between_forks<T>(heap: &Heap, work: impl FnOnce() -> T) -> T {
    enter(heap);
    let result = work();
    leave(heap);
    result
}

extern "C" fn prepare() {
    if let Some(heap) = shared_heap() {
        enter(heap);
        heap.pages.take_snapshot();
    }
}

extern "C" fn in_parent() {
    // The heap may have started since `prepare`.
    if let Some(heap) = shared_heap().filter(|heap| heap.forker.load(Relaxed) == this_thread()) {
        let of_fork = errno();
        heap.pages.drop_snapshot();
        leave(heap);
        set_errno(of_fork);
    }
}

pub extern "C" fn in_child() {
    if let Some(heap) = shared_heap() {
        heap.pages.adopt_snapshot();
        if heap.forker.load(Relaxed) == this_thread() {
            leave(heap);
        }
    }
}

/// For a kind of fork that runs no handlers. `fork` returns 0 in the child.
pub fn with_handlers(fork: impl FnOnce() -> i64) -> i64 {
    off_the_heap(|| {
        prepare();
        let child = fork();
        if child == 0 {
            in_child()
        } else {
            in_parent()
        }
        child
    })
}

/// Runs `fork` on a stack that the child will have. A coroutine's own may be a block.
pub fn off_the_heap(fork: impl FnOnce() -> i64) -> i64 {
    const STACK: usize = 256 << 10;
    if heap::holding(psm::stack_pointer() as usize).is_none() {
        return fork();
    }
    // SAFETY: the new stack is aligned and ours, and no kind of fork unwinds.
    unsafe {
        let stack = next::memalign::call(64, STACK);
        if stack == 0 {
            return -1;
        }
        let child = psm::on_stack(stack as *mut u8, STACK, fork);
        next::free::call(stack);
        child
    }
}
