//! The C library's allocation functions.
//!
//! Each has its large blocks in a function apart, so that a small one costs a compare and a jump.

use std::ffi::c_int;
use std::ptr;

use crate::heap::{self, SMALLEST};
use crate::next::{self, Address};
use crate::pages::{page_size, set_errno};

/// A block of the program's own allocator moves to the heap only while that is a short copy.
const LARGEST_MOVED: usize = 1 << 20;

/// Exports functions that return a block of `$size` bytes, or leave it to `$next`.
macro_rules! allocators {
    ($($name:ident($($arg:ident),*) = ($size:expr, $align:expr, $zeroed:expr) or $next:path;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($arg: usize),*) -> Address {
            #[inline(never)]
            unsafe extern "C-unwind" fn large($($arg: usize),*) -> Address {
                // SAFETY: the caller keeps the hidden function's contract.
                heap::allocate($size, $align, $zeroed).unwrap_or_else(|| unsafe { $next($($arg),*) })
            }
            // SAFETY: as above.
            unsafe { if $size < SMALLEST { $next($($arg),*) } else { large($($arg),*) } }
        }
    )*};
}

/// Exports functions that free their first argument.
macro_rules! deallocators {
    ($($name:ident($block:ident $(, $arg:ident)*) or $next:path;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($block: Address $(, $arg: usize)*) {
            #[inline(never)]
            unsafe extern "C-unwind" fn large($block: Address $(, $arg: usize)*) {
                match heap::holding($block) {
                    Some(heap) => heap.free($block),
                    // SAFETY: the caller keeps the hidden function's contract.
                    None => unsafe { $next($block $(, $arg)*) },
                }
            }
            // SAFETY: as above.
            unsafe { if heap::may_hold($block) { large($block $(, $arg)*) } else { $next($block $(, $arg)*) } }
        }
    )*};
}
pub(super) use deallocators;

allocators! {
    malloc(size) = (size, 1, false) or next::malloc::call;
    calloc(count, size) = (count.saturating_mul(size), 1, true) or next::calloc::call;
    aligned_alloc(align, size) = (size, align, false) or next::aligned_alloc::call;
    memalign(align, size) = (size, align, false) or next::memalign::call;
    valloc(size) = (size, page_size(), false) or next::valloc::call;
    pvalloc(size) = (size, page_size(), false) or next::pvalloc::call;
}

deallocators! {
    free(block) or next::free::call;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(result: *mut Address, align: usize, size: usize) -> c_int {
    let is_ours = size >= SMALLEST && align >= size_of::<Address>();
    // SAFETY: the caller passes room for the result.
    unsafe {
        let Some(block) = is_ours
            .then(|| heap::allocate(size, align, false))
            .flatten()
        else {
            return next::posix_memalign::call(result, align, size);
        };
        result.write(block);
    }
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn realloc(block: Address, size: usize) -> Address {
    // SAFETY: the caller passes a live block, or null.
    unsafe {
        if size < SMALLEST && !heap::may_hold(block) {
            next::realloc::call(block, size)
        } else {
            reallocate_large(block, size)
        }
    }
}

#[inline(never)]
unsafe extern "C-unwind" fn reallocate_large(block: Address, size: usize) -> Address {
    // SAFETY: the caller passes a live block, or null.
    unsafe {
        match heap::holding(block) {
            Some(heap) if size == 0 => {
                heap.free(block);
                0
            }
            Some(heap) if heap.resize(block, size) => block,
            Some(_) => move_to(malloc(size), block, size),
            None if block == 0 => malloc(size),
            None => {
                let may_move = size >= SMALLEST
                    && heap::current().is_some()
                    && next::malloc_usable_size::call(block) < LARGEST_MOVED;
                match may_move.then(|| heap::allocate(size, 1, false)).flatten() {
                    Some(new) => move_to(new, block, size),
                    None => next::realloc::call(block, size),
                }
            }
        }
    }
}

/// Copies `old` to `new`, which has `size` bytes, and frees it. If `new` is null, `old` stays.
pub unsafe fn move_to(new: Address, old: Address, size: usize) -> Address {
    if new != 0 {
        // SAFETY: both are live blocks.
        unsafe {
            let len = size.min(malloc_usable_size(old));
            ptr::copy_nonoverlapping(old as *const u8, new as *mut u8, len);
            free(old);
        }
    }
    new
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn reallocarray(block: Address, count: usize, size: usize) -> Address {
    let Some(size) = count.checked_mul(size) else {
        set_errno(libc::ENOMEM);
        return 0;
    };
    // SAFETY: the contracts are the same.
    unsafe { realloc(block, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(block: Address) -> usize {
    match heap::holding(block) {
        Some(heap) => heap.usable_size(block),
        // SAFETY: the block is the next allocator's.
        None => unsafe { next::malloc_usable_size::call(block) },
    }
}
