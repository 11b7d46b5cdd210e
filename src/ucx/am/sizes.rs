//! The sizes of the program's messages, for the report, from the active messages that UCP makes of them.
//!
//! The headers are the same in every release. A message is counted by its sender, unless it goes by a
//! zero-copy operation, which its initiator counts.

use std::cell::Cell;

use crate::cpu::copy::copy;
use crate::report::counters::{Common, Counter, Counters};
use crate::span::{Span, SpanMut};
use crate::ucx::quirks::{EAGER_FIRST, EAGER_MIDDLE, EAGER_ONLY, RENDEZVOUS_DATA};

const EAGER_SYNC_ONLY: u8 = 6;
const EAGER_SYNC_FIRST: u8 = 7;
const STREAM_DATA: u8 = 15;
const PUT: u8 = 17;
const GET_REPLY: u8 = 19;
const AM_SINGLE: u8 = 23;
const AM_FIRST: u8 = 24;
const AM_SINGLE_REPLY: u8 = 26;
const AM_FIRST_PSN: u8 = 27;

/// Counts an active message's bytes, and the program's message if its length tells of that.
#[inline(always)]
pub fn count(counters: &Counters, id: u8, len: usize) {
    let header = match id {
        EAGER_ONLY | STREAM_DATA | GET_REPLY | AM_SINGLE if len >= Common::MESSAGE_HEADER_BYTES => {
            return counters.add_common(Common::Message, len - Common::MESSAGE_HEADER_BYTES);
        }
        AM_SINGLE_REPLY => 16,
        PUT => 20,
        EAGER_SYNC_ONLY => 24,
        _ => return counters.add(Counter::Queue, len),
    };
    counters.add(Counter::Queue, len);
    counters.add_message(len.saturating_sub(header));
}

/// What one endpoint knows of the long message that it is sending in fragments.
#[derive(Default)]
pub struct Fragments {
    next_offset: Cell<u64>,
    /// Its size, or for a rendezvous that of the last message.
    known_len: Cell<u64>,
    /// The bytes of a rendezvous so far: only its end shows its size. They go one after the other.
    uncounted: Cell<u64>,
}

impl Fragments {
    /// For an active message, which may be a part of a longer one, that is the first `len` bytes of `parts`.
    #[inline(always)]
    pub fn note<'a>(
        &self,
        counters: &Counters,
        (id, len): (u8, usize),
        parts: impl IntoIterator<Item = Span<'a>>,
    ) {
        let (header, at) = match id {
            EAGER_MIDDLE | RENDEZVOUS_DATA => (16, 8),
            EAGER_FIRST => (24, 8),
            EAGER_SYNC_FIRST => (40, 8),
            AM_FIRST | AM_FIRST_PSN => (8, len.wrapping_sub(8)),
            _ => return,
        };
        let Some(word) = (len >= header).then(|| word_at(at, parts)).flatten() else {
            return;
        };
        let bytes = (len - header) as u64;
        if !matches!(id, EAGER_MIDDLE | RENDEZVOUS_DATA) {
            self.next_offset.set(bytes);
            self.known_len.set(word);
            return counters.add_message(word as usize);
        }
        self.next_offset.set(word.wrapping_add(bytes));
        if id == RENDEZVOUS_DATA {
            if word == 0 {
                self.finish(counters);
            }
            self.uncounted.set(self.next_offset());
        }
    }

    #[inline(always)]
    pub fn next_offset(&self) -> u64 {
        self.next_offset.get()
    }

    #[inline(always)]
    pub fn likely_len(&self) -> u64 {
        self.next_offset().max(self.known_len.get())
    }

    /// Once a rendezvous is known to have ended.
    #[inline(never)]
    pub fn finish(&self, counters: &Counters) {
        if self.uncounted.get() > 0 {
            self.known_len.set(self.uncounted.take());
            counters.add_message(self.known_len.get() as usize);
        }
    }
}

#[inline(always)]
fn word_at<'a>(mut offset: usize, parts: impl IntoIterator<Item = Span<'a>>) -> Option<u64> {
    for part in parts {
        if offset + 8 <= part.len() {
            let mut word = [0; 8];
            copy(SpanMut::of(&mut word), part.part(offset, 8));
            return Some(u64::from_ne_bytes(word));
        }
        offset = offset.checked_sub(part.len())?;
    }
    None
}
