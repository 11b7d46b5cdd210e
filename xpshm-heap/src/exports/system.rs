//! The calls that would tell shared memory from ordinary memory.
//!
//! Variadic ones are declared with all their arguments, which x86-64 and AArch64 pass alike.

use std::ffi::{c_int, c_long};

use super::control::note_declined;
use crate::decline::Reason;
use crate::extents::Run;
use crate::fork::{self as forks, between_forks, off_the_heap, with_handlers};
use crate::heap::{self, Heap};
use crate::next::{self, Address, Handler, hidden};
use crate::pages::set_errno;

mod recent {
    use super::*;
    hidden! { resolve:
        _Fork() -> c_int {
            set_errno(libc::ENOSYS);
            -1
        }
    }
}
pub use recent::resolve;

fn shared_pages(start: Address, len: usize) -> Option<(&'static Heap, Run)> {
    let heap = heap::current()?;
    Some((heap, heap.pages.named(start, len)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: Address, len: usize, advice: c_int) -> c_int {
    match (shared_pages(start, len), advice) {
        (Some((heap, run)), libc::MADV_DONTNEED | libc::MADV_FREE) => {
            if heap.pages.empty(&run) {
                0
            } else {
                -1
            }
        }
        (Some((heap, run)), libc::MADV_HUGEPAGE) => {
            heap.make_huge(&run);
            0
        }
        // SAFETY: the caller's own call.
        _ => unsafe { next::madvise::call(start, len, advice) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(start: Address, len: usize, rights: c_int) -> c_int {
    // SAFETY: the caller's own call.
    let call = || unsafe { next::mprotect::call(start, len, rights) };
    let Some((heap, run)) = shared_pages(start, len) else {
        return call();
    };
    between_forks(heap, || {
        let result = call();
        if result == 0 {
            heap.pages.note_rights(run, rights);
        }
        result
    })
}

/// Gives memory to the whole budget, of which we return all that is not in use.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlockall(flags: c_int) -> c_int {
    // SAFETY: the caller's own call.
    let result = unsafe { next::mlockall::call(flags) };
    if let (0, Some(heap)) = (result, forks::shared_heap()) {
        heap.stop(true);
        between_forks(heap, || heap.pages.drop_snapshot());
        note_declined(Some(Reason::Locked));
    }
    result
}

/// The C library keeps a thread's records on its stack, and changes them in a forked child before
/// any handler runs. So a thread that is given a block gets an ordinary stack of that size.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_attr_setstack(
    attributes: Address,
    stack: Address,
    size: usize,
) -> c_int {
    // SAFETY: the caller passes valid attributes.
    unsafe {
        match heap::holding(stack) {
            Some(_) => libc::pthread_attr_setstacksize(attributes as _, size),
            None => next::pthread_attr_setstack::call(attributes, stack, size),
        }
    }
}

/// What `pthread_atfork` calls.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(
    prepare: Handler,
    parent: Handler,
    child: Handler,
    owner: Address,
) -> c_int {
    forks::register_handlers();
    // SAFETY: the caller's own call.
    unsafe { next::__register_atfork::call(prepare, parent, child, owner) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fork() -> c_int {
    // SAFETY: the caller's own call.
    off_the_heap(|| unsafe { next::fork::call() }.into()) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _Fork() -> c_int {
    // SAFETY: the caller's own call.
    with_handlers(|| unsafe { recent::_Fork::call() }.into()) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clone(
    run: Address,
    stack: Address,
    flags: c_int,
    arg: usize,
    a: usize,
    b: usize,
    c: usize,
) -> c_int {
    /// The child starts on a stack of ours, as the one that it was given may be a block.
    unsafe extern "C" fn enter(&[run, stack, arg]: &[usize; 3]) -> c_int {
        forks::in_child();
        // SAFETY: these are `clone`'s arguments. Stacks grow down, so only the top counts.
        unsafe {
            let run = std::mem::transmute::<Address, unsafe extern "C" fn(usize) -> c_int>(run);
            psm::on_stack(((stack & !15) - 16) as *mut u8, 16, || run(arg))
        }
    }
    // SAFETY: the caller's own call. The child has a copy of this frame.
    unsafe {
        if flags & libc::CLONE_VM != 0 || run == 0 || stack == 0 || heap::current().is_none() {
            return next::clone::call(run, stack, flags, arg, a, b, c);
        }
        with_handlers(|| {
            let (mut first_stack, task) = ([0u128; 512], [run, stack, arg]);
            let top = first_stack.as_mut_ptr_range().end as Address;
            next::clone::call(
                enter as *const () as Address,
                top,
                flags,
                task.as_ptr() as usize,
                a,
                b,
                c,
            )
            .into()
        }) as c_int
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // This is also where the hooks of UCX and Open MPI end, if they were called past our `madvise`.
    let empties_block = number == libc::SYS_madvise
        && matches!(c as c_int, libc::MADV_DONTNEED | libc::MADV_FREE)
        && shared_pages(a, b).is_some();
    let c = match empties_block {
        true => libc::MADV_REMOVE as usize,
        false => c,
    };
    // SAFETY: the caller's own call, or one that does the same to shared memory.
    let call = || unsafe { next::syscall::call(number, a, b, c, d, e, f) };
    let copies = |flags: usize, stack: usize| flags & libc::CLONE_VM as usize == 0 && stack == 0;
    let is_fork = match number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_fork => true,
        libc::SYS_clone => copies(a, b),
        libc::SYS_clone3 if a != 0 && b >= 64 && heap::current().is_some() => {
            // SAFETY: the caller passes `struct clone_args`, whose first version has 64 bytes.
            let [flags, _, _, _, _, stack] = unsafe { (a as *const [usize; 6]).read_unaligned() };
            copies(flags, stack)
        }
        _ => false,
    };
    if is_fork { with_handlers(call) } else { call() }
}
