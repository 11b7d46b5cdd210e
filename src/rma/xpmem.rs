//! Reaching a peer's memory through XPMEM, without its two traps.
//!
//! An attachment writes even to read-only pages, and goes on showing a file's pages after another
//! process has taken them away. So the owner is asked what kind of memory a range is. Its answer holds
//! until the owner changes a mapping, and that takes the pages out of every attachment. Each access
//! therefore touches its pages first, and asks again if one of them faults.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::{Duration, Instant};

use nix::sys::resource::Resource;
use xpmem_shim::{Attachment, Xpmem};

use super::attachments::{ATTACHMENT_BYTES, AttachmentId, Attachments, MAX_TOUCH};
use super::key::Key;
use super::remote_key::{RemoteKey, UNMAPPABLE};
use crate::cpu::{copy, tuning};
use crate::error::{Error, Result};
use crate::os::guard::LOOK_LASTS;
use crate::os::host::{page_faults, page_size};
use crate::os::limits;
use crate::os::pages::Pages;
use crate::peer::directory::Directory;
use crate::peer::local::Local;
use crate::span::SpanMut;

/// openucx's module maps up to this many pages around one that faults.
const PAGES_AROUND_FAULT: usize = 48;
/// How many of the owners' answers are kept.
const KEPT_ANSWERS: usize = 256;

/// One interface's attachments. Its callers hold the guard's cover.
pub struct Mapper {
    attachments: RefCell<Attachments<Attachment>>,
    max_attachments: usize,
    max_pinned: usize,
    /// By the owner's token, latest last.
    answers: RefCell<Vec<(u64, Pages)>>,
    faults_seen: Cell<i64>,
    xpmem: Option<Xpmem>,
    /// When the program was last seen not to have closed the device, which unmaps the attachments.
    seen_open_at: Cell<Option<Instant>>,
}

fn margin() -> usize {
    PAGES_AROUND_FAULT * page_size()
}

/// Cuts a covered range into the offsets and lengths that can be lent at once.
pub fn pieces(key: &RemoteKey, address: u64, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let (start, mut done) = (address.wrapping_sub(key.wire.backing.start), 0);
    std::iter::from_fn(move || {
        let to_end = ATTACHMENT_BYTES - (start + done as u64) % ATTACHMENT_BYTES;
        let piece = (len - done).min(MAX_TOUCH).min(to_end as usize);
        done += piece;
        (piece > 0).then_some((done - piece, piece))
    })
}

impl Mapper {
    pub fn new(local: &Local) -> Self {
        let settings = &local.settings;
        // Most of a limited address space is left to the application.
        let affordable = (limits::limit(Resource::RLIMIT_AS) / 16 / ATTACHMENT_BYTES).max(1);
        let max_attachments = (settings.max_windows as u64).min(affordable) as usize;
        let max_pinned = settings.max_pinned;
        Self {
            attachments: RefCell::new(Attachments::new(max_attachments, max_pinned, margin())),
            max_attachments,
            max_pinned,
            answers: RefCell::default(),
            faults_seen: Cell::new(0),
            xpmem: local.xpmem.clone(),
            seen_open_at: Cell::new(None),
        }
    }

    /// Whether a range can stay mapped, and not evict its own attachments on every pass.
    pub fn has_room_for(&self, len: usize) -> bool {
        len <= self.max_pinned / 2
            && (len as u64).div_ceil(ATTACHMENT_BYTES) <= self.max_attachments as u64
    }

    pub fn forget_dead(&self, directory: &Directory) {
        (self.attachments.borrow_mut()).retain(|id| directory.knows(id.owner));
    }

    /// Lends one of [`pieces`], if it is safe to read, or with `writes` to write.
    pub fn lend<T>(
        &self,
        key: &RemoteKey,
        (address, len): (u64, usize),
        writes: bool,
        work: impl FnOnce(SpanMut) -> Result<T>,
    ) -> Result<T> {
        let range = address..address + len as u64;
        if self.touch(key, &range, [(address, len)])? && len <= tuning::SMALL_TRANSFER_BYTES {
            // One question then serves its neighbours too.
            let first = address - address % tuning::FAULT_AHEAD_BYTES;
            let end = (first + tuning::FAULT_AHEAD_BYTES).min(key.wire.start + key.wire.len);
            let around = first.max(key.wire.start)..end;
            let len = (around.end - around.start) as usize;
            let _ = self.touch(key, &around, [(around.start, len)]);
        }
        if self.may_keep_pages(key, &range, writes)? {
            self.lend_unchecked(key, address, len, work)
        } else if key.cma().is_ok() && len > 8 {
            Err(Error::Unreachable(
                "an attachment may not show its pages truly",
            ))
        } else {
            let (fresh, offset) = key.attach(address, len)?;
            work(SpanMut::of_attachment(&fresh).part(offset, len))
        }
    }

    /// Whether the kept attachments show a range truly, or only a new one does.
    fn may_keep_pages(&self, key: &RemoteKey, range: &Range<u64>, writes: bool) -> Result<bool> {
        loop {
            return match self.pages(key, range, writes) {
                Ok(pages) if writes && !pages.writable => Err(Error::Fault),
                Ok(pages) => Ok(pages.private),
                Err(Error::NoAnswer) if !writes || key.wire.flags & Key::WRITABLE != 0 => Ok(false),
                // With no other path, and nobody to hand the work back to, a stopped owner is waited for.
                Err(Error::NoAnswer) if key.cma().is_err() && key.wire.slot != Key::NO_SLOT => {
                    std::thread::sleep(Duration::from_millis(1));
                    continue;
                }
                Err(error) => Err(error),
            };
        }
    }

    /// The owner's word on a range that has just been [touched](Self::touch).
    pub fn pages(&self, key: &RemoteKey, range: &Range<u64>, writes: bool) -> Result<Pages> {
        let (token, mut answers) = (key.peer.id.token, self.answers.borrow_mut());
        // An answer that is not writable as a whole says nothing of a part.
        let serves = |(owner, pages): &&(u64, Pages)| {
            *owner == token && pages.hold(range) && (pages.writable || !writes)
        };
        if let Some((_, pages)) = answers.iter().rfind(serves) {
            return Ok(pages.clone());
        }
        let pages = key.peer.describe_pages(range)?;
        if answers.len() == KEPT_ANSWERS {
            answers.remove(0);
        }
        answers.push((token, pages.clone()));
        Ok(pages)
    }

    /// Reads a byte of each page of some ranges, which lie in `hull`. Returns whether any may have faulted.
    pub fn touch(
        &self,
        key: &RemoteKey,
        hull: &Range<u64>,
        ranges: impl IntoIterator<Item = (u64, usize)>,
    ) -> Result<bool> {
        // For one page, the clock can tell without a system call.
        self.touch_pages(
            key,
            hull,
            ranges,
            hull.end - hull.start <= page_size() as u64,
        )
    }

    /// Whether reading a byte faults, with no false alarm.
    pub fn faults_at(&self, key: &RemoteKey, address: u64) -> Result<bool> {
        self.touch_pages(key, &(address..address + 1), [(address, 1)], false)
    }

    fn touch_pages(
        &self,
        key: &RemoteKey,
        hull: &Range<u64>,
        ranges: impl IntoIterator<Item = (u64, usize)>,
        is_timed: bool,
    ) -> Result<bool> {
        let now = Instant::now();
        if !is_timed
            || self
                .seen_open_at
                .get()
                .is_none_or(|then| now - then > LOOK_LASTS)
        {
            self.xpmem
                .as_ref()
                .filter(|xpmem| xpmem.is_open())
                .ok_or(UNMAPPABLE)?;
            self.seen_open_at.set(Some(now));
        }
        if !is_timed {
            self.faults_seen.set(page_faults());
        }
        let mut is_quick = is_timed;
        let outcome = ranges.into_iter().try_for_each(|(address, len)| {
            pieces(key, address, len).try_for_each(|(offset, len)| {
                self.lend_unchecked(key, address + offset as u64, len, |mapped| {
                    let start = is_timed.then(Instant::now);
                    let read = |byte| copy::try_copy(SpanMut::of(&mut [0]), byte);
                    mapped.firsts(page_size()).try_for_each(read)?;
                    let quick = Duration::from_nanos(1)..tuning::FAULTLESS_LOAD;
                    is_quick &= start.is_some_and(|start| quick.contains(&start.elapsed()));
                    Ok(())
                })
            })
        });
        let has_faulted = || self.faults_seen.replace(page_faults()) != self.faults_seen.get();
        let faulted = outcome.is_err() || !is_quick && has_faulted();
        if faulted {
            let (margin, token) = (margin() as u64, key.peer.id.token);
            self.answers
                .borrow_mut()
                .retain(|(owner, Pages { range, .. })| {
                    *owner != token
                        || range.end + margin < hull.start
                        || hull.end + margin < range.start
                });
        }
        outcome.map(|()| faulted)
    }

    /// Lends one of [`pieces`], whatever kind of memory it is.
    #[inline]
    pub fn lend_unchecked<T>(
        &self,
        key: &RemoteKey,
        address: u64,
        len: usize,
        work: impl FnOnce(SpanMut) -> Result<T>,
    ) -> Result<T> {
        let segment = key.wire.backing;
        let offset = address.wrapping_sub(segment.start) % ATTACHMENT_BYTES;
        let first = address - offset;
        let id = AttachmentId {
            owner: key.peer.id.token,
            segment: segment.id,
            index: first.wrapping_sub(segment.start) / ATTACHMENT_BYTES,
        };
        let attach = || {
            let len = ATTACHMENT_BYTES.min((segment.start + segment.len).saturating_sub(first));
            key.attach(first, len as usize).ok().map(|(new, _)| new)
        };
        let mut attachments = self.attachments.borrow_mut();
        let attachment = attachments.touch(id, offset as usize, len, attach);
        let whole = SpanMut::of_attachment(attachment.ok_or(UNMAPPABLE)?);
        if offset as usize + len > whole.len() {
            return Err(Error::Malformed("key"));
        }
        work(whole.part(offset as usize, len))
    }
}
