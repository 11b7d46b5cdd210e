//! The ways in which the plugin gets into UCX.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_uint, c_void};

use crate::boundary::catch;
use crate::report::folder;
use crate::ucx::abi::Status;
use crate::ucx::abi::library::{self, Library};
use crate::ucx::register::register as register_in;

type QueryComponents = unsafe extern "C" fn(*mut c_void, *mut c_uint) -> Status;

/// Offers the transport to the UCX that this process has loaded, and returns whether it is there.
///
/// Call it before `ucp_init` or `MPI_Init`. Calling it again does no harm.
pub fn register() -> bool {
    catch(
        || Library::libuct(std::ptr::null()).is_some_and(register_in),
        || false,
    )
}

/// Preloaded or linked, this takes the place of UCX's own function. By the time it is called libuct
/// is there, however late it was loaded. It passes on its return address, which tells which libuct.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn uct_query_components(components: *mut c_void, count: *mut c_uint) -> Status {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("endbr64", "mov rdx, [rsp]", "jmp {}", sym register_and_forward);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x2, x30", "b {}", sym register_and_forward);
}

unsafe extern "C" fn register_and_forward(
    components: *mut c_void,
    count: *mut c_uint,
    caller: *const c_void,
) -> Status {
    let real = catch(
        || {
            let libuct = Library::libuct(caller)?;
            catch(|| register_in(libuct), || false);
            libuct.symbol(c"uct_query_components")
        },
        || None,
    );
    // SAFETY: this is the function that the caller meant, with the caller's arguments.
    real.map_or(Status::NO_DEVICE, |real| unsafe {
        std::mem::transmute::<*mut c_void, QueryComponents>(real)(components, count)
    })
}

/// UCX calls this in a library that it has found through `UCX_PLUGIN_PATH`.
#[unsafe(no_mangle)]
extern "C" fn ucs_module_global_init() -> Status {
    catch(folder::note_late_start, || ());
    register();
    Status::OK
}

/// The plugin's version. Referring to it also keeps a linker from dropping the library.
#[unsafe(no_mangle)]
extern "C" fn xpshm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register_if_passed_over;

/// In a program that was linked with libuct before us, UCX's own function wins.
extern "C" fn register_if_passed_over() {
    catch(
        || {
            folder::note_start();
            let first = library::global(c"uct_query_components");
            if let Some(libuct) = first.and_then(|function| Library::defining(function)) {
                register_in(libuct);
            }
        },
        || (),
    );
}
