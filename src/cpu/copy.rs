//! Guarded copies, by the routine that suits the CPU and the size.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use crate::cpu::{self, CopyRoutine, Routines, VECTOR_MIN};
use crate::error::{Error, Result};
use crate::span::Span;

pub const CACHE_LINE: usize = 64;
/// From here on, writing whole cache lines without fetching them first is worth a slower start.
const LONG_MIN: usize = 1024;

struct Engine {
    routines: Routines,
    streaming_min: usize,
    has_distant_caches: bool,
}

static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    // SAFETY: takes no pointer.
    let reported = unsafe { libc::sysconf(libc::_SC_LEVEL3_CACHE_SIZE) };
    let cache = usize::try_from(reported)
        .ok()
        .filter(|&size| size > 0)
        .unwrap_or(32 << 20);
    Engine {
        routines: cpu::routines()
            .next()
            .expect("the last set runs on every CPU"),
        // Source and target together then overflow the cache. A huge cache is shared by many cores.
        streaming_min: (cache / 2).clamp(4 << 20, 16 << 20),
        has_distant_caches: cpu::has_distant_caches(),
    }
});

/// Copies `source` to `target`, which has the same length and does not overlap it.
#[inline(always)]
pub fn copy(target: Span, source: Span) -> Result<()> {
    copy_part(target, source, source.len())
}

/// Whether [`stream`] can be the sooner way to another core on this processor.
#[inline]
pub fn has_distant_caches() -> bool {
    ENGINE.has_distant_caches
}

/// Joins `parts` in memory, past the caches, from `skew` bytes into the first of `lines`. Returns their
/// length. The rest of the lines that they touch is lost.
///
/// One ordinary store to such a line would wait for the core that last read it. So each line is written
/// whole, and one with the end of a part is put together first.
#[inline(always)]
pub fn stream<'a>(
    lines: Span,
    skew: usize,
    parts: impl Iterator<Item = Span<'a>>,
) -> Result<usize> {
    let streamed = stream_by(ENGINE.routines.lines, lines, skew, parts);
    cpu::fence_lines();
    streamed
}

#[inline(always)]
fn stream_by<'a>(
    routine: CopyRoutine,
    lines: Span,
    skew: usize,
    parts: impl Iterator<Item = Span<'a>>,
) -> Result<usize> {
    assert!(lines.address().is_multiple_of(CACHE_LINE as u64) && skew < CACHE_LINE);
    let mut seam = [0; CACHE_LINE];
    let seam = Span::of_mut(&mut seam);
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
                    cpu::xpshm_copy_short,
                    seam.part(within, len),
                    part.part(done, len),
                )?;
                if within + len == CACHE_LINE {
                    write(end - within, seam)?;
                }
                len
            };
            (done, end) = (done + len, end + len);
        }
    }
    if !end.is_multiple_of(CACHE_LINE) {
        write(end - end % CACHE_LINE, seam)?;
    }
    Ok(end - skew)
}

/// Copies one part of a transfer of `total` bytes.
#[inline(always)]
pub fn copy_part(target: Span, source: Span, total: usize) -> Result<()> {
    let routine = if source.len() < VECTOR_MIN {
        cpu::xpshm_copy_short
    } else if total >= ENGINE.streaming_min {
        ENGINE.routines.streaming
    } else if source.len() >= LONG_MIN {
        ENGINE.routines.long
    } else {
        ENGINE.routines.vector
    };
    run(routine, target, source)
}

#[inline(always)]
fn run(routine: CopyRoutine, target: Span, source: Span) -> Result<()> {
    assert!(target.len() == source.len());
    // SAFETY: both are spans of this length, which the routine takes, and the CPU can run it.
    match unsafe { routine(target.as_ptr(), source.as_ptr(), source.len()) } {
        0 => Ok(()),
        _ => Err(Error::Fault),
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    use nix::unistd::ftruncate;

    use super::*;
    use crate::os::host::page_size;
    use crate::shm::mapping::Mapping;

    /// Each routine, with the shortest length that it takes.
    fn every_routine() -> impl Iterator<Item = (CopyRoutine, usize)> {
        cpu::routines()
            .flat_map(|set| [set.vector, set.long, set.streaming])
            .map(|routine| (routine, VECTOR_MIN))
            .chain([(cpu::xpshm_copy_short as CopyRoutine, 0)])
    }

    #[test]
    fn every_routine_copies_its_range_and_no_more() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut source: Vec<u8> = (0..1200).map(|_| random.u8(1..)).collect();
        for (routine, shortest) in every_routine() {
            for len in shortest..1000 {
                let (from, to) = (random.usize(..128), random.usize(..128));
                let mut target = vec![0; 1200];
                let mut expected = target.clone();
                expected[to..to + len].copy_from_slice(&source[from..from + len]);
                let source = Span::of_mut(&mut source).part(from, len);
                run(routine, Span::of_mut(&mut target).part(to, len), source).unwrap();
                assert_eq!(target, expected, "{len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn streamed_parts_are_joined_within_their_lines() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut source: Vec<u8> = (0..1200).map(|_| random.u8(1..)).collect();
        for set in cpu::routines() {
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
                let (lines, source) = (
                    Span::of_mut(&mut target).part(start, len),
                    Span::of_mut(&mut source),
                );
                let parts = ranges.iter().map(|&(at, len)| source.part(at, len));
                assert_eq!(stream_by(set.lines, lines, skew, parts), Ok(expected.len()));
                cpu::fence_lines();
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
        crate::os::guard::install();
        let len = 2 * page_size();
        let file = memfd_create(c"shrunk", MFdFlags::MFD_CLOEXEC).unwrap();
        ftruncate(&file, len as i64).unwrap();
        let shrunk = Mapping::new(&file, 0, len).unwrap();
        ftruncate(&file, len as i64 / 2).unwrap();
        // SAFETY: the first pages are never mapped.
        let unmapped = unsafe { Span::new(std::ptr::without_provenance(64), len) };
        let mut good = vec![0; len];
        for (routine, _) in every_routine() {
            for bad in [shrunk.span(), unmapped] {
                assert_eq!(
                    run(routine, Span::of_mut(&mut good), bad),
                    Err(Error::Fault)
                );
                assert_eq!(
                    run(routine, bad, Span::of_mut(&mut good)),
                    Err(Error::Fault)
                );
            }
        }
        let lines = shrunk.span().part(0, len / 2);
        for (set, skew) in cpu::routines().flat_map(|set| [(set, 0), (set, 8)]) {
            for bad in [
                shrunk.span().part(len / 2 - 100, 1000),
                unmapped.part(0, 1000),
            ] {
                let streamed = stream_by(set.lines, lines, skew, std::iter::once(bad));
                assert_eq!(streamed, Err(Error::Fault));
            }
        }
    }
}
