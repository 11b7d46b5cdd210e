//! Sending active messages from buffers.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::slice;

use super::held::Then;
use super::rendezvous;
use super::state::{Am, BUFFERED, Connection, TICKETED};
use crate::am::{Contents, MAX_INLINE, MAX_PAYLOAD, Parts, SendParams};
use crate::boundary::enter;
use crate::cpu::CACHE_LINE;
use crate::cpu::copy::{copy, copy_inline};
use crate::error::Error;
use crate::report::counters::Common;
use crate::span::{Span, SpanMut};
use crate::ucx::abi::flags::{UCT_AM_ID_MAX, UCT_SEND_FLAG_PEER_CHECK};
use crate::ucx::abi::{Function, IfaceOps, Iov, Status};
use crate::ucx::base::objects::Ep;
use crate::ucx::base::pending::Notice;
use crate::ucx::calls::{spans, status};
use crate::ucx::quirks::{self, EAGER_FIRST, EAGER_MIDDLE, EAGER_ONLY};

/// A short message completes at once, so nothing can hold back a flood of them. Open MPI's own shared
/// memory draws the same line, and this leaves room for UCP's headers.
pub const MAX_SHORT: usize = 4096 + 64;
/// With its tag, such a payload fits in a slot.
const MAX_TAGGED: usize = MAX_INLINE - 8;
/// And with its envelope too, such a one in a cache line.
const MAX_TINY: usize = CACHE_LINE - 16;

/// The ways to a slot: a fastbox's that is at hand, the FIFO's, and the FIFO's within a long stream.
const FASTBOX: u8 = 0;
const FIFO: u8 = 1;
const FIFO_STREAM: u8 = 2;

pub fn add_operations(ops: &mut IfaceOps) {
    ops.ep_am_short = am_short as Function;
    ops.ep_am_short_iov = am_short_iov as Function;
    ops.ep_am_zcopy = am_zcopy as Function;
}

#[inline(always)]
pub(super) fn check(ep: &Ep<Am>, id: u8, len: usize, most: usize) -> Result<(), Status> {
    #[cold]
    fn refuse(ep: &Ep<Am>, id: u8, len: usize, most: usize) -> Status {
        let libuct = &ep.iface().plugin.libuct;
        if len > most {
            libuct.report(&format_args!(
                "a message's length is {len}, and the most is {most}"
            ));
        } else {
            libuct.report(&format_args!(
                "active message id {id} is not below {UCT_AM_ID_MAX}"
            ));
        }
        Status::INVALID_PARAM
    }
    (usize::from(id) < UCT_AM_ID_MAX && len <= most)
        .then_some(())
        .ok_or_else(|| refuse(ep, id, len, most))
}

/// Returns the length, and whether `notice` has been kept for later.
#[inline(always)]
pub(super) fn send(
    ep: &Ep<Am>,
    params: SendParams,
    contents: impl Contents,
    notice: Option<Notice>,
) -> Result<(usize, bool), Status> {
    ep.takes_message()?;
    let connection = ep.connection().ok_or(Status::NO_RESOURCE)?;
    if ep.is_held_back(connection) || ep.traces() {
        let mut contents = Some(contents);
        let mut write = |buffer: SpanMut| contents.take().map_or(0, |it| it.write(buffer));
        // Whole, it would be copied in memory on the usual way too, and that copy waits for the last message's stores.
        let (id, extent) = (params.am_id, (params.capacity, params.origin));
        return send_with_care(ep, connection, id, extent, &mut write, notice);
    }
    ep.send_over(connection, params, contents)
        .map(|len| (len, false))
}

/// As [`send`], to a receiver that keeps too much, or with tracing on.
#[cold]
fn send_with_care(
    ep: &Ep<Am>,
    connection: &Connection,
    am_id: u8,
    (capacity, origin): (usize, u64),
    write: &mut dyn FnMut(SpanMut) -> usize,
    notice: Option<Notice>,
) -> Result<(usize, bool), Status> {
    let mut params = SendParams {
        am_id,
        capacity,
        origin,
    };
    let (id, held, sender) = (params.am_id & !BUFFERED, &ep.state.held, &connection.sender);
    if !held.passes_gate(id == EAGER_MIDDLE) {
        return Err(Status::NO_RESOURCE);
    }
    let can_wait =
        id == EAGER_FIRST || id == EAGER_ONLY && notice.is_some() && params.capacity > MAX_SHORT;
    (held.is_flushing).set(held.is_flushing.get() && !ep.pending.is_empty());
    let can_wait = can_wait && !held.is_flushing.get();
    let ticket = (can_wait && params.am_id & BUFFERED != 0 && sender.is_congested())
        .then(|| sender.take_ticket(held.next_ticket.get()))
        .flatten();
    let prefix = ticket.as_ref().map(|ticket| ticket.number.to_ne_bytes());
    let prefix = prefix.as_ref().map_or(&[][..], |bytes| bytes);
    params.am_id |= if ticket.is_some() { TICKETED } else { 0 };
    params.capacity += prefix.len();
    let sent = ep.send_over(connection, params, |buffer: SpanMut| {
        copy(buffer.part(0, prefix.len()), Span::of(prefix));
        let rest = buffer.part(prefix.len(), buffer.len() - prefix.len());
        let len = write(rest).min(rest.len());
        if ep.traces() {
            ep.iface().trace_message(true, id, *rest.part(0, len));
        }
        prefix.len() + len
    });
    let Some(ticket) = ticket else {
        return sent.map(|len| (len, false));
    };
    let Ok(len) = sent else {
        ticket.give_back();
        return Err(Status::NO_RESOURCE);
    };
    held.next_ticket.set(ticket.number + 1);
    match notice.filter(|_| id == EAGER_ONLY) {
        Some(notice) => {
            held.push(Some(ticket), Then::Complete(notice));
            ep.enlist();
        }
        None => held.close_gate(ticket),
    }
    Ok((len - prefix.len(), id == EAGER_ONLY))
}

/// It only chooses a way. Each is a function of its own, so that none saves registers for another.
unsafe extern "C" fn am_short(
    ep: &Ep<Am>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    let fits_slot = len as usize <= MAX_TAGGED;
    // SAFETY: UCX lends us the payload for the call. A request with a key is UCP's.
    unsafe {
        match ep.clear_way().filter(|_| fits_slot && id == EAGER_ONLY) {
            Some(it) if it.sender.has_slot_at_hand() => {
                by_len::<FASTBOX>(ep, it, header, payload, len)
            }
            Some(it) if !it.sender.has_fastbox() => match it.sender.trusts_stream() {
                true => by_len::<FIFO_STREAM>(ep, it, header, payload, len),
                false => by_len::<FIFO>(ep, it, header, payload, len),
            },
            _ if !fits_slot && id == quirks::READY_TO_SEND => request(ep, id, header, payload, len),
            _ => any_short(ep, id, header, payload, len),
        }
    }
}

#[inline(always)]
unsafe fn by_len<const WAY: u8>(
    ep: &Ep<Am>,
    connection: &Connection,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: as above, where it was found to fit in a slot.
    unsafe {
        match len as usize {
            ..=MAX_TINY => in_slot::<WAY, MAX_TINY>(ep, connection, header, payload, len),
            _ => in_slot::<WAY, MAX_TAGGED>(ep, connection, header, payload, len),
        }
    }
}

/// For a tagged message of at most `MOST` bytes.
#[inline(never)]
unsafe extern "C" fn in_slot<const WAY: u8, const MOST: usize>(
    ep: &Ep<Am>,
    connection: &Connection,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: as above, where the length was checked.
    let bytes = unsafe {
        std::hint::assert_unchecked(len as usize <= MOST);
        Span::new(payload, len as usize)
    };
    let is_unfinished = enter(
        #[inline(always)]
        move || {
            let (sender, traffic) = (&connection.sender, &ep.iface().state.receiver.traffic);
            let (params, short) = (
                short_params(EAGER_ONLY, bytes),
                Short {
                    header,
                    payload: bytes,
                },
            );
            let sent = match WAY {
                FASTBOX => sender.send_in_slot(traffic, params, short),
                FIFO => sender.send_in_fifo_slot::<false>(traffic, params, short)?,
                _ => sender.send_in_fifo_slot::<true>(traffic, params, short)?,
            };
            Some(connection.counters.tally(Common::Message, bytes.len()) || sent.may_sleep)
        },
    );
    match is_unfinished {
        Some(false) => Status::OK,
        Some(true) => after_slot(ep, connection, bytes.len()),
        // SAFETY: the same arguments.
        None => unsafe { any_short(ep, EAGER_ONLY, header, payload, len) },
    }
}

/// What seldom has to follow [`in_slot`], which then keeps nothing across a call.
#[cold]
#[inline(never)]
extern "C" fn after_slot(ep: &Ep<Am>, connection: &Connection, len: usize) -> Status {
    enter(|| {
        ep.wake_if_asleep(connection);
        connection.counters.enter_if_due(Common::Message, len);
    });
    Status::OK
}

#[inline(never)]
unsafe extern "C" fn request(
    ep: &Ep<Am>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: as above. UCP has it on its stack.
    status(|| unsafe {
        let request = slice::from_raw_parts(payload, len as usize);
        rendezvous::send_request(ep, request, |request| {
            any_short(ep, id, header, request.as_ptr(), request.len() as c_uint).into_result()
        })
    })
}

#[inline(never)]
unsafe extern "C" fn any_short(
    ep: &Ep<Am>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: as above.
    let payload = unsafe { Span::new(payload, len as usize) };
    let (len, short) = (8 + payload.len(), Short { header, payload });
    status(
        #[inline(always)]
        move || {
            let needs_descriptor =
                len > quirks::MAX_CHEAPLY_KEPT && ep.iface().state.receiver.traffic.is_crowded();
            let marked = if needs_descriptor { id | BUFFERED } else { id };
            let is_valid = len <= MAX_SHORT && usize::from(id) < UCT_AM_ID_MAX;
            let is_clear =
                |it: &&Connection| is_valid && !(needs_descriptor && ep.is_held_back(it));
            match ep.clear_way().filter(is_clear) {
                Some(it) => (ep.send_over(it, short_params(marked, payload), short)).map(drop),
                None => hindered_short(ep, (id, marked), short),
            }
        },
    )
}

#[inline(never)]
fn hindered_short(ep: &Ep<Am>, (id, marked): (u8, u8), short: Short) -> Result<(), Status> {
    check(ep, id, 8 + short.payload.len(), MAX_SHORT)?;
    send(ep, short_params(marked, short.payload), short, None).map(drop)
}

#[inline(always)]
fn short_params(am_id: u8, payload: Span) -> SendParams {
    SendParams {
        am_id,
        capacity: 8 + payload.len(),
        origin: payload.address().wrapping_sub(8),
    }
}

struct Short<'a> {
    header: u64,
    payload: Span<'a>,
}

impl Contents for Short<'_> {
    #[inline(always)]
    fn write(self, buffer: SpanMut) -> usize {
        let Self { header, payload } = self;
        // SAFETY: the buffer is ours, and starts with these 8 bytes.
        unsafe {
            buffer
                .part(0, 8)
                .as_ptr()
                .cast::<u64>()
                .write_unaligned(header)
        };
        copy_inline(buffer.part(8, payload.len()), payload);
        8 + payload.len()
    }

    #[inline(always)]
    fn write_non_temporal(self, lines: SpanMut, skew: usize) -> usize {
        Parts([Span::of(&self.header.to_ne_bytes()), self.payload].into_iter())
            .write_non_temporal(lines, skew)
    }
}

unsafe extern "C" fn am_short_iov(ep: &Ep<Am>, id: u8, iov: *const Iov, count: usize) -> Status {
    // SAFETY: UCX lends us the buffers for the call.
    let parts = unsafe { spans(iov, count) };
    status(|| {
        let params = params_for(id, parts.clone());
        check(ep, id, params.capacity, MAX_SHORT)?;
        send(ep, params, Parts(parts), None).map(drop)
    })
}

/// It copies at once. But unlike in `am_bcopy` the copy is ours, so we choose its alignment and its
/// instructions, and it can complete late.
unsafe extern "C" fn am_zcopy(
    ep: &Ep<Am>,
    id: u8,
    header: *const u8,
    header_len: c_uint,
    iov: *const Iov,
    count: usize,
    flags: c_uint,
    notice: Option<Notice>,
) -> Status {
    // SAFETY: UCX lends us the buffers for the call.
    let parts =
        unsafe { std::iter::once(Span::new(header, header_len as usize)).chain(spans(iov, count)) };
    status(|| {
        let params = params_for(id | BUFFERED, parts.clone());
        check(ep, id, params.capacity, MAX_PAYLOAD)?;
        let sent = send(ep, params, Parts(parts.clone()), notice);
        if sent.is_ok() {
            let counters = &ep.iface().state.access.counters;
            (ep.state.fragments).note(counters, (id, params.capacity), parts);
        }
        check_peer_if_asked(ep, flags);
        match sent? {
            (_, true) => Err(Status::INPROGRESS),
            (_, false) => Ok(()),
        }
    })
}

/// This is how UCP's keep-alive asks.
#[inline(always)]
pub(super) fn check_peer_if_asked(ep: &Ep<Am>, flags: c_uint) {
    if flags & UCT_SEND_FLAG_PEER_CHECK != 0 && ep.connection().is_some_and(|it| !it.is_open()) {
        ep.fail(Error::PeerGone);
    }
}

#[inline(always)]
fn params_for<'a>(am_id: u8, parts: impl Iterator<Item = Span<'a>>) -> SendParams {
    let (mut capacity, mut origin, mut longest) = (0usize, 0, 0);
    for part in parts {
        if part.len() > longest {
            (longest, origin) = (part.len(), part.address().wrapping_sub(capacity as u64));
        }
        capacity = capacity.saturating_add(part.len());
    }
    SendParams {
        am_id,
        capacity,
        origin,
    }
}
