//! The fault guard: a handler for SIGBUS and SIGSEGV that makes a routine of `cpu` return an error,
//! and passes on every other signal.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use libc::{SA_NODEFER, SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN};
use libc::{sigaction as Action, siginfo_t};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use super::fork::PerProcess;
use super::host::page_size;
use crate::cpu::{self, routines};
use crate::span::{Buffer, Direction};
use crate::sync::lock;

const SIGNALS: [Signal; 2] = [Signal::SIGBUS, Signal::SIGSEGV];
/// For this long after a look, a thread takes its signal mask and the handlers to be unchanged.
pub const LOOK_LASTS: Duration = Duration::from_micros(100);

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// A handler that is installed over ours may pass signals on to ours. So each time that we get on
/// top again we are a different function, with a predecessor of its own, and no chain can loop.
const LAYERS: [Handler; 5] = [
    on_signal::<0>,
    on_signal::<1>,
    on_signal::<2>,
    on_signal::<3>,
    on_signal::<4>,
];
/// When the others are used up, this one is on top for one operation at a time.
const PASSING: usize = LAYERS.len() - 1;

/// What a layer lies on.
struct Predecessor {
    handler: AtomicUsize,
    flags: AtomicI32,
    /// The program may have this layer on record, as the one to call or to put back.
    in_use: AtomicBool,
}

static PREDECESSORS: [[Predecessor; LAYERS.len()]; 2] = [const {
    [const {
        Predecessor {
            handler: AtomicUsize::new(SIG_DFL),
            flags: AtomicI32::new(0),
            in_use: AtomicBool::new(false),
        }
    }; LAYERS.len()]
}; 2];

/// Held to change the handlers.
static CHANGING: PerProcess<Mutex<()>> = PerProcess::new();

thread_local!(static COVERED_AT: Cell<Option<Instant>> = const { Cell::new(None) });
// Whether the thread holds a cover that has something to undo.
thread_local!(static IS_HELD: Cell<bool> = const { Cell::new(false) });

unsafe extern "C" {
    /// The C library's own. UCX replaces `sigaction` with one that ignores these two signals.
    fn __sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
}

fn default_action() -> Action {
    // SAFETY: all zeros is SIG_DFL, with no flags and an empty mask.
    unsafe { std::mem::zeroed() }
}

fn action(index: usize) -> Action {
    let mut current = default_action();
    // SAFETY: only reads the action, into a valid place.
    unsafe { __sigaction(SIGNALS[index] as c_int, std::ptr::null(), &mut current) };
    current
}

fn layer_of(action: &Action) -> Option<usize> {
    (LAYERS.iter()).position(|&layer| layer as usize == action.sa_sigaction)
}

fn is_function(handler: usize) -> bool {
    ![SIG_DFL, SIG_IGN].contains(&handler)
}

fn put_on(index: usize, layer: usize, current: Action) {
    let below = &PREDECESSORS[index][layer];
    below.flags.store(current.sa_flags, Relaxed);
    below.handler.store(current.sa_sigaction, Release);
    below.in_use.store(true, Relaxed);
    let ours = Action {
        sa_sigaction: LAYERS[layer] as usize,
        sa_flags: SA_SIGINFO | current.sa_flags & (SA_ONSTACK | SA_NODEFER | SA_RESTART),
        ..current
    };
    // SAFETY: the handler has the form that SA_SIGINFO asks for, and is never unloaded.
    unsafe { __sigaction(SIGNALS[index] as c_int, &ours, std::ptr::null_mut()) };
}

/// Puts back what the top layer lies on, if `chosen` accepts that layer.
fn take_off(chosen: impl Fn(usize) -> bool) {
    for (index, signal) in SIGNALS.into_iter().enumerate() {
        let mut current = action(index);
        if let Some(layer) = layer_of(&current).filter(|&layer| chosen(layer)) {
            let below = &PREDECESSORS[index][layer];
            current.sa_sigaction = below.handler.load(Relaxed);
            current.sa_flags = below.flags.load(Relaxed);
            // SAFETY: the program installed this handler, with these flags and this mask.
            unsafe { __sigaction(signal as c_int, &current, std::ptr::null_mut()) };
            below.in_use.store(false, Relaxed);
        }
    }
}

/// Gets on top of the current handlers. While the returned lock is held, a passing layer is on top.
fn get_on_top() -> Option<MutexGuard<'static, ()>> {
    let stays = |index| layer_of(&action(index)).is_some_and(|layer| layer != PASSING);
    if stays(0) && stays(1) {
        return None;
    }
    let (changing, mut passing) = (lock(CHANGING.get()), false);
    for (index, predecessors) in PREDECESSORS.iter().enumerate() {
        let current = action(index);
        // A function that came back while we were on top of it may call the layer that it replaced.
        let is_free = |below: &Predecessor| {
            !below.in_use.load(Relaxed)
                || !is_function(current.sa_sigaction)
                    && below.handler.load(Relaxed) == current.sa_sigaction
        };
        if layer_of(&current).is_none() {
            let layer = predecessors[..PASSING].iter().position(is_free);
            put_on(index, layer.unwrap_or(PASSING), current);
            passing |= layer.is_none();
        }
    }
    passing.then_some(changing)
}

#[inline]
pub fn is_in_use() -> bool {
    (PREDECESSORS.as_flattened().iter()).any(|below| below.in_use.load(Relaxed))
}

/// If the guard is in use, puts it back over any handler that the program has installed since.
pub fn stay_on_top() {
    if is_in_use() {
        drop(Cover::enter());
    }
}

/// Leaves the program's handlers as they would be without us, where we are on top of them.
pub fn uninstall() {
    let _changing = lock(CHANGING.get());
    take_off(|_| true);
    let _ = COVERED_AT.try_with(Cell::take);
}

/// While this lives, the guard covers the calling thread, whatever handlers and mask the program set.
#[derive(Default)]
pub struct Cover {
    blocked: Option<SigSet>,
    passing: Option<MutexGuard<'static, ()>>,
}

impl Cover {
    /// It costs three system calls. Within a cover, only [`Self::renew`] may be called.
    pub fn enter() -> Self {
        let passing = get_on_top();
        let before = SigSet::from_iter(SIGNALS).thread_swap_mask(SigmaskHow::SIG_UNBLOCK);
        let blocks = |mask: &SigSet| SIGNALS.iter().any(|&signal| mask.contains(signal));
        let blocked = before.ok().filter(blocks);
        IS_HELD.set(blocked.is_some() || passing.is_some());
        Self { blocked, passing }
    }

    /// As [`Self::enter`], but for a thread that needed nothing done a moment ago, it costs none.
    #[inline]
    pub fn renew() -> Self {
        let now = Instant::now();
        if COVERED_AT.get().is_some_and(|then| now - then < LOOK_LASTS) || IS_HELD.get() {
            return Self::default();
        }
        let cover = Self::enter();
        COVERED_AT.set(cover.outlasts_itself().then_some(now));
        cover
    }

    /// Whether the thread stays covered after this is dropped, until the program changes something.
    pub fn outlasts_itself(&self) -> bool {
        self.blocked.is_none() && self.passing.is_none()
    }
}

impl Drop for Cover {
    #[inline]
    fn drop(&mut self) {
        if !self.outlasts_itself() {
            IS_HELD.set(false);
        }
        if let Some(mask) = self.blocked {
            let _ = mask.thread_set_mask();
        }
        if self.passing.is_some() {
            take_off(|layer| layer == PASSING);
        }
    }
}

/// After a failed copy, shows the program's own handler each page of its buffer that faults, as a
/// plain copy would have. Returns whether it has opened them all, so that the copy is worth repeating.
#[cold]
pub fn let_program_open(buffer: Buffer) -> bool {
    if !(0..SIGNALS.len()).any(|index| programs_handler(index).is_some()) {
        return false;
    }
    let writes = buffer.direction() == Direction::Get;
    let mut opened = false;
    let mut cover = Cover::enter();
    for page in buffer.span().firsts(page_size()) {
        if routines::touch(page, writes) {
            // The handler may have taken us off.
            drop(cover);
            cover = Cover::enter();
            if routines::touch(page, writes) {
                return false;
            }
            opened = true;
        }
    }
    opened
}

/// The handler that a signal would reach without us, unless it is only UCX's or MPI's crash report.
fn programs_handler(index: usize) -> Option<usize> {
    let current = action(index);
    let handler = layer_of(&current).map_or(current.sa_sigaction, |layer| {
        PREDECESSORS[index][layer].handler.load(Acquire)
    });
    // SAFETY: all zeros is a valid `Dl_info`, `dladdr` takes any address, and it gives a string.
    let library = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(handler as *const c_void, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy())
    };
    let only_reports =
        library.is_some_and(|path| ["libucs", "libopen-pal"].iter().any(|it| path.contains(it)));
    (is_function(handler) && !only_reports).then_some(handler)
}

unsafe extern "C" fn on_signal<const LAYER: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    // A handler that knows nothing of SA_SIGINFO may pass a signal on with null pointers.
    // SAFETY: otherwise both are the kernel's, and this thread's alone.
    let from_kernel = unsafe { info.as_ref() }.is_some_and(|info| info.si_code > 0);
    // SAFETY: as above. No reference is kept while another handler runs.
    let counter =
        || unsafe { context.cast::<libc::ucontext_t>().as_mut() }.map(cpu::program_counter);
    let at = counter()
        .filter(|_| from_kernel)
        .map_or(0, |at| *at as usize);
    let below = &PREDECESSORS[usize::from(signal == libc::SIGSEGV)][LAYER];
    let (handler, flags) = (below.handler.load(Acquire), below.flags.load(Relaxed));
    let is_guarded = routines::guarded().contains(&at);
    if !is_guarded || routines::touching().contains(&at) && is_function(handler) {
        // SAFETY: the program installed it for this signal, with these flags.
        unsafe { pass_on(handler, flags, from_kernel, (signal, info, context)) };
    }
    if let Some(counter) = counter().filter(|_| is_guarded) {
        *counter = routines::failure_exit() as _;
    }
}

/// Does with a signal what the kernel would have done.
///
/// # Safety
/// `handler` is an action for this signal, of the form that `flags` give.
unsafe fn pass_on(
    handler: usize,
    flags: c_int,
    from_kernel: bool,
    (signal, info, context): (c_int, *mut siginfo_t, *mut c_void),
) {
    if handler == SIG_IGN && !from_kernel {
        return;
    }
    // SAFETY: by the contract. These calls are allowed in a handler.
    unsafe {
        if !is_function(handler) || flags & SA_RESETHAND != 0 {
            __sigaction(signal, &default_action(), std::ptr::null_mut());
        }
        if !is_function(handler) {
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
