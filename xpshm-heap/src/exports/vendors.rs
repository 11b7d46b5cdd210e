//! The other functions to which a program may pass a block of `malloc`'s: C23's, jemalloc's and
//! tcmalloc's. Programs take their presence as leave to call them, so each works over any allocator.

use std::ffi::c_int;

use super::malloc::{self, deallocators};
use crate::heap;
use crate::next::{self, Address, hidden};

macro_rules! frees {
    ($($name:ident($($arg:ident),*))*) => {
        mod free {
            use super::*;
            hidden! { resolve:
                $($name(block: Address $(, $arg: usize)*) -> () { next::free::call(block) })*
            }
        }
        deallocators! { $($name(block $(, $arg)*) or free::$name::call;)* }
    };
}

frees! {
    free_sized(size) free_aligned_sized(align, size) cfree()
    dallocx(flags) sdallocx(size, flags)
    tc_free() tc_cfree() tc_free_sized(size)
    tc_delete() tc_delete_sized(size) tc_deletearray() tc_deletearray_sized(size)
}

mod other {
    use super::*;
    hidden! { resolve:
        sallocx(block: Address, flags: c_int) -> usize { next::malloc_usable_size::call(block) }
        xallocx(block: Address, size: usize, extra: usize, flags: c_int) -> usize {
            next::malloc_usable_size::call(block)
        }
        rallocx(block: Address, size: usize, flags: c_int) -> Address {
            move_with_flags(block, size, flags)
        }
        tc_malloc_size(block: Address) -> usize { next::malloc_usable_size::call(block) }
        tc_realloc(block: Address, size: usize) -> Address { next::realloc::call(block, size) }
    }
}

pub fn resolve() {
    free::resolve();
    other::resolve();
}

/// Exports functions that do `$ours` with a block of the heap's.
macro_rules! by_owner {
    ($($name:ident($block:ident $(, $arg:ident: $type:ty)*) $ours:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($block: Address $(, $arg: $type)*) -> usize {
            // SAFETY: the caller keeps the hidden function's contract.
            unsafe {
                match heap::holding($block) {
                    Some(_) => $ours,
                    None => other::$name::call($block $(, $arg)*),
                }
            }
        }
    )*};
}

by_owner! {
    sallocx(block, flags: c_int) { malloc::malloc_usable_size(block) }
    xallocx(block, size: usize, extra: usize, flags: c_int) { malloc::malloc_usable_size(block) }
    rallocx(block, size: usize, flags: c_int) { move_with_flags(block, size, flags) }
    tc_malloc_size(block) { malloc::malloc_usable_size(block) }
    tc_realloc(block, size: usize) { malloc::realloc(block, size) }
}

/// jemalloc's flags have the alignment's logarithm in six bits, and then a bit for zeroing.
unsafe fn move_with_flags(block: Address, size: usize, flags: c_int) -> Address {
    // SAFETY: the new block is ours until it is returned, and the caller's is live.
    unsafe {
        let new = next::memalign::call(1 << (flags & 0x3f).max(4), size);
        if new != 0 && flags & 0x40 != 0 {
            std::ptr::write_bytes(new as *mut u8, 0, next::malloc_usable_size::call(new));
        }
        malloc::move_to(new, block, size)
    }
}
