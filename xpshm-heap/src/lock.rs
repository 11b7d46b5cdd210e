//! The heap's lock. Releasing it is a plain store: with a futex, that took a fifth of allocating and freeing.
#![allow(unsafe_code)]

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::next;
use crate::pages::{errno, set_errno};

/// Several times as long as a holder that is running keeps it.
const SPINS: usize = 64;

pub type Guard<'a, T> = SpinMutexGuard<'a, T>;

pub struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        loop {
            for _ in 0..SPINS {
                std::hint::spin_loop();
                if !self.0.is_locked()
                    && let Some(guard) = self.0.try_lock()
                {
                    return guard;
                }
            }
            nap();
        }
    }
}

/// Lets the holder run, whatever its priority. The C library's `nanosleep` could cancel the thread.
fn nap() {
    let time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 20_000,
    };
    let before = errno();
    // SAFETY: the kernel only reads `time`.
    unsafe { next::syscall::call(libc::SYS_nanosleep, &raw const time as usize, 0, 0, 0, 0, 0) };
    set_errno(before);
}
