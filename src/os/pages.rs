//! What kind of memory an address holds, where XPMEM's windows need to know.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::os::host::page_size;

const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;

/// Whether a page of a process, named as in `/proc`, is anonymous and its own. False if that cannot
/// be read.
pub fn is_private(pid: impl Display, address: u64) -> bool {
    let mut entry = [0; 8];
    let at = address / page_size() as u64 * 8;
    File::open(format!("/proc/{pid}/pagemap"))
        .and_then(|file| file.read_exact_at(&mut entry, at))
        .is_ok()
        && u64::from_ne_bytes(entry) & (PRESENT | FILE_OR_SHARED) == PRESENT
}

/// Whether part of a range of this process can be read and not written. It reads a long list.
pub fn has_read_only(start: u64, len: u64) -> bool {
    let overlaps = |line: &str| {
        let (range, rights) = line.split_once(' ')?;
        let (from, to) = range.split_once('-')?;
        let [from, to] = [from, to].map(|text| u64::from_str_radix(text, 16).ok());
        Some(rights.starts_with("r-") && from? < start + len && start < to?)
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps)
        .lines()
        .any(|line| overlaps(line) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::arena::Arena;

    #[test]
    fn only_anonymous_pages_are_private() {
        let heap = std::hint::black_box(vec![1u8; 64]);
        let (_, shared) = Arena::new().unwrap().allocate(1).unwrap();
        shared
            .word(0)
            .store(1, std::sync::atomic::Ordering::Relaxed);
        assert!(is_private("self", heap.as_ptr() as u64));
        assert!(!is_private("self", shared.span().address()));
    }

    #[test]
    fn constants_are_read_only_and_the_heap_is_not() {
        let heap = std::hint::black_box(vec![1u8; 64]);
        assert!(has_read_only(b"a constant".as_ptr() as u64, 4));
        assert!(!has_read_only(heap.as_ptr() as u64, 64));
    }
}
