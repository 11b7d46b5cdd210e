//! The start of every arena: who owns it, whether that process lives, and which keys are valid.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::{FromBytes, IntoBytes};

use crate::error::{Error, Result};
use crate::peer::liveness;
use crate::peer::owner::OwnerId;
use crate::peer::wire::VERSION;
use crate::shm::area::CACHE_LINE;
use crate::shm::mapping::Mapping;

/// How many registrations a process can have keys for.
pub const SLOTS: u32 = 1 << 18;
pub const LEN: usize = GENERATIONS + 4 * SLOTS as usize;

const MAGIC: u64 = u64::from_le_bytes(*b"xpshm-p\0") | (VERSION as u64) << 56;
const FACTS: usize = 8;
const FACT_WORDS: usize = size_of::<Facts>() / 8;
const LIFE: usize = FACTS + 8 * FACT_WORDS;
const BELL: usize = LIFE + 4;
const WRITERS: usize = 128;
pub(crate) const WRITER_COUNT: usize = 254;
const GENERATIONS: usize = WRITERS + WRITER_COUNT * CACHE_LINE;

/// What a process tells its peers once.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Facts {
    pub token: u64,
    /// Where its private memory holds its secret: reading that proves a pid to be its own.
    pub secret_address: u64,
    /// See [`proc_view`](crate::os::host::proc_view).
    pub proc_view: u64,
    pub witness_by_pid: u64,
    /// 0 unless its arena is a segment.
    pub witness_by_segment: u64,
    /// See [`ipc_view`](crate::os::host::ipc_view).
    pub ipc_view: u64,
    /// The pipe through which peers in other network namespaces wake it.
    pub relay_fd: u64,
    pub relay_inode: u64,
    /// Where in the arena its [porter](crate::rma::cooperate::PutServer) has its board.
    pub porter_offset: u64,
    /// Not 0 if it may have XPMEM windows.
    pub uses_xpmem: u64,
}

pub struct Header(Mapping);

impl Header {
    pub fn create(mapping: Mapping, facts: Facts) -> Self {
        let words: [u64; FACT_WORDS] = zerocopy::transmute!(facts);
        for (index, word) in words.into_iter().enumerate() {
            mapping.word(FACTS + 8 * index).store(word, Relaxed);
        }
        mapping.word(0).store(MAGIC, Release);
        Self(mapping)
    }

    /// Takes a mapping of [`LEN`] bytes, if it is the header of the process with this token.
    pub fn open(mapping: Mapping, token: u64) -> Result<Self> {
        let header = Self(mapping);
        if header.0.word(0).load(Acquire) != MAGIC || header.facts().token != token {
            return Err(Error::Malformed("shared header"));
        }
        Ok(header)
    }

    pub fn facts(&self) -> Facts {
        let words: [u64; FACT_WORDS] =
            std::array::from_fn(|index| self.0.word(FACTS + 8 * index).load(Relaxed));
        zerocopy::transmute!(words)
    }

    #[inline]
    pub fn life(&self) -> &AtomicU32 {
        self.0.half_word(LIFE)
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        liveness::is_held(self.life())
    }

    /// See [`Doorbell`](crate::peer::wakeup::Doorbell).
    pub fn bell(&self) -> &AtomicU32 {
        self.0.half_word(BELL)
    }

    /// The generation of the registration in a slot below [`SLOTS`]; 0 if there is none.
    #[inline]
    pub fn generation(&self, slot: u32) -> &AtomicU32 {
        self.0.half_word(GENERATIONS + 4 * slot as usize)
    }

    /// Tells the owner that `writer` is about to write to a registration. The caller checks the
    /// generation afterwards, and keeps the notice until it has written.
    pub fn announce_write(&self, slot: u32, writer: OwnerId, own_token: u64) -> Notice<'_> {
        let first = crate::hash::mix(writer.0) as usize % WRITER_COUNT;
        loop {
            let mut places =
                (0..WRITER_COUNT).map(|step| self.notice_words((first + step) % WRITER_COUNT));
            let free =
                places.find(|(who, _)| who.compare_exchange(0, writer.0, Acquire, Relaxed).is_ok());
            if let Some((who, what)) = free {
                what.store(u64::from(slot) + 1, Relaxed);
                // Pairs with the fence in `wait_for_writers`: one of us sees the other's store.
                fence(SeqCst);
                return Notice { who, what };
            }
            for (who, _) in (0..WRITER_COUNT).map(|index| self.notice_words(index)) {
                let holder = who.load(Relaxed);
                if holder != 0 && OwnerId(holder).has_exited(own_token) {
                    let _ = who.compare_exchange(holder, 0, Relaxed, Relaxed);
                }
            }
            std::thread::yield_now();
        }
    }

    /// After a slot's generation was cleared: returns once nobody is writing to its memory.
    pub fn wait_for_writers(&self, slot: u32, own_token: u64) {
        fence(SeqCst);
        for (who, what) in (0..WRITER_COUNT).map(|index| self.notice_words(index)) {
            // Acquire pairs with the release in `Notice::drop`.
            while what.load(Acquire) == u64::from(slot) + 1 {
                let holder = who.load(Acquire);
                if holder == 0 || OwnerId(holder).has_exited(own_token) {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_micros(100));
            }
        }
    }

    fn notice_words(&self, index: usize) -> (&AtomicU64, &AtomicU64) {
        let at = WRITERS + index * CACHE_LINE;
        (self.0.word(at), self.0.word(at + 8))
    }
}

/// A write in progress.
pub struct Notice<'a> {
    who: &'a AtomicU64,
    what: &'a AtomicU64,
}

impl Drop for Notice<'_> {
    fn drop(&mut self) {
        self.what.store(0, Release);
        self.who.store(0, Release);
    }
}
