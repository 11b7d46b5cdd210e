//! The definitions that ours hide: those of the program's own allocator, and of the C library.
//!
//! Each is a module with a `call`, which is one jump through a pointer. The pointer starts at a
//! stub that looks up the whole group, since calls arrive before any constructor has run.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// An address, as C passes a pointer.
pub type Address = usize;
pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
pub type Handler = Option<unsafe extern "C" fn()>;

/// Defines a module for each function, and `$resolve`, which looks them all up. A function's
/// block stands in for it where no later library has it.
macro_rules! hidden {
    ($resolve:ident: $($name:ident($($arg:ident: $type:ty),*) -> $result:ty $absent:block)*) => {
        $(#[allow(non_snake_case, unused_variables, unused_unsafe, clippy::too_many_arguments)]
        pub mod $name {
            use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
            #[allow(unused_imports)]
            use super::*;

            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            static TARGET: AtomicPtr<()> = AtomicPtr::new(first as *mut ());

            #[inline(always)]
            pub unsafe fn call($($arg: $type),*) -> $result {
                // SAFETY: the target has this signature, and the caller keeps its contract.
                unsafe { std::mem::transmute::<*mut (), Function>(TARGET.load(Relaxed))($($arg),*) }
            }

            unsafe extern "C-unwind" fn first($($arg: $type),*) -> $result {
                super::$resolve();
                // SAFETY: as for `call`. The target is still this stub only within the lookup.
                unsafe {
                    if TARGET.load(Relaxed) == first as *mut () {
                        absent($($arg),*)
                    } else {
                        call($($arg),*)
                    }
                }
            }

            unsafe extern "C-unwind" fn absent($($arg: $type),*) -> $result {
                // SAFETY: a stand-in has the contract of the function that it stands in for.
                unsafe { $absent }
            }

            pub(super) fn resolve() {
                let found = $crate::next::find(libc::RTLD_NEXT, $crate::next::name!($name));
                TARGET.store(found.map_or(absent as *mut (), |found| found.cast()), Relaxed);
            }
        })*

        pub fn $resolve() {
            static BEGUN: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
            if !BEGUN.swap(true, std::sync::atomic::Ordering::Relaxed) {
                $($name::resolve();)*
            }
        }
    };
}

macro_rules! name {
    ($name:ident) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}
pub(crate) use {hidden, name};

// The C library has all of these, so looking them up allocates nothing, and may happen while the
// next allocator starts. Before glibc 2.34 `dlsym` does try `calloc`, but can do without.
hidden! { resolve_libc:
    malloc(size: usize) -> Address { 0 }
    free(block: Address) -> () {}
    realloc(block: Address, size: usize) -> Address { 0 }
    posix_memalign(block: *mut Address, align: usize, size: usize) -> c_int { libc::ENOMEM }
    aligned_alloc(align: usize, size: usize) -> Address { 0 }
    memalign(align: usize, size: usize) -> Address { 0 }
    valloc(size: usize) -> Address { 0 }
    pvalloc(size: usize) -> Address { 0 }
    malloc_usable_size(block: Address) -> usize { 0 }
    madvise(start: Address, len: usize, advice: c_int) -> c_int { -1 }
    mprotect(start: Address, len: usize, rights: c_int) -> c_int { -1 }
    mlockall(flags: c_int) -> c_int { -1 }
    fork() -> c_int { -1 }
    clone(run: Address, stack: Address, flags: c_int, arg: usize, a: usize, b: usize, c: usize)
        -> c_int { -1 }
    syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize)
        -> c_long { -1 }
    pthread_attr_setstack(attributes: Address, stack: Address, size: usize) -> c_int { libc::EINVAL }
    __register_atfork(prepare: Handler, parent: Handler, child: Handler, owner: Address)
        -> c_int { libc::ENOMEM }
    calloc(count: usize, size: usize) -> Address { 0 }
}

/// The `dlsym` that ours hides. Only `dlvsym` can find one, and that finds the C library's.
pub fn dlsym() -> Dlsym {
    const FIRST_VERSION: &CStr = match cfg!(target_arch = "x86_64") {
        true => c"GLIBC_2.2.5",
        false => c"GLIBC_2.17",
    };
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the C library has that version, and all that bear the name have this signature.
    unsafe {
        let function = |address| std::mem::transmute::<*mut c_void, Dlsym>(address);
        if NEXT.load(Relaxed).is_null() {
            let name = c"dlsym".as_ptr();
            let of_libc = function(libc::dlvsym(libc::RTLD_NEXT, name, FIRST_VERSION.as_ptr()));
            NEXT.store(of_libc(libc::RTLD_NEXT, name), Relaxed);
        }
        function(NEXT.load(Relaxed))
    }
}

/// The definition of `name` in `scope`, as `dlsym` takes it.
pub fn find(scope: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string, and callers pass a valid scope.
    let found = unsafe { dlsym()(scope, name.as_ptr()) };
    if found.is_null() {
        // SAFETY: no precondition. It keeps our failure from the program's next `dlerror`.
        unsafe { libc::dlerror() };
    }
    (!found.is_null()).then_some(found)
}

/// Where the library that defines `name` in `scope` is loaded.
pub fn definer(scope: *mut c_void, name: &CStr) -> Option<Address> {
    library_at(find(scope, name)?)
}

/// Whether the program's calls to `name` reach us first.
pub fn is_ours(name: &CStr) -> bool {
    let here = library_at(is_ours as *mut c_void);
    definer(libc::RTLD_DEFAULT, name).is_none_or(|first| Some(first) == here)
}

/// `None` for the stub of an executable that only takes a function's address.
fn library_at(address: *mut c_void) -> Option<Address> {
    const RTLD_DL_SYMENT: c_int = 1;
    let mut symbol: *const libc::Elf64_Sym = std::ptr::null();
    // SAFETY: zeros are a valid `Dl_info`, and the symbol is null or in a loaded library's table.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr1(address, &mut info, (&raw mut symbol).cast(), RTLD_DL_SYMENT);
        let defined = symbol.as_ref().is_none_or(|symbol| symbol.st_shndx != 0);
        defined.then_some(info.dli_fbase as Address)
    }
}
