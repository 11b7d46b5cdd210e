//! Sizes as people type and read them.

const SUFFIXES: [(&str, usize); 3] = [("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];
/// MPI counts bytes in an `int`.
const LARGEST: usize = 1 << 30;

/// For clap: the size of a message.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let bytes = uct_xpshm::settings::size(text).filter(|bytes| (1..=LARGEST).contains(bytes));
    bytes.ok_or_else(|| "expected a size from 1 to 1g, such as 8, 64k or 4m".into())
}

pub fn size_text(bytes: usize) -> String {
    match SUFFIXES
        .iter()
        .find(|(_, unit)| bytes.is_multiple_of(*unit))
    {
        Some((letter, unit)) if bytes > 0 => format!("{} {letter}iB", bytes / unit),
        _ => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_from_one_byte_to_a_gibibyte() {
        assert_eq!(["1", "1GiB"].map(parse_size), [Ok(1), Ok(1 << 30)]);
        for text in ["0", "1025m", "inf"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written_exactly() {
        let texts = [8, 1000, 1536, 2048, 64 << 20].map(size_text);
        assert_eq!(texts, ["8 B", "1000 B", "1536 B", "2 KiB", "64 MiB"]);
    }
}
