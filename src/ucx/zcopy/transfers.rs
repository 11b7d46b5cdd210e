//! Zero-copy put and get.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::state::{Entry, Zcopy};
use crate::boundary::enter;
use crate::cpu;
use crate::rma::access::Access;
use crate::rma::cooperate::{Initiator, Outstanding};
use crate::rma::deferred;
use crate::rma::many;
use crate::rma::path::{Path, Shape};
use crate::rma::relay::{Fetcher, Paces};
use crate::rma::remote_key::{Mappable, RemoteKey};
use crate::span::{Buffer, Transfer};
use crate::ucx::abi::{Iov, Status};
use crate::ucx::base::objects::Ep;
use crate::ucx::base::pending::Notice;
use crate::ucx::base::rkey::Rkey;
use crate::ucx::calls::{lent, spans, status};
use crate::ucx::quirks;

/// Notes a get. An allocation's key that is used again is no rendezvous's, and UCX's own transports end
/// such gets at once.
#[inline(always)]
fn is_of_window(key: &RemoteKey) -> bool {
    matches!(key.mappable, Mappable::Arena(_)) && key.note_use()
}

fn admit<const SAFE: bool>(ep: &Ep<Zcopy<SAFE>>) -> Result<(), Status> {
    ep.is_next()?;
    // As in UCX's cma, a put does not overtake a get.
    (ep.has_deferred()).then(|| ep.iface().state.hand_over_deferred());
    ep.is_past_fence().then_some(()).ok_or(Status::NO_RESOURCE)
}

pub unsafe extern "C" fn zcopy<const SAFE: bool, const PUTS: bool>(
    ep: &Ep<Zcopy<SAFE>>,
    iov: *const Iov,
    count: usize,
    remote: u64,
    rkey: Rkey,
    notice: Option<Notice>,
) -> Status {
    // SAFETY: UCX lends us the buffers until the operation completes.
    let parts = unsafe { spans(iov, count).map(|part| lent::<PUTS>(part.as_ptr(), part.len())) };
    let lone_get = (parts.clone().next())
        .filter(|_| !PUTS && count == 1 && is_clear(ep))
        .and_then(|local| Some((rkey.get().ok()?, Transfer { local, remote })));
    let access = &ep.iface().state.helper.access;
    let notice = match (lone_get, notice) {
        (Some((key, get)), Some(notice))
            if enter(|| deferred::suits(key, get) && !may_get_help(access, key, get.len())) =>
        {
            return status(|| {
                ep.defer(rkey.share()?, get, notice);
                Err(Status::INPROGRESS)
            });
        }
        (_, notice) => notice,
    };
    // Without a notice, a get that is done can only say so at once.
    let may_end = PUTS
        || notice.is_none()
        || enter(|| quirks::get_may_end_at_once(remote))
        || admit(ep).is_ok() && rkey.get().is_ok_and(is_of_window);
    if let Some((key, get)) = lone_get
        && enter(
            #[inline(always)]
            || get_at_once(access, key, get),
        )
    {
        return match notice {
            Some(notice) if !may_end => {
                enter(|| ep.queue(Entry::Notify(notice)));
                Status::INPROGRESS
            }
            _ => Status::OK,
        };
    }
    status(|| {
        transfer(
            ep,
            parts.filter(|part| part.len() > 0),
            remote,
            rkey,
            (notice, may_end),
        )
    })
}

/// Whether a get may take a short way.
#[inline(always)]
fn is_clear<const SAFE: bool>(ep: &Ep<Zcopy<SAFE>>) -> bool {
    ep.is_unhindered() && !ep.state.fenced.get() && !ep.iface().traces()
}

#[inline(always)]
fn may_get_help(access: &Access, key: &RemoteKey, len: usize) -> bool {
    let path = match key.mappable {
        Mappable::Arena(_) => Path::Arena,
        _ => Path::Cma,
    };
    Initiator::may_share(access, key, path, len)
        || path == Path::Cma && Paces::covers(&access.context.local.settings, &key.wire, len)
}

/// The shortest path, for a get that nobody will help with. Returns false if it does not apply.
#[inline(always)]
fn get_at_once(access: &Access, key: &RemoteKey, get: Transfer) -> bool {
    get.len() > 0
        && (access.get_staged(key, get)
            || !may_get_help(access, key, get.len()) && access.get_at_once(key, get))
}

/// The parts are used until the operation completes.
#[inline(never)]
fn transfer<const SAFE: bool>(
    ep: &Ep<Zcopy<SAFE>>,
    mut parts: impl Iterator<Item = Buffer<'static>> + Clone,
    mut remote: u64,
    rkey: Rkey,
    (notice, may_end): (Option<Notice>, bool),
) -> Result<(), Status> {
    admit(ep)?;
    // UCP passes no key with an empty transfer.
    let Some(direction) = parts.clone().next().map(Buffer::direction) else {
        return Ok(());
    };
    let total = parts
        .clone()
        .fold(0usize, |total, part| total.saturating_add(part.len()));
    ep.iface().trace_access(&direction, total, remote);
    let (key, access, initiator) = (
        rkey.get()?,
        &ep.iface().state.helper.access,
        &ep.state.initiator,
    );
    key.covers(remote, total, direction.right())?;
    access.counters.add_message(total);
    // Parts too small to share go in one call.
    let joined_below = match initiator.leaves_to_owner(key, direction) {
        true => 0,
        false => total.min(access.context.local.settings.smallest_shared_copy()),
    };
    let (mut small, mut in_progress) = (Vec::new(), false);
    let outcome = parts.try_for_each(|local| {
        let transfer = Transfer { local, remote };
        remote += local.len() as u64;
        if local.len() < joined_below {
            small.push(transfer);
        } else if let Some(job) = copy(ep, key, transfer)? {
            ep.queue(Entry::Running(Box::new(job)));
            in_progress = true;
        }
        Ok(())
    });
    let outcome = outcome.and_then(|()| match small.is_empty() {
        true => Ok(()),
        false => many::copy(access, key, small.iter().copied()),
    });
    let completes_later = !may_end && outcome.is_ok();
    if !in_progress && !completes_later {
        return outcome.map_err(|error| ep.status_of(error));
    }
    ep.queue(Entry::Ended(outcome));
    notice
        .into_iter()
        .for_each(|notice| ep.queue(Entry::Notify(notice)));
    Err(Status::INPROGRESS)
}

/// Copies one buffer, in whichever way the peer can help.
fn copy<const SAFE: bool>(
    ep: &Ep<Zcopy<SAFE>>,
    key: &RemoteKey,
    transfer: Transfer<'static>,
) -> crate::Result<Option<Outstanding>> {
    let Zcopy {
        helper,
        feeder: own_feeder,
        ..
    } = &ep.iface().state;
    let (access, initiator) = (&helper.access, &ep.state.initiator);
    if initiator.leaves_to_owner(key, transfer.direction()) {
        return initiator.delegate(access, key, transfer);
    }
    let path = access.choose(key, Shape::Long(transfer));
    let unrelayed = |transfer| initiator.copy(access, key, path, transfer);
    let (Path::Cma, Buffer::Get(target), Some(pace)) = (
        path,
        transfer.local,
        (ep.state.paces).of(&access.context.local.settings, &key.wire, transfer.len()),
    ) else {
        return unrelayed(transfer).map(|(_, job)| job);
    };
    if pace.begin()
        && let Some(table) = &initiator.table_for(key)
    {
        let fetcher = Fetcher {
            access,
            own_feeder,
            key,
            table,
        };
        return match fetcher.fetch(pace, target, transfer.remote) {
            done if done == target.len() => Ok(None),
            done => unrelayed(transfer.part(done, target.len() - done)).map(|(_, job)| job),
        };
    }
    let (ticks, outcome) = cpu::ticks_of(|| unrelayed(transfer));
    let (own_bytes, job) = outcome?;
    pace.note_unrelayed(ticks, own_bytes);
    Ok(job)
}

/// A scatter-gather put, from 1.22, or get, from 1.23. It is complete when it returns.
pub unsafe extern "C" fn sgl<const SAFE: bool, const PUTS: bool>(
    ep: &Ep<Zcopy<SAFE>>,
    buffers: *const *mut u8,
    lengths: *const usize,
    _handles: *const c_void,
    remotes: *const u64,
    rkeys: *const Rkey,
    repeats: *const usize,
    strides: *const usize,
    count: usize,
    _: Option<Notice>,
) -> Status {
    status(|| {
        if !repeats.is_null() || !strides.is_null() {
            return Err(Status::UNSUPPORTED);
        }
        admit(ep)?;
        let mut items = Vec::with_capacity(count);
        for index in 0..count {
            // SAFETY: each array has `count` items, and UCX lends us the buffers for the call.
            let (local, remote, rkey) = unsafe {
                let local = lent::<PUTS>(*buffers.add(index), *lengths.add(index));
                (local, *remotes.add(index), &*rkeys.add(index))
            };
            if local.len() > 0 {
                let key = rkey.get()?;
                key.covers(remote, local.len(), local.direction().right())?;
                (ep.iface().state.helper.access.counters).add_message(local.len());
                items.push((key, Transfer { local, remote }));
            }
        }
        items
            .chunk_by(|a, b| std::ptr::eq(a.0, b.0))
            .try_for_each(|run| {
                let transfers = run.iter().map(|&(_, transfer)| transfer);
                many::copy(&ep.iface().state.helper.access, run[0].0, transfers)
                    .map_err(|error| ep.status_of(error))
            })
    })
}
