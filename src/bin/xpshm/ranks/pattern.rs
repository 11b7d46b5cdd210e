//! Bytes that show whether a whole message arrived, each byte in its place.

use anyhow::{Result, ensure};

fn word(seed: u64, index: usize) -> [u8; 8] {
    let unique = seed << 32 | index as u64;
    (unique.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)).to_le_bytes()
}

pub fn fill(buffer: &mut [u8], seed: u64) {
    let (whole, rest) = buffer.as_chunks_mut();
    for (index, chunk) in whole.iter_mut().enumerate() {
        *chunk = word(seed, index);
    }
    rest.copy_from_slice(&word(seed, whole.len())[..rest.len()]);
}

pub fn check(buffer: &[u8], seed: u64) -> Result<()> {
    let (whole, rest) = buffer.as_chunks();
    let mut chunks = whole.iter().enumerate();
    ensure!(
        chunks.all(|(index, chunk)| *chunk == word(seed, index))
            && word(seed, whole.len()).starts_with(rest),
        "wrong bytes arrived"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_stale_message_is_caught() {
        for length in [1, 7, 8, 9, 100] {
            let mut buffer = vec![0; length];
            fill(&mut buffer, 5);
            check(&buffer, 5).unwrap();
            assert!(check(&buffer, 6).is_err());
            for index in 0..length {
                buffer[index] ^= 1;
                assert!(check(&buffer, 5).is_err());
                buffer[index] ^= 1;
            }
        }
    }
}
