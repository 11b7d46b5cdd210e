//! Huge pages. Ordinary memory often gets them, but shared memory only when it is collapsed.

use std::ffi::c_int;
use std::fs;

use crate::extents::Run;
use crate::pages::{Pages, errno};

const MADV_COLLAPSE: c_int = 25;
pub const HUGE_PAGE: usize = 2 << 20;

/// When the program's own allocator would get huge pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    Never,
    OnAdvice,
    Always,
}

impl Policy {
    pub fn of_system() -> Self {
        let modes = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        match modes.unwrap_or_default() {
            modes if modes.contains("[always]") => Self::Always,
            modes if modes.contains("[madvise]") => Self::OnAdvice,
            _ => Self::Never,
        }
    }
}

/// Tries it on a range that is not yet in use. It takes Linux 6.1.
pub fn can_collapse(pages: &Pages) -> bool {
    let run = 0..pages.count(HUGE_PAGE);
    let works = collapse(pages, &run);
    pages.release(&run);
    works
}

/// Gives memory to the huge pages that lie wholly in `run`, and keeps their bytes.
pub fn collapse(pages: &Pages, run: &Run) -> bool {
    let each = pages.count(HUGE_PAGE);
    let whole = run.start.next_multiple_of(each)..run.end / each * each;
    if whole.is_empty() || pages.advise(&whole, MADV_COLLAPSE) {
        return true;
    }
    // The kernel refuses a huge page of which no part has memory.
    let seed = |first| pages.advise(&(first..first + 1), libc::MADV_POPULATE_READ);
    errno() == libc::EINVAL
        && whole.clone().step_by(each).all(seed)
        && pages.advise(&whole, MADV_COLLAPSE)
}
