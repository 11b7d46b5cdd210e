//! Threads of our own, which cost the program as little as a thread can.
//!
//! The C library gives a thread 64 MiB of address space at its first `malloc` or `free`, and Rust's
//! threads call both as they start. These do neither, and nor should their work.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

use super::fork::Birth;
use crate::boundary;
use crate::error::{During, Error, Result};

const STACK_BYTES: usize = 128 << 10;

type Work = Box<dyn Fn() + Send + Sync>;

/// A thread that takes none of the program's signals. Dropping it waits for its end.
pub struct Thread {
    handle: libc::pthread_t,
    work: ManuallyDrop<Arc<Work>>,
    birth: Birth,
}

impl Thread {
    pub fn spawn(work: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        extern "C" fn run(work: *mut c_void) -> *mut c_void {
            let _ = nix::sys::prctl::set_name(c"xpshm");
            // SAFETY: the `Thread` keeps its work until it has joined us.
            boundary::enter(unsafe { &*work.cast::<Work>() });
            std::ptr::null_mut()
        }
        let work: Arc<Work> = Arc::new(Box::new(work));
        let mask =
            (SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)).during("blocking signals")?;
        let (mut handle, mut attributes) = (0, MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before their use, and `run` matches its argument.
        let failure = unsafe {
            let attributes = attributes.as_mut_ptr();
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, STACK_BYTES + tls_bytes(attributes));
            let argument = Arc::as_ptr(&work).cast_mut().cast();
            let failure = libc::pthread_create(&mut handle, attributes, run, argument);
            libc::pthread_attr_destroy(attributes);
            failure
        };
        let _ = mask.thread_set_mask();
        if failure != 0 {
            let step = "starting a thread (see ulimit -u and -v)";
            return Err(Error::System(step, Errno::from_raw(failure)));
        }
        Ok(Self {
            handle,
            work: ManuallyDrop::new(work),
            birth: Birth::now(),
        })
    }
}

/// glibc takes the program's thread-local storage out of each stack.
///
/// # Safety
/// The attributes are initialised.
unsafe fn tls_bytes(attributes: *const libc::pthread_attr_t) -> usize {
    type MinStack = unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize;
    // SAFETY: the function has this signature, where it exists.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        libc::dlerror();
        std::mem::transmute::<*mut c_void, Option<MinStack>>(function)
            .map_or(0, |function| function(attributes))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // A forked child has no such thread, and its work may have been caught in any state.
        if !self.birth.is_inherited() {
            // SAFETY: it is joined once, and only then is its work dropped.
            unsafe {
                libc::pthread_join(self.handle, std::ptr::null_mut());
                ManuallyDrop::drop(&mut self.work);
            }
        }
    }
}

/// Calls `hook` when the process exits normally.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the hook stays valid.
    unsafe { libc::atexit(hook) };
}
