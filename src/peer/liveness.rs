//! A word of shared memory that the kernel changes when its process dies.
//!
//! It is a robust futex, held by a thread that never ends. Asking whether a peer lives is then one
//! load: no descriptor, no pidfd, and no pid that could be reused or belong to another namespace.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use nix::unistd::gettid;

use crate::error::{During, Result};

const HOLDER: u32 = 0x3fff_ffff;

/// The kernel's `robust_list_head`, followed by its only entry.
#[repr(C)]
struct RobustList {
    first: usize,
    entry_to_word: isize,
    pending: usize,
    entry: usize,
}

/// Marks `word` alive until the calling thread ends. That thread must use no robust mutex, as this
/// takes the place of the C library's list.
pub fn hold(word: &'static AtomicU32) -> Result<()> {
    let list = Box::leak(Box::new(RobustList {
        first: 0,
        entry_to_word: 0,
        pending: 0,
        entry: 0,
    }));
    list.first = &raw const list.entry as usize;
    list.entry = &raw const list.first as usize;
    list.entry_to_word = (word.as_ptr() as isize).wrapping_sub(list.first as isize);
    let head_len = std::mem::offset_of!(RobustList, entry);
    // SAFETY: the list is well formed, and it and the word are never freed.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_robust_list, &raw const *list, head_len) })
        .during("set_robust_list")?;
    word.store(gettid().as_raw() as u32, Ordering::Release);
    Ok(())
}

/// Whether the word's holder lives. Other threads of a dying process can outlast it for a moment:
/// see [`OwnerId`](crate::peer::owner::OwnerId).
#[inline]
pub fn is_held(word: &AtomicU32) -> bool {
    word.load(Ordering::Acquire) & HOLDER != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_is_held_until_its_thread_ends() {
        static WORD: AtomicU32 = AtomicU32::new(0);
        let holder = std::thread::spawn(|| hold(&WORD).map(|()| is_held(&WORD)));
        assert_eq!(holder.join().unwrap(), Ok(true));
        assert!(!is_held(&WORD));
    }
}
