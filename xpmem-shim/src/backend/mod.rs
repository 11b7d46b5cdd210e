//! XPMEM's own calls, unowned and unchecked, with one meaning on every variant.
//!
//! This is what the drop-in C library is built on. Rust programs want [`Xpmem`](crate::Xpmem).
#![allow(unsafe_code)]

#[cfg(any(feature = "hjelmn", feature = "hpe"))]
mod calls;
#[cfg(feature = "device")]
mod device;
#[cfg(any(feature = "hjelmn", feature = "hpe", feature = "device"))]
mod guarded;
#[cfg(feature = "hjelmn")]
mod hjelmn;
#[cfg(feature = "hpe")]
mod hpe;
mod interface;

pub use crate::constants::{
    DEVICE, ERRNO_NOPROC, MAJOR_VERSION, PERMIT_MODE, READ_WRITE, WHOLE_SPACE,
};
use crate::error::Unusable;
use crate::library::Library;
pub use crate::origin::Origin;
pub use interface::{Address, Backend};

/// Whether `library` is the drop-in libxpmem. It is loaded to find out.
pub fn is_drop_in(library: &std::path::Path) -> bool {
    Library::open(library).is_ok_and(|library| library.is_drop_in())
}

/// Opens a library's back end, or with none the device's.
pub(crate) fn open(library: Option<&Library>) -> Result<Box<dyn Backend>, Unusable> {
    match library.map(|library| (library.variant(), library)) {
        #[cfg(feature = "hjelmn")]
        Some((crate::variant::Variant::Hjelmn, library)) => hjelmn::open(library),
        #[cfg(feature = "hpe")]
        Some((crate::variant::Variant::Hpe, library)) => hpe::open(library),
        Some((variant, _)) => Err(Unusable::NotCompiledIn(variant)),
        #[cfg(feature = "device")]
        None => device::open(),
        #[cfg(not(feature = "device"))]
        None => Err(Unusable::NotCompiledIn(crate::variant::Variant::Device)),
    }
}
