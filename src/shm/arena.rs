//! One anonymous, sparse object that holds all of a process's shared memory.
//!
//! It cannot shrink, so no mapping of it can fault. A freed range is used again only when no other
//! process maps it, so a stale mapping never shows anything but a hole.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::ftruncate;

use super::free_list::FreeList;
use super::mapping::{Mapping, alignment_for};
use super::segment::{SEGMENT_BYTES, Segment};
use super::store::Store;
use crate::error::{During, Error, Result};
use crate::os::descriptor::Descriptor;
use crate::os::fork::Birth;
use crate::os::host::page_size;
use crate::os::limits;
use crate::sync::lock;

/// An arena has its whole length from the start.
pub const FILE_BYTES: u64 = 1 << 46;
/// Where nothing tells when peers have let go, so many freed blocks wait before they are cleared.
const UNTRACKED_WAITING: usize = 16;
/// A range is cleared through mappings of at most this length.
const CLEARED_AT_ONCE: usize = 64 << 20;

pub struct Arena {
    store: Store,
    space: Mutex<Space>,
    birth: Birth,
    /// Keeps a segment in being.
    _first_page: Option<Mapping>,
}

struct Space {
    free: FreeList,
    /// Freed blocks that a peer may still map, and so fill with pages again.
    waiting: VecDeque<Freed>,
}

struct Freed {
    range: Range<u64>,
    /// A forked child's copy of our own mapping holds no lock.
    child_may_map: bool,
}

impl Arena {
    /// In a sealed memfd.
    pub fn new() -> Result<Arc<Self>> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file =
            memfd_create(c"xpshm", flags).during("creating shared memory (see ulimit -n)")?;
        // Passing the limit would raise SIGXFSZ.
        let len = FILE_BYTES.min(limits::limit(Resource::RLIMIT_FSIZE));
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL;
        fchmod(&file, Mode::S_IRUSR | Mode::S_IWUSR)
            .and_then(|()| ftruncate(&file, len as i64))
            .and_then(|()| fcntl(&file, FcntlArg::F_ADD_SEALS(seals)))
            .during("setting up shared memory")?;
        Ok(Self::of(Store::File(Descriptor::new(file)?), len, None))
    }

    pub fn in_segment() -> Result<Arc<Self>> {
        let (segment, first_page) = Segment::create(SEGMENT_BYTES)?;
        Ok(Self::of(
            Store::Segment(segment),
            SEGMENT_BYTES,
            Some(first_page),
        ))
    }

    fn of(store: Store, len: u64, first_page: Option<Mapping>) -> Arc<Self> {
        Arc::new(Self {
            store,
            space: Mutex::new(Space {
                free: FreeList::new(len),
                waiting: VecDeque::new(),
            }),
            birth: Birth::now(),
            _first_page: first_page,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// False once the program has closed or replaced its descriptor.
    pub fn can_allocate(&self) -> bool {
        self.store.file().is_none_or(|file| file.get().is_ok())
    }

    /// At least `len` zeroed bytes.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Block> {
        if self.birth.is_inherited() {
            return Err(Error::INHERITED);
        }
        let refused = Error::System("allocating shared memory", Errno::ENOMEM);
        let len = len.max(1).checked_next_multiple_of(page_size());
        let len = len
            .filter(|&len| limits::could_malloc(len))
            .ok_or(refused)?;
        self.reclaim();
        let birth = Birth::now();
        let range = (lock(&self.space)
            .free
            .take(len as u64, alignment_for(len) as u64))
        .ok_or(Error::System(
            "taking shared memory (see ulimit -f)",
            Errno::EFBIG,
        ))?;
        let mapping = (self.store.map(range.start, len))
            .inspect_err(|_| lock(&self.space).free.give(range.clone()))?;
        let block = Block {
            arena: Arc::clone(self),
            offset: range.start,
            mapping,
            kept: 0,
            is_lasting: false,
            birth,
        };
        // There, a page that is refused at its first touch would be a SIGBUS.
        if let Some(file) = self.store.file().filter(|_| limits::overcommit_is_strict()) {
            let how = FallocateFlags::FALLOC_FL_KEEP_SIZE;
            fallocate(file.get()?, how, range.start as i64, len as i64).map_err(|_| refused)?;
        }
        Ok(block)
    }

    /// Takes back the freed blocks that peers have since let go of.
    pub fn reclaim(&self) {
        let waiting = std::mem::take(&mut lock(&self.space).waiting);
        let untracked = waiting.len().saturating_sub(UNTRACKED_WAITING);
        for (age, freed) in waiting.into_iter().enumerate() {
            match self.store.is_held(freed.range.clone()) {
                Some(false) if self.clear(&freed.range) => self.reuse(freed),
                None if age < untracked => _ = self.clear(&freed.range),
                _ => lock(&self.space).waiting.push_back(freed),
            }
        }
    }

    /// By mapping, as a call on the descriptor could reach a file that has taken its place.
    fn clear(&self, range: &Range<u64>) -> bool {
        range.clone().step_by(CLEARED_AT_ONCE).all(|offset| {
            let len = CLEARED_AT_ONCE.min((range.end - offset) as usize);
            (self.store.map(offset, len)).is_ok_and(|part| {
                part.discard_pages(0);
                true
            })
        })
    }

    fn reuse(&self, freed: Freed) {
        if !freed.child_may_map {
            lock(&self.space).free.give(freed.range);
        }
    }
}

/// A range of the arena, which is freed when this is dropped.
pub struct Block {
    arena: Arc<Arena>,
    offset: u64,
    mapping: Mapping,
    kept: usize,
    is_lasting: bool,
    birth: Birth,
}

impl Block {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Once it is freed, the first `len` bytes stay as they are for the peers that still map them.
    pub fn keep_for_peers(&mut self, len: usize) {
        self.kept = len;
    }

    /// It stays mapped, with its bytes, for as long as the process lives.
    pub fn keep_for_good(&mut self) {
        std::mem::forget(self.mapping.clone());
        self.is_lasting = true;
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let arena = &self.arena;
        if arena.birth.is_inherited() || self.is_lasting {
            return;
        }
        let freed = Freed {
            range: self.offset..self.offset + self.mapping.len() as u64,
            child_may_map: self.birth.has_seen_a_fork(),
        };
        arena.reclaim();
        if arena.store.is_held(freed.range.clone()) == Some(false) {
            self.mapping.discard_pages(0);
            return arena.reuse(freed);
        }
        if !limits::overcommit_is_strict() {
            self.mapping.discard_pages(self.kept);
        }
        lock(&arena.space).waiting.push_back(freed);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::shm::layout::Shared;
    use crate::sync::Word;

    fn word(mapping: &Mapping) -> Shared<Word> {
        Shared::at(mapping, 0).unwrap()
    }

    #[test]
    fn freeing_clears_one_block_and_no_other() {
        for arena in [Arena::new(), Arena::in_segment()].map(Result::unwrap) {
            let [first, second, third] = [(); 3].map(|()| arena.allocate(1).unwrap());
            let words = [&first, &second, &third].map(|block| word(block.mapping()));
            words.iter().for_each(|word| word.store(7, Relaxed));
            drop(second);
            assert_eq!(words.map(|word| word.load(Relaxed)), [7, 0, 7]);
        }
    }

    #[test]
    fn a_range_is_used_again_only_when_no_peer_maps_it() {
        let arena = Arena::new().unwrap();
        let block = arena.allocate(1).unwrap();
        let stale = arena
            .store()
            .reopened()
            .unwrap()
            .map_and_hold(0, 8)
            .unwrap();
        drop(block);
        let other = arena.allocate(1).unwrap();
        word(&stale).store(7, Relaxed);
        assert_eq!(word(other.mapping()).load(Relaxed), 0);
        drop(stale);
        let again = arena.allocate(1).unwrap();
        assert_eq!(
            (again.offset(), word(again.mapping()).load(Relaxed)),
            (0, 0)
        );
    }

    #[test]
    fn a_hold_through_the_owners_own_description_is_seen_too() {
        let arena = Arena::new().unwrap();
        let block = arena.allocate(1).unwrap();
        let _stale = arena.store().map_and_hold(0, 8).unwrap();
        drop(block);
        assert_ne!(arena.allocate(1).unwrap().offset(), 0);
    }

    #[test]
    fn what_malloc_would_refuse_is_refused() {
        let arena = Arena::new().unwrap();
        for len in [1 << 30, 16 << 40, usize::MAX] {
            let by_malloc = Vec::<u8>::new().try_reserve_exact(len).is_ok();
            assert_eq!(arena.allocate(len).is_ok(), by_malloc, "{len}");
        }
    }
}
