//! The sizes of the program's messages, for the report, from the active messages that UCP makes of them.
//!
//! The headers are the same in every release. A message is counted by its sender, unless it goes by a
//! zero-copy operation, which its initiator counts.

use crate::cpu::copy::copy;
use crate::report::counters::{Common, Counter, Counters};
use crate::span::{Span, SpanMut};
use crate::ucx::quirks::{EAGER_FIRST, EAGER_ONLY};

const EAGER_SYNC_ONLY: u8 = 6;
const EAGER_SYNC_FIRST: u8 = 7;
const RNDV_DATA: u8 = 12;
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

/// A part of a longer message, with the word of it that tells of the whole.
#[derive(Clone, Copy)]
pub enum Fragment {
    First { message_len: u64 },
    Rendezvous { offset: u64, len: usize },
}

impl Fragment {
    /// For an active message that is the first `len` bytes of `parts`.
    #[inline(always)]
    pub fn of<'a>(
        counters: &Counters,
        id: u8,
        len: usize,
        parts: impl IntoIterator<Item = Span<'a>>,
    ) -> Option<Self> {
        if !counters.is_reported || len < 16 {
            return None;
        }
        match id {
            EAGER_FIRST | EAGER_SYNC_FIRST => {
                word_at(8, parts).map(|message_len| Self::First { message_len })
            }
            AM_FIRST | AM_FIRST_PSN => {
                word_at(len - 8, parts).map(|message_len| Self::First { message_len })
            }
            RNDV_DATA => word_at(8, parts).map(|offset| Self::Rendezvous {
                offset,
                len: len - 16,
            }),
            _ => None,
        }
    }

    pub fn count(self, counters: &Counters) {
        match self {
            Self::First { message_len } => counters.add_message(message_len as usize),
            Self::Rendezvous { offset, len } => counters.grow_message(offset, len),
        }
    }
}

#[inline(never)]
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
