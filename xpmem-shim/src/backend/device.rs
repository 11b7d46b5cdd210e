//! The module's ioctls, for nodes and containers that have the device but no library.
//!
//! Commands from 7 up mean different things in different modules, and are never issued.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{IntoRawFd, RawFd};

use super::guarded::Guarded;
use super::interface::{Address, Backend, check_version, checked};
use crate::constants::{DEVICE, PERMIT_MODE};
use crate::device_file::blame;
use crate::error::{Error, Unusable};
use crate::variant::Variant;

/// An ioctl's argument.
trait Command {
    const NUMBER: u8;
    const NAME: &str;
}

macro_rules! commands {
    ($($number:literal $name:literal $command:ident { $($field:ident: $type:ty),* })*) => {$(
        #[repr(C)]
        struct $command { $($field: $type),* }

        impl Command for $command {
            const NUMBER: u8 = $number;
            const NAME: &str = $name;
        }
    )*};
}

commands! {
    0 "xpmem_version" Version {}
    1 "xpmem_make" Make { address: usize, len: usize, permit_type: c_int, mode: usize, segment: i64 }
    2 "xpmem_remove" Remove { segment: i64 }
    3 "xpmem_get" Get { segment: i64, flags: c_int, permit_type: c_int, zero: u64, permit: i64 }
    4 "xpmem_release" Release { permit: i64 }
    5 "xpmem_attach" Attach { from: Address, len: usize, address: usize, fd: c_int, flags: c_int }
    6 "xpmem_detach" Detach { address: usize }
}

/// The descriptor is never closed: that would destroy all of the process's XPMEM state.
struct Device(RawFd);

pub(super) fn open() -> Result<Box<dyn Backend>, Unusable> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(DEVICE)
        .map_err(|error| {
            let errno = error.raw_os_error().unwrap_or(libc::EIO);
            blame(
                Variant::Device,
                Error::Call {
                    call: "opening the device",
                    errno,
                },
            )
        })?;
    let device = Device(file.into_raw_fd());
    check_version(device.version().ok_or(Unusable::NotTheDevice)?)?;
    let descriptor = device.0;
    Ok(Guarded::boxed(device, Some(descriptor)))
}

impl Device {
    /// # Safety
    ///
    /// The command's effect on this process's mappings is sound.
    unsafe fn issue<C: Command>(&self, command: &mut C) -> Result<i64, Error> {
        let request = nix::request_code_none!(b'x', C::NUMBER);
        // SAFETY: `command` has the layout that the module reads and writes for this request.
        checked(C::NAME, || unsafe {
            libc::ioctl(self.0, request, std::ptr::from_mut(command))
        })
    }
}

impl Backend for Device {
    fn version(&self) -> Option<u32> {
        // SAFETY: no mapping changes.
        unsafe { self.issue(&mut Version {}) }.ok()?.try_into().ok()
    }

    fn make(&self, address: usize, len: usize, mode: usize) -> Result<i64, Error> {
        let mut make = Make {
            address,
            len,
            permit_type: PERMIT_MODE,
            mode,
            segment: 0,
        };
        // SAFETY: no mapping changes.
        unsafe { self.issue(&mut make) }.map(|_| make.segment)
    }

    fn remove(&self, segment: i64) -> Result<(), Error> {
        // SAFETY: attachments of the segment stay mapped.
        unsafe { self.issue(&mut Remove { segment }) }.map(drop)
    }

    fn get(&self, segment: i64, flags: c_int) -> Result<i64, Error> {
        let mut get = Get {
            segment,
            flags,
            permit_type: PERMIT_MODE,
            zero: 0,
            permit: 0,
        };
        // SAFETY: no mapping changes.
        unsafe { self.issue(&mut get) }.map(|_| get.permit)
    }

    unsafe fn release(&self, permit: i64) -> Result<(), Error> {
        // SAFETY: the caller is done with the permit's attachments.
        unsafe { self.issue(&mut Release { permit }) }.map(drop)
    }

    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error> {
        let mut attach = Attach {
            from,
            len,
            address: at,
            fd: self.0,
            flags: 0,
        };
        // SAFETY: the caller gives up whatever is at `at`.
        unsafe { self.issue(&mut attach) }.map(|_| attach.address)
    }

    unsafe fn detach(&self, address: usize, _len: usize) -> Result<(), Error> {
        // SAFETY: the caller is done with the attachment.
        unsafe { self.issue(&mut Detach { address }) }.map(drop)
    }
}
