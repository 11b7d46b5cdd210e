//! A tagged rendezvous's request, as it goes by at either end.
#![allow(unsafe_code)]

use zerocopy::{FromZeros, IntoBytes};

use super::state::{Am, Connection};
use crate::cpu::copy::copy;
use crate::peer::wire::Record;
use crate::rma::key::{BareKey, Key};
use crate::rma::staging::{self, Receiver, Way};
use crate::span::{Span, SpanMut, covers};
use crate::ucx::abi::Status;
use crate::ucx::base::objects::{Ep, Iface};
use crate::ucx::quirks::{self, Offer};

/// Room for a request with the keys of several domains.
const REQUEST_BYTES: usize = 512;

/// Has `send` send a request, which is given without its first word. Our key in it may gain a staged copy or advice, and lose what it does not need.
///
/// # Safety
/// The request is UCP's, which lends the buffer that it offers.
#[inline(always)]
pub unsafe fn send_request(
    ep: &Ep<Am>,
    request: &[u8],
    send: impl Fn(Span) -> Result<(), Status>,
) -> Result<(), Status> {
    let context = &ep.iface().state.access.context;
    let Some(Connection { sender, peer, .. }) = ep.state.connection.get() else {
        return send(Span::of(request));
    };
    let is_stream = context.outgoing.streams_to(peer.id.token);
    if let Some((offer, place)) = quirks::find_key(request, Key::PACKED_LEN, &Key::PREFIX)
        && let Some(mut key) = Key::peek(&request[place.clone()])
        && key.owner == context.local.id
        && covers(key.start, key.len, offer.address, offer.len as u64)
        && request.len() <= REQUEST_BYTES
    {
        // SAFETY: by the contract. A key of ours covers it, so it is host memory.
        let buffer = unsafe { Span::new(offer.address as *const u8, offer.len) };
        let is_far = staging::suits(&context.local, &key, offer.len).then(|| sender.is_far());
        let way = is_far.flatten().map_or(Way::Plain, |is_far| {
            let receiver = Receiver {
                is_far,
                can_map: key.is_mappable(),
                is_behind: context.outgoing.any(),
            };
            (context.stager).choose(buffer, receiver, &ep.state.offered)
        });
        let packed_flags = key.flags;
        key.flags |= way.advice() | if is_stream { Key::STREAMED } else { 0 };
        // A congested receiver is far behind.
        let staging = (way == Way::Staged && !sender.is_congested()).then(|| {
            (context.stager).begin(&context.local.header.stage, &mut key, buffer, peer.id.token)
        });
        let (bare, mut room) = (BareKey::of(&key), [0; REQUEST_BYTES]);
        if bare.is_some() || packed_flags != { key.flags } {
            let changed = match bare {
                Some(bare) => quirks::replace_key(request, place, &bare, &mut room),
                None => quirks::replace_key(request, place, &key, &mut room),
            };
            send(Span::of(changed))?;
            if let Some(staging) = staging.flatten() {
                staging.copy(is_far.flatten() == Some(true));
            }
            return Ok(());
        }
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
