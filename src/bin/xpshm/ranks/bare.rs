//! The machine's ceiling: two ranks copy messages to and fro with no transport in the way.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::hint::spin_loop;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

use super::link::{Link, Place, Timing, Turn, Words};
use super::{Unavailable, cpus, pattern};

/// Room for the two ranks' counters, and a multiple of any page size.
const HEADER: usize = 64 << 10;
/// Adjacent cache lines are fetched together.
const COUNTER_SPACING: usize = 256;
const SPINS_BEFORE_YIELDING: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// `memcpy` through a shared mapping
    Map,
    /// The same with stores that bypass the cache
    Stream,
    /// `process_vm_readv` and `process_vm_writev`
    Cma,
}

/// Each rank's outbox and inbox, at addresses in this process or, for `Cma`, in their owner's.
struct Pair {
    method: Method,
    copiers: usize,
    rank: usize,
    partner: libc::pid_t,
    counters: [&'static AtomicU64; 2],
    buffers: [*mut u8; 2],
    capacity: usize,
    step: u64,
}

pub(super) fn serve(link: &mut Link, place: &Place, method: Method, copiers: usize) -> Result<()> {
    let Some(command) = link.command()? else {
        return Ok(());
    };
    cpus::bind(place.rank)?;
    // SAFETY: no memory is involved. Under Yama, this lets in the other rank, our sibling.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_long::from(libc::getppid())) };
    let capacity = command.number::<usize>(1)?.next_multiple_of(HEADER);
    let shared = File::from(memfd_create("bare", MFdFlags::MFD_CLOEXEC)?);
    shared.set_len((HEADER + 4 * capacity) as u64)?;
    let private = vec![0u8; 2 * capacity + HEADER].leak().as_mut_ptr();
    let private = private.wrapping_add(private.align_offset(HEADER));
    let (pid, descriptor) = (std::process::id(), shared.as_raw_fd());
    let card = |rank: usize| place.directory.join(format!("card.{rank}"));
    let address = private as usize;
    fs::write(card(place.rank), format!("{pid} {descriptor} {address}"))?;
    link.answer("")?;

    let mut pair = None;
    while let Some(command) = link.command()? {
        let pair = match &mut pair {
            Some(pair) => pair,
            None => {
                let read = |rank| fs::read_to_string(card(rank)).map(|card| Words::of(&card));
                let cards = [read(0)?, read(1)?];
                pair.insert(Pair::new(method, copiers, place.rank, capacity, &cards)?)
            }
        };
        link.answer(pair.take_turn(&Turn::parse(&command)?)?)?;
    }
    Ok(())
}

impl Pair {
    fn new(
        method: Method,
        copiers: usize,
        rank: usize,
        capacity: usize,
        cards: &[Words; 2],
    ) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", cards[0].word(0), cards[0].word(1));
        let file = File::options().read(true).write(true).open(path)?;
        let length = NonZeroUsize::new(HEADER + 4 * capacity).context("nothing to map")?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping, which is never unmapped.
        let shared = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, file, 0) }?;
        let shared = shared.as_ptr().cast::<u8>();
        let buffers = match method {
            Method::Cma => [cards[0].number::<usize>(2)?, cards[1].number(2)?].map(|at| at as _),
            _ => [0, 1].map(|rank| shared.wrapping_add(HEADER + rank * 2 * capacity)),
        };
        // SAFETY: aligned words in the header, which is only ever used through these.
        let counter =
            |rank| unsafe { AtomicU64::from_ptr(shared.add(rank * COUNTER_SPACING).cast()) };
        Ok(Self {
            method,
            copiers,
            rank,
            partner: cards[1 - rank].number(0)?,
            counters: [0, 1].map(counter),
            buffers,
            capacity,
            step: 0,
        })
    }

    fn inbox(&self, rank: usize) -> *mut u8 {
        self.buffers[rank].wrapping_add(self.capacity)
    }

    fn take_turn(&mut self, turn: &Turn) -> Result<Timing> {
        let (bytes, rank, seed) = (turn.bytes, self.rank, self.step);
        anyhow::ensure!(bytes <= self.capacity, "the message is too long");
        // SAFETY: our own outbox, which the partner leaves alone until we meet.
        let outbox = unsafe { std::slice::from_raw_parts_mut(self.buffers[rank], bytes) };
        pattern::fill(outbox, seed + rank as u64);
        self.meet();
        let seconds = turn.time(|n| (0..2 * n).try_for_each(|i| self.transfer(i % 2, bytes)))?;
        self.meet();
        // SAFETY: our own inbox, which the partner has finished with.
        let inbox = unsafe { std::slice::from_raw_parts(self.inbox(rank), bytes) };
        pattern::check(inbox, seed + 1 - rank as u64)?;
        Ok(Timing {
            seconds,
            messages: 2 * turn.iterations,
            payload: 0,
        })
    }

    fn transfer(&mut self, sender: usize, bytes: usize) -> Result<()> {
        self.step += 1;
        if self.copiers == 2 {
            let half = bytes / 2 / 64 * 64;
            match self.rank == sender {
                true => self.copy(sender, half, bytes - half)?,
                false => self.copy(sender, 0, half)?,
            }
            self.announce();
            self.await_partner();
        } else if self.rank == sender {
            self.await_partner();
        } else {
            self.copy(sender, 0, bytes * self.copiers)?;
            self.announce();
        }
        Ok(())
    }

    fn meet(&mut self) {
        self.step += 1;
        self.announce();
        self.await_partner();
    }

    fn announce(&self) {
        self.counters[self.rank].store(self.step, Ordering::Release);
    }

    fn await_partner(&self) {
        let mut spins = 0u32;
        // Pairs with the release in `announce`.
        while self.counters[1 - self.rank].load(Ordering::Acquire) < self.step {
            spins += 1;
            if spins > SPINS_BEFORE_YIELDING {
                spin_loop();
                std::thread::yield_now();
            }
        }
    }

    fn copy(&self, sender: usize, offset: usize, length: usize) -> Result<()> {
        let from = self.buffers[sender].wrapping_add(offset);
        let to = self.inbox(1 - sender).wrapping_add(offset);
        let [source, target] = [from, to].map(|start| libc::iovec {
            iov_base: start.cast(),
            iov_len: length,
        });
        // SAFETY: both ranges are within their buffers, and only this rank writes this part.
        let copied = unsafe {
            match self.method {
                Method::Map => {
                    std::ptr::copy_nonoverlapping(from, to, length);
                    return Ok(());
                }
                Method::Stream => return stream(from, to, length),
                Method::Cma if self.rank == sender => {
                    libc::process_vm_writev(self.partner, &source, 1, &target, 1, 0)
                }
                Method::Cma => libc::process_vm_readv(self.partner, &target, 1, &source, 1, 0),
            }
        };
        if copied != length as isize {
            let error = std::io::Error::last_os_error();
            bail!(Unavailable(format!("process_vm_* fails here: {error}")));
        }
        Ok(())
    }
}

/// Whether this CPU can do [`Method::Stream`].
pub fn can_stream() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// # Safety
/// As for `copy_nonoverlapping`, with `to` aligned to 32 bytes.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
unsafe fn stream(from: *const u8, to: *mut u8, length: usize) -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx")]
    unsafe fn with_avx(from: *const u8, to: *mut u8, length: usize) {
        use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
        let whole = length / 32 * 32;
        // SAFETY: the caller's promise.
        unsafe {
            for at in (0..whole).step_by(32) {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
            _mm_sfence();
            std::ptr::copy_nonoverlapping(from.add(whole), to.add(whole), length - whole);
        }
    }
    anyhow::ensure!(can_stream(), "this CPU has no streaming stores");
    // SAFETY: the caller's promise, and the CPU has AVX.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        with_avx(from, to, length);
    }
    Ok(())
}
