//! What every XPMEM module has in common.

use std::ffi::c_int;

/// The module's device.
pub const DEVICE: &str = "/dev/xpmem";
/// The major version of the open modules.
pub const MAJOR_VERSION: u32 = 2;
/// `XPMEM_RDWR`.
pub const READ_WRITE: c_int = 2;
/// `XPMEM_PERMIT_MODE`: the permit's value is a Unix mode.
pub const PERMIT_MODE: c_int = 1;
/// `XPMEM_MAXADDR_SIZE`: from address 0, the whole address space.
pub const WHOLE_SPACE: usize = usize::MAX;
/// `XPMEM_ERRNO_NOPROC`: this process has not opened the device.
pub const ERRNO_NOPROC: c_int = 2004;
