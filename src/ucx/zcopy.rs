//! Zero-copy put and get.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;

use super::boundary::{complete, status};
use super::component::Rkey;
use super::copy::{CopyDomain, Entry};
use super::domain::Domain;
use super::ep::Ep;
use super::messages::spans;
use super::sys::{Completion, Iov, Status};
use crate::rma::access::{Direction, Transfer};
use crate::span::Span;

pub const MAX_IOV: usize = 16;

type CopyEp<const TWIN: bool> = Ep<CopyDomain<TWIN>>;

/// A completion that UCX has lent us until we count it down.
pub struct Notice(NonNull<Completion>);

impl Notice {
    pub(super) fn new(completion: *mut Completion) -> Option<Self> {
        NonNull::new(completion).map(Self)
    }

    pub fn fire(self, status: Status) {
        // SAFETY: it came with an operation that returned INPROGRESS, and this consumes it.
        unsafe { complete(self.0.as_ptr(), status) };
    }
}

fn admit<const TWIN: bool>(ep: &CopyEp<TWIN>) -> Result<(), Status> {
    ep.is_next()?;
    if CopyDomain::has_room(ep) {
        Ok(())
    } else {
        Err(Status::NO_RESOURCE)
    }
}

/// The parts are used until the operation completes.
fn transfer<const TWIN: bool>(
    ep: &CopyEp<TWIN>,
    direction: Direction,
    parts: impl Iterator<Item = Span<'static>> + Clone,
    mut remote: u64,
    rkey: Rkey,
    completion: *mut Completion,
) -> Result<(), Status> {
    admit(ep)?;
    let total = parts
        .clone()
        .fold(0usize, |total, part| total.saturating_add(part.len()));
    ep.iface().trace_access(&direction, total, remote);
    // UCP passes no key with an empty transfer.
    if total == 0 {
        return Ok(());
    }
    let (key, access) = (rkey.get()?, &ep.iface().state.access);
    key.covers(remote, total, direction.right())?;

    // Parts too small to share go in one call.
    let may_join = !ep.link.initiator.leaves_to_owner(key, direction);
    let (mut small, mut in_progress) = (Vec::new(), false);
    let outcome = parts.filter(|part| part.len() > 0).try_for_each(|local| {
        if may_join && local.len() < total && local.len() < access.process.settings.cooperate_min {
            small.push((local, remote));
        } else if let Some(job) = ep.link.initiator.copy(
            access,
            key,
            Transfer {
                direction,
                local,
                remote,
            },
        )? {
            ep.queue(Entry::Running(Box::new(job)));
            in_progress = true;
        }
        remote += local.len() as u64;
        Ok(())
    });
    let outcome = outcome.and_then(|()| {
        if small.is_empty() {
            Ok(())
        } else {
            access.copy_many(key, direction, &small)
        }
    });
    if !in_progress {
        return outcome.map_err(|error| ep.status_of(error));
    }
    ep.queue(Entry::Ended(outcome));
    Err(CopyDomain::notify_when_idle(ep, completion))
}

pub unsafe extern "C" fn put<const TWIN: bool>(
    ep: &CopyEp<TWIN>,
    iov: *const Iov,
    count: usize,
    remote: u64,
    rkey: Rkey,
    completion: *mut Completion,
) -> Status {
    // SAFETY: UCX lends us the buffers until the operation completes.
    let parts = unsafe { spans(iov, count) };
    status(|| transfer(ep, Direction::Put, parts, remote, rkey, completion))
}

pub unsafe extern "C" fn get<const TWIN: bool>(
    ep: &CopyEp<TWIN>,
    iov: *const Iov,
    count: usize,
    remote: u64,
    rkey: Rkey,
    completion: *mut Completion,
) -> Status {
    // SAFETY: UCX lends us the buffers until the operation completes.
    let parts = unsafe { spans(iov, count) };
    status(|| transfer(ep, Direction::Get, parts, remote, rkey, completion))
}

/// A scatter-gather put, from 1.22, or get, from 1.23. It is complete when it returns.
pub unsafe extern "C" fn sgl<const TWIN: bool, const PUT: bool>(
    ep: &CopyEp<TWIN>,
    buffers: *const *const u8,
    lengths: *const usize,
    _handles: *const c_void,
    remotes: *const u64,
    rkeys: *const Rkey,
    repeats: *const usize,
    strides: *const usize,
    count: usize,
    _: *mut Completion,
) -> Status {
    status(|| {
        if !repeats.is_null() || !strides.is_null() {
            return Err(Status::UNSUPPORTED);
        }
        admit(ep)?;
        let direction = if PUT { Direction::Put } else { Direction::Get };
        let (mut keys, mut pairs) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for index in 0..count {
            // SAFETY: each array has `count` items, and UCX lends us the buffers for the call.
            let (local, remote, rkey) = unsafe {
                (
                    Span::new(*buffers.add(index), *lengths.add(index)),
                    *remotes.add(index),
                    &*rkeys.add(index),
                )
            };
            if local.len() > 0 {
                let key = rkey.get()?;
                key.covers(remote, local.len(), direction.right())?;
                keys.push(key);
                pairs.push((local, remote));
            }
        }
        let mut rest = &pairs[..];
        for run in keys.chunk_by(|a, b| std::ptr::eq(*a, *b)) {
            let (now, later) = rest.split_at(run.len());
            ep.iface()
                .state
                .access
                .copy_many(run[0], direction, now)
                .map_err(|error| ep.status_of(error))?;
            rest = later;
        }
        Ok(())
    })
}
