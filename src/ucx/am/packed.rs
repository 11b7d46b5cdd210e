//! Sending active messages that a callback packs.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use super::packer::Packer;
use super::send::{check, check_peer_if_asked, send};
use super::state::{Am, BUFFERED, Connection};
use crate::am::{Contents, InPlace, MAX_PAYLOAD, Parts, SendParams, Sender};
use crate::cpu::tuning::{
    HUGE_PACK_BYTES, LONG_PACK_BYTES, LONG_PACK_MESSAGES, NON_TEMPORAL_PACK_BYTES,
    RENDEZVOUS_FRAGMENTS, SHORT_RING_BYTES, Writing,
};
use crate::span::SpanMut;
use crate::ucx::abi::ucp::FRAGMENT_HEADER_BYTES;
use crate::ucx::abi::{PackCallback, Status};
use crate::ucx::base::objects::Ep;
use crate::ucx::calls::length;
use crate::ucx::quirks::{self, EAGER_MIDDLE, MAX_BCOPY, RENDEZVOUS_DATA};

/// A callback's message, whose length is known only once it has been written.
///
/// One that is expected to be short is packed in private memory first, so that it can go in a slot. So is
/// one for a distant core: a second copy in our own cache costs far less than stores to that core's lines.
struct Packed<'a, F> {
    pack: F,
    is_likely_short: bool,
    scratch: SpanMut<'a>,
    len: Option<usize>,
}

impl<F: Fn(SpanMut) -> usize> Contents for Packed<'_, F> {
    #[inline(always)]
    fn non_temporal_bytes(_: &Writing) -> Option<[usize; 2]> {
        Some(NON_TEMPORAL_PACK_BYTES)
    }

    #[inline(always)]
    fn settle(&mut self, must: bool) -> Option<usize> {
        self.len = (must || self.is_likely_short)
            .then(|| (self.pack)(self.scratch).min(self.scratch.len()));
        self.len
    }

    #[inline(always)]
    fn write(self, buffer: SpanMut) -> usize {
        match self.len {
            Some(len) => Parts(std::iter::once(*self.scratch.part(0, len))).write(buffer),
            None => (self.pack)(buffer),
        }
    }

    fn write_non_temporal(self, lines: SpanMut, skew: usize) -> usize {
        let packed = self.scratch.part(0, self.len.expect("it has been settled"));
        Parts(std::iter::once(*packed)).write_non_temporal(lines, skew)
    }
}

pub unsafe extern "C" fn am_bcopy(
    ep: &Ep<Am>,
    id: u8,
    pack: PackCallback,
    argument: *mut c_void,
    flags: c_uint,
) -> isize {
    // SAFETY: these are UCX's.
    let packer = unsafe { Packer::new(pack, argument) };
    length(|| match id {
        EAGER_MIDDLE | RENDEZVOUS_DATA if ep.iface().state.belongs_to_ucp => {
            // SAFETY: as just checked.
            later_fragment(ep, id, unsafe { packer.of_later_fragment() }, flags)
        }
        _ => {
            check(ep, id, 0, 0)?;
            any_message(ep, id | BUFFERED, MAX_BCOPY, packer, flags)
        }
    })
}

/// It is packed where it will be read, unless that is far.
#[inline(never)]
fn later_fragment(ep: &Ep<Am>, id: u8, packer: Packer, flags: c_uint) -> Result<usize, Status> {
    // UCP keeps none of a rendezvous's.
    let am_id = if id == EAGER_MIDDLE {
        id | BUFFERED
    } else {
        id
    };
    let Some(connection @ Connection { sender, .. }) = ep.state.connection.get() else {
        return any_message(ep, am_id, MAX_BCOPY, packer, flags);
    };
    let fragments = &ep.state.fragments;
    let len = fragments.likely_len();
    let capacity = match id {
        _ if !packer.widens() => MAX_BCOPY,
        EAGER_MIDDLE => MAX_PAYLOAD,
        _ => rendezvous_fragment(len, sender),
    };
    let is_far = sender.is_far() == Some(true);
    let is_hindered = ep.clear_way().is_none() || ep.is_held_back(connection);
    let sent = if is_hindered || is_far && len < HUGE_PACK_BYTES {
        any_message(ep, am_id, capacity, packer, flags)
    } else {
        if len >= SHORT_RING_BYTES.0 {
            sender.keep_ring_within(SHORT_RING_BYTES.1);
        }
        let params = SendParams {
            am_id,
            capacity,
            // With its header of 16 bytes, it is then aligned like a block that glibc has mapped.
            origin: fragments.next_offset(),
        };
        let contents = InPlace(|buffer: SpanMut| pack_into(ep, id, packer, buffer));
        ep.send_over(connection, params, contents)
    }?;
    if sent > MAX_BCOPY {
        let left = &ep.iface().state.fragments_until_poll;
        left.set(left.get().saturating_sub(1));
    }
    // UCP only asserts that it is within the limit.
    Ok(sent.min(MAX_BCOPY))
}

/// Longer fragments cost less, and shorter ones let the receiver start sooner.
#[inline(always)]
fn rendezvous_fragment(message_len: u64, sender: &Sender) -> usize {
    let most = sender.longest() - FRAGMENT_HEADER_BYTES;
    let payload = (message_len as usize / RENDEZVOUS_FRAGMENTS).clamp(1, most);
    (FRAGMENT_HEADER_BYTES + (1 << payload.ilog2())).max(MAX_PAYLOAD)
}

/// For a message that is now sure to be sent.
#[inline(always)]
fn pack_into(ep: &Ep<Am>, id: u8, packer: Packer, buffer: SpanMut) -> usize {
    let len = packer.pack(buffer);
    (ep.state.fragments).note(&ep.iface().state.access.counters, (id, len), [*buffer]);
    len
}

#[inline(never)]
fn any_message(
    ep: &Ep<Am>,
    am_id: u8,
    capacity: usize,
    packer: Packer,
    flags: c_uint,
) -> Result<usize, Status> {
    let id = am_id & !BUFFERED;
    let pack = |buffer: SpanMut| pack_into(ep, id, packer, buffer.part(0, capacity));
    let params = SendParams {
        am_id,
        capacity,
        origin: 0,
    };
    ep.iface().state.with_scratch(capacity, |scratch| {
        let (scratch, likely_long) = (SpanMut::of(scratch), &ep.state.likely_long_packs);
        let contents = Packed {
            pack,
            is_likely_short: likely_long.get() == 0 || !quirks::carries_data(id),
            scratch,
            len: None,
        };
        let sent = send(ep, params, contents, None).map(|(len, _)| len);
        match sent {
            Ok(LONG_PACK_BYTES..) => likely_long.set(LONG_PACK_MESSAGES),
            Ok(_) if quirks::carries_data(id) => {
                likely_long.set(likely_long.get().saturating_sub(1))
            }
            _ => {}
        }
        check_peer_if_asked(ep, flags);
        sent.or_else(|refusal| {
            let counts_as_sent = quirks::UNPURGEABLE.contains(&id) && ep.awaits_purge();
            counts_as_sent.then(|| pack(scratch)).ok_or(refusal)
        })
    })
}
