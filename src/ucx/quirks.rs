//! What the plugin has to know of UCP, the layer above it. The ids are the same in every release.

use std::cell::Cell;

use super::abi::flags::UCT_AM_ID_MAX;
use crate::cpu::copy::copy;
use crate::error::Error;
use crate::span::{Span, SpanMut};

/// A wire-up request.
pub const WIREUP: u8 = 1;
/// An eager message in one piece, and the first and later fragments of a longer one. A receive is matched
/// by the first, and the rest may be overtaken by other messages.
pub const EAGER_ONLY: u8 = 2;
pub const EAGER_FIRST: u8 = 3;
pub const EAGER_MIDDLE: u8 = 4;

/// A rendezvous's request, its two answers, and the word that a put is done.
pub const READY_TO_SEND: u8 = 9;
pub const FETCHED: u8 = 10;
pub const READY_TO_RECEIVE: u8 = 11;
const HANDSHAKES: [u8; 4] = [READY_TO_SEND, FETCHED, READY_TO_RECEIVE, 16];

/// Whether it is a valid id, with no flag, of whose arrival the plugin need take no note.
#[inline(always)]
pub fn is_plain(id: u8) -> bool {
    const NOTED: u32 = 1 << WIREUP | 1 << READY_TO_SEND | 1 << FETCHED | 1 << READY_TO_RECEIVE;
    usize::from(id) < UCT_AM_ID_MAX && NOTED >> id & 1 == 0
}

/// False for messages that are always short.
#[inline(always)]
pub fn carries_data(id: u8) -> bool {
    !HANDSHAKES.contains(&id)
}

/// Emulated atomics, and the replies to those and to emulated gets and puts. UCP cannot purge such a
/// message. For a reply it aborts, or reads fields that it never set, and an atomic's request never ends.
/// So one to a dead peer counts as sent.
pub const UNPURGEABLE: [u8; 4] = [19, 20, 21, 22];

/// UCP puts an array of this length on its stack, and asserts that it is short.
pub const MAX_IOV: usize = 16;
/// UCP lets an active message's header be nearly as long as a buffered message, and for `am_zcopy` copies
/// it unchecked to a buffer of this size (`UCX_SEG_SIZE`).
pub const MAX_BCOPY: usize = 8 << 10;

/// To keep a longer message that comes without a descriptor, UCP makes a pool of half a megabyte.
pub const MAX_CHEAPLY_KEPT: usize = 1024;

// The buffer that the tagged request now being delivered names, or 0.
thread_local!(static REQUESTED: Cell<u64> = const { Cell::new(0) });

/// Delivers a rendezvous's request. If its receive is posted, UCP makes the get meanwhile.
#[inline(always)]
pub fn deliver_request(request: Span, deliver: impl FnOnce()) {
    const ADDRESS_OFFSET: usize = 24;
    const TAGGED: u8 = 0;
    // The address, the size and the opcode.
    let mut fields = [0; 17];
    if request.len() >= ADDRESS_OFFSET + fields.len() {
        let source = request.part(ADDRESS_OFFSET, fields.len());
        copy(SpanMut::of(&mut fields), source);
    }
    if let (Some(&address), Some(&TAGGED)) = (fields.first_chunk(), fields.last()) {
        REQUESTED.set(u64::from_ne_bytes(address));
    }
    deliver();
    REQUESTED.set(0);
}

/// Whether a get from this address may say that it is done as it returns.
///
/// UCX's own transports say so in a later progress, and MPICH's callback for an active message crashes
/// if it runs inside `ucp_am_recv_data_nbx`. A tagged message that has just come is in a progress already.
#[inline(always)]
pub fn get_may_end_at_once(remote: u64) -> bool {
    REQUESTED.replace(0) == remote
}

thread_local!(static IN_WIREUP: Cell<bool> = const { Cell::new(false) });

/// Delivers a wire-up request, whose sender may have died since.
///
/// If no transport reaches the sender, UCP fails an endpoint that has no configuration yet, and reads out
/// of bounds: 1.22 crashes. So meanwhile a peer that is gone counts as one that has not answered yet. Its
/// endpoint is made, and fails on first use.
#[cold]
pub fn deliver_wireup(deliver: impl FnOnce()) {
    let outer = IN_WIREUP.replace(true);
    deliver();
    IN_WIREUP.set(outer);
}

/// Whether to go on, and connect later, after this error in reaching a peer.
pub fn may_connect_later(error: Error) -> bool {
    match error {
        Error::NoAnswer => true,
        Error::PeerGone | Error::Unreachable(_) => IN_WIREUP.get(),
        _ => false,
    }
}
