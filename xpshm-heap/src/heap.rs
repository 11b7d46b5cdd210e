//! Blocks: which ones are served, and where they go.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crate::extents::Run;
use crate::huge::{self, HUGE_PAGE, Policy};
use crate::lock::{Guard, Lock};
use crate::next::Address;
use crate::pages::{Pages, errno, set_errno};
use crate::space::Space;

/// Smaller blocks stay with the program's own allocator.
pub const SMALLEST: usize = 32 << 10;
/// The largest block for which huge pages, and memory for zeros that are only read, hardly count.
const MODEST: usize = 4 << 20;
/// The cache's bounds. The upper one holds a collective's scratch buffer, which glibc would map each time.
const CACHE_MIN: usize = 4 << 20;
const CACHE_MAX: usize = 128 << 20;
/// Shared pages are slower to come by than private ones. So a program that has given back twice
/// the budget within such a period gets large blocks only from the cache, for the rest of it.
const CHURN_PERIOD: Duration = Duration::from_secs(30);
const CACHE_LINE: usize = 64;
/// Blocks start at different lines of this span, so that arrays do not compete for cache sets.
const COLOUR_SPAN: usize = 4096;

static CURRENT: AtomicPtr<Heap> = AtomicPtr::new(ptr::null_mut());
/// The current heap's range again, so that `free` follows no pointer.
static BASE: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);

/// Blocks and bytes ever served, the most bytes in use at once, and large blocks passed on.
pub static STATS: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];

pub struct Heap {
    pub pages: Pages,
    /// Never held across a call that may allocate, and never taken in a forked child.
    state: Lock<State>,
    /// The thread that is forking, or 0. New blocks are then better off in memory that the kernel
    /// copies.
    pub forker: AtomicUsize,
    huge: Policy,
}

struct State {
    space: Space,
    serving: bool,
    largest: usize,
    /// The bytes that went back to the system in this period, and its start.
    churn: (usize, Instant),
}

impl State {
    fn churn(&mut self) -> &mut usize {
        if self.churn.1.elapsed() > CHURN_PERIOD {
            self.churn = (0, Instant::now());
        }
        &mut self.churn.0
    }
}

pub fn current() -> Option<&'static Heap> {
    // SAFETY: it is null, or a heap that is never freed.
    unsafe { CURRENT.load(Acquire).as_ref() }
}

/// False for nearly all that is not ours, and true for all that is.
#[inline(always)]
pub fn may_hold(address: Address) -> bool {
    address.wrapping_sub(BASE.load(Relaxed)) < LEN.load(Relaxed)
}

pub fn holding(address: Address) -> Option<&'static Heap> {
    current().filter(|heap| heap.pages.holds(address))
}

/// A block, unless the heap declines it.
pub fn allocate(size: usize, align: usize, zeroed: bool) -> Option<Address> {
    let block = current()?.allocate(size, align, zeroed);
    if block.is_none() {
        STATS[3].fetch_add(1, Relaxed);
    }
    block
}

impl Heap {
    /// Becomes the current heap, and serves.
    pub fn install(pages: Pages) -> Option<()> {
        let cache_max = pages.count(CACHE_MAX.min(pages.len / 2));
        let space = Space::new(pages.count(pages.len), pages.count(CACHE_MIN), cache_max)?;
        let (huge, largest) = match Policy::of_system() {
            policy if policy == Policy::Never || huge::can_collapse(&pages) => (policy, pages.len),
            _ => (Policy::Never, MODEST),
        };
        BASE.store(pages.base, Relaxed);
        LEN.store(pages.len, Relaxed);
        let heap = Self {
            pages,
            state: Lock::new(State {
                space,
                serving: true,
                largest,
                churn: (0, Instant::now()),
            }),
            forker: AtomicUsize::new(0),
            huge,
        };
        CURRENT.store(Box::into_raw(Box::new(heap)), Release);
        Some(())
    }

    /// Whether it is stopped, and has no block.
    pub fn is_retired(&self) -> bool {
        let state = self.state.lock();
        !state.serving && self.pages.bytes(state.space.free_pages()) == self.pages.len
    }

    pub fn resume(&self) {
        self.state.lock().serving = true;
    }

    /// With `all_touched`, any free page may have memory.
    pub fn stop(&self, all_touched: bool) {
        if !self.pages.is_private() {
            let mut state = self.state.lock();
            state.serving = false;
            if all_touched {
                state.space.cache_all();
            }
            self.trim(state);
        }
    }

    /// The lock, if a block of `size` may be served now.
    fn admit(&self, size: usize) -> Option<Guard<'_, State>> {
        if self.pages.is_private() || self.forker.load(Relaxed) != 0 {
            return None;
        }
        Some(self.state.lock()).filter(|state| state.serving && size <= state.largest)
    }

    fn allocate(&self, size: usize, align: usize, zeroed: bool) -> Option<Address> {
        if !align.is_power_of_two() || align > HUGE_PAGE || (zeroed && size > MODEST) {
            return None;
        }
        let colours = (COLOUR_SPAN - 1) & !(align.max(CACHE_LINE) - 1);
        let mut state = self.admit(size)?;
        let pages = self.pages.count(size + colours);
        let run = state.space.find(pages, self.pages.count(align))?;
        if size > MODEST && !state.space.is_cached(&run) && *state.churn() > 2 * self.pages.len {
            return None;
        }
        let is_zero = self.take(&mut state, &run, 1, size);
        self.pages.lengths[run.start].store(pages as u32, Relaxed);
        drop(state);

        // The same pages give the same address, which registration caches then know.
        let block = self.pages.address(run.start) + ((run.start * 23 * CACHE_LINE) & colours);
        if zeroed && !is_zero {
            // SAFETY: the block is not yet anyone else's.
            unsafe { ptr::write_bytes(block as *mut u8, 0, size) };
        }
        if self.huge == Policy::Always && size > MODEST {
            self.make_huge(&run);
        }
        Some(block)
    }

    /// Takes and counts `run`, and tells whether it holds only zeros.
    fn take(&self, state: &mut State, run: &Run, blocks: usize, bytes: usize) -> bool {
        let is_zero = state.space.take(run);
        self.pages.dump_through(run);
        let used = self.pages.len - self.pages.bytes(state.space.free_pages());
        // The lock keeps other writers out.
        let [all_blocks, all_bytes, peak, _] = &STATS;
        all_blocks.store(all_blocks.load(Relaxed) + blocks as u64, Relaxed);
        all_bytes.store(all_bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
        peak.store(peak.load(Relaxed).max(used as u64), Relaxed);
        is_zero
    }

    /// Uses huge pages if ordinary memory would on advice.
    pub fn make_huge(&self, run: &Run) {
        if self.huge != Policy::Never {
            let before = errno();
            huge::collapse(&self.pages, run);
            set_errno(before);
        }
    }

    /// Like glibc, it aborts on a block that was freed, or never allocated.
    fn run_of(&self, block: Address) -> Run {
        let first = self.pages.page(block);
        match self.pages.lengths[first].load(Relaxed) {
            0 => std::process::abort(),
            pages => first..first + pages as usize,
        }
    }

    pub fn usable_size(&self, block: Address) -> usize {
        self.pages.address(self.run_of(block).end) - block
    }

    pub fn free(&self, block: Address) {
        let run = self.run_of(block);
        self.pages.lengths[run.start].store(0, Relaxed);
        self.give(run);
    }

    /// Tries to change a block's size where it is.
    pub fn resize(&self, block: Address, size: usize) -> bool {
        if !(SMALLEST..=self.pages.len).contains(&size) {
            return false;
        }
        let run = self.run_of(block);
        let end = self.pages.page(block + size - 1) + 1;
        let set_length = || self.pages.lengths[run.start].store((end - run.start) as u32, Relaxed);
        if end < run.end {
            set_length();
            self.give(end..run.end);
        } else if end > run.end {
            let more = run.end..end;
            let Some(mut state) = self.admit(size) else {
                return false;
            };
            if !state.space.is_free(&more) {
                return false;
            }
            self.take(&mut state, &more, 0, self.pages.bytes(more.len()));
            set_length();
            drop(state);
            if self.huge == Policy::Always && size > MODEST {
                let each = self.pages.count(HUGE_PAGE);
                self.make_huge(&(run.start.max(run.end / each * each)..end));
            }
        }
        true
    }

    fn give(&self, run: Run) {
        let before = errno();
        self.pages.reset_rights(&run);
        if self.pages.is_private() {
            self.pages.empty(&run);
        } else {
            let mut state = self.state.lock();
            state.space.give(run);
            self.trim(state);
        }
        set_errno(before);
    }

    /// Gives back to the system what the cache may not keep.
    fn trim<'a>(&'a self, mut state: Guard<'a, State>) {
        loop {
            let all = !state.serving;
            let Some(run) = state.space.evict(all) else {
                return;
            };
            *state.churn() += self.pages.bytes(run.len());
            drop(state);
            self.pages.release(&run);
            state = self.state.lock();
            state.space.give_empty(run);
        }
    }
}
