//! Copies, by the routine that suits the CPU and the size.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use super::routines::{CACHE_LINE, CopyRoutine, Routines, VECTOR_MIN, xpshm_copy_short};
use super::{arch, tuning};
use crate::error::{Error, Result};
use crate::span::{Buffer, Span, SpanMut};

struct Engine {
    routines: Routines,
    streaming_min: usize,
}

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    // SAFETY: takes no pointer.
    let cache = unsafe { libc::sysconf(libc::_SC_LEVEL3_CACHE_SIZE) };
    let (least, most) = tuning::NON_TEMPORAL_COPY_BYTES;
    Engine {
        routines: arch::routines()
            .next()
            .expect("the last set runs on every CPU"),
        // Source and target together then overflow the cache. A huge cache is shared by many cores.
        streaming_min: match usize::try_from(cache) {
            Ok(cache @ 1..) => (cache / 2).clamp(least, most),
            _ => most,
        },
    }
});

/// Whether a copy between these addresses is five times slower in the kernel, which uses string instructions.
/// On Zen 3 and Zen 4 it is, if the target lies just after the source within a page, as `malloc` often has it.
#[inline(always)]
pub fn is_slow_for_kernel(target: u64, source: u64) -> bool {
    static IS_ZEN_3_OR_4: LazyLock<bool> = LazyLock::new(|| arch::amd_family() == Some(0x19));
    (1..32).contains(&(target.wrapping_sub(source) % 4096)) && *IS_ZEN_3_OR_4
}

/// Copies `source` to `target`, which has the same length and does not overlap it. A fault is the
/// program's to handle or die of, as in `memcpy`.
#[inline(always)]
pub fn copy(target: SpanMut, source: Span) {
    if copy_part(target, source, source.len(), tuning::STRING_MESSAGE_BYTES).is_err() {
        copy_unguarded(target, source);
    }
}

/// As [`copy`], but with no call for up to 128 bytes, so that the caller need save no registers.
#[inline(always)]
pub fn copy_inline(target: SpanMut, source: Span) {
    #[inline(always)]
    fn both_ends<const N: usize>(target: SpanMut, source: Span) {
        for offset in [0, source.len() - N] {
            let (to, from) = (target.part(offset, N), source.part(offset, N));
            // SAFETY: both are spans of this length.
            unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_ptr(), N) };
        }
    }
    match source.len() {
        8..=16 => both_ends::<8>(target, source),
        len if len > 128 => copy(target, source),
        len if len > 64 => both_ends::<64>(target, source),
        len if len > 32 => both_ends::<32>(target, source),
        len if len > 16 => both_ends::<16>(target, source),
        len if len >= 4 => both_ends::<4>(target, source),
        len if len >= 2 => both_ends::<2>(target, source),
        1 => both_ends::<1>(target, source),
        _ => {}
    }
}

#[cold]
fn copy_unguarded(target: SpanMut, source: Span) {
    // SAFETY: both are spans of this length.
    unsafe { libc::memmove(target.as_ptr().cast(), source.as_ptr().cast(), source.len()) };
}

/// As [`copy`], but under the fault guard a fault is an error.
#[inline(always)]
pub fn try_copy(target: SpanMut, source: Span) -> Result<()> {
    copy_part(target, source, source.len(), tuning::STRING_COPY_BYTES)
}

/// [`try_copy`] to or from `mapped`, for one part of a transfer of `total` bytes.
#[inline(always)]
pub fn try_transfer(local: Buffer, mapped: SpanMut, total: usize) -> Result<()> {
    match local {
        Buffer::Get(target) => copy_part(target, *mapped, total, tuning::STRING_COPY_BYTES),
        Buffer::Put(source) => copy_part(mapped, source, total, tuning::STRING_COPY_BYTES),
    }
}

#[inline(always)]
fn copy_part(target: SpanMut, source: Span, total: usize, string_min: usize) -> Result<()> {
    let routine = if source.len() < VECTOR_MIN {
        xpshm_copy_short
    } else if total >= ENGINE.streaming_min {
        ENGINE.routines.streaming
    } else if source.len() >= string_min {
        ENGINE.routines.long
    } else {
        ENGINE.routines.vector
    };
    run(routine, target, source)
}

/// Joins `parts` with non-temporal stores, from `skew` bytes into the first of `lines`, and returns
/// their length. The rest of the lines that they touch is lost. Faults are as in [`copy`].
///
/// One ordinary store to such a line would wait for the core that last read it. So each line is written
/// whole, and one with the end of a part is put together first.
#[inline(always)]
pub fn join_non_temporal<'a>(
    lines: SpanMut,
    skew: usize,
    parts: impl Iterator<Item = Span<'a>> + Clone,
) -> usize {
    let streamed = stream_by(ENGINE.routines.lines, lines, skew, parts.clone());
    arch::fence_lines();
    streamed.unwrap_or_else(|_| join(lines.part(skew, lines.len() - skew), parts))
}

/// Copies `parts` one after the other, and returns their length.
#[inline(always)]
pub fn join<'a>(target: SpanMut, parts: impl Iterator<Item = Span<'a>>) -> usize {
    parts.fold(0, |at, part| {
        copy(target.part(at, part.len()), part);
        at + part.len()
    })
}

#[inline(always)]
fn stream_by<'a>(
    routine: CopyRoutine,
    lines: SpanMut,
    skew: usize,
    parts: impl Iterator<Item = Span<'a>>,
) -> Result<usize> {
    assert!(lines.address().is_multiple_of(CACHE_LINE as u64) && skew < CACHE_LINE);
    let mut seam = [0; CACHE_LINE];
    let seam = SpanMut::of(&mut seam);
    let write = |start: usize, source: Span| run(routine, lines.part(start, source.len()), source);
    let mut end = skew;
    for part in parts {
        let mut done = 0;
        while done < part.len() {
            let (left, within) = (part.len() - done, end % CACHE_LINE);
            let len = if within == 0 && left >= CACHE_LINE {
                let whole = left - left % CACHE_LINE;
                write(end, part.part(done, whole))?;
                whole
            } else {
                let len = left.min(CACHE_LINE - within);
                run(
                    xpshm_copy_short,
                    seam.part(within, len),
                    part.part(done, len),
                )?;
                if within + len == CACHE_LINE {
                    write(end - within, *seam)?;
                }
                len
            };
            (done, end) = (done + len, end + len);
        }
    }
    if !end.is_multiple_of(CACHE_LINE) {
        write(end - end % CACHE_LINE, *seam)?;
    }
    Ok(end - skew)
}

#[inline(always)]
fn run(routine: CopyRoutine, target: SpanMut, source: Span) -> Result<()> {
    assert!(target.len() == source.len());
    // SAFETY: both are spans of this length, which the routine takes, and the CPU can run it.
    match unsafe { routine(target.as_ptr(), source.as_ptr(), source.len()) } {
        0 => Ok(()),
        _ => Err(Error::Fault),
    }
}

/// Gets sole ownership of a range's cache lines, by writing a zero to each.
///
/// Prefetches are dropped once a few are under way, and on some CPUs do not take a line from those that
/// share it.
#[inline(always)]
#[cfg(not(loom))]
pub fn prewrite_lines(range: SpanMut) {
    // SAFETY: within the span.
    let touch = |offset| unsafe { range.as_ptr().add(offset).write_volatile(0) };
    (0..range.len()).step_by(CACHE_LINE).for_each(touch);
    // A range that starts within a line may end in one more.
    if let Some(last) = range.len().checked_sub(1).filter(|&last| last > 0) {
        touch(last);
    }
}

/// Reads a range from memory into the caches. Four streams at once bring it a quarter sooner than the
/// one of a plain copy.
#[inline(never)]
pub fn pull(range: Span) {
    const STREAMS: usize = 4;
    let each = range.len() / (STREAMS * CACHE_LINE) * CACHE_LINE;
    for offset in (0..each).step_by(CACHE_LINE) {
        for stream in 0..STREAMS {
            // SAFETY: within the span.
            unsafe { range.as_ptr().add(stream * each + offset).read_volatile() };
        }
    }
}

/// Tells valgrind that another process has filled a range, or may.
#[inline]
pub fn note_written_by_peer(range: Span) {
    const MAKE_DEFINED_IF_ADDRESSABLE: usize = 0x4d43_000b;
    let start = range.address() as usize;
    arch::valgrind_request(&[MAKE_DEFINED_IF_ADDRESSABLE, start, range.len(), 0, 0, 0]);
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::os::fd::AsFd;

    use nix::sys::memfd::{MFdFlags, memfd_create};
    use nix::unistd::ftruncate;

    use super::*;
    use crate::os::host::page_size;
    use crate::shm::mapping::Mapping;

    /// Each routine, with the shortest length that it takes.
    fn every_routine() -> impl Iterator<Item = (CopyRoutine, usize)> {
        arch::routines()
            .flat_map(|set| [set.vector, set.long, set.streaming])
            .map(|routine| (routine, VECTOR_MIN))
            .chain([(xpshm_copy_short as CopyRoutine, 0)])
    }

    #[test]
    fn every_routine_copies_its_range_and_no_more() {
        let mut random = fastrand::Rng::with_seed(2);
        let source: Vec<u8> = (0..1200).map(|_| random.u8(1..)).collect();
        for (routine, shortest) in every_routine() {
            for len in shortest..1000 {
                let (from, to) = (random.usize(..128), random.usize(..128));
                let mut target = vec![0; 1200];
                let mut expected = target.clone();
                expected[to..to + len].copy_from_slice(&source[from..from + len]);
                let source = Span::of(&source).part(from, len);
                run(routine, SpanMut::of(&mut target).part(to, len), source).unwrap();
                assert_eq!(target, expected, "{len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn so_does_an_inline_copy() {
        let source = Vec::from_iter(1..=255);
        for len in 0..200 {
            let (mut target, mut expected) = ([0; 210], [0; 210]);
            expected[3..3 + len].copy_from_slice(&source[5..5 + len]);
            let source = Span::of(&source).part(5, len);
            copy_inline(SpanMut::of(&mut target).part(3, len), source);
            assert_eq!(target, expected, "{len} bytes");
        }
    }

    #[test]
    fn streamed_parts_are_joined_within_their_lines() {
        let mut random = fastrand::Rng::with_seed(3);
        let source: Vec<u8> = (0..1200).map(|_| random.u8(1..)).collect();
        for set in arch::routines() {
            for _ in 0..2000 {
                let skew = random.usize(..CACHE_LINE);
                let ranges = Vec::from_iter((0..random.usize(..5)).map(|_| {
                    (
                        random.usize(..800),
                        random.usize(..400) >> random.usize(..6),
                    )
                }));
                let expected = Vec::from_iter(
                    ranges
                        .iter()
                        .flat_map(|&(at, len)| source[at..at + len].to_vec()),
                );
                let mut target = vec![0xee; 2000];
                let start = target.as_ptr().align_offset(CACHE_LINE) + CACHE_LINE;
                let len = (skew + expected.len()).next_multiple_of(CACHE_LINE);
                let (lines, source) =
                    (SpanMut::of(&mut target).part(start, len), Span::of(&source));
                let parts = ranges.iter().map(|&(at, len)| source.part(at, len));
                assert_eq!(stream_by(set.lines, lines, skew, parts), Ok(expected.len()));
                arch::fence_lines();
                assert_eq!(
                    target[start + skew..][..expected.len()],
                    expected,
                    "{skew}, {ranges:?}"
                );
                target.drain(start..start + len);
                assert!(target.iter().all(|&byte| byte == 0xee));
            }
        }
    }

    #[test]
    fn every_routine_survives_sigbus_and_sigsegv() {
        let _cover = crate::os::guard::Cover::enter();
        let len = 2 * page_size();
        let file = memfd_create(c"shrunk", MFdFlags::MFD_CLOEXEC).unwrap();
        ftruncate(&file, len as i64).unwrap();
        let shrunk = Mapping::of_file(file.as_fd(), 0, len).unwrap();
        ftruncate(&file, len as i64 / 2).unwrap();
        // SAFETY: the first pages are never mapped.
        let unmapped = unsafe { SpanMut::new(std::ptr::without_provenance_mut(64), len) };
        let mut good = vec![0; len];
        for (routine, _) in every_routine() {
            for bad in [shrunk.span(), unmapped] {
                assert_eq!(
                    run(routine, SpanMut::of(&mut good), *bad),
                    Err(Error::Fault)
                );
                assert_eq!(run(routine, bad, Span::of(&good)), Err(Error::Fault));
            }
        }
        let lines = shrunk.span().part(0, len / 2);
        for (set, skew) in arch::routines().flat_map(|set| [(set, 0), (set, 8)]) {
            for bad in [
                shrunk.span().part(len / 2 - 100, 1000),
                unmapped.part(0, 1000),
            ] {
                let streamed = stream_by(set.lines, lines, skew, std::iter::once(*bad));
                assert_eq!(streamed, Err(Error::Fault));
            }
        }
    }
}
