//! Gathers of short ranges that lie close together, by `process_vm_readv`.
//!
//! The kernel looks up and pins each range by itself, which costs about as much as copying a page.
//! So neighbours are read as one range into a bounce buffer. Sorting gains nothing for sparse
//! ranges, nor for a scatter, which must not write the gaps.

use crate::cpu::copy::try_transfer;
use crate::cpu::{self, tuning};
use crate::error::Result;
use crate::os::cma::{AddressSpace, MAX_RANGES};
use crate::os::guard::Cover;
use crate::span::{Buffer, Direction, SpanMut, Transfer};

/// Less than a page, so that no page is touched that was not asked for.
const WIDEST_GAP: u64 = 3 << 10;
/// Longer lists are sorted piece by piece, which bounds the memory.
const SORTED_AT_ONCE: usize = 16 << 10;

/// Whether these are gets that are many, short, and on average no further apart than the widest gap.
pub fn pays<'a>(transfers: impl Iterator<Item = Transfer<'a>>) -> bool {
    let (mut count, mut low, mut high) = (0, u64::MAX, 0);
    for transfer in transfers {
        if transfer.len() > tuning::DENSE_RANGE_BYTES || transfer.direction() == Direction::Put {
            return false;
        }
        (count, low, high) = (
            count + 1,
            low.min(transfer.remote),
            high.max(transfer.remote),
        );
    }
    count >= tuning::DENSE_RANGES && (high - low) / count.min(SORTED_AT_ONCE) as u64 <= WIDEST_GAP
}

pub fn gather<'a>(space: AddressSpace, gets: impl Iterator<Item = Transfer<'a>>) -> Result<()> {
    let mut gets = gets.filter(|get| get.len() > 0).peekable();
    let mut piece = Vec::with_capacity(gets.size_hint().1.unwrap_or(0).min(SORTED_AT_ONCE));
    let (mut bounce, _cover) = (vec![0; tuning::DENSE_BOUNCE_BYTES], Cover::enter());
    while gets.peek().is_some() {
        piece.clear();
        piece.extend(gets.by_ref().take(SORTED_AT_ONCE));
        piece.sort_unstable_by_key(|get| get.remote);
        let mut rest = &piece[..];
        while !rest.is_empty() {
            rest = &rest[gather_first(space, rest, SpanMut::of(&mut bounce))?..];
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
fn gather_first(space: AddressSpace, sorted: &[Transfer], bounce: SpanMut) -> Result<usize> {
    let (mut runs, mut places) = (Vec::<Run>::new(), Vec::new());
    for &Transfer { local, remote } in sorted {
        let used = runs.last().map_or(0, |run| run.place + run.len);
        if used + WIDEST_GAP as usize + local.len() > bounce.len() || runs.len() == MAX_RANGES {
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
        cpu::prefetch_to_write(local.span().as_ptr());
    }
    space.copy_many(&Vec::from_iter(runs.iter().map(|run| Transfer {
        local: Buffer::Get(bounce.part(run.place, run.len)),
        remote: run.remote,
    })))?;
    for (get, &place) in sorted.iter().zip(&places) {
        try_transfer(get.local, bounce.part(place, get.len()), get.len())?;
    }
    Ok(places.len())
}
