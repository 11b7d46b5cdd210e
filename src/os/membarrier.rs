//! Fences that one process makes on behalf of others, so that theirs cost nothing.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::fork::PerProcess;

const GLOBAL_EXPEDITED: i32 = 1 << 1;
const REGISTER_GLOBAL_EXPEDITED: i32 = 1 << 2;

static REGISTERED: PerProcess<AtomicBool> = PerProcess::new();

fn call(command: i32) -> bool {
    // SAFETY: takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Whether [`fence_all`] in another process reaches this one's threads.
pub fn is_registered() -> bool {
    REGISTERED.get().load(Relaxed)
}

/// Tries to make that so. It can sleep for tens of milliseconds.
pub fn register() {
    if !is_registered() {
        (REGISTERED.get()).store(call(REGISTER_GLOBAL_EXPEDITED), Relaxed);
    }
}

/// Has each running thread of every registered process pass a full fence. Returns whether it did.
pub fn fence_all() -> bool {
    call(GLOBAL_EXPEDITED)
}
