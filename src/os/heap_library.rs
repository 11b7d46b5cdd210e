//! `libxpshm_heap.so`, if it has been preloaded.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute_copy;

use crate::span::SpanMut;

#[derive(Clone, Copy)]
pub struct HeapLibrary {
    start: unsafe extern "C" fn(*mut u8, usize) -> c_int,
    stop: extern "C" fn(),
    stats: extern "C" fn(&mut Stats),
    declined: extern "C" fn() -> *const c_char,
}

#[derive(Default)]
#[repr(C)]
pub struct Stats {
    pub blocks: u64,
    pub bytes: u64,
    pub peak_bytes: u64,
    pub declined_blocks: u64,
}

impl HeapLibrary {
    pub fn find() -> Option<Self> {
        // SAFETY: the library defines these names with these types, and is never unloaded.
        unsafe {
            Some(Self {
                start: function(c"xpshm_heap_start")?,
                stop: function(c"xpshm_heap_stop")?,
                stats: function(c"xpshm_heap_stats")?,
                declined: function(c"xpshm_heap_declined")?,
            })
        }
    }

    /// Returns whether it now serves from this memory.
    ///
    /// # Safety
    /// The memory is zeroed and shared. If it is taken, it stays mapped for good and has no other use.
    pub unsafe fn start(self, memory: SpanMut) -> bool {
        // SAFETY: by the contract.
        unsafe { (self.start)(memory.as_ptr(), memory.len()) == 0 }
    }

    pub fn stop(self) {
        (self.stop)();
    }

    pub fn stats(self) -> Stats {
        let mut stats = Stats::default();
        (self.stats)(&mut stats);
        stats
    }

    /// Why it does not, or would not, serve this process.
    pub fn declined(self) -> Option<&'static str> {
        let sentence = (self.declined)();
        // SAFETY: it is null, or a constant string.
        (!sentence.is_null()).then(|| unsafe { CStr::from_ptr(sentence) }.to_str().ok())?
    }
}

/// # Safety
/// `F` is the type of the function.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: by the contract. `dlerror` takes away a failure that is not the program's.
    unsafe {
        let address: *mut c_void = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}
