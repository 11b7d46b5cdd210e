//! Sleeping on a word of shared memory.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;

/// Sleeps if the word is 0. It may return for no reason.
pub fn wait_while_zero(word: &AtomicU32) {
    call(word, libc::FUTEX_WAIT, 0);
}

pub fn wake_one(word: &AtomicU32) {
    call(word, libc::FUTEX_WAKE, 1);
}

fn call(word: &AtomicU32, operation: i32, value: u32) {
    let no_timeout = std::ptr::null::<libc::timespec>();
    // SAFETY: both operations only read the word, which is borrowed.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, no_timeout) };
}
