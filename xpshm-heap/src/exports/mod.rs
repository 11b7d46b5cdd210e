//! The library's symbols. Each that hides another has that one's contract.
#![allow(unsafe_code)]

mod control;
mod cxx;
mod lookup;
mod malloc;
mod system;
mod vendors;

/// Does the lookups while there is one thread, and none of the program's own is under way.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn resolve() {
        crate::next::resolve_libc();
        cxx::resolve();
        system::resolve();
        vendors::resolve();
    }
    resolve
};
