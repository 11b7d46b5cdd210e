//! A ring of copies of the buffers that a process has lately offered for a rendezvous.
//!
//! It is only a cache: the buffer itself stays lent until its receiver is done. So the owner waits for
//! nobody, and writes over the oldest bytes. A reader checks afterwards that this has not happened to its
//! own, and otherwise goes to the buffer. Positions count bytes, and never wrap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::cpu::CACHE_LINE;
use crate::cpu::copy::{copy, join_non_temporal};
use crate::shm::layout::{Bytes, layout};
use crate::shm::mapping::Mapping;
use crate::span::{Span, SpanMut};
use crate::sync::{Word, fence};

const RING_BYTES: usize = 1 << 20;
/// The owner publishes so much at a time.
const PIECE_BYTES: usize = 16 << 10;
/// So many of the last bytes are whole. The owner may be two pieces ahead of what a reader sees: a piece's
/// non-temporal stores can overtake the last count, though not the one before, which a fence has followed.
pub const KEPT_BYTES: u64 = (RING_BYTES - 2 * PIECE_BYTES) as u64;

layout! {
    pub struct Stage: (256 + RING_BYTES) bytes {
        written: Word,
        _by_owner: [Word; 15],
        /// Where the furthest read ended. Only speed depends on it.
        pub read: Word,
        _by_readers: [Word; 15],
        ring: Bytes<RING_BYTES>,
    }
}

impl Stage {
    /// For one thread of the owner at a time, and from no earlier than its last write ended.
    pub fn write(&self, start: u64, source: Span, non_temporal: bool) {
        let mut done = 0;
        self.written.store(start, Release);
        while done < source.len() {
            let position = start + done as u64;
            let skew = position as usize % CACHE_LINE;
            let len = (PIECE_BYTES - skew).min(source.len() - done);
            let lines = self.at(
                position - skew as u64,
                (skew + len).next_multiple_of(CACHE_LINE),
            );
            let piece = source.part(done, len.min(lines.len() - skew));
            // Pairs with the fence in `read`: whoever sees any of the piece also sees the last store.
            fence(Release);
            if non_temporal {
                join_non_temporal(lines, skew, std::iter::once(piece));
            } else {
                copy(lines.part(skew, piece.len()), piece);
            }
            done += piece.len();
            self.written.store(start + done as u64, Release);
        }
    }

    /// As a write from `start` that goes over every copy, and gives the ring's memory back. Returns where
    /// that ends. The stage lies in `mapping`.
    pub fn discard(&self, start: u64, mapping: &Mapping) -> u64 {
        let end = start + RING_BYTES as u64;
        self.written.store(end, Release);
        // Pairs with the fence in `read`: whoever finds zeros also sees that store.
        fence(SeqCst);
        let offset = (self.ring.span().address() - mapping.span().address()) as usize;
        mapping.discard_range(offset..offset + RING_BYTES);
        end
    }

    /// Follows the owner's writing, and gives up after so many `looks` in a row that find no more. Returns
    /// whether `target` has the bytes from `start`.
    pub fn read(&self, start: u64, target: SpanMut, looks: usize) -> bool {
        let ready_from = |position: u64| {
            let ready = self.written.load(Acquire).saturating_sub(position);
            (ready == 0).then(std::hint::spin_loop);
            (ready > 0).then_some(ready)
        };
        let is_kept = || self.written.load(Relaxed).wrapping_sub(start) <= KEPT_BYTES;
        let mut done = 0;
        while done < target.len() {
            let position = start.wrapping_add(done as u64);
            let ready = (0..looks).find_map(|_| ready_from(position));
            let Some(ready) = ready.filter(|_| is_kept()) else {
                break;
            };
            let piece = self.at(position, (target.len() - done).min(ready as usize));
            copy(target.part(done, piece.len()), *piece);
            done += piece.len();
        }
        fence(Acquire);
        let is_whole = done == target.len() && is_kept();
        (self.read).fetch_max(start.wrapping_add(target.len() as u64), Relaxed);
        is_whole
    }

    /// As many of `len` bytes as lie before the ring's end.
    fn at(&self, position: u64, len: usize) -> SpanMut<'_> {
        let offset = position as usize % RING_BYTES;
        self.ring.span().part(offset, len.min(RING_BYTES - offset))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU64};

    use super::*;
    use crate::shm::arena::Arena;
    use crate::shm::layout::Shared;

    fn with_stage(work: impl FnOnce(&Shared<Stage>)) {
        let block = Arena::new().unwrap().allocate(size_of::<Stage>()).unwrap();
        work(&Shared::<Stage>::at(block.mapping(), 0).unwrap());
    }

    #[test]
    fn a_copy_is_read_until_the_ring_comes_round() {
        let mut random = fastrand::Rng::with_seed(1);
        let source = Vec::from_iter((0..400 << 10).map(|_| random.u8(..)));
        with_stage(|stage| {
            let (mut copies, mut end) = (Vec::new(), 0u64);
            for _ in 0..200 {
                let from = random.usize(..1000);
                let bytes = &source[from..random.usize(from + 1..source.len())];
                let start = end.next_multiple_of(CACHE_LINE as u64) + random.u64(..64);
                let mut target = vec![0; bytes.len()];
                assert!(!stage.read(start, SpanMut::of(&mut target), 3));
                stage.write(start, Span::of(bytes), random.bool());
                copies.push((start, bytes));
                end = start + bytes.len() as u64;
                for &(start, bytes) in copies.iter().rev().take(8) {
                    let mut target = vec![0; bytes.len()];
                    let is_whole = stage.read(start, SpanMut::of(&mut target), 1);
                    assert_eq!(is_whole, end - start <= KEPT_BYTES);
                    assert!(!is_whole || target == bytes);
                }
            }
        });
    }

    #[test]
    fn no_copy_is_read_from_a_ring_whose_memory_has_gone_back() {
        let (source, mut target) = (vec![7; 50_000], vec![0; 50_000]);
        with_stage(|stage| {
            let mut reads = |start| stage.read(start, SpanMut::of(&mut target), 1);
            stage.write(8192, Span::of(&source), false);
            assert!(reads(8192));
            let end = stage.discard(58_192, stage.mapping());
            assert!(!reads(8192));
            let mut left = [1; 100];
            copy(SpanMut::of(&mut left), *stage.at(8192, 100));
            assert_eq!(left, [0; 100]);
            stage.write(end, Span::of(&source), false);
            assert!(reads(end) && target == source);
        });
    }

    #[test]
    fn a_reader_that_is_overtaken_never_takes_another_copys_bytes() {
        const LEN: usize = 100 << 10;
        let (latest, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
        with_stage(|stage| {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let sources = Vec::from_iter((0..7).map(|byte| vec![byte; LEN]));
                    for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
                        latest.store(number, Relaxed);
                        let source = Span::of(&sources[number as usize % 7]);
                        stage.write(number * LEN as u64, source, number % 3 == 0);
                    }
                });
                let (mut target, mut outcomes, mut wrong) = (vec![0; LEN], [0; 2], 0);
                for age in (0..12).cycle() {
                    let number = latest.load(Relaxed).saturating_sub(age);
                    let is_whole = stage.read(number * LEN as u64, SpanMut::of(&mut target), 100);
                    let is_right = || target.iter().all(|&byte| u64::from(byte) == number % 7);
                    wrong += usize::from(is_whole && !is_right());
                    outcomes[usize::from(is_whole)] += 1;
                    if outcomes.iter().all(|&count| count > 1000) {
                        break;
                    }
                }
                is_over.store(true, Relaxed);
                assert_eq!(wrong, 0);
            });
        });
    }
}
