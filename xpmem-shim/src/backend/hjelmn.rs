//! The open library, hpc/xpmem, and its forks.

use std::ffi::c_int;

use super::calls::{Calls, Common, Plain};
use super::guarded::Guarded;
use super::interface::{Backend, check_version, checked};
use crate::device_file::blame;
use crate::error::Unusable;
use crate::library::Library;
use crate::variant::Variant;

pub(super) fn open(library: &Library) -> Result<Box<dyn Backend>, Unusable> {
    let calls = Calls {
        common: Common::load(library, "")?,
        mapper: Plain::load(library)?,
    };
    // SAFETY: that is the function's type.
    let init: unsafe extern "C" fn() -> c_int = unsafe { library.function("xpmem_init") }?;
    // SAFETY: it opens the device and closes nothing, so an earlier user of the library is unharmed.
    checked("xpmem_init", || unsafe { init() }).map_err(|error| blame(Variant::Hjelmn, error))?;
    calls.version().map_or(Ok(()), check_version)?;
    Ok(Guarded::boxed(calls, None))
}
