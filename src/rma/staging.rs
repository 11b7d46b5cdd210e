//! When a sender copies a rendezvous's buffer to its [stage](crate::peer::stage).
//!
//! Two plain copies of a middle size cost less than one `process_vm_readv`, unless the receiver is far
//! and still has the bytes in its cache. An eager message has two copies too. But UCP chooses
//! those by size alone, and a receiver cannot finish one without its sender.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::key::Key;
use crate::cpu::copy::copy;
use crate::cpu::{CACHE_LINE, tuning};
use crate::hash::mix;
use crate::os::cma;
use crate::peer::local::Local;
use crate::peer::stage::{KEPT_BYTES, Stage};
use crate::shm::lull::Lull;
use crate::span::{Span, SpanMut};

#[derive(Default)]
pub struct Stager {
    progress: Mutex<Progress>,
    /// About how many more bytes peers have lately offered us than we have staged.
    credit: AtomicU64,
    /// For about so many more of our offers, traffic is taken to go both ways at once.
    crossings: AtomicU8,
    /// As [`Receiver::is_behind`], at the last offer.
    was_behind: AtomicBool,
    /// For buffers below [`tuning::HUGE_ARRAY_BYTES`], and for the others.
    pinning: [Pinning; 2],
}

/// Whether the kernel finds our buffers quick to pin, as they are on huge pages.
#[derive(Default)]
struct Pinning {
    was_cheap: AtomicBool,
    /// Since the last tick.
    was_timed: AtomicBool,
}

#[derive(Default)]
struct Progress {
    written: u64,
    /// What lies before this is no longer waited for.
    given_up: u64,
    /// The token of the peer that the last copy was for.
    reader: u64,
    lull: Lull,
}

#[derive(Clone, Copy)]
pub struct Receiver {
    pub is_far: bool,
    pub can_map: bool,
    /// An earlier offer is still open, as in a stream.
    pub is_behind: bool,
}

/// How an offered buffer is best fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Staged,
    Plain,
    /// By the kernel, which is quicker than any two copies.
    Unrelayed,
    /// And by the receiver alone: our half would have to cross to its cache.
    Unshared,
}

impl Way {
    /// As flags of a key.
    #[inline(always)]
    pub fn advice(self) -> u32 {
        match self {
            Self::Staged | Self::Plain => 0,
            Self::Unrelayed => Key::UNRELAYED,
            Self::Unshared => Key::UNRELAYED | Key::UNSHARED,
        }
    }
}

/// A copy that a key promises. It is dropped if that key is not sent.
pub struct Staging<'a> {
    progress: MutexGuard<'a, Progress>,
    reader: u64,
    stage: &'a Stage,
    start: u64,
    buffer: Span<'a>,
}

const _: () = assert!(tuning::STAGED_BYTES.1 <= Key::MAX_STAGED);

/// Whether there is a [`Way`] to choose for so many bytes under a key of ours.
#[inline(always)]
pub fn suits(local: &Local, key: &Key, len: usize) -> bool {
    local.settings.stages()
        && len >= tuning::STAGED_BYTES.0
        && match key.is_mappable() {
            true => local.xpmem.is_none(),
            // A key that no path serves is refused, staged or not.
            false => local.settings.cma,
        }
        && !local.is_inherited()
}

impl Stager {
    /// Notes in the key where `buffer` will be, unless the stage is in use.
    pub fn begin<'a>(
        &'a self,
        stage: &'a Stage,
        key: &mut Key,
        buffer: Span<'a>,
        reader: u64,
    ) -> Option<Staging<'a>> {
        let (address, len) = (buffer.address(), buffer.len() as u64);
        let progress = self.progress.try_lock().ok()?;
        let read = stage.read.load(Relaxed).max(progress.given_up);
        let unread = progress.written.saturating_sub(read);
        // Several receivers would copy for themselves at once, where we serve one after the other. That is
        // as quick only if they are busy serving us.
        let credit = self.credit.load(Relaxed);
        if unread + len > KEPT_BYTES || unread > 0 && progress.reader != reader && credit < len {
            return None;
        }
        self.credit.store(credit.saturating_sub(len), Relaxed);
        // Copies are faster between places that are aligned alike.
        let line = CACHE_LINE as u64;
        let start = progress.written.next_multiple_of(line) + address % line;
        key.stage(buffer, start);
        Some(Staging {
            progress,
            reader,
            stage,
            start,
            buffer,
        })
    }

    /// Counts an offer.
    #[inline(always)]
    pub fn choose(&self, buffer: Span, receiver: Receiver, offered: &Offered) -> Way {
        let crossings = self.crossings.load(Relaxed);
        self.crossings.store(crossings.saturating_sub(1), Relaxed);
        let is_one_way = crossings == 0;
        // One shared copy at the start of each window would slow the next dozen.
        let is_stream = self.was_behind.load(Relaxed) || receiver.is_behind;
        self.was_behind.store(receiver.is_behind, Relaxed);
        let is_left_to_kernel = || {
            buffer.len() > tuning::CHEAPLY_PINNED_BYTES[usize::from(!is_one_way)]
                && self.pins_cheaply(buffer)
        };
        // A far receiver copies fastest what it has had before. Two copies beat that only if they are short, and
        // ours is made while it waits. They beat a mapping only if it waits, and the bytes are new.
        let stages = match (receiver.can_map, receiver.is_far) {
            (true, is_far) => is_far && is_one_way && offered.is_new(buffer),
            (false, true) if !offered.is_new(buffer) => {
                let is_unshared = buffer.len() <= tuning::UNSHARED_BYTES[usize::from(is_stream)];
                if is_one_way && is_unshared && self.pins_cheaply(buffer) {
                    return Way::Unshared;
                }
                is_one_way && buffer.len() <= tuning::RESTAGED_BYTES
            }
            (false, _) => !is_left_to_kernel(),
        };
        match buffer.len() <= tuning::STAGED_BYTES.1 {
            true if stages => Way::Staged,
            false if !receiver.can_map && self.pins_cheaply(buffer) => Way::Unrelayed,
            _ => Way::Plain,
        }
    }

    #[inline(always)]
    fn pins_cheaply(&self, buffer: Span) -> bool {
        let pinning = &self.pinning[usize::from(buffer.len() >= tuning::HUGE_ARRAY_BYTES)];
        if !pinning.was_timed.load(Relaxed) {
            pinning.was_timed.store(true, Relaxed);
            let is_cheap =
                cma::pinning_ticks(buffer).is_ok_and(|it| it < tuning::DEAR_PINNING_TICKS);
            pinning.was_cheap.store(is_cheap, Relaxed);
        }
        pinning.was_cheap.load(Relaxed)
    }

    /// A peer has offered us so many bytes, perhaps while an offer of ours was open.
    #[inline(always)]
    pub fn note_fetch(&self, len: usize, has_crossed: bool) {
        if has_crossed {
            self.crossings.store(tuning::CROSSING_OFFERS, Relaxed);
        }
        let credit = self.credit.load(Relaxed).saturating_add(len as u64);
        self.credit.store(credit.min(KEPT_BYTES), Relaxed);
    }

    /// Whether offers have lately gone both ways at once.
    #[inline(always)]
    pub fn is_crossing(&self) -> bool {
        self.crossings.load(Relaxed) != 0
    }

    /// Call it now and then.
    pub fn tick(&self) {
        (self.pinning.iter()).for_each(|it| it.was_timed.store(false, Relaxed));
        // A receiver may be busy, or dead, or have had the bytes sent another way.
        if let Ok(mut progress) = self.progress.try_lock() {
            progress.given_up = progress.written;
        }
    }

    /// On a full node, call it after each tick. It gives back the memory of a stage that is not in use.
    pub fn rest(&self, Local { header, .. }: &Local) {
        if let Ok(mut progress) = self.progress.try_lock() {
            let Progress {
                written,
                given_up,
                lull,
                ..
            } = &mut *progress;
            lull.tick(|| {
                *written = header.stage.discard(*written, header.mapping());
                *given_up = *written;
                true
            });
        }
    }
}

impl Staging<'_> {
    /// Best once the key is on its way, so that the reader's copy overlaps this one.
    pub fn copy(mut self, non_temporal: bool) {
        self.progress.written = self.start + self.buffer.len() as u64;
        self.progress.reader = self.reader;
        self.progress.lull.note_use();
        self.stage.write(self.start, self.buffer, non_temporal);
    }
}

/// The buffers that one peer was last offered, each as a hash of its address and a few of its bytes.
#[derive(Default)]
pub struct Offered(Cell<[u32; tuning::OFFERED_BUFFERS]>);

impl Offered {
    /// Notes a buffer of at least 32 bytes. Returns whether it looks unlike those.
    #[inline(always)]
    pub fn is_new(&self, buffer: Span) -> bool {
        self.is_new_to(0, buffer)
    }

    /// The same, where several peers share the list.
    #[inline(always)]
    pub fn is_new_to(&self, peer: u64, buffer: Span) -> bool {
        let mut sample = [0; 16];
        copy(
            SpanMut::of(&mut sample),
            buffer.part(buffer.len() / 8 * 3, 16),
        );
        let sample = u128::from_ne_bytes(sample);
        let hash = mix(mix(buffer.address() ^ sample as u64) ^ (sample >> 64) as u64 ^ peer) as u32;
        let mut known = self.0.get();
        let is_new = !known.contains(&hash);
        if is_new {
            known.rotate_right(1);
            known[0] = hash;
            self.0.set(known);
        }
        is_new
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::shm::arena::Arena;
    use crate::shm::layout::Shared;

    #[test]
    fn unread_copies_leave_room_for_one_reader_unless_peers_send_too() {
        let block = Arena::new().unwrap().allocate(size_of::<Stage>()).unwrap();
        let stage = Shared::<Stage>::at(block.mapping(), 0).unwrap();
        let (stager, bytes) = (Stager::default(), vec![1; 300 << 10]);
        let stages_for = |reader| {
            let staging = stager.begin(&stage, &mut Key::new_zeroed(), Span::of(&bytes), reader);
            staging.map(|staging| staging.copy(false)).is_some()
        };
        assert_eq!(
            [1, 2, 1, 1, 1].map(stages_for),
            [true, false, true, true, false]
        );
        stager.tick();
        stager.note_fetch(2 * bytes.len(), false);
        assert_eq!([2, 3, 4].map(stages_for), [true, true, false]);
    }

    fn assume_pinning(stager: &Stager, is_cheap: bool) {
        for pinning in &stager.pinning {
            pinning.was_timed.store(true, Relaxed);
            pinning.was_cheap.store(is_cheap, Relaxed);
        }
    }

    fn far(can_map: bool) -> Receiver {
        Receiver {
            is_far: true,
            is_behind: true,
            can_map,
        }
    }

    #[test]
    fn a_long_buffer_that_is_cheap_to_pin_is_left_to_the_kernel() {
        let (stager, offered, bytes) = (Stager::default(), Offered::default(), vec![0; 1 << 19]);
        let near = Receiver {
            is_far: false,
            is_behind: false,
            can_map: false,
        };
        let pays = |kib: usize| {
            stager.choose(Span::of(&bytes[..kib << 10]), near, &offered) == Way::Staged
        };
        assume_pinning(&stager, false);
        assert_eq!([64, 200, 512].map(pays), [true; 3]);
        assume_pinning(&stager, true);
        assert_eq!([64, 200, 512].map(pays), [true, true, false]);
        stager.note_fetch(1, true);
        assert_eq!([64, 200, 512].map(pays), [true, false, false]);
    }

    #[test]
    fn known_bytes_go_afar_only_if_they_are_few_and_go_one_way() {
        let (stager, offered, bytes) = (Stager::default(), Offered::default(), vec![0; 1 << 18]);
        assume_pinning(&stager, false);
        let pays =
            |len| stager.choose(Span::of(&bytes[..len]), far(false), &offered) == Way::Staged;
        assert_eq!([1 << 18, 1 << 18, 1 << 16].map(pays), [true, false, true]);
        stager.note_fetch(1, true);
        assert!(!(0..tuning::CROSSING_OFFERS).any(|_| pays(1 << 16)) && pays(1 << 16));
    }

    #[test]
    fn known_bytes_that_are_cheap_to_pin_are_left_to_a_far_receiver_alone() {
        let bytes = vec![0; 2 << 20];
        let second_way = |is_behind, kib: usize| {
            let (stager, offered) = (Stager::default(), Offered::default());
            let receiver = Receiver {
                is_behind,
                ..far(false)
            };
            assume_pinning(&stager, true);
            [(); 2].map(|()| stager.choose(Span::of(&bytes[..kib << 10]), receiver, &offered))[1]
        };
        use Way::{Plain, Unrelayed, Unshared};
        let sizes = [24, 128, 512, 1024, 2048];
        assert_eq!(
            sizes.map(|kib| second_way(false, kib)),
            [Unshared, Unshared, Plain, Unrelayed, Unrelayed]
        );
        assert_eq!(
            sizes.map(|kib| second_way(true, kib)),
            [Unshared, Unshared, Unshared, Unshared, Unrelayed]
        );
    }

    #[test]
    fn a_buffer_that_outgrows_the_stage_and_is_dear_to_pin_gets_no_advice() {
        let (stager, offered, bytes) = (Stager::default(), Offered::default(), vec![0; 1 << 20]);
        assume_pinning(&stager, false);
        let ways = [(); 2].map(|()| stager.choose(Span::of(&bytes), far(false), &offered));
        assert_eq!(ways, [Way::Plain; 2]);
    }

    #[test]
    fn mappable_bytes_go_afar_only_if_they_are_new_and_go_one_way() {
        let (stager, offered) = (Stager::default(), Offered::default());
        let mut bytes = vec![0; 1 << 16];
        let mut pays = |byte| {
            bytes.fill(byte);
            stager.choose(Span::of(&bytes), far(true), &offered) == Way::Staged
        };
        assert_eq!([1, 1, 2].map(&mut pays), [true, false, true]);
        stager.note_fetch(1, true);
        assert!(!pays(3));
    }

    #[test]
    fn a_buffer_is_new_once_for_each_of_its_contents() {
        let (offered, mut buffers) = (Offered::default(), [[0; 4096]; 2]);
        let mut are_new = |byte| {
            buffers[0].fill(byte);
            (buffers.each_ref()).map(|buffer| offered.is_new(Span::of(buffer)))
        };
        assert_eq!(
            [0, 0, 1].map(&mut are_new),
            [[true; 2], [false; 2], [true, false]]
        );
    }
}
