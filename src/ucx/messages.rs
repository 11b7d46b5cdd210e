//! Active messages.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use super::boundary::{length, status};
use super::domain::Domain;
use super::ep::Ep;
use super::iface::Iface;
use super::queue::QueueDomain;
use super::sys::flags::{UCT_AM_ID_MAX, UCT_SEND_FLAG_PEER_CHECK};
use super::sys::{AmHandler, Completion, Function, IfaceOps, Iov, PackCallback, Status};
use super::wireup;
use crate::am::{Contents, MAX_INLINE, MAX_MESSAGE, Message, Parts, SHORTEST_UNCACHED, SendParams};
use crate::cpu::copy::copy;
use crate::span::Span;

/// In a label, beside the handler's id: the handler may want to keep the message.
const BUFFERED: u8 = 1 << 7;
/// After a long buffered message, so many are expected to be long too. A last fragment may be short.
const LIKELY_LONG_PACKS: u8 = 2;

pub fn add_operations(ops: &mut IfaceOps) {
    ops.ep_am_short = am_short as Function;
    ops.ep_am_short_iov = am_short_iov as Function;
    ops.ep_am_zcopy = am_zcopy as Function;
    ops.ep_am_bcopy = am_bcopy as Function;
}

#[inline(always)]
fn check(ep: &Ep<QueueDomain>, id: u8, len: usize) -> Result<(), Status> {
    if usize::from(id) < UCT_AM_ID_MAX && len <= MAX_MESSAGE {
        Ok(())
    } else {
        Err(refuse(ep, id, len))
    }
}

#[cold]
fn refuse(ep: &Ep<QueueDomain>, id: u8, len: usize) -> Status {
    let plugin = ep.iface().plugin;
    if len > MAX_MESSAGE {
        plugin.report(&format_args!(
            "a message's length is {len}, and the most is {MAX_MESSAGE}"
        ));
    } else {
        plugin.report(&format_args!(
            "active message id {id} is not below {UCT_AM_ID_MAX}"
        ));
    }
    Status::INVALID_PARAM
}

/// See [`Sender::send`](crate::am::Sender::send).
#[inline(always)]
fn send(ep: &Ep<QueueDomain>, draft: SendParams, contents: impl Contents) -> Result<usize, Status> {
    if ep.iface().traces() {
        send_traced(ep, draft, contents)
    } else {
        ep.send(draft, contents)
    }
}

#[cold]
fn send_traced(
    ep: &Ep<QueueDomain>,
    draft: SendParams,
    contents: impl Contents,
) -> Result<usize, Status> {
    ep.send(draft, |buffer: Span| {
        let len = contents.write(buffer)?;
        ep.iface()
            .trace_message(true, draft.label & !BUFFERED, buffer.part(0, len));
        Ok(len)
    })
}

/// The buffers of an iov. As in UCX's own shared memory, the items of an entry are contiguous.
///
/// # Safety
/// `count` entries at `iov` describe memory that UCX lends us for `'a`.
#[inline(always)]
pub unsafe fn spans<'a>(iov: *const Iov, count: usize) -> impl Iterator<Item = Span<'a>> + Clone {
    // SAFETY: by the contract.
    (0..count).map(move |index| unsafe {
        let entry = &*iov.add(index);
        Span::new(
            entry.buffer.cast(),
            entry.length.saturating_mul(entry.count as usize),
        )
    })
}

/// Each of these three takes the messages that it can send in the fewest steps, and passes on the rest.
unsafe extern "C" fn am_short(
    ep: &Ep<QueueDomain>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: UCX lends us the payload for the call.
    unsafe { send_short::<MAX_INLINE>(ep, id, header, payload, len, am_short_in_ring) }
}

#[inline(never)]
unsafe extern "C" fn am_short_in_ring(
    ep: &Ep<QueueDomain>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: as above.
    unsafe { send_short::<MAX_MESSAGE>(ep, id, header, payload, len, am_short_anyhow) }
}

#[inline(never)]
unsafe extern "C" fn am_short_anyhow(
    ep: &Ep<QueueDomain>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
) -> Status {
    // SAFETY: as above.
    let payload = unsafe { Span::new(payload, len as usize) };
    status(|| {
        check(ep, id, 8 + payload.len())?;
        send(ep, short_draft(id, payload), Short { header, payload }).map(drop)
    })
}

type AmShort = unsafe extern "C" fn(&Ep<QueueDomain>, u8, u64, *const u8, c_uint) -> Status;

/// # Safety
/// `len` bytes at `payload` are lent for the call.
#[inline(always)]
unsafe fn send_short<const MOST: usize>(
    ep: &Ep<QueueDomain>,
    id: u8,
    header: u64,
    payload: *const u8,
    len: c_uint,
    otherwise: AmShort,
) -> Status {
    if 8 + len as usize <= MOST
        && usize::from(id) < UCT_AM_ID_MAX
        && let Some(connection) = ep.clear_way()
    {
        // SAFETY: by the contract.
        let payload = unsafe { Span::new(payload, len as usize) };
        return status(
            #[inline(always)]
            move || {
                ep.send_over(
                    connection,
                    short_draft(id, payload),
                    Short { header, payload },
                )
                .map(drop)
            },
        );
    }
    // SAFETY: the same arguments.
    unsafe { otherwise(ep, id, header, payload, len) }
}

#[inline(always)]
fn short_draft(id: u8, payload: Span) -> SendParams {
    SendParams {
        label: id,
        capacity: 8 + payload.len(),
        origin: payload.address().wrapping_sub(8),
    }
}

struct Short<'a> {
    header: u64,
    payload: Span<'a>,
}

impl Contents for Short<'_> {
    const CAN_STREAM: bool = true;

    #[inline(always)]
    fn write(self, buffer: Span) -> crate::Result<usize> {
        let Self { header, payload } = self;
        let start = buffer.part(0, 8).as_ptr().cast::<u64>();
        // SAFETY: the buffer is ours, and starts with these 8 bytes.
        unsafe { start.write_unaligned(header) };
        copy(buffer.part(8, payload.len()), payload).map(|()| 8 + payload.len())
    }

    #[inline(always)]
    fn stream(self, lines: Span, skew: usize) -> crate::Result<usize> {
        let mut header = self.header.to_ne_bytes();
        Parts([Span::of_mut(&mut header), self.payload].into_iter()).stream(lines, skew)
    }
}

unsafe extern "C" fn am_short_iov(
    ep: &Ep<QueueDomain>,
    id: u8,
    iov: *const Iov,
    count: usize,
) -> Status {
    // SAFETY: UCX lends us the buffers for the call.
    status(|| send_parts(ep, id, 0, unsafe { spans(iov, count) }))
}

/// It copies, and is complete when it returns. But unlike in `am_bcopy` the copy is ours, so we
/// choose its alignment and its instructions.
unsafe extern "C" fn am_zcopy(
    ep: &Ep<QueueDomain>,
    id: u8,
    header: *const u8,
    header_len: c_uint,
    iov: *const Iov,
    count: usize,
    flags: c_uint,
    _: *mut Completion,
) -> Status {
    // SAFETY: UCX lends us the buffers for the call.
    let parts =
        unsafe { std::iter::once(Span::new(header, header_len as usize)).chain(spans(iov, count)) };
    status(|| {
        let sent = send_parts(ep, id, BUFFERED, parts);
        check_peer_if_asked(ep, flags);
        sent
    })
}

/// This is how UCP's keep-alive asks.
#[inline(always)]
fn check_peer_if_asked(ep: &Ep<QueueDomain>, flags: c_uint) {
    if flags & UCT_SEND_FLAG_PEER_CHECK != 0 {
        QueueDomain::check(ep).unwrap_or_else(|error| ep.fail(error));
    }
}

#[inline(always)]
fn send_parts<'a>(
    ep: &Ep<QueueDomain>,
    id: u8,
    mark: u8,
    parts: impl Iterator<Item = Span<'a>> + Clone,
) -> Result<(), Status> {
    let mut draft = SendParams {
        label: id | mark,
        capacity: 0,
        origin: 0,
    };
    let mut longest = 0;
    for part in parts.clone() {
        if part.len() > longest {
            longest = part.len();
            draft.origin = part.address().wrapping_sub(draft.capacity as u64);
        }
        draft.capacity = draft.capacity.saturating_add(part.len());
    }
    check(ep, id, draft.capacity)?;
    send(ep, draft, Parts(parts)).map(drop)
}

/// A callback's message that is expected to be long. UCP's older protocols send all fragments so.
struct LongPack<'a, F> {
    ep: &'a Ep<QueueDomain>,
    fill: F,
}

impl<F: Contents> Contents for LongPack<'_, F> {
    const CAN_STREAM: bool = true;

    #[inline(always)]
    fn write(self, buffer: Span) -> crate::Result<usize> {
        self.fill.write(buffer)
    }

    /// A second copy, in our own cache, costs far less than the callback's stores to distant lines.
    #[inline(never)]
    fn stream(self, lines: Span, skew: usize) -> crate::Result<usize> {
        self.ep.iface().state.with_bounce(MAX_MESSAGE, |buffer| {
            let len = self.fill.write(buffer)?.min(MAX_MESSAGE);
            let packed = Parts(std::iter::once(buffer.part(0, len)));
            if len < SHORTEST_UNCACHED {
                packed.write(lines.part(skew, len))
            } else {
                packed.stream(lines, skew)
            }
        })
    }
}

unsafe extern "C" fn am_bcopy(
    ep: &Ep<QueueDomain>,
    id: u8,
    pack: PackCallback,
    argument: *mut c_void,
    flags: c_uint,
) -> isize {
    length(|| {
        check(ep, id, 0)?;
        let draft = SendParams {
            label: id | BUFFERED,
            capacity: MAX_MESSAGE,
            origin: 0,
        };
        // SAFETY: the callback writes at most `max_bcopy` bytes, which the buffer has.
        let fill = |buffer: Span| Ok(unsafe { pack(buffer.as_ptr().cast(), argument) });
        let likely_long = &ep.link.likely_long_packs;
        let sent = if likely_long.get() > 0 {
            send(ep, draft, LongPack { ep, fill })
        } else {
            send(ep, draft, fill)
        };
        match sent {
            Ok(SHORTEST_UNCACHED..) => likely_long.set(LIKELY_LONG_PACKS),
            Ok(_) => likely_long.set(likely_long.get().saturating_sub(1)),
            Err(_) => {}
        }
        check_peer_if_asked(ep, flags);
        sent.or_else(|refusal| {
            // SAFETY: as above.
            unsafe { discard_unpurgeable(ep, id, pack, argument) }.ok_or(refusal)
        })
    })
}

/// UCP's emulated atomics, and its replies to those and to emulated gets and puts, in every release.
const UNPURGEABLE_IDS: [u8; 4] = [19, 20, 21, 22];

/// UCP cannot purge such a message. For a reply it aborts, or reads fields that it never set, and an
/// atomic's request never ends. So one to a dead peer counts as sent. Returns its length.
///
/// # Safety
/// `pack` and `argument` came together from UCX.
#[cold]
unsafe fn discard_unpurgeable(
    ep: &Ep<QueueDomain>,
    id: u8,
    pack: PackCallback,
    argument: *mut c_void,
) -> Option<usize> {
    (UNPURGEABLE_IDS.contains(&id) && ep.awaits_purge()).then(|| {
        let mut scratch = vec![0u64; MAX_MESSAGE.div_ceil(8)];
        // SAFETY: the callback writes at most `max_bcopy` bytes.
        unsafe { pack(scratch.as_mut_ptr().cast(), argument) }
    })
}

#[inline(always)]
pub fn deliver(iface: &Iface<QueueDomain>, message: Message) {
    let id = usize::from(message.label);
    if id < UCT_AM_ID_MAX && id != wireup::AM_ID && !iface.traces() {
        call_in_place(iface.handler(id), message.payload);
    } else {
        deliver_any(iface, message.label, message.payload);
    }
}

#[inline(never)]
fn deliver_any(iface: &Iface<QueueDomain>, label: u8, payload: Span) {
    let (id, message) = (
        usize::from(label) % UCT_AM_ID_MAX,
        Message { label, payload },
    );
    if id == wireup::AM_ID {
        wireup::handle(|| call_handler(iface, id, message));
    } else {
        call_handler(iface, id, message);
    }
}

#[inline(always)]
fn call_handler(iface: &Iface<QueueDomain>, id: usize, Message { label, payload }: Message) {
    if iface.traces() {
        iface.trace_message(false, id as u8, payload);
    }
    let handler = iface.handler(id);
    if label & BUFFERED == 0 || !iface.state.descriptors.offer(id, handler, payload) {
        call_in_place(handler, payload);
    }
}

#[inline(always)]
fn call_in_place(handler: AmHandler, payload: Span) {
    // SAFETY: the payload is valid during the call. Without the descriptor flag it is not kept.
    unsafe { (handler.cb)(handler.arg, payload.as_ptr().cast(), payload.len(), 0) };
}
