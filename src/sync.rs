//! Locks, and the atomics that the lock-free protocols run on.
//!
//! Under `--cfg loom` the atomics are loom's, so the models check the code that ships.

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(loom)]
pub use loom::sync::atomic::{AtomicU64 as Word, fence};
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU64 as Word, fence};

/// Every update under our locks leaves the data whole, so a panic elsewhere does not matter.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
