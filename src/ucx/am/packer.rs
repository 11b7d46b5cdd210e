//! Getting more than 8 KiB at a time out of the callbacks with which UCP packs a long message.
//!
//! An interface has one limit for all packed messages, and ours [must be low](MAX_BCOPY). But a
//! message's later fragments say where they belong, and UCP's handlers take them at any length.
#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::cpu::copy::copy;
use crate::span::{Span, SpanMut};
use crate::ucx::abi::PackCallback;
use crate::ucx::abi::ucp::{FRAGMENT_HEADER_BYTES as HEADER, PackContext};
use crate::ucx::quirks::MAX_BCOPY;

/// A datatype may stop short of the limit, at the last element that fits.
const NEARLY_FULL: usize = MAX_BCOPY - 32;

/// How a callback is made to pack more.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Widening {
    None,
    /// UCP's new protocols give it a [`PackContext`], whose limit is raised.
    ByLimit,
    /// The old ones give it the request, which it advances. So it is called again.
    ByRepeating,
}

#[derive(Clone, Copy)]
pub struct Packer {
    callback: PackCallback,
    argument: *mut c_void,
    widening: Widening,
}

impl Packer {
    /// # Safety
    /// UCX has passed both to the call of `am_bcopy` that is under way, and this does not outlast it.
    #[inline(always)]
    pub unsafe fn new(callback: PackCallback, argument: *mut c_void) -> Self {
        Self {
            callback,
            argument,
            widening: Widening::None,
        }
    }

    /// # Safety
    /// The call is UCP's, for an `EAGER_MIDDLE` or a `RENDEZVOUS_DATA`.
    #[inline(always)]
    pub unsafe fn of_later_fragment(self) -> Self {
        // SAFETY: where a context has its limit, a request has its id: 0, its own address, or odd.
        let widening = match unsafe { (*self.argument.cast::<PackContext>()).max_payload } {
            limit if limit == MAX_BCOPY - HEADER => Widening::ByLimit,
            id if id == 0 || id == self.argument.addr() => Widening::ByRepeating,
            _ => Widening::None,
        };
        Self { widening, ..self }
    }

    #[inline(always)]
    pub fn widens(self) -> bool {
        self.widening != Widening::None
    }

    /// Packs the message, which must then be sent, and returns its length.
    ///
    /// # Panics
    /// If the buffer is shorter than [`MAX_BCOPY`].
    #[inline(always)]
    pub fn pack(self, buffer: SpanMut) -> usize {
        let mut room = buffer.part(0, MAX_BCOPY);
        if self.widening == Widening::ByLimit {
            room = buffer;
            // SAFETY: the context is on our caller's stack, for the callback alone.
            unsafe { (*self.argument.cast::<PackContext>()).max_payload = room.len() - HEADER };
        }
        let len = self.call(room);
        match self.widening {
            Widening::ByRepeating => self.append(buffer, len),
            _ => len,
        }
    }

    /// Each further piece has a header too, for which the end of the last makes way.
    #[inline(never)]
    fn append(self, buffer: SpanMut, mut len: usize) -> usize {
        let mut piece = len;
        while piece >= NEARLY_FULL && len - HEADER + MAX_BCOPY <= buffer.len() {
            let (room, mut end) = (buffer.part(len - HEADER, MAX_BCOPY), [0; HEADER]);
            copy(SpanMut::of(&mut end), *room.part(0, HEADER));
            piece = self.call(room);
            copy(room.part(0, HEADER), Span::of(&end));
            len += piece.saturating_sub(HEADER);
        }
        len
    }

    #[inline(always)]
    fn call(self, room: SpanMut) -> usize {
        // SAFETY: the callback's limit is the length of `room`. Past a message's end it packs only a header.
        unsafe { (self.callback)(room.as_ptr().cast(), self.argument) }.min(room.len())
    }
}
