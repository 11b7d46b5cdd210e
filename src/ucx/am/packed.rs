//! Sending active messages that a callback packs.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use super::send::{check, check_peer_if_asked, send};
use super::state::{Am, BUFFERED, Connection};
use crate::am::{Contents, InPlace, Parts, SendParams};
use crate::boundary::enter;
use crate::cpu::tuning::{
    HUGE_PACK_BYTES, LONG_PACK_BYTES, LONG_PACK_MESSAGES, NON_TEMPORAL_PACK_BYTES,
    SHORT_RING_BYTES, Writing,
};
use crate::span::SpanMut;
use crate::ucx::abi::PackCallback;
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
    let send = match id {
        EAGER_MIDDLE => later_fragment::<EAGER_MIDDLE>,
        RENDEZVOUS_DATA => later_fragment::<RENDEZVOUS_DATA>,
        _ => any_message,
    };
    // SAFETY: the same arguments.
    unsafe { send(ep, id, pack, argument, flags) }
}

/// It is packed where it will be read, unless that is far.
unsafe extern "C" fn later_fragment<const ID: u8>(
    ep: &Ep<Am>,
    _: u8,
    pack: PackCallback,
    argument: *mut c_void,
    flags: c_uint,
) -> isize {
    let (held, fragments) = (&ep.state.held, &ep.state.fragments);
    let (len, mut is_far) = (fragments.likely_len(), false);
    let is_in_place = |Connection { sender, .. }: &&Connection| {
        is_far = sender.is_far() == Some(true);
        !sender.is_congested() && !held.has_gate.get() && (len >= HUGE_PACK_BYTES || !is_far)
    };
    let Some(connection @ Connection { sender, .. }) = enter(|| ep.clear_way().filter(is_in_place))
    else {
        // SAFETY: the same arguments.
        return unsafe { any_message(ep, ID, pack, argument, flags) };
    };
    if len >= SHORT_RING_BYTES.0 && (!is_far || sender.writing().shortens_far_rings) {
        sender.keep_ring_within(SHORT_RING_BYTES.1);
    }
    let params = SendParams {
        // UCP keeps none of a rendezvous's.
        am_id: if ID == EAGER_MIDDLE {
            ID | BUFFERED
        } else {
            ID
        },
        capacity: MAX_BCOPY,
        // With its header of 16 bytes, it is then aligned like a block that glibc has mapped.
        origin: fragments.next_offset(),
    };
    let contents = InPlace(
        #[inline(always)]
        // SAFETY: these are UCX's, and the buffer has the capacity above.
        |buffer: SpanMut| unsafe { pack_into(ep, ID, (pack, argument), buffer) },
    );
    length(|| ep.send_over(connection, params, contents))
}

/// # Safety
/// UCX has passed the callback and its argument, for a message that is now sure to be sent.
#[inline(always)]
unsafe fn pack_into(
    ep: &Ep<Am>,
    id: u8,
    (pack, argument): (PackCallback, *mut c_void),
    buffer: SpanMut,
) -> usize {
    let buffer = buffer.part(0, MAX_BCOPY);
    // SAFETY: the callback writes at most `max_bcopy` bytes.
    let len = unsafe { pack(buffer.as_ptr().cast(), argument) }.min(MAX_BCOPY);
    (ep.state.fragments).note(&ep.iface().state.access.counters, (id, len), [*buffer]);
    len
}

#[inline(never)]
unsafe extern "C" fn any_message(
    ep: &Ep<Am>,
    id: u8,
    pack: PackCallback,
    argument: *mut c_void,
    flags: c_uint,
) -> isize {
    // SAFETY: these are UCX's, and a message is packed only once it has its place.
    let pack = |buffer: SpanMut| unsafe { pack_into(ep, id, (pack, argument), buffer) };
    let params = SendParams {
        am_id: id | BUFFERED,
        capacity: MAX_BCOPY,
        origin: 0,
    };
    length(|| {
        check(ep, id, 0, 0)?;
        ep.iface().state.with_scratch(MAX_BCOPY, |scratch| {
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
    })
}
