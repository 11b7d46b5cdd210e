//! Keeps a back end's ioctls away from the program's own files.
//!
//! A program may close descriptors that it did not open, and get their numbers again. Closing any
//! descriptor of the device ends the process's XPMEM, so all of them are watched alike.

use std::ffi::c_int;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use super::interface::{Address, Backend};
use crate::constants::DEVICE;
use crate::error::Error;

pub(super) struct Guarded<B> {
    backend: B,
    /// A library does not tell, so they are looked for once a call has shown the device to be open.
    descriptors: OnceLock<Vec<RawFd>>,
    device: Option<libc::dev_t>,
}

impl<B: Backend + 'static> Guarded<B> {
    /// `descriptor` is the back end's, if that is known.
    pub(super) fn boxed(backend: B, descriptor: Option<RawFd>) -> Box<dyn Backend> {
        Box::new(Self {
            backend,
            descriptors: descriptor.map_or_else(OnceLock::new, |known| vec![known].into()),
            device: fs::metadata(DEVICE).ok().map(|file| file.rdev()),
        })
    }
}

impl<B> Guarded<B> {
    fn is_device(&self, descriptor: RawFd) -> bool {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: fstat takes any number, and on success fills the struct.
        let status = unsafe {
            (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())
        };
        status.is_some_and(|file| {
            file.st_mode & libc::S_IFMT == libc::S_IFCHR && Some(file.st_rdev) == self.device
        })
    }

    fn check(&self) -> Result<(), Error> {
        let mut known = self.descriptors.get().into_iter().flatten();
        known
            .all(|&descriptor| self.is_device(descriptor))
            .then_some(())
            .ok_or(Error::Closed)
    }

    fn call<T>(&self, call: impl FnOnce(&B) -> Result<T, Error>) -> Result<T, Error> {
        self.check()?;
        let result = call(&self.backend)?;
        if self.descriptors.get().is_none()
            && let Ok(entries) = fs::read_dir("/proc/thread-self/fd")
        {
            let numbers =
                entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            self.descriptors
                .get_or_init(|| numbers.filter(|&number| self.is_device(number)).collect());
        }
        Ok(result)
    }
}

impl<B: Backend> Backend for Guarded<B> {
    fn is_open(&self) -> bool {
        self.check().is_ok()
    }

    /// A library may know its version without opening the device.
    fn version(&self) -> Option<u32> {
        self.check().ok().and_then(|()| self.backend.version())
    }

    fn make(&self, address: usize, len: usize, mode: usize) -> Result<i64, Error> {
        self.call(|backend| backend.make(address, len, mode))
    }

    fn remove(&self, segment: i64) -> Result<(), Error> {
        self.call(|backend| backend.remove(segment))
    }

    fn get(&self, segment: i64, flags: c_int) -> Result<i64, Error> {
        self.call(|backend| backend.get(segment, flags))
    }

    unsafe fn release(&self, permit: i64) -> Result<(), Error> {
        // SAFETY: the contract is the same.
        self.call(|backend| unsafe { backend.release(permit) })
    }

    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error> {
        // SAFETY: the contract is the same.
        self.call(|backend| unsafe { backend.attach(from, len, at) })
    }

    unsafe fn detach(&self, address: usize, len: usize) -> Result<(), Error> {
        // SAFETY: the contract is the same.
        self.call(|backend| unsafe { backend.detach(address, len) })
    }
}
