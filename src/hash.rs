//! Hashes that every process of a job computes alike.

/// Spreads a number's bits over a word, for tables and checksums.
#[inline]
pub fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// A short hash of any text.
pub fn digest(text: &[u8]) -> u64 {
    text.iter()
        .fold(1, |hash, &byte| mix(hash ^ u64::from(byte)))
}
