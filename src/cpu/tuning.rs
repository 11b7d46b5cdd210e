//! Every constant that decides speed and nothing else. Two processes need not agree on any of them.
//!
//! A name ends in its unit, unless its type has one. The tag says on which processor the value was
//! measured; "by reason" marks a bound that was not. `docs/tuning.md` has the reasons.

use std::time::Duration;

use super::arch::{amd_family, is_intel};
use super::routines::ZEN_5;

/// Whose measurements decide where rendezvous, and the sharing of a copy, begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwitchPoints {
    /// Ours, from AMD's Zen 3 to Zen 5.
    Zen,
    /// The same where most memory is on huge pages, which the kernel reads much sooner.
    ZenHuge,
    /// Ours, from Intel's Ice Lake.
    Intel,
    /// Those of UCX's own transports.
    Ucx,
}

impl SwitchPoints {
    /// Ours only on the kinds of processor where they were measured.
    pub fn of_processor(has_huge_pages: impl FnOnce() -> bool) -> Self {
        const FIRST_ZEN: u32 = 0x17;
        match amd_family() {
            Some(FIRST_ZEN..) if has_huge_pages() => Self::ZenHuge,
            Some(FIRST_ZEN..) => Self::Zen,
            _ if is_intel() => Self::Intel,
            _ => Self::Ucx,
        }
    }

    /// As in `UCX_XPSHM_SWITCH_POINTS`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Zen => "zen",
            Self::ZenHuge => "zen-huge",
            Self::Intel => "intel",
            Self::Ucx => "ucx",
        }
    }

    /// The smallest shared copy. (Zen 4; elsewhere by reason)
    pub(crate) fn sharing_bytes(self) -> usize {
        match self {
            Self::Zen | Self::ZenHuge => 16 << 10,
            Self::Intel | Self::Ucx => 128 << 10,
        }
    }

    /// Whether two plain copies can beat the kernel's one. On Ice Lake they lose.
    pub(crate) fn copies_twice(self) -> bool {
        matches!(self, Self::Zen | Self::ZenHuge)
    }
}

/// How payloads are best written to a ring. Zen 5's string copy takes whole lines without fetching them,
/// which leaves little to gain by pre-writing them, or by going past the caches.
pub struct Writing {
    /// Whether a payload's lines are worth pre-writing.
    pub prewrites_rings: bool,
    /// The shortest payload that we copy for a far receiver through memory: in a stream, and otherwise.
    pub non_temporal_bytes: [usize; 2],
}

impl Writing {
    /// (Zen 3 and Zen 4)
    pub const BY_VECTORS: Self = Self {
        prewrites_rings: true,
        non_temporal_bytes: NON_TEMPORAL_PACK_BYTES,
    };
    /// (Zen 5)
    pub const BY_STRINGS: Self = Self {
        prewrites_rings: false,
        non_temporal_bytes: [10 << 10; 2],
    };

    pub fn of_processor() -> &'static Self {
        match amd_family() {
            Some(ZEN_5..) => &Self::BY_STRINGS,
            _ => &Self::BY_VECTORS,
        }
    }
}

// Copies

/// From here, string instructions beat vectors where they are fast at all. (Zen 5)
pub const STRING_COPY_BYTES: usize = (4 << 10) + 128;
/// The same for a message's bytes, whose lines another core has just had. (Zen 5)
pub const STRING_MESSAGE_BYTES: usize = (2 << 10) + 128;
/// A transfer of half the last-level cache goes past it, with that size held between these. (Zen 4)
pub const NON_TEMPORAL_COPY_BYTES: (usize, usize) = (4 << 20, 16 << 20);

// Polling

/// How often the receiver's sets of busy senders are aged. (Zen 4)
pub const BEAT_POLLS: u32 = 1024;
/// How often a polled interface does its housekeeping. (By reason)
pub const TICK: Duration = Duration::from_millis(100);
/// The most that one poll takes from one sender. (Zen 4)
pub const BATCH_MESSAGES: u64 = 64;
/// A poll of the FIFO ends with a whole message of more than this. (Zen 5)
pub const LAST_OF_POLL_BYTES: usize = 2 << 10;
/// A packed fragment with more to come: one of UCP's, and two under one header. (By reason)
pub const PACKED_FRAGMENT_BYTES: [usize; 2] = [8 << 10, (16 << 10) - 16];
/// It may end this much sooner, at the last element that fits. (By reason)
pub const FRAGMENT_SLACK_BYTES: usize = 32;
/// While messages come in, a sender polls again after so many widened fragments. (Zen 5)
pub const FRAGMENTS_BETWEEN_POLLS: u32 = 2;
/// While some fastboxes are quiet, so many polls in a row look only at the busy one. (Zen 4)
pub const QUICK_POLLS: u32 = 3;
/// While several are busy, a quick poll looks at the quiet ones too, if all are at most so many. (By reason)
pub const SCANNED_FASTBOXES: u32 = 8;
/// A receiver spares its senders their fence after so long awake: at first, and if it often sleeps. (By reason)
pub const UNFENCED_AFTER_BEATS: [u16; 2] = [4, 4096];
/// A sender that finds no room so many times in a row asks the receiver to look for dead ones. (By reason)
pub const STARVED_REFUSALS: u32 = 4096;
/// Looking for dead senders costs system calls. (By reason)
pub const DEAD_SEARCH_INTERVAL: Duration = Duration::from_millis(50);

// Waiting for a reply, in turns of an empty loop, of about a clock cycle each

/// The longest delay before the first look. (Zen 4)
pub const POLL_DELAY_TURNS: u32 = 2048;
/// What a hit takes off the delay, and what a miss adds: one first look in five comes early. (Zen 4)
pub const POLL_DELAY_STEP_TURNS: [u32; 2] = [2, 8];
/// A reply that is not there after so many more looks is not worth timing. (Zen 4)
pub const POLL_DELAY_LOOKS: u32 = 1024;
/// After slow replies, the most requests in a row that go untimed. (Zen 4)
pub const UNTIMED_MESSAGES: u32 = 255;
/// After so many waits, one begins with a look, to see whether messages cross. (Zen 3)
pub const EARLY_LOOK_EVERY_MESSAGES: u8 = 127;
/// While they do, the most that are taken to cross without being seen to. (Zen 3)
pub const CROSSING_MESSAGES: u8 = 16;
/// And once that many are, how many go by before the next check. (Zen 3)
pub const UNCHECKED_CROSSING_MESSAGES: u32 = 15;

// Fetching and pre-writing cache lines

/// More than so many one way, with none the other way, are a stream. (Zen 4)
pub const CONVERSATION_MESSAGES: u32 = 2;
/// A run of more than this is not just one message's fragments. (By reason)
pub const LONG_RUN_MESSAGES: u32 = 16;
/// Through the FIFO, so many short messages of such a run go between two checks for its end. (Zen 5)
pub const TRUSTED_STREAM_MESSAGES: u8 = 15;
/// What a short message needs of its endpoint lies within this much. (Zen 5)
pub const SENDER_PREFETCH_BYTES: usize = 448;
/// A payload of up to this size is polled together with its slot. (Zen 4)
pub const POLLED_PAYLOAD_BYTES: usize = (2 << 10) + 128;
/// The same where messages cross. (Zen 3)
pub const POLLED_CROSSING_BYTES: usize = 384;
/// A crossing payload of more than this goes round its whole ring. (Zen 3)
pub const LONG_CROSSING_BYTES: usize = 1536;
/// Of a longer one, this much is fetched while its handler is matching it. (Zen 5)
pub const LONG_PREFETCH_BYTES: usize = 4 << 10;
/// In a stream, a payload of up to this size is fetched early, by both ends. (Zen 3)
pub const STREAM_PREFETCH_BYTES: usize = 1536;
/// Where senders do not pre-write, a streamed payload of up to this size is fetched while it is matched. (Zen 5)
pub const UNPREWRITTEN_PREFETCH_BYTES: usize = 10 << 10;
/// After so many in a row from the FIFO, its senders are taken to be as many ahead. (Zen 3)
pub const READ_AHEAD_MESSAGES: u64 = 6;
/// About as much as a core can have on the way at once. (Zen 4)
pub const IN_FLIGHT_BYTES: usize = 1024;
/// A stream pre-writes the lines of so many messages at once, as their trips then overlap. (Zen 3)
pub const PREWRITE_MESSAGES: u64 = 8;
/// A shorter payload starts on a cache line, and a longer one at its source's alignment. (Zen 4)
pub const UNSKEWED_BYTES: usize = 640;
/// Pre-written bursts of up to this size keep to the first part of their ring. (Zen 4)
pub const SHORT_BURST_BYTES: usize = 10 << 10;
/// That first part. (Zen 4)
pub const RING_START_BYTES: usize = if cfg!(loom) { 0 } else { 84 << 10 };
/// What a burst adds to the count of haste if it comes before its pre-writing; others take off 1. (Zen 3)
pub const HASTE_POINTS: u8 = 16;
/// Pre-writing waits this long for a receiver that is reading. Each look at that takes a line from it. (Zen 3)
pub const PREWRITE_WAIT_POLLS: u8 = 28;
/// A packed message is long from here. (Zen 4)
pub const LONG_PACK_BYTES: usize = 1500;
/// A packed message from the first size would push a whole ring out of the caches, and keeps to the second. (Zen 3)
pub const SHORT_RING_BYTES: (u64, usize) = (3 << 20, 512 << 10);
/// A packed rendezvous goes in at least so many fragments, as far as their limits allow. (Zen 5)
pub const RENDEZVOUS_FRAGMENTS: usize = 8;
/// After a long one, so many more are expected to be long. (By reason)
pub const LONG_PACK_MESSAGES: u8 = 2;

// Distant cores

/// A load of the receiver's line takes longer only if it is on another core complex: 70 ns. (Zen 4)
pub const FAR_LOAD_TICKS: u64 = 180;
/// So many slow loads make it far, and one fast load halves the count. (Zen 4)
pub const FAR_SAMPLES: u8 = 4;
/// Between timed loads: in doubt, and when sure. (Zen 4)
pub const SAMPLE_EVERY_MESSAGES: [u8; 2] = [4, 48];
/// The shortest packed payload that goes to a far receiver through memory: in a stream, and otherwise. (Zen 4)
pub const NON_TEMPORAL_PACK_BYTES: [usize; 2] = [1500, 3000];
/// From here the receiver reads such a payload in several streams at once. (Zen 4)
pub const PULLED_BYTES: usize = 8 << 10;
/// From here a packed message comes from memory, and the second copy costs more than it saves. (Zen 3)
pub const HUGE_PACK_BYTES: u64 = 6 << 20;
/// Such payloads keep to this much of a ring while the receiver keeps up. (Zen 4)
pub const NON_TEMPORAL_RING_BYTES: usize = 272 << 10;

// Fastboxes

/// A sender without a fastbox looks for one this often. (By reason)
pub const LEASE_MESSAGES: u32 = if cfg!(loom) { 1 } else { 16 };
/// Unless its worker has meanwhile received this many through the FIFO, from a crowd. (By reason)
pub const CROWD_MESSAGES: u32 = 40 * LEASE_MESSAGES;
/// Or unless more than this many such senders share the receiver's FIFO. (Zen 3)
pub const LEASING_SENDERS: u32 = 8;
/// In either case it lets so many go by before it counts again. The period is then a prime, so that
/// it keeps in step with no pattern of traffic. (Zen 5)
pub const CROWD_PAUSE_MESSAGES: u32 = 149 - LEASE_MESSAGES;
/// A process that has met more peers than this is on a full node. (By reason)
pub const CROWD_PEERS: usize = 16;
/// There, a sender uses only this much of a ring: memory and cache are shared by many. (By reason)
pub const CROWDED_RING_BYTES: usize = 128 << 10;
/// In a conversation, a payload of up to this size is then pre-written on any processor. (Zen 5)
pub const CROWDED_PREWRITE_BYTES: usize = (4 << 10) + 128;
/// And the memory of large cells, and of the stage, goes back after so many ticks without them. (By reason)
pub const LULL_TICKS: u64 = 2;
/// Neighbouring fastboxes start their rounds of the cells this far apart. (Zen 3)
pub const STRIDE_CELLS: u32 = 11;
/// Mailboxes differ in length by up to this much: at even distances, they would share few sets of the TLB. (Zen 3)
/// It fits in the room that their alignment leaves.
pub const MAILBOX_PADDING_BYTES: usize = 1 << 20;

// Receive descriptors

/// After so many long messages that a handler did not keep, most are given to it in place: with few peers,
/// and with a crowd. (Zen 4; by reason)
pub const UNKEPT_MESSAGES: [u16; 2] = [16, 2048];
/// One in so many is still offered. It is a prime, so that no pattern of traffic avoids it. (By reason)
pub const OFFER_EVERY_MESSAGES: u16 = 127;
/// While handlers keep this much, all are offered, so that the backlog is counted truly. (By reason)
pub const COUNTED_BACKLOG_BYTES: usize = 256 << 10;

// One-sided transfers

/// Up to here, a few page faults in an attachment cost no more than a system call. (By reason)
pub const SMALL_TRANSFER_BYTES: usize = 16 << 10;
/// No page fault is this quick. (By reason)
pub const FAULTLESS_LOAD: Duration = Duration::from_nanos(300);
/// When a small operation faults, this much around it is mapped and asked about at once. (By reason)
pub const FAULT_AHEAD_BYTES: u64 = 256 << 10;
/// After a buffer has shown that its pages stay, about this much goes without another probe. (By reason)
pub const REUSE_TRUSTED_BYTES: usize = 1 << 20;
/// A get that the kernel would be slow at is shifted: from the first size, in pieces of the second. (Zen 3)
pub const SHIFTED_GET_BYTES: (usize, usize) = (4 << 10, 128 << 10);
/// A mapped transfer is shared from this many times `UCX_XPSHM_COOPERATE_MIN`. (Zen 4)
pub const MAPPED_SHARING_FACTOR: usize = 4;
/// From here one mapped copy beats the queue for a blocking send: of bytes that the peer has had, and of any. (Zen 5)
pub const MAPPED_BLOCKING_SEND_BYTES: [usize; 2] = [32 << 10, 80 << 10];
/// Up to here a shared transfer is two halves: a system call costs as much as copying 10 KiB. (Zen 4)
pub const HALVES_BYTES: usize = 1 << 20;
/// The smallest and largest later chunk. The largest is how long one end can hold up the other. (Zen 4)
pub const CHUNK_BYTES: (usize, usize) = (64 << 10, 4 << 20);
/// How often to look for the helper's last chunk before leaving that to later polls. (Zen 4)
pub const HELPER_WAIT_LOOKS: usize = 100;
/// The shortest and the longest rendezvous that may be staged. A longer get may be relayed. (Zen 3)
pub const STAGED_BYTES: (usize, usize) = (16 << 10, 512 << 10);
/// The longest where the kernel pins pages cheaply: with traffic one way, and both ways. (Zen 5)
pub const CHEAPLY_PINNED_BYTES: [usize; 2] = [256 << 10, 112 << 10];
/// There, a far receiver is not helped with bytes that it has had: up to here, and in a stream. (Zen 5)
pub const UNSHARED_BYTES: [usize; 2] = [224 << 10, 1 << 20];
/// From here NumPy asks for huge pages, so pinning is timed apart. (By reason)
pub const HUGE_ARRAY_BYTES: usize = 4 << 20;
/// Pinning a page is dear from here: about half of what copying it takes. (Zen 5)
pub const DEAR_PINNING_TICKS: u64 = 100;
/// How often to look for the next piece of a staged or relayed copy before going to the buffer itself. (Zen 3)
pub const STAGE_WAIT_LOOKS: usize = 200;
/// The most that a stream's gets fetch in one system call. (Zen 5)
pub const BATCH_BYTES: usize = 2 << 20;
/// They wait for more for at most so many polls: a receiver takes a stream's first messages singly. (By reason)
pub const BATCH_WAIT_POLLS: u8 = CONVERSATION_MESSAGES as u8;
/// An offer is a stream's if so many before it, to the same peer, are still open. (By reason)
pub const STREAM_OFFERS: u32 = 2;
/// Places for released keys: enough for the neighbours in a grid. (By reason)
pub const SPARE_KEYS: usize = 32;
/// So many buffers are remembered as offered to a peer, and so likely to be in its cache. (By reason)
pub const OFFERED_BUFFERS: usize = 4;
/// Up to here even those are staged for a far peer, if traffic goes one way. (Zen 3)
pub const RESTAGED_BYTES: usize = 112 << 10;
/// It goes both ways for so many offers after two have crossed. (By reason)
pub const CROSSING_OFFERS: u8 = 16;
/// After so many unhelped transfers in a row, the pause before the next offer stops doubling. (Zen 4)
pub const UNHELPED_TRANSFERS: u8 = 6;
/// When a delegated put wakes its target's service thread: at first, and again. (By reason)
pub const PUT_WAKE_AFTER: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(20)];

// Relayed gets

/// When gets are not relayed. Each period is a power of two, so that two ranks' trials meet.
pub struct RelaySchedule {
    /// The first so many in so many time the kernel.
    pub unrelayed: (u64, u64),
    /// A ring that loses rests until a multiple of so many: at first, and if it goes on losing.
    pub rests: [u64; 3],
}

impl RelaySchedule {
    /// Where the bytes fit in the caches, the kernel's copy takes a dozen rounds to reach its speed. (Zen 5)
    pub fn of(bytes: usize) -> &'static Self {
        match bytes < 8 << 20 {
            true => &Self {
                unrelayed: (16, 512),
                rests: [32, 128, 512],
            },
            false => &Self {
                unrelayed: (3, 128),
                rests: [8, 32, 128],
            },
        }
    }
}

/// The ring is held against the fastest of the last so many. (By reason)
pub const TIMED_GETS: usize = 3;
/// The ring is judged after each segment of up to this size: on trial, and when trusted. (Zen 5)
pub const RELAY_SEGMENT_BYTES: [usize; 2] = [2 << 20, 8 << 20];
/// It wins one by being so many times as fast. (Zen 5)
pub const RELAY_MARGIN: f32 = 1.03;
/// It is forgiven so many losses: at a trial, which finds it cold, and once it keeps winning. (Zen 5)
pub const RELAY_TRUST_SEGMENTS: (u8, u8) = (1, 4);
/// During a get of its own, a process feeds this much more than it has been fed. (Zen 5)
pub const RELAY_CREDIT_BYTES: usize = 192 << 10;
/// A relayed get goes past the caches from so many times the size at which a mapped one does. (Zen 5)
pub const RELAY_NON_TEMPORAL_FACTOR: usize = 2;
/// A reader that is not fed has the kernel read so many pieces, and each next time so many times more. (Zen 5)
pub const UNFED_PIECES: u8 = 4;

// Many ranges

/// How far ahead of the copy ranges are prefetched. (Zen 4)
pub const PREFETCH_RANGES: usize = 12;
/// How much of each. (Zen 4)
pub const PREFETCH_RANGE_BYTES: usize = 512;
/// A gather reads neighbours as one if it has this many ranges. (Zen 4)
pub const DENSE_RANGES: usize = 64;
/// And if none is longer than this. (Zen 4)
pub const DENSE_RANGE_BYTES: usize = 2 << 10;
/// What it reads at once: small enough for the cache. (Zen 4)
pub const DENSE_BOUNCE_BYTES: usize = 64 << 10;
