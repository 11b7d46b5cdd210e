//! Copies of many ranges in one call.

use super::access::{Access, note_refusal};
use super::dense;
use super::path::{Path, Shape};
use super::remote_key::{RemoteKey, UNMAPPABLE};
use super::xpmem::pieces;
use crate::cpu::copy::try_transfer;
use crate::cpu::{self, CACHE_LINE, tuning};
use crate::error::{Error, Result};
use crate::os::cma::MAX_RANGES;
use crate::os::guard::Cover;
use crate::span::{Direction, Transfer};

/// Makes transfers of one direction, in order. Nothing is copied unless the key covers them all.
pub fn copy<'a>(
    access: &Access,
    key: &RemoteKey,
    transfers: impl Iterator<Item = Transfer<'a>> + Clone,
) -> Result<()> {
    let (mut count, mut total) = (0, 0usize);
    for transfer in transfers.clone() {
        key.covers(
            transfer.remote,
            transfer.len(),
            transfer.direction().right(),
        )?;
        (count, total) = (count + 1, total.wrapping_add(transfer.len()));
    }
    let path = access.choose(key, Shape::Ranges(count));
    let locals = transfers.clone().map(|transfer| transfer.local);
    // Starting again from the first range leaves the same bytes.
    access.attempt(key, path, key.wire.start, locals, |path| {
        let _cover = (path != Path::Cma).then(Cover::enter);
        let transfers = transfers.clone();
        match path {
            Path::Arena => in_arena(key, transfers)?,
            Path::Xpmem => return in_batches(key, transfers, |batch| by_xpmem(access, key, batch)),
            Path::Cma => by_cma(key, transfers).map_err(|error| note_refusal(key, error))?,
        }
        access.count(path, total);
        Ok(())
    })
}

/// Checks the key before each batch, so that a long list stops soon after its owner has gone.
fn in_batches<'a>(
    key: &RemoteKey,
    transfers: impl Iterator<Item = Transfer<'a>>,
    copy: impl Fn(&[Transfer]) -> Result<()>,
) -> Result<()> {
    let mut transfers = transfers.filter(|transfer| transfer.len() > 0).peekable();
    let mut batch = Vec::with_capacity(transfers.size_hint().1.unwrap_or(0).min(MAX_RANGES));
    while transfers.peek().is_some() {
        batch.clear();
        batch.extend(transfers.by_ref().take(MAX_RANGES));
        // A revocation waits for a put that it has overtaken.
        key.peer.is_alive().then_some(()).ok_or(Error::PeerGone)?;
        copy(&batch)?;
    }
    Ok(())
}

fn by_cma<'a>(
    key: &RemoteKey,
    transfers: impl Iterator<Item = Transfer<'a>> + Clone,
) -> Result<()> {
    let space = key.cma()?;
    if dense::pays(transfers.clone()) {
        dense::gather(space, transfers)
    } else {
        in_batches(key, transfers, |batch| space.copy_many(batch))
    }
}

/// The owner is asked about a whole batch at once, and about each range only if they differ.
fn by_xpmem(access: &Access, key: &RemoteKey, batch: &[Transfer]) -> Result<()> {
    let (mapper, writes) = (&access.mapper, batch[0].direction() == Direction::Put);
    let ranges = batch
        .iter()
        .map(|transfer| (transfer.remote, transfer.len()));
    let (start, end) = ranges
        .clone()
        .fold((u64::MAX, 0), |(start, end), (address, len)| {
            (start.min(address), end.max(address + len as u64))
        });
    let is_uniform = || {
        mapper.touch(key, &(start..end), ranges.clone())?;
        let pages = mapper.pages(key, &(start..end), writes);
        Ok(pages.is_ok_and(|pages| pages.private && (pages.writable || !writes)))
    };
    if !(mapper.has_room_for(ranges.clone().map(|(_, len)| len).sum()) && is_uniform()?) {
        return (batch.iter())
            .try_for_each(|&it| access.copy_along(key, Path::Xpmem, it, it.len()));
    }
    batch.iter().try_for_each(|transfer| {
        pieces(key, transfer.remote, transfer.len()).try_for_each(|(offset, len)| {
            let Transfer { local, remote } = transfer.part(offset, len);
            mapper.lend_unchecked(key, remote, len, |mapped| try_transfer(local, mapped, len))
        })?;
        access.count(Path::Xpmem, transfer.len());
        Ok(())
    })
}

fn in_arena<'a>(
    key: &RemoteKey,
    transfers: impl Iterator<Item = Transfer<'a>> + Clone,
) -> Result<()> {
    let start = key.wire.start;
    let mapped = key
        .in_arena(start, key.wire.len as usize)
        .ok_or(UNMAPPABLE)?;
    let mut ahead = transfers.clone();
    let mut prefetch_next = || {
        if let Some(next) = ahead.next() {
            let first = mapped.as_ptr().wrapping_add((next.remote - start) as usize);
            prefetch(next.direction(), first, next.len());
        }
    };
    (0..tuning::PREFETCH_RANGES).for_each(|_| prefetch_next());
    transfers
        .enumerate()
        .try_for_each(|(index, Transfer { local, remote })| {
            if index % 1024 == 0 && !key.peer.is_alive() {
                return Err(Error::PeerGone);
            }
            prefetch_next();
            try_transfer(
                local,
                mapped.part((remote - start) as usize, local.len()),
                local.len(),
            )
        })
}

/// Scattered ranges defeat the CPU's own prefetch.
#[inline(always)]
fn prefetch(direction: Direction, first: *const u8, len: usize) {
    let before = first as usize % CACHE_LINE;
    for offset in (0..before + len.min(tuning::PREFETCH_RANGE_BYTES)).step_by(CACHE_LINE) {
        let line = first.wrapping_sub(before).wrapping_add(offset);
        match direction {
            Direction::Get => cpu::prefetch_to_read(line),
            Direction::Put => cpu::prefetch_to_write(line),
        }
    }
}
