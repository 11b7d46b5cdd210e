//! The importing side: permits and attachments.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::backend::Address;
use crate::constants::READ_WRITE;
use crate::driver::Driver;
use crate::error::Error;
use crate::memory::page_size;

/// Access to one export. It is released once its clones and attachments are all dropped.
#[derive(Clone, Debug)]
pub struct Permit(Arc<Granted>);

#[derive(Debug)]
struct Granted {
    driver: Arc<Driver>,
    id: i64,
}

impl Permit {
    pub(crate) fn new(driver: &Arc<Driver>, segment: i64) -> Result<Self, Error> {
        let id = driver.backend()?.get(segment, READ_WRITE)?;
        Ok(Self(Arc::new(Granted {
            driver: Arc::clone(driver),
            id,
        })))
    }

    /// Maps `len` bytes, rounded up to whole pages, from a page-aligned offset in the segment.
    ///
    /// It is cheap at any size. Pages arrive by fault, and stay pinned until the drop. On the HPE
    /// variant the address equals `offset` modulo 2 MiB, as huge pages need.
    pub fn attach(&self, offset: usize, len: usize) -> Result<Attachment, Error> {
        let invalid = Error::Range { start: offset, len };
        let len = len.checked_next_multiple_of(page_size()).ok_or(invalid)?;
        let fits = offset
            .checked_add(len)
            .is_some_and(|end| isize::try_from(end).is_ok());
        if len == 0 || !offset.is_multiple_of(page_size()) || !fits {
            return Err(invalid);
        }
        let from = Address {
            apid: self.0.id,
            offset: offset as libc::off_t,
        };
        // SAFETY: no address is asked for, so nothing is replaced.
        let address = unsafe { self.0.driver.backend()?.attach(from, len, 0) }?;
        Ok(Attachment {
            permit: self.clone(),
            address,
            len,
        })
    }
}

impl Drop for Granted {
    fn drop(&mut self) {
        // SAFETY: each attachment holds the permit, so none is left.
        self.driver
            .undo(|backend| unsafe { backend.release(self.id) });
    }
}

/// Another process's memory, mapped here until the drop.
///
/// Never `munmap` it or map over it: the module answers with SIGKILL.
#[derive(Debug)]
pub struct Attachment {
    permit: Permit,
    address: usize,
    len: usize,
}

#[allow(clippy::len_without_is_empty, reason = "an attachment is never empty")]
impl Attachment {
    /// The first byte.
    ///
    /// The exporter can change the bytes at any time, so make no Rust reference to them. A touch
    /// raises SIGBUS where it has nothing mapped, or once it has exited or withdrawn the export.
    /// In a forked child the pointer dangles.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The length in bytes, a whole number of pages.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Lets go without detaching, for an address that may be someone else's memory. Releasing the
    /// permit removes whatever was really attached.
    pub(crate) fn abandon(self) {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used nor dropped again, so the permit is moved out once.
        drop(unsafe { std::ptr::read(&this.permit) });
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: this value owns the attachment, and only raw pointers to it exist.
        self.permit
            .0
            .driver
            .undo(|backend| unsafe { backend.detach(self.address, self.len) });
    }
}
