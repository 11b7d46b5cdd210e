//! The SIGBUS and SIGSEGV handler: it fails a guarded routine, and passes on every other signal.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libc::{
    SA_NODEFER, SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, siginfo_t,
};

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

const SIGNALS: [c_int; 2] = [libc::SIGBUS, libc::SIGSEGV];

/// A handler that is installed over ours may pass signals on to ours. So each time that we get on
/// top again we are a different function, with a predecessor of its own, and no chain can loop.
const LAYERS: [Handler; 8] = [
    on_signal::<0>,
    on_signal::<1>,
    on_signal::<2>,
    on_signal::<3>,
    on_signal::<4>,
    on_signal::<5>,
    on_signal::<6>,
    on_signal::<7>,
];

static PREDECESSORS: [[OnceLock<libc::sigaction>; LAYERS.len()]; 2] =
    [const { [const { OnceLock::new() }; LAYERS.len()] }; 2];

unsafe extern "C" {
    /// The C library's own. UCX replaces `sigaction` with one that ignores these two signals.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn xpshm_guard_begin();
    fn xpshm_guard_end();
    fn xpshm_guard_failed();
}

fn default_action() -> libc::sigaction {
    // SAFETY: all zeros is SIG_DFL, with no flags and an empty mask.
    unsafe { std::mem::zeroed() }
}

/// Puts the guard on top of the current handlers, unless it is there. Costs two system calls.
pub fn install() {
    for (signal, predecessors) in SIGNALS.into_iter().zip(&PREDECESSORS) {
        let mut current = default_action();
        // SAFETY: only reads the action, into a valid place.
        unsafe { __sigaction(signal, std::ptr::null(), &mut current) };
        if LAYERS
            .iter()
            .any(|&layer| layer as usize == current.sa_sigaction)
        {
            continue;
        }
        // A handler that came back while we were on top of it has one of our layers as its own
        // predecessor, unless it is the default. Reusing the layer above it would close a loop.
        let reusable = |slot: &OnceLock<libc::sigaction>| {
            let is_function = ![SIG_DFL, SIG_IGN].contains(&current.sa_sigaction);
            slot.set(current).is_ok()
                || !is_function
                    && slot
                        .get()
                        .is_some_and(|old| old.sa_sigaction == current.sa_sigaction)
        };
        let Some(layer) = predecessors.iter().position(reusable) else {
            continue;
        };
        let mut ours = current;
        ours.sa_sigaction = LAYERS[layer] as usize;
        ours.sa_flags = SA_SIGINFO | current.sa_flags & (SA_ONSTACK | SA_NODEFER | SA_RESTART);
        // SAFETY: the handler has the form that SA_SIGINFO asks for, and is never unloaded.
        unsafe { __sigaction(signal, &ours, std::ptr::null_mut()) };
    }
}

unsafe extern "C" fn on_signal<const LAYER: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // A handler that knows nothing of SA_SIGINFO may pass a signal on with null pointers.
    // SAFETY: otherwise both are the kernel's, and this thread's alone.
    let (details, registers) =
        unsafe { (info.as_ref(), context.cast::<libc::ucontext_t>().as_mut()) };
    let from_kernel = details.is_some_and(|details| details.si_code > 0);
    if let Some(registers) = registers.filter(|_| from_kernel) {
        let counter = crate::cpu::program_counter(registers);
        let guarded =
            xpshm_guard_begin as *const () as usize..xpshm_guard_end as *const () as usize;
        if guarded.contains(&(*counter as usize)) {
            *counter = xpshm_guard_failed as *const () as usize as _;
            return;
        }
    }

    let predecessor = PREDECESSORS[usize::from(signal == SIGNALS[1])][LAYER].get();
    let (handler, flags) = predecessor.map_or((SIG_DFL, 0), |old| (old.sa_sigaction, old.sa_flags));
    if handler == SIG_IGN && !from_kernel {
        return;
    }
    let fatal = handler == SIG_DFL || handler == SIG_IGN;
    // SAFETY: these calls are allowed in a handler. The predecessor was installed for this signal,
    // with the form that its flags give.
    unsafe {
        if fatal || flags & SA_RESETHAND != 0 {
            __sigaction(signal, &default_action(), std::ptr::null_mut());
        }
        if fatal {
            // A fault comes again by itself, with its true address for the core file.
            if !from_kernel {
                libc::raise(signal);
            }
        } else if flags & SA_SIGINFO != 0 {
            std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
        } else {
            std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
        }
    }
}
