//! Sizes as people type and read them.

const SUFFIXES: [(&str, usize); 3] = [("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];
/// MPI counts bytes in an `int`.
const LARGEST: usize = 1 << 30;

/// For clap: `4096`, `4k`, `4KB`, `4KiB`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let upper = text.trim().to_ascii_uppercase();
    let digits = upper.find(|c: char| !c.is_ascii_digit());
    let (number, suffix) = upper.split_at(digits.unwrap_or(upper.len()));
    let unit = match suffix {
        "" | "B" => Some(1),
        _ => SUFFIXES.iter().find_map(|&(letter, unit)| {
            matches!(suffix.strip_prefix(letter)?, "" | "B" | "IB").then_some(unit)
        }),
    };
    let bytes = unit.and_then(|unit| number.parse::<usize>().ok()?.checked_mul(unit));
    let bytes = bytes.filter(|bytes| (1..=LARGEST).contains(bytes));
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
    fn sizes_are_read_in_the_usual_spellings() {
        for text in ["65536", "65536b", "64k", "64K", "64KB", "64KiB"] {
            assert_eq!(parse_size(text), Ok(65536), "{text}");
        }
        for text in [
            "",
            "0",
            "k",
            "-1",
            "1.5k",
            "4x",
            "4kk",
            "2g",
            "99999999999999999g",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written_exactly() {
        let texts = [8, 1000, 1536, 2048, 64 << 20].map(size_text);
        assert_eq!(texts, ["8 B", "1000 B", "1536 B", "2 KiB", "64 MiB"]);
    }
}
