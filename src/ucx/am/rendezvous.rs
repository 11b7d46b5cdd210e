//! A tagged rendezvous's request, as it goes by at either end.
#![allow(unsafe_code)]

use zerocopy::{FromZeros, IntoBytes};

use super::state::{Am, Connection};
use crate::cpu::copy::copy;
use crate::peer::wire::Record;
use crate::rma::key::Key;
use crate::rma::staging::{self, Receiver, Way};
use crate::span::{Span, SpanMut};
use crate::ucx::abi::Status;
use crate::ucx::base::objects::{Ep, Iface};
use crate::ucx::quirks::{self, Offer};

/// Room for a request with the keys of several domains.
const REQUEST_BYTES: usize = 512;

/// Has `send` send a request, which is given without its first word. Our key in it may gain a staged copy, or advice.
///
/// # Safety
/// The request is UCP's, which lends the buffer that it offers.
#[inline(always)]
pub unsafe fn send_request(
    ep: &Ep<Am>,
    request: &[u8],
    send: impl Fn(Span) -> Result<(), Status>,
) -> Result<(), Status> {
    let iface = ep.iface();
    if let Some(Connection { sender, peer, .. }) = ep.state.connection.get()
        && let Some((offer, place)) = quirks::find_key(request, Key::PACKED_LEN, &Key::PREFIX)
        && let Some(mut key) = Key::peek(&request[place.clone()])
        && let context = &iface.state.access.context
        && staging::suits(&context.local, &key, offer.address, offer.len)
        // SAFETY: by the contract. A key of ours covers it, so it is host memory.
        && let buffer = unsafe { Span::new(offer.address as *const u8, offer.len) }
        && let Some(is_far) = sender.is_far()
        && let (can_map, is_behind) = (key.is_mappable(), context.outgoing.any())
        && let receiver = (Receiver { is_far, can_map, is_behind })
        && let way = (context.stager).choose(buffer, receiver, &ep.state.offered)
        // A congested receiver is far behind.
        && (way == Way::Unshared || way == Way::Staged && !sender.is_congested())
        && let Some(changed) = [0; REQUEST_BYTES].get_mut(..request.len())
    {
        let staging = if way == Way::Staged {
            (context.stager).begin(&context.local.header.stage, &mut key, buffer, peer.id.token)
        } else {
            key.flags |= Key::UNSHARED;
            None
        };
        changed.copy_from_slice(request);
        key.pack(&mut changed[place]);
        return send(Span::of(changed)).map(|()| _ = staging.map(|it| it.copy(is_far)));
    }
    send(Span::of(request))
}

/// If the request's receive is posted, UCP makes the get during `deliver`.
#[inline(always)]
pub fn deliver_request(iface: &Iface<Am>, request: Span, deliver: impl FnOnce()) {
    let mut offer = Offer::new_zeroed();
    if request.len() >= 8 + size_of::<Offer>() {
        let fields = request.part(8, size_of::<Offer>());
        copy(SpanMut::of(offer.as_mut_bytes()), fields);
    }
    let context = &iface.state.access.context;
    context.stager.note_fetch(offer.len, context.outgoing.any());
    quirks::while_delivering(&offer, deliver);
}
