//! The panic boundary. Every function that C calls runs its body through here.

use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `body`, or after a panic `otherwise`.
#[inline(always)]
pub fn catch<T>(body: impl FnOnce() -> T, otherwise: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| otherwise())
}

/// For a body that cannot be given up half-way: the job would lose messages, or wait for ever.
#[inline(always)]
pub fn enter<T>(body: impl FnOnce() -> T) -> T {
    catch(body, || abort(&"an internal error"))
}

/// Ends the process, where going on would give a wrong result or a hang.
#[cold]
pub fn abort(cause: &dyn Display) -> ! {
    let pid = std::process::id();
    say(&format_args!("ending process {pid}: {cause}"));
    std::process::abort()
}

/// Writes a line to standard error in one piece, so that those of several ranks do not mix.
pub fn say(message: &dyn Display) {
    let _ = std::io::stderr().write_all(format!("xpshm: {message}\n").as_bytes());
}
