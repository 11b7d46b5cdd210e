//! Records, as they travel between processes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::{Error, Result};
use crate::hash::mix;

/// Changes with any layout that two processes share. Different versions do not reach each other.
pub const VERSION: u8 = 10;
const MAGIC: [u8; 2] = *b"xs";

/// What a peer needs to find a process's arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub struct ProcessId {
    /// Public: it names the process's sockets. See [`OwnerId::new_token`](super::owner::OwnerId::new_token).
    pub token: u64,
    /// Random, and known only from addresses and keys.
    pub secret: u64,
    pub pid: i32,
    /// [`Self::NO_FILE`] if the arena is a segment.
    pub arena_fd: i32,
    /// The file's inode, or the segment's id.
    pub arena_number: u32,
}

impl ProcessId {
    pub const NO_FILE: i32 = -1;
}

/// Where an interface's shared memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub struct Address {
    pub process: ProcessId,
    pub offset: u64,
    pub len: u32,
    /// Which of the plugin's interfaces this is: they share a name, and must not be paired.
    pub kind: u32,
    /// Random, and also the first word there, since a later interface may get the same offset.
    pub serial: u64,
}

/// A record that travels behind a magic number, a version and a checksum.
pub trait Record: FromBytes + IntoBytes + Immutable + Sized {
    const TAG: u8;
    const NAME: &'static str;
    const PREFIX: [u8; 4] = [MAGIC[0], MAGIC[1], Self::TAG, VERSION];
    const PACKED_LEN: usize = 8 + size_of::<Self>();

    /// # Panics
    /// Unless `out` has [`Self::PACKED_LEN`] bytes.
    #[inline(always)]
    fn pack(&self, out: &mut [u8]) {
        out[..4].copy_from_slice(&Self::PREFIX);
        out[4..8].copy_from_slice(&checksum(self.as_bytes()));
        out[8..].copy_from_slice(self.as_bytes());
    }

    /// For a record that this process has just packed.
    #[inline(always)]
    fn peek(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes.get(8..)?).ok()
    }

    #[inline(always)]
    fn unpack(bytes: &[u8]) -> Result<Self> {
        let malformed = Error::Malformed(Self::NAME);
        let bytes = bytes.get(..Self::PACKED_LEN).ok_or(malformed)?;
        if bytes[..4] != Self::PREFIX || bytes[4..8] != checksum(&bytes[8..]) {
            return Err(malformed);
        }
        Self::read_from_bytes(&bytes[8..]).map_err(|_| malformed)
    }
}

impl Record for Address {
    const TAG: u8 = b'a';
    const NAME: &'static str = "address";
}

/// Guards against accidents, not against forgery. The words are mixed side by side, as a key is
/// checked for every large message.
#[inline(always)]
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let term = |word: [u8; 8], place: usize| {
        let product = u128::from(u64::from_ne_bytes(word)) * u128::from(mix(place as u64 + 1) | 1);
        product as u64 ^ (product >> 64) as u64
    };
    let ((words, rest), mut last) = (bytes.as_chunks(), [0; 8]);
    last[..rest.len()].copy_from_slice(rest);
    // An iterator's fold would stay out of line, and work out its factors each time.
    let mut sum = term(last, words.len());
    for (place, &word) in words.iter().enumerate() {
        sum = sum.wrapping_add(term(word, place));
    }
    ((sum ^ sum >> 32) as u32).to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rma::key::{BareKey, Key};

    fn refuses_all_damage<R: Record + PartialEq + std::fmt::Debug>() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20 {
            let mut packed = vec![0; R::PACKED_LEN];
            random.fill(&mut packed);
            let record = R::read_from_bytes(&packed[8..]).unwrap();
            record.pack(&mut packed);
            assert_eq!(R::unpack(&packed), Ok(record));
            for len in 0..packed.len() {
                assert_eq!(R::unpack(&packed[..len]), Err(Error::Malformed(R::NAME)));
            }
            for bit in 0..packed.len() * 8 {
                let mut damaged = packed.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(R::unpack(&damaged).is_err(), "bit {bit}");
            }
        }
    }

    #[test]
    fn a_cut_or_flipped_record_is_refused() {
        refuses_all_damage::<Address>();
        refuses_all_damage::<Key>();
        refuses_all_damage::<BareKey>();
    }
}
