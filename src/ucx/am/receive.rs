//! Handing messages to UCX's handlers.
#![allow(unsafe_code)]

use super::rendezvous;
use super::state::{Am, BUFFERED, TICKETED};
use crate::am::Message;
use crate::boundary::abort;
use crate::cpu::copy::copy;
use crate::span::{Span, SpanMut};
use crate::ucx::abi::AmHandler;
use crate::ucx::abi::flags::UCT_AM_ID_MAX;
use crate::ucx::base::objects::Iface;
use crate::ucx::quirks;

#[inline(always)]
pub fn deliver(iface: &Iface<Am>, Message { am_id, payload }: Message) {
    if quirks::is_plain(am_id) && !iface.traces() {
        call_in_place(iface.handler(am_id), payload);
    } else {
        deliver_marked(iface, am_id, payload);
    }
}

/// A long message that goes in place takes few steps: its receiver sets the pace.
#[inline(never)]
fn deliver_marked(iface: &Iface<Am>, marked: u8, payload: Span) {
    let (
        id,
        Am {
            receiver,
            descriptors,
            ..
        },
    ) = (marked & !BUFFERED, &iface.state);
    let (backlog, is_crowded) = (&receiver.backlog, receiver.traffic.is_crowded());
    if marked == quirks::READY_TO_SEND && !iface.traces() {
        rendezvous::deliver_request(iface, payload, || call_in_place(iface.handler(id), payload));
    } else if marked == id
        || !descriptors.trusts(id & !TICKETED, payload.len(), backlog, is_crowded)
    {
        deliver_any(iface, marked, payload);
    } else if quirks::is_plain(id) && !iface.traces() {
        call_in_place(iface.handler(id), payload);
    } else {
        deliver_any(iface, id, payload);
    }
}

#[inline(never)]
fn deliver_any(iface: &Iface<Am>, marked: u8, mut payload: Span) {
    let (id, is_ticketed) = (marked & !(BUFFERED | TICKETED), marked & TICKETED != 0);
    // The job would wait for the lost message for ever, or match its receive with the next.
    if usize::from(id) >= UCT_AM_ID_MAX || is_ticketed && payload.len() < 8 {
        abort(&"a message is corrupt: something has written to this process's shared memory");
    }
    let ticket = is_ticketed.then(|| {
        let mut number = [0; 8];
        copy(SpanMut::of(&mut number), payload.part(0, 8));
        payload = payload.part(8, payload.len() - 8);
        u64::from_ne_bytes(number)
    });
    if iface.traces() {
        iface.trace_message(false, id, payload);
    }
    let (handler, state) = (iface.handler(id), &iface.state);
    let call = || {
        let offer = || state.descriptors.offer(id, handler, payload, ticket);
        if marked & BUFFERED == 0 || !offer() {
            call_in_place(handler, payload);
            ticket.inspect(|&ticket| state.receiver.backlog.redeem(ticket));
        }
    };
    match id {
        quirks::WIREUP => quirks::deliver_wireup(call),
        quirks::READY_TO_SEND => rendezvous::deliver_request(iface, payload, call),
        quirks::FETCHED | quirks::READY_TO_RECEIVE => {
            state.access.context.outgoing.add(-1);
            // The peer's own request may follow. If ours cross, it is being written, and a poll would delay it.
            if !state.access.context.stager.is_crossing() {
                state.receiver.expect_long();
            }
            call();
        }
        _ => call(),
    }
}

#[inline(always)]
fn call_in_place(handler: AmHandler, payload: Span) {
    // SAFETY: the payload is valid during the call. Without the descriptor flag it is not kept.
    unsafe { (handler.cb)(handler.arg, payload.as_ptr().cast(), payload.len(), 0) };
}
