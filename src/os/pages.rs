//! What kind of memory a range of this process is, which an XPMEM attachment does not show.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use super::descriptor::with_spare;
use crate::error::{During, Result};

/// What holds for every page of a range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pages {
    pub range: Range<u64>,
    /// No other process can take them away, as it could by truncating a file.
    pub private: bool,
    pub writable: bool,
}

impl Pages {
    pub fn hold(&self, range: &Range<u64>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end
    }
}

/// Describes the whole mappings that hold `range`. With a hole, it is neither private nor writable.
/// It reads a long list, but allocates nothing.
pub fn describe(range: Range<u64>) -> Result<Pages> {
    // Nobody can write to the file of a program that runs.
    let program = std::fs::metadata("/proc/self/exe").map_or(0, |file| file.ino());
    with_spare(|| {
        let mut found: Option<Pages> = None;
        for_each_line("/proc/self/maps", |line| {
            let Some(next) = parse(line, program).filter(|next| next.range.end > range.start)
            else {
                return true;
            };
            let reached = found.as_ref().map_or(range.start, |found| found.range.end);
            if next.range.start > reached {
                return false;
            }
            let found = found.get_or_insert_with(|| next.clone());
            found.range.end = next.range.end;
            found.private &= next.private;
            found.writable &= next.writable;
            found.range.end < range.end
        })
        .during("reading /proc/self/maps")?;
        Ok(found.filter(|found| found.hold(&range)).unwrap_or(Pages {
            range: range.clone(),
            private: false,
            writable: false,
        }))
    })
}

fn parse(line: &[u8], program: u64) -> Option<Pages> {
    let mut fields = (line.split(|&byte| byte == b' ')).filter(|field| !field.is_empty());
    let mut field = |skipped| str::from_utf8(fields.nth(skipped)?).ok();
    let (start, end) = field(0)?.split_once('-')?;
    let (rights, inode) = (field(0)?, field(2)?.parse::<u64>().ok()?);
    let unshared = inode == 0 || inode == program || field(0) == Some("/anon_hugepage");
    Some(Pages {
        range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
        private: rights.ends_with('p') && unshared,
        writable: rights.starts_with("rw"),
    })
}

/// Passes the start of each line to `take`, until that returns false.
fn for_each_line(path: &str, mut take: impl FnMut(&[u8]) -> bool) -> std::io::Result<()> {
    let (mut file, mut block) = (File::open(path)?, [0; 4096]);
    let (mut line, mut len) = ([0; 128], 0);
    while let read @ 1.. = file.read(&mut block)? {
        for &byte in &block[..read] {
            if byte == b'\n' {
                if !take(&line[..std::mem::take(&mut len)]) {
                    return Ok(());
                }
            } else if len < line.len() {
                line[len] = byte;
                len += 1;
            }
        }
    }
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::shm::arena::Arena;

    fn kind(start: u64, len: u64) -> (bool, bool) {
        let pages = describe(start..start + len).unwrap();
        assert!(pages.hold(&(start..start + len)));
        (pages.private, pages.writable)
    }

    #[test]
    fn heap_constants_shared_memory_and_holes_are_told_apart() {
        let heap = std::hint::black_box(vec![1u8; 64]);
        let shared = Arena::new().unwrap().allocate(1).unwrap();
        assert_eq!(kind(heap.as_ptr() as u64, 64), (true, true));
        assert_eq!(kind(b"a constant".as_ptr() as u64, 4), (true, false));
        assert_eq!(kind(shared.mapping().span().address(), 8), (false, true));
        assert_eq!(kind(64, 8), (false, false));
        assert_eq!(kind(heap.as_ptr() as u64, 1 << 46), (false, false));
    }
}
