//! How the owner of a registration learns that nobody writes to it any more.
//!
//! A writer announces itself and then checks the key. The owner ends the key and then looks for
//! announcements. Each has a fence in between, so one of them sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::owner::OwnerId;
use crate::hash::mix;
use crate::shm::layout::layout;
use crate::sync::{Word, fence};

pub const WRITERS: usize = if cfg!(loom) { 2 } else { 256 };

layout! {
    struct Place: 64 bytes {
        /// An [`OwnerId`], or 0.
        writer: Word,
        /// The registration's slot, plus one.
        target: Word,
        _line: [Word; 6],
    }

    pub struct Writers: (64 * WRITERS) bytes {
        places: [Place; WRITERS],
    }
}

/// A write in progress.
pub struct Announcement<'a>(&'a Place);

impl Writers {
    /// The caller checks the key afterwards, and keeps the announcement until it has written.
    pub fn announce(&self, slot: u32, writer: OwnerId, own_token: u64) -> Announcement<'_> {
        let (before, after) = self.places.split_at(mix(writer.0) as usize % WRITERS);
        let take =
            |place: &&Place| (place.writer.compare_exchange(0, writer.0, Acquire, Relaxed)).is_ok();
        loop {
            if let Some(place) = after.iter().chain(before).find(take) {
                place.target.store(u64::from(slot) + 1, Release);
                fence(SeqCst);
                return Announcement(place);
            }
            for place in &self.places {
                let holder = place.writer.load(Relaxed);
                if holder != 0 && OwnerId(holder).has_exited(own_token) {
                    let _ = place.writer.compare_exchange(holder, 0, Relaxed, Relaxed);
                }
            }
            std::thread::yield_now();
        }
    }

    /// After a slot's key was ended: calls `wait` on each writer to it, for as long as that writes and
    /// `wait` returns true.
    pub fn wait_for(&self, slot: u32, wait: impl Fn(OwnerId) -> bool) {
        fence(SeqCst);
        for place in &self.places {
            // Acquire pairs with the releases in `Announcement::drop`.
            while place.target.load(Acquire) == u64::from(slot) + 1 {
                let holder = place.writer.load(Acquire);
                if holder == 0 || !wait(OwnerId(holder)) {
                    break;
                }
            }
        }
    }
}

impl Drop for Announcement<'_> {
    fn drop(&mut self) {
        self.0.target.store(0, Release);
        self.0.writer.store(0, Release);
    }
}

#[cfg(all(test, loom))]
#[allow(unsafe_code)]
mod models {
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;

    use loom::cell::UnsafeCell;

    use super::*;
    use crate::shm::layout::Shared;
    use crate::shm::mapping::Mapping;

    /// loom reports any write that is not ordered before the owner's own use of the memory.
    #[test]
    fn loom_no_write_follows_a_revocation() {
        static SEEN: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
        loom::model(|| {
            let writers = Shared::<Writers>::at(&Mapping::for_model(size_of::<Writers>()), 0);
            let shared = Arc::new((writers.unwrap(), Word::new(1), UnsafeCell::new(0)));
            let theirs = Arc::clone(&shared);
            let writer = loom::thread::spawn(move || {
                let (writers, generation, memory) = &*theirs;
                let _announcement = writers.announce(3, OwnerId(9), 0);
                let is_valid = generation.load(Relaxed) == 1;
                if is_valid {
                    // SAFETY: loom checks the access.
                    memory.with_mut(|value| unsafe { *value += 1 });
                }
                is_valid
            });
            let (writers, generation, memory) = &*shared;
            loom::thread::yield_now();
            generation.store(0, Release);
            writers.wait_for(3, |_| {
                loom::thread::yield_now();
                true
            });
            // SAFETY: loom checks the access.
            let found = memory.with_mut(|value| unsafe { *value });
            assert_eq!(found, usize::from(writer.join().unwrap()));
            SEEN[found].store(true, Relaxed);
        });
        assert!(
            SEEN.iter().all(|seen| seen.load(Relaxed)),
            "both must win at times"
        );
    }
}
