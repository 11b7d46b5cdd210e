//! Copies of many ranges in one call.

use std::borrow::Borrow;

use super::{Access, Direction, Path, Transfer, copy_between, dense, refused};
use crate::cpu;
use crate::error::Result;
use crate::os::cma;
use crate::os::host;
use crate::span::Span;

use crate::hash::mix;
use crate::report::counters::Counter;
use crate::rma::attachments::WINDOW;
use crate::rma::key::{Mappable, RemoteKey};
use crate::shm::area::CACHE_LINE;

/// Local bytes, and the address of their counterpart in the peer.
pub type Pair<'a> = (Span<'a>, u64);

/// How many ranges ahead of the copy are prefetched, and how much of each.
const AHEAD: usize = 12;
const PREFETCHED: usize = 512;

impl Access {
    /// Copies many ranges, in order. Nothing is copied unless the key covers them all.
    pub fn copy_many<'a>(
        &self,
        key: &RemoteKey,
        direction: Direction,
        pairs: impl IntoIterator<Item: Borrow<Pair<'a>>, IntoIter: Clone>,
    ) -> Result<()> {
        let pairs = pairs.into_iter().map(|pair| *pair.borrow());
        let (mut count, mut total) = (0, 0usize);
        for (local, remote) in pairs.clone() {
            key.covers(remote, local.len(), direction.right())?;
            count += 1;
            total = total.wrapping_add(local.len());
        }
        let by_cma = || {
            let pid = key.cma()?;
            let outcome = if direction == Direction::Get && dense::pays(pairs.clone()) {
                dense::gather(pid, pairs.clone())
            } else {
                cma::copy_many(pid, direction, pairs.clone())
            };
            outcome.map_err(|error| refused(key, error))?;
            self.counters.add(Counter::Cma, total);
            Ok(())
        };
        let by_windows = || self.many_by_windows(key, direction, pairs.clone());
        self.while_valid(key, direction, || match &key.mappable {
            Mappable::Arena(mapping) => {
                let whole = (mapping.span(), key.wire.backing.start);
                many_within(whole, direction, pairs.clone())?;
                self.counters.add(Counter::Memfd, total);
                Ok(())
            }
            Mappable::Segment(_) => {
                let path = self.choose_for_many(key, count);
                // Starting again from the first range leaves the same bytes.
                self.or_other_path(key, key.wire.start, path, |path| match path {
                    Path::Mapped => by_windows(),
                    Path::Cma => by_cma(),
                })
            }
            Mappable::No => by_cma(),
        })
    }

    /// A page costs more to fault into a window than a range costs the kernel to copy. So a key's
    /// memory is mapped only once it has been asked for as many ranges as it has pages.
    fn choose_for_many(&self, key: &RemoteKey, count: usize) -> Path {
        let (start, len) = (key.wire.start, key.wire.len as usize);
        let asked = self.demand.borrow_mut().add(key, count);
        let pays = len > 0 && asked >= len / host::page_size() && self.fits_windows(key);
        if pays || key.cma().is_err() {
            self.choose_for_range(key, start, len)
        } else {
            Path::Cma
        }
    }

    /// Whether ranges from all over the key's memory can be mapped without evicting each other.
    fn fits_windows(&self, key: &RemoteKey) -> bool {
        key.wire.len as usize <= self.process.settings.max_pinned / 2
            && key.wire.len.div_ceil(WINDOW) < self.max_windows as u64
    }

    fn many_by_windows<'a>(
        &self,
        key: &RemoteKey,
        direction: Direction,
        mut pairs: impl Iterator<Item = Pair<'a>> + Clone,
    ) -> Result<()> {
        let mut ahead = self.fits_windows(key).then(|| pairs.clone().skip(AHEAD));
        pairs.try_for_each(|(local, remote)| {
            if let Some((next, at)) = ahead.as_mut().and_then(Iterator::next)
                && next.len() > 0
            {
                let _ = self.with_mapped(key, at, 1, |first| {
                    prefetch(direction, first.as_ptr(), next.len());
                    Ok(())
                });
            }
            let part = Transfer {
                direction,
                local,
                remote,
            };
            self.copy_mapped(key, part, local.len())
        })
    }
}

/// `mapped` shows the peer's memory from its address `start` on, and holds every range.
fn many_within<'a>(
    (mapped, start): Pair,
    direction: Direction,
    mut pairs: impl Iterator<Item = Pair<'a>> + Clone,
) -> Result<()> {
    let mut ahead = pairs.clone();
    let mut prefetch_next = || {
        if let Some((next, at)) = ahead.next() {
            let first = mapped.as_ptr().wrapping_add((at - start) as usize);
            prefetch(direction, first, next.len());
        }
    };
    (0..AHEAD).for_each(|_| prefetch_next());
    pairs.try_for_each(|(local, remote)| {
        prefetch_next();
        let part = mapped.part((remote - start) as usize, local.len());
        copy_between(direction, local, part, local.len())
    })
}

/// Scattered ranges defeat the CPU's own prefetch.
#[inline(always)]
fn prefetch(direction: Direction, first: *const u8, len: usize) {
    let before = first as usize % CACHE_LINE;
    for offset in (0..before + len.min(PREFETCHED)).step_by(CACHE_LINE) {
        let line = first.wrapping_sub(before).wrapping_add(offset);
        match direction {
            Direction::Get => cpu::prefetch_to_read(line),
            Direction::Put => cpu::prefetch_to_write(line),
        }
    }
}

/// How many ranges each of the latest keys has been asked for.
#[derive(Default)]
pub(super) struct Demand(Vec<(u64, usize)>);

impl Demand {
    const ENTRIES: usize = 512;

    /// Returns the key's new total.
    fn add(&mut self, key: &RemoteKey, count: usize) -> usize {
        self.0.resize(Self::ENTRIES, (0, 0));
        let tag = mix(mix(key.wire.start) ^ key.peer.id.token ^ u64::from(key.wire.generation));
        let entry = &mut self.0[tag as usize % Self::ENTRIES];
        let before = if entry.0 == tag { entry.1 } else { 0 };
        *entry = (tag, before.saturating_add(count));
        entry.1
    }
}
