//! System V shared memory, for processes that share an IPC namespace and nothing else.
//!
//! The calls go straight to the kernel. UCX hooks libc's, and would keep a record of each.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use nix::unistd::{Pid, geteuid};

use crate::error::{During, Error, Result};
use crate::hash::mix;
use crate::os::host::page_size;
use crate::shm::mapping::Mapping;

/// The upper half of every key. It shows in `/proc/PID/maps`, as `/SYSV7870....`.
const KEY_PREFIX: i32 = 0x7870_0000;
const KEYS: u16 = 16;
const ATTEMPTS: usize = 1 << 16;
/// An arena's segment cannot grow, so it has this length from the start.
pub const SEGMENT_BYTES: u64 = 1 << 40;
const ATTACHING: &str = "attaching System V memory (see ulimit -v and vm.max_map_count)";

/// A segment's id. It may be anyone's, or nobody's.
#[derive(Clone, Copy, Debug)]
pub struct Segment(pub i32);

pub struct Status {
    pub len: u64,
    pub created: u64,
    pub attachments: u64,
    /// Whether it is this user's.
    pub is_ours: bool,
    /// Its creator, if that has a pid in our namespace.
    pub creator: Option<Pid>,
}

impl Segment {
    /// A sparse segment, and its first page. The segment ends with the last mapping of any part.
    pub fn create(len: u64) -> Result<(Self, Mapping)> {
        refuse_if_locked()?;
        let flags = libc::IPC_CREAT | libc::IPC_EXCL | libc::SHM_NORESERVE | 0o600;
        let mut failure = Errno::EEXIST;
        for key in keys().cycle().take(ATTEMPTS) {
            // SAFETY: the call takes no pointer.
            let segment = match Errno::result(unsafe { libc::shmget(key, len as usize, flags) }) {
                Ok(id) => Self(id),
                Err(Errno::EEXIST) => continue,
                Err(errno) => {
                    failure = errno;
                    break;
                }
            };
            // Removing it sooner would destroy it.
            let whole = segment.attach();
            segment.remove();
            match whole {
                // A process that was starting took it for a leftover.
                Err(Error::System(_, Errno::EINVAL | Errno::EIDRM)) => {}
                whole => return Ok((segment, whole?.part(0, page_size())?)),
            }
        }
        Err(failure).during("creating System V memory (see ipcs -l)")
    }

    /// No call makes a segment that ends with its maker, so a kill between two calls leaves one, without
    /// pages. This removes any such of this user's.
    pub fn remove_leftovers() {
        let lens = [page_size() as u64, SEGMENT_BYTES];
        let is_left = |it: Status| it.is_ours && it.attachments == 0 && lens.contains(&it.len);
        for key in keys() {
            // SAFETY: the call takes no pointer.
            let segment = Self(unsafe { libc::shmget(key, 0, 0) });
            if segment.0 >= 0 && segment.status().is_ok_and(is_left) {
                segment.remove();
            }
        }
    }

    fn remove(self) {
        // SAFETY: this command takes no buffer.
        unsafe { libc::shmctl(self.0, libc::IPC_RMID, std::ptr::null_mut()) };
    }

    pub fn status(self) -> nix::Result<Status> {
        let mut status = MaybeUninit::zeroed();
        // SAFETY: the kernel writes one `shmid_ds`, for which zeros are valid too.
        let status = unsafe {
            Errno::result(libc::shmctl(self.0, libc::IPC_STAT, status.as_mut_ptr()))?;
            status.assume_init()
        };
        Ok(Status {
            len: status.shm_segsz as u64,
            created: status.shm_ctime as u64,
            attachments: status.shm_nattch,
            is_ours: status.shm_perm.uid == geteuid().as_raw(),
            creator: (status.shm_cpid > 0).then(|| Pid::from_raw(status.shm_cpid)),
        })
    }

    /// Maps a range. It is checked, so no access can fault.
    pub fn map(self, offset: u64, len: usize) -> Result<Mapping> {
        refuse_if_locked()?;
        self.attach()?.part(offset, len)
    }

    fn attach(self) -> Result<Whole> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { libc::syscall(libc::SYS_shmat, self.0, 0usize, 0) };
        let mut whole = Whole {
            start: Errno::result(start).during(ATTACHING)? as usize,
            len: 0,
        };
        // Only now can the id not pass to another segment.
        whole.len = self.status().during(ATTACHING)?.len;
        Ok(whole)
    }
}

/// A segment has its key only until it is removed, so a few serve all of a user's processes.
fn keys() -> impl Iterator<Item = i32> + Clone {
    let first = mix(geteuid().as_raw().into()) as u16;
    (0..KEYS).map(move |step| KEY_PREFIX | i32::from(first.wrapping_add(step)))
}

/// Where the kernel fills each new mapping at once, attaching would take all of the node's memory.
fn refuse_if_locked() -> Result<()> {
    let (flags, mut present) = (MapFlags::MAP_PRIVATE, 0);
    // SAFETY: the page is new and only ours, and `mincore` writes one byte for it.
    unsafe {
        if let Ok(page) = mmap_anonymous(None, NonZeroUsize::MIN, ProtFlags::PROT_READ, flags) {
            libc::mincore(page.as_ptr(), 1, &raw mut present);
            let _ = munmap(page, 1);
        }
    }
    match present & 1 {
        0 => Ok(()),
        _ => Err(Error::Unreachable(
            "System V memory cannot be used after mlockall(MCL_FUTURE)",
        )),
    }
}

/// A segment can only be attached whole, which takes too much address space to keep.
struct Whole {
    start: usize,
    len: u64,
}

impl Whole {
    fn part(&self, offset: u64, len: usize) -> Result<Mapping> {
        let len = Mapping::checked_len(self.len, offset, len)?.get();
        let from = self.start + offset as usize;
        // SAFETY: an old length of 0 maps the same pages a second time, at an unused address.
        let start =
            unsafe { libc::syscall(libc::SYS_mremap, from, 0usize, len, libc::MREMAP_MAYMOVE) };
        let start = NonNull::new(Errno::result(start).during(ATTACHING)? as *mut c_void)
            .ok_or(Error::System(ATTACHING, Errno::ENOMEM))?;
        // SAFETY: it is shared, writable, within the segment, and nobody else knows of it.
        Ok(unsafe { Mapping::adopt(start, len) })
    }
}

impl Drop for Whole {
    fn drop(&mut self) {
        // SAFETY: nothing refers to this attachment, and its parts lie elsewhere.
        unsafe { libc::syscall(libc::SYS_shmdt, self.start) };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    use crate::shm::layout::Shared;
    use crate::sync::Word;

    const LEN: u64 = SEGMENT_BYTES;

    fn word(mapping: &Mapping) -> Shared<Word> {
        Shared::at(mapping, 0).unwrap()
    }

    #[test]
    fn what_a_killed_maker_left_is_removed() {
        let flags = libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600;
        // SAFETY: the call takes no pointer.
        let left = Segment(unsafe { libc::shmget(keys().last().unwrap(), LEN as usize, flags) });
        assert!(left.0 >= 0);
        Segment::remove_leftovers();
        assert!(left.status().is_err());
    }

    #[test]
    fn parts_show_the_same_pages_and_keep_the_segment() {
        let (segment, first) = Segment::create(LEN).unwrap();
        let last_page = LEN - page_size() as u64;
        // More than would fit if each kept a segment's worth of address space.
        let parts: Vec<_> = (0..300)
            .map(|_| segment.map(last_page, 8).unwrap())
            .collect();
        word(&parts[0]).store(7, Relaxed);
        assert_eq!(word(&parts[299]).load(Relaxed), 7);
        assert_eq!(word(&first).load(Relaxed), 0);
        drop(first);
        assert_eq!(segment.status().unwrap().len, LEN);
    }

    #[test]
    fn a_range_outside_the_segment_is_refused() {
        let (segment, _first) = Segment::create(LEN).unwrap();
        let page = page_size();
        for (offset, len) in [(LEN, 1), (LEN - page as u64, page + 1), (8, 8), (0, 0)] {
            assert!(matches!(segment.map(offset, len), Err(Error::Malformed(_))));
        }
    }
}
