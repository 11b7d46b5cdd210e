//! Gathers of short ranges that lie close together, by `process_vm_readv`.
//!
//! The kernel looks up and pins each range by itself, which costs about as much as copying a page.
//! So neighbours are read as one range into a bounce buffer. Sorting gains nothing for sparse
//! ranges, nor for a scatter, which must not write the gaps.

use nix::unistd::Pid;

use super::Direction;
use super::many::Pair;
use crate::cpu;
use crate::cpu::copy;
use crate::error::Result;
use crate::os::cma;
use crate::span::Span;

const FEWEST: usize = 64;
const LONGEST: usize = 2 << 10;
/// Less than a page, so that no page is touched that was not asked for.
const WIDEST_GAP: u64 = 3 << 10;
/// Small enough for the cache and for the heap.
const BOUNCE: usize = 64 << 10;
/// Longer lists are sorted piece by piece, which bounds the memory.
const SORTED_AT_ONCE: usize = 16 << 10;

/// Whether the ranges are many, short, and on average no further apart than the widest gap.
pub fn pays<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> bool {
    let (mut count, mut low, mut high) = (0, u64::MAX, 0);
    for (local, remote) in pairs {
        if local.len() > LONGEST {
            return false;
        }
        (count, low, high) = (count + 1, low.min(remote), high.max(remote));
    }
    count >= FEWEST && (high - low) / count.min(SORTED_AT_ONCE) as u64 <= WIDEST_GAP
}

pub fn gather<'a>(pid: Pid, pairs: impl Iterator<Item = Pair<'a>>) -> Result<()> {
    let mut pairs = pairs.filter(|(local, _)| local.len() > 0).peekable();
    let mut piece = Vec::with_capacity(pairs.size_hint().1.unwrap_or(0).min(SORTED_AT_ONCE));
    let mut bounce = vec![0; BOUNCE];
    while pairs.peek().is_some() {
        piece.clear();
        piece.extend(pairs.by_ref().take(SORTED_AT_ONCE));
        piece.sort_unstable_by_key(|&(_, remote)| remote);
        let mut rest = &piece[..];
        while !rest.is_empty() {
            rest = &rest[gather_first(pid, rest, Span::of_mut(&mut bounce))?..];
        }
    }
    Ok(())
}

/// A range of the peer's memory, and its place in the bounce buffer.
#[derive(Clone, Copy)]
struct Run {
    remote: u64,
    place: usize,
    len: usize,
}

/// Reads as many of the sorted ranges as the bounce buffer holds, and counts them.
fn gather_first(pid: Pid, sorted: &[Pair], bounce: Span) -> Result<usize> {
    let (mut runs, mut places) = (Vec::<Run>::new(), Vec::new());
    for &(local, remote) in sorted {
        let used = runs.last().map_or(0, |run| run.place + run.len);
        if used + WIDEST_GAP as usize + local.len() > bounce.len() {
            break;
        }
        let is_near = |run: &Run| remote - run.remote <= run.len as u64 + WIDEST_GAP;
        if !runs.last().is_some_and(is_near) {
            runs.push(Run {
                remote,
                place: used,
                len: 0,
            });
        }
        let run = runs.last_mut().expect("there is one by now");
        let offset = (remote - run.remote) as usize;
        run.len = run.len.max(offset + local.len());
        places.push(run.place + offset);
        // Sorting has made the caller's side the scattered one.
        cpu::prefetch_to_write(local.as_ptr());
    }
    let runs = (runs.iter()).map(|run| (bounce.part(run.place, run.len), run.remote));
    cma::copy_many(pid, Direction::Get, runs)?;
    for (&(local, _), &place) in sorted.iter().zip(&places) {
        copy::copy(local, bounce.part(place, local.len()))?;
    }
    Ok(places.len())
}
