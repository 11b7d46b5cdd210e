//! Keeps our `madvise` from `dlsym(RTLD_DEFAULT, ...)`.
//!
//! UCX and Open MPI look it up that way, and write a jump over its code. Ours would never run again, and
//! their registration caches would miss the calls that the C library makes to its own.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use crate::next::{self, Dlsym};

/// It ends in a jump, since the next `dlsym` goes by its return address.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(scope: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {choose}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]",
        "bl {choose}",
        "mov x16, x0",
        "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}

unsafe extern "C" fn choose(scope: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the caller of `dlsym` passes a C string.
    let is_madvise = scope == libc::RTLD_DEFAULT && unsafe { CStr::from_ptr(name) } == c"madvise";
    if is_madvise && next::is_ours(c"madvise") {
        next_madvise
    } else {
        next::dlsym()
    }
}

extern "C" fn next_madvise(_: *mut c_void, _: *const c_char) -> *mut c_void {
    next::find(libc::RTLD_NEXT, c"madvise").unwrap_or_default()
}
