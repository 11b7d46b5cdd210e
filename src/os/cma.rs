//! Copies between processes by `process_vm_readv` and `process_vm_writev`.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use libc::iovec;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use nix::unistd::Pid;

use super::fork::Birth;
use super::host::{page_size, random};
use crate::cpu;
use crate::cpu::copy::is_slow_for_kernel;
use crate::cpu::tuning::SHIFTED_GET_BYTES;
use crate::error::{During, Error, Result};
use crate::span::{Buffer, Direction, Span, Transfer};

/// The most ranges in one call. The kernel takes one more, which is the canary's.
pub const MAX_RANGES: usize = 1023;

/// A page at a random address, by which a write knows that it has the right address space.
///
/// Between a writer's check and its call, we may `exec` or our pid may pass on. Each write begins with a
/// byte to this page, and the kernel stops at the first range that is not mapped.
pub struct Canary {
    page: NonNull<u64>,
    birth: Birth,
}

// SAFETY: after `new`, only the kernel touches the page.
unsafe impl Send for Canary {}
// SAFETY: as above.
unsafe impl Sync for Canary {}

impl Canary {
    /// Where in the page writers put their byte. Its first word is the secret.
    const SCRATCH: u64 = 128;

    pub fn new(secret: u64) -> Result<Self> {
        // Programs lie at the bottom of the address space, or in its upper half.
        let quarter = (&raw const secret as usize).next_power_of_two() / 4;
        let wish = NonZeroUsize::new((quarter + random() as usize % quarter) & !(page_size() - 1));
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: without MAP_FIXED the page is new, and only ours.
        unsafe {
            let page = mmap_anonymous(wish, NonZeroUsize::MIN, access, MapFlags::MAP_PRIVATE)
                .during("mapping a page (see ulimit -v and vm.max_map_count)")?;
            let _ = madvise(page, 1, MmapAdvise::MADV_DONTFORK);
            page.cast().write(secret);
            Ok(Self {
                page: page.cast(),
                birth: Birth::now(),
            })
        }
    }

    pub fn address(&self) -> u64 {
        self.page.as_ptr() as u64
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // SAFETY: the page is ours, and nothing refers to it.
            let _ = unsafe { munmap(self.page.cast(), 1) };
        }
    }
}

/// Another process's address space.
#[derive(Clone, Copy, Debug)]
pub struct AddressSpace {
    /// Any of its threads.
    pub pid: Pid,
    /// The address of its [`Canary`].
    pub canary: u64,
}

impl AddressSpace {
    /// Reads the secret in the canary, and tries a write: a seccomp filter can deny just one call.
    pub fn probe(self, secret: u64) -> Result<bool> {
        let mut found = 0u64;
        let local = [range(0, 0), range(&raw mut found as u64, 8)];
        self.call(
            Direction::Get,
            &mut { local },
            &mut [range(0, 0), range(self.canary, 8)],
        )?;
        if found != secret {
            return Ok(false);
        }
        let scratch = range(self.canary + Canary::SCRATCH, 8);
        self.call(Direction::Put, &mut { local }, &mut [range(0, 0), scratch])?;
        Ok(true)
    }

    #[inline(always)]
    pub fn copy(self, transfer: Transfer) -> Result<()> {
        if is_shifted(transfer) {
            self.get_shifted(transfer)
        } else {
            self.copy_in_place(transfer)
        }
    }

    /// Has the kernel write each piece a little further on, and its end at its start. Then turns it back.
    #[inline(never)]
    fn get_shifted(self, get: Transfer) -> Result<()> {
        const SHIFT: usize = 64;
        for offset in (0..get.len()).step_by(SHIFTED_GET_BYTES.1) {
            let piece = get.part(offset, SHIFTED_GET_BYTES.1.min(get.len() - offset));
            let (start, rest) = (
                piece.local.span().address(),
                piece.len().saturating_sub(SHIFT),
            );
            let local = &mut [
                range(0, 0),
                range(start + SHIFT as u64, rest),
                range(start, SHIFT),
            ];
            let remote = &mut [range(0, 0), range(piece.remote, piece.len())];
            match piece.local {
                Buffer::Get(target)
                    if rest > 0 && self.call(Direction::Get, local, remote)? == piece.len() =>
                // SAFETY: the kernel has just written all of the piece, which is ours to write.
                unsafe {
                    let (target, end) = (
                        target.as_ptr(),
                        target.as_ptr().cast::<[u8; SHIFT]>().read(),
                    );
                    target.copy_from(target.add(SHIFT), rest);
                    target.add(rest).cast::<[u8; SHIFT]>().write(end);
                },
                _ => self.copy_in_place(piece)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn copy_in_place(self, transfer: Transfer) -> Result<()> {
        let mut done = 0;
        // One call moves at most 2 GiB, and stops short at a page that it cannot reach.
        while done < transfer.len() {
            let rest = transfer.part(done, transfer.len() - done);
            done += self.call(
                transfer.direction(),
                &mut [range(0, 0), range(rest.local.span().address(), rest.len())],
                &mut [range(0, 0), range(rest.remote, rest.len())],
            )?;
        }
        Ok(())
    }

    /// Makes up to [`MAX_RANGES`] transfers of one direction, in order, and if it can in one call.
    pub fn copy_many(self, transfers: &[Transfer]) -> Result<()> {
        // The kernel pins each remote range by itself, so joining neighbours saves the most.
        fn append(ranges: &mut Vec<iovec>, address: u64, len: usize) {
            match &mut ranges[1..] {
                [.., last] if last.iov_base as u64 + last.iov_len as u64 == address => {
                    last.iov_len += len;
                }
                _ => ranges.push(range(address, len)),
            }
        }
        let Some(first) = transfers.iter().find(|transfer| transfer.len() > 0) else {
            return Ok(());
        };
        let [mut locals, mut remotes] = [(); 2].map(|()| {
            let mut ranges = Vec::with_capacity(1 + transfers.len());
            ranges.push(range(0, 0));
            ranges
        });
        for transfer in transfers.iter().filter(|transfer| transfer.len() > 0) {
            assert_eq!(transfer.direction(), first.direction());
            append(&mut locals, transfer.local.span().address(), transfer.len());
            append(&mut remotes, transfer.remote, transfer.len());
        }
        let mut done = self.call(first.direction(), &mut locals, &mut remotes)?;
        transfers.iter().try_for_each(|transfer| {
            let moved = done.min(transfer.len());
            done -= moved;
            self.copy(transfer.part(moved, transfer.len() - moved))
        })
    }

    /// Each list starts with a place for the canary's range. nix's wrappers take slices, and no Rust
    /// reference may point at these bytes.
    #[inline(always)]
    fn call(
        self,
        direction: Direction,
        local: &mut [iovec],
        remote: &mut [iovec],
    ) -> Result<usize> {
        static BYTE: u8 = 0;
        local[0] = range(&raw const BYTE as u64, 1);
        remote[0] = range(self.canary + Canary::SCRATCH, 1);
        let (function, local, remote, extra): (
            unsafe extern "C" fn(_, _, _, _, _, _) -> _,
            _,
            _,
            _,
        ) = match direction {
            Direction::Get => (libc::process_vm_readv, &local[1..], &remote[1..], 0),
            Direction::Put => (libc::process_vm_writev, &*local, &*remote, 1),
        };
        // SAFETY: the local ranges are buffers of this direction, and the kernel checks every address.
        let moved = unsafe {
            function(
                self.pid.as_raw(),
                local.as_ptr(),
                local.len() as _,
                remote.as_ptr(),
                remote.len() as _,
                0,
            )
        };
        match Errno::result(moved) {
            Ok(moved) if moved > extra => Ok((moved - extra) as usize),
            Ok(_) | Err(Errno::EFAULT) => Err(Error::Fault),
            Err(Errno::ESRCH) => Err(Error::PeerGone),
            Err(errno) => Err(errno).during("process_vm_readv or process_vm_writev"),
        }
    }
}

/// Whether it is a get that goes round the kernel's slow copy. A peer's write could not.
#[inline(always)]
pub fn is_shifted(transfer: Transfer) -> bool {
    transfer.direction() == Direction::Get
        && transfer.len() >= SHIFTED_GET_BYTES.0
        && is_slow_for_kernel(transfer.local.span().address(), transfer.remote)
}

/// How many ticks the kernel takes to pin a page of our own `buffer`, as it must for a peer that reads it.
pub fn pinning_ticks(buffer: Span) -> Result<u64> {
    const MOST_PAGES: usize = 8;
    const TRIES: usize = 6;
    let space = AddressSpace {
        pid: Pid::this(),
        canary: 0,
    };
    let (mut byte, len) = (0u8, buffer.len().min(MOST_PAGES * page_size()));
    let middle = buffer.part((buffer.len() - len) / 2, len);
    // The kernel pins all of the range before it finds that one byte is enough.
    let mut time = |len: usize| {
        let local = &mut [range(0, 0), range(&raw mut byte as u64, 1)];
        let remote = &mut [range(0, 0), range(middle.address(), len)];
        let (ticks, read) = cpu::ticks_of(|| space.call(Direction::Get, local, remote));
        read.map(|_| ticks)
    };
    // A first call finds the kernel's code cold, and a peer's reads make any wait for the same locks.
    let (mut many, mut one) = (u64::MAX, u64::MAX);
    for _ in 0..TRIES {
        (many, one) = (many.min(time(len)?), one.min(time(1)?));
    }
    Ok(many.saturating_sub(one) / (len / page_size()).max(1) as u64)
}

fn range(address: u64, len: usize) -> iovec {
    iovec {
        iov_base: address as *mut _,
        iov_len: len,
    }
}

/// Under Yama scope 1, lets this user's other processes use these calls on us. Yama has one slot
/// for this, so a narrower grant would take away the one that UCX's cma makes.
pub fn allow_peers() {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    if scope.is_ok_and(|scope| scope.trim() == "1") {
        // SAFETY: takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::span::SpanMut;

    #[test]
    fn a_shifted_get_brings_its_bytes_and_touches_no_others() {
        let (canary, mut random) = (Canary::new(7).unwrap(), fastrand::Rng::with_seed(2));
        let space = AddressSpace {
            pid: Pid::this(),
            canary: canary.address(),
        };
        let piece = SHIFTED_GET_BYTES.1;
        let source = Vec::from_iter((0..3 * piece).map(|_| random.u8(1..)));
        for len in [
            1,
            64,
            65,
            127,
            4096,
            piece,
            piece + 1,
            piece + 64,
            piece + 65,
            3 * piece - 5,
        ] {
            let mut target = vec![0; len + 2];
            let get = Transfer {
                local: Buffer::Get(SpanMut::of(&mut target[1..=len])),
                remote: source.as_ptr() as u64,
            };
            assert_eq!(space.get_shifted(get), Ok(()));
            assert!(target == [&[0], &source[..len], &[0]].concat(), "{len}");
        }
        let mut target = vec![0; 2 * page_size()];
        let past_the_canary = Transfer {
            local: Buffer::Get(SpanMut::of(&mut target)),
            remote: canary.address(),
        };
        assert_eq!(space.get_shifted(past_the_canary), Err(Error::Fault));
    }

    #[test]
    fn an_address_space_without_the_canary_is_not_written() {
        let (canary, mut target) = (Canary::new(7).unwrap(), [0u8; 4]);
        let space = AddressSpace {
            pid: Pid::this(),
            canary: canary.address(),
        };
        let remote = target.as_mut_ptr() as u64;
        let put = |bytes: &'static [u8]| Transfer {
            local: Buffer::Put(Span::of(bytes)),
            remote,
        };
        assert_eq!((space.probe(7), space.probe(8)), (Ok(true), Ok(false)));
        assert_eq!(space.copy(put(b"ours")), Ok(()));
        drop(canary);
        assert_eq!(space.copy(put(b"else")), Err(Error::Fault));
        assert_eq!(space.copy_many(&[put(b"else")]), Err(Error::Fault));
        assert_eq!(std::hint::black_box(&mut target), b"ours");
    }
}
