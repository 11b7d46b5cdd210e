//! Replaces this process with another, which inherits what this one did.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust ignores SIGPIPE before `main` and resets it before `exec`, so only a constructor can see
/// what our parent chose.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed, and Rust is about to ignore the signal anyway.
        let previous = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
        let ignored = matches!(previous, Ok(SigHandler::SigIgn));
        SIGPIPE_WAS_IGNORED.store(ignored, Ordering::Relaxed);
    }
    note
};

/// Returns only if `command` cannot be started.
pub fn replace_process(command: &mut Command) -> io::Error {
    let mask = SigSet::thread_get_mask();
    // SAFETY: `exec` does not fork, and `restore_signals` makes only async-signal-safe calls.
    unsafe { command.pre_exec(move || restore_signals(mask?)) }.exec()
}

/// Undoes what Rust did to the signals that we inherited. For just before `exec`.
pub fn restore_signals(mask: SigSet) -> io::Result<()> {
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) }?;
    }
    Ok(mask.thread_set_mask()?)
}
