//! C++'s `new` and `delete`. The runtime's own call `malloc` and `free`, and so reach us anyway.
//! Those of jemalloc and tcmalloc do not.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::malloc::{self, deallocators};
use crate::heap::{self, SMALLEST};
use crate::next::{self, Address, hidden, name};

/// Whether `new` takes blocks from the heap by itself.
static SERVES: AtomicBool = AtomicBool::new(false);

macro_rules! operators {
    (
        new { $($new:ident($size:ident $(, $extra:ident)*) aligned $align:expr;)* }
        delete { $($delete:ident($($arg:ident),*))* }
    ) => {
        // None is hidden where the only C++ is in a library that was opened with RTLD_LOCAL.
        mod operator {
            use super::*;
            hidden! { resolve:
                $($new($size: usize $(, $extra: usize)*) -> Address {
                    let block = match $align {
                        1 => malloc::malloc($size.max(1)),
                        align => malloc::memalign(align, $size.max(1)),
                    };
                    if block != 0 {
                        return block;
                    }
                    // Only a runtime can call the new-handler, and throw.
                    match in_runtime(name!($new)) {
                        Some(new) => std::mem::transmute::<Address, Function>(new)($size $(, $extra)*),
                        None if stringify!($new).ends_with("nothrow_t") => 0,
                        None => std::process::abort(),
                    }
                })*
                $($delete(block: Address $(, $arg: usize)*) -> () { malloc::free(block) })*
            }
        }
        const NAMES: &[&CStr] = &[$(name!($new),)* $(name!($delete),)*];

        $(#[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $new($size: usize $(, $extra: usize)*) -> Address {
            #[inline(never)]
            unsafe extern "C-unwind" fn large($size: usize $(, $extra: usize)*) -> Address {
                let block = SERVES.load(Relaxed).then(|| heap::allocate($size, $align, false));
                // SAFETY: the caller keeps the operator's contract.
                block.flatten().unwrap_or_else(|| unsafe { operator::$new::call($size $(, $extra)*) })
            }
            // SAFETY: as above.
            unsafe {
                if $size < SMALLEST { operator::$new::call($size $(, $extra)*) } else { large($size $(, $extra)*) }
            }
        })*
        deallocators! { $($delete(block $(, $arg)*) or operator::$delete::call;)* }
    };
}

operators! {
    new {
        _Znwm(size) aligned 1;
        _Znam(size) aligned 1;
        _ZnwmRKSt9nothrow_t(size, tag) aligned 1;
        _ZnamRKSt9nothrow_t(size, tag) aligned 1;
        _ZnwmSt11align_val_t(size, align) aligned align;
        _ZnamSt11align_val_t(size, align) aligned align;
        _ZnwmSt11align_val_tRKSt9nothrow_t(size, align, tag) aligned align;
        _ZnamSt11align_val_tRKSt9nothrow_t(size, align, tag) aligned align;
    }
    delete {
        _ZdlPv() _ZdlPvm(size) _ZdlPvRKSt9nothrow_t(tag)
        _ZdaPv() _ZdaPvm(size) _ZdaPvRKSt9nothrow_t(tag)
        _ZdlPvSt11align_val_t(align) _ZdlPvmSt11align_val_t(size, align)
        _ZdaPvSt11align_val_t(align) _ZdaPvmSt11align_val_t(size, align)
        _ZdlPvSt11align_val_tRKSt9nothrow_t(align, tag)
        _ZdaPvSt11align_val_tRKSt9nothrow_t(align, tag)
    }
}

pub fn resolve() {
    operator::resolve();
}

/// Serves only in place of an allocator's operators. Those that a program has written for itself
/// must see every call.
pub fn choose() {
    let definer = |name| next::definer(libc::RTLD_NEXT, name);
    let serves =
        definer(c"_Znwm") == definer(c"malloc") && NAMES.iter().copied().all(next::is_ours);
    SERVES.store(serves, Relaxed);
}

fn in_runtime(name: &CStr) -> Option<Address> {
    [c"libstdc++.so.6", c"libc++.so.1"]
        .iter()
        .find_map(|runtime| {
            // SAFETY: nothing new is loaded.
            let library =
                unsafe { libc::dlopen(runtime.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            let found = (!library.is_null()).then(|| next::find(library, name))??;
            Some(found as Address)
        })
}
