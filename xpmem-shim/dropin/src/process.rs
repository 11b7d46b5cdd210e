//! One process's back end and attachments.

use std::cell::Cell;
use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use nix::errno::Errno;
use xpmem_shim::backend::{Address, Backend, Origin, WHOLE_SPACE};
use xpmem_shim::{Choice, Unusable, Xpmem, detect_without_exporting, end_of_user_space, page_size};

use crate::attachments::{Attached, Attachments};
use crate::settings;

/// A call's result, or its `errno`.
pub type Outcome<T> = Result<T, c_int>;

pub struct Process {
    pub backend: Arc<dyn Backend>,
    attachments: Attachments,
}

/// A forked child makes a new slot, so it never meets a lock that it inherited held.
struct Slot {
    origin: Origin,
    process: OnceLock<Outcome<Process>>,
    /// Held while `process` is sought, which may take several tries.
    starting: Mutex<()>,
}

impl Slot {
    fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Slot> = AtomicPtr::new(std::ptr::null_mut());
        let origin = Origin::current();
        loop {
            let seen = CURRENT.load(Acquire);
            // SAFETY: slots are never freed.
            if let Some(slot) = unsafe { seen.as_ref() }.filter(|slot| slot.origin == origin) {
                return slot;
            }
            let fresh = Box::leak(Box::new(Self {
                origin,
                process: OnceLock::new(),
                starting: Mutex::new(()),
            }));
            // The next round finds this slot, or that of a thread that was quicker.
            let _ = CURRENT.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }

    /// The outcome of detection is kept, unless it is a shortage.
    fn process(&self) -> Outcome<&Outcome<Process>> {
        if let Some(known) = self.process.get() {
            return Ok(known);
        }
        let _turn = self.starting.lock().unwrap_or_else(PoisonError::into_inner);
        match self.process.get() {
            Some(known) => Ok(known),
            None => Process::start().map(|outcome| self.process.get_or_init(|| outcome)),
        }
    }
}

impl Process {
    /// Detects XPMEM at the first call in each process.
    pub fn current() -> Outcome<&'static Self> {
        thread_local!(static STARTING: Cell<bool> = const { Cell::new(false) });
        // A library that calls back into this one would otherwise wait for itself.
        if STARTING.replace(true) {
            return Err(libc::ELOOP);
        }
        let process = Slot::current().process();
        STARTING.set(false);
        process?.as_ref().map_err(|errno| *errno)
    }

    /// The outer error is one that may pass.
    fn start() -> Outcome<Outcome<Self>> {
        let options = match settings::options() {
            Ok(options) => options,
            Err(message) => return Ok(Err(complain(&message, libc::EINVAL))),
        };
        match detect_without_exporting(&options).xpmem {
            Err(Unusable::Shortage { errno }) => Err(errno),
            detected => Ok(Self::over(detected, options.choice)),
        }
    }

    fn over(detected: Result<Xpmem, Unusable>, choice: Choice) -> Outcome<Self> {
        let xpmem = detected.map_err(|why| {
            let errno = match why {
                Unusable::NoDevice => libc::ENOENT,
                Unusable::DeviceDenied { .. } => libc::EACCES,
                _ => libc::ENODEV,
            };
            let forced =
                matches!(choice, Choice::Only(_)) || matches!(why, Unusable::BadLibrary { .. });
            if forced {
                complain(&format!("{why}. {}", why.remedy()), errno)
            } else {
                errno
            }
        })?;
        Ok(Self {
            backend: xpmem.backend().map_err(|error| error.errno())?,
            attachments: Attachments::default(),
        })
    }

    pub fn make(&self, address: usize, len: usize, mode: usize) -> Outcome<i64> {
        self.backend
            .make(address, len, mode)
            .or_else(|error| match len {
                // A library may not know the shorthand, and still take the size spelt out.
                WHOLE_SPACE => {
                    self.backend
                        .make(address, end_of_user_space().saturating_sub(address), mode)
                }
                _ => Err(error),
            })
            .map_err(|error| error.errno())
    }

    /// # Safety
    ///
    /// As [`Backend::attach`].
    pub unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Outcome<usize> {
        let len = len
            .checked_next_multiple_of(page_size())
            .ok_or(libc::EINVAL)?;
        // SAFETY: the contract is the same.
        let address =
            unsafe { self.backend.attach(from, len, at) }.map_err(|error| error.errno())?;
        self.attachments.add(Attached {
            address,
            len,
            permit: from.apid,
        });
        Ok(address)
    }

    /// # Safety
    ///
    /// Nothing uses the attachment again.
    pub unsafe fn detach(&self, address: usize) -> Outcome<()> {
        match self.attachments.take_holding(address) {
            // SAFETY: the contract is the same.
            Some(attached) => unsafe { self.unmap(attached) },
            // As the open module does, which lets a program detach after it has released.
            None if !is_mapped(address) => Ok(()),
            None => Err(libc::EINVAL),
        }
    }

    /// # Safety
    ///
    /// As [`Backend::release`].
    pub unsafe fn release(&self, permit: i64) -> Outcome<()> {
        // The open modules would detach these by themselves, but HPE's is not known to.
        for attached in self.attachments.take_all_of(permit) {
            // SAFETY: the caller is done with them. One that fails is left to the release.
            let _ = unsafe { self.backend.detach(attached.address, attached.len) };
        }
        // SAFETY: the contract is the same.
        unsafe { self.backend.release(permit) }.map_err(|error| error.errno())
    }

    /// # Safety
    ///
    /// Nothing uses the attachment again.
    unsafe fn unmap(&self, attached: Attached) -> Outcome<()> {
        // SAFETY: it came from the table, so it is live.
        unsafe { self.backend.detach(attached.address, attached.len) }.map_err(|error| {
            self.attachments.add(attached);
            error.errno()
        })
    }
}

fn is_mapped(address: usize) -> bool {
    let page = address - address % page_size();
    // SAFETY: with MS_ASYNC, the kernel only checks that the range is mapped.
    let result = unsafe { libc::msync(page as *mut _, 1, libc::MS_ASYNC) };
    Errno::result(result) != Err(Errno::ENOMEM)
}

/// `errno` alone cannot tell users which of their settings is at fault.
fn complain(message: &str, errno: c_int) -> c_int {
    let _ = std::io::stderr().write_all(format!("libxpmem: {message}\n").as_bytes());
    errno
}
