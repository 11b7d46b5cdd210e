//! What the plugin has to know of UCP, the layer above it. The ids are the same in every release.

use std::cell::Cell;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::flags::UCT_AM_ID_MAX;
use crate::error::Error;
use crate::peer::wire::Record;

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
/// A fragment of a rendezvous that goes in messages.
pub const RENDEZVOUS_DATA: u8 = 12;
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

/// What follows the first word of a rendezvous's request. The keys come next.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Offer {
    _ids: [u64; 2],
    pub address: u64,
    pub len: usize,
    opcode: u8,
}

const TAGGED: u8 = 0;

/// In a tagged message's request, given without its first word: the key that has this length and start.
#[inline(always)]
pub fn find_key(request: &[u8], len: usize, prefix: &[u8; 4]) -> Option<(Offer, Range<usize>)> {
    let (offer, keys) = Offer::read_from_prefix(request).ok()?;
    let domains = u64::from_ne_bytes(*keys.first_chunk().filter(|_| offer.opcode == TAGGED)?);
    // After the set of domains and the memory's type, each key follows a byte with its length.
    let mut end = size_of::<Offer>() + 9;
    for _ in 0..domains.count_ones() {
        let place = end + 1..end + 1 + usize::from(*request.get(end)?);
        if place.len() == len && request.get(place.clone())?.first_chunk() == Some(prefix) {
            return Some((offer, place));
        }
        end = place.end;
    }
    None
}

/// The request with another key in that place, which is no longer than the old one.
#[inline(always)]
pub fn replace_key<'a, R: Record>(
    request: &[u8],
    place: Range<usize>,
    key: &R,
    room: &'a mut [u8],
) -> &'a [u8] {
    let (end, rest) = (place.start + R::PACKED_LEN, &request[place.end..]);
    room[..place.start].copy_from_slice(&request[..place.start]);
    room[place.start - 1] = R::PACKED_LEN as u8;
    key.pack(&mut room[place.start..end]);
    room[end..end + rest.len()].copy_from_slice(rest);
    &room[..end + rest.len()]
}

// The buffer that the tagged request now being delivered offers, or 0.
thread_local!(static OFFERED: Cell<u64> = const { Cell::new(0) });

#[inline(always)]
pub fn while_delivering(offer: &Offer, deliver: impl FnOnce()) {
    OFFERED.set(match offer.opcode {
        TAGGED => offer.address,
        _ => 0,
    });
    deliver();
    OFFERED.set(0);
}

/// Whether a get from this address may say that it is done as it returns.
///
/// UCX's own transports say so in a later progress, and MPICH's callback for an active message crashes
/// if it runs inside `ucp_am_recv_data_nbx`. A tagged message that has just come is in a progress already.
#[inline(always)]
pub fn get_may_end_at_once(remote: u64) -> bool {
    OFFERED.replace(0) == remote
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

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;
    use crate::rma::key::{BareKey, Key};

    #[test]
    fn a_shorter_key_leaves_the_rest_of_its_request_as_it_was() {
        let mut key = Key::new_zeroed();
        (key.start, key.len) = (5, 7);
        let request_with = |key: &[u8]| {
            let (offer, domains) = (Offer::new_zeroed(), 0b1011u64.to_ne_bytes());
            let keys = [&[2, 9, 9, key.len() as u8], key, &[1, 9]].concat();
            [offer.as_bytes(), &domains, &[0], &keys, b"distances"].concat()
        };
        let (bare, mut room) = (BareKey::of(&key).unwrap(), [0; 200]);
        let (mut whole, mut short) = ([0; Key::PACKED_LEN], [0; BareKey::PACKED_LEN]);
        key.pack(&mut whole);
        bare.pack(&mut short);
        let request = request_with(&whole);
        let (_, place) = find_key(&request, Key::PACKED_LEN, &Key::PREFIX).unwrap();
        assert_eq!(
            replace_key(&request, place, &bare, &mut room),
            request_with(&short)
        );
        assert_eq!(BareKey::unpack(&short).map(Key::from), Ok(key));
        key.flags |= Key::IN_ARENA;
        assert_eq!(BareKey::of(&key), None);
    }
}
