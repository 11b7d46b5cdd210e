//! A word of shared memory that the kernel changes when its process dies.
//!
//! It is a robust futex, held by the service thread. Asking whether a peer lives is then one load: no
//! descriptor, no pidfd, and no pid that could be reused or belong to another namespace.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use nix::unistd::{Pid, gettid};

use crate::error::{During, Result};

const HOLDER: u32 = 0x3fff_ffff;
/// The kernel never leaves this value.
const CLOSED: u32 = 1 << 31;

/// The kernel's `robust_list_head`, followed by its only entry.
#[repr(C)]
struct RobustList {
    first: usize,
    entry_to_word: isize,
    pending: usize,
    entry: usize,
}

/// Marks `word` alive while `work` runs, and closed afterwards. The calling thread must use no robust
/// mutex, as this takes the place of the C library's list.
pub fn hold_during(word: &AtomicU32, work: impl FnOnce()) -> Result<()> {
    let set = |list: *const RobustList| {
        let head_len = std::mem::offset_of!(RobustList, entry);
        // SAFETY: the list is null or well formed, and is withdrawn before it or the word can end.
        Errno::result(unsafe { libc::syscall(libc::SYS_set_robust_list, list, head_len) })
    };
    let mut list = RobustList {
        first: 0,
        entry_to_word: 0,
        pending: 0,
        entry: 0,
    };
    list.first = &raw const list.entry as usize;
    list.entry = &raw const list.first as usize;
    list.entry_to_word = (word.as_ptr() as isize).wrapping_sub(list.first as isize);
    set(&raw const list).during("set_robust_list")?;
    word.store(gettid().as_raw() as u32, Ordering::Release);
    crate::boundary::enter(work);
    word.store(CLOSED, Ordering::Release);
    set(std::ptr::null()).map(drop).during("set_robust_list")
}

/// Whether the word's holder lives. Other threads of a dying process can outlast it for a moment:
/// see [`OwnerId`](super::owner::OwnerId).
#[inline]
pub fn is_held(word: &AtomicU32) -> bool {
    word.load(Ordering::Acquire) & HOLDER != 0
}

/// The thread that holds the word, as its own PID namespace knows it.
pub fn holder(word: &AtomicU32) -> Option<Pid> {
    let id = word.load(Ordering::Acquire) & HOLDER;
    (id != 0).then(|| Pid::from_raw(id as i32))
}

/// Whether its process stopped using the transport, as opposed to dying.
pub fn is_closed(word: &AtomicU32) -> bool {
    word.load(Ordering::Acquire) == CLOSED
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_is_held_until_its_work_ends() {
        static WORD: AtomicU32 = AtomicU32::new(0);
        let holder = std::thread::spawn(|| {
            let mut was_held = false;
            hold_during(&WORD, || was_held = is_held(&WORD)).map(|()| was_held)
        });
        assert_eq!(holder.join().unwrap(), Ok(true));
        assert!(!is_held(&WORD) && is_closed(&WORD));
    }
}
