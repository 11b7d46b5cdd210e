//! HPE/SGI's library. Its header is not public, so the signatures are those that its users call.

use std::ffi::{c_int, c_void};

use nix::sys::mman::ProtFlags;

use super::calls::{Calls, Common, Mapper, Plain};
use super::guarded::Guarded;
use super::interface::{Address, Backend, checked};
use crate::error::{Error, Unusable};
use crate::library::Library;
use crate::memory::{Mapping, page_size};

const HUGE_PAGE: usize = 2 << 20;

pub(super) fn open(library: &Library) -> Result<Box<dyn Backend>, Unusable> {
    // Beside the `_2` calls, the plain names are an older interface that is known to fail.
    Ok(if library.address_of("xpmem_make_2").is_some() {
        let (common, mapper) = (
            Common::load(library, "_2")?,
            Congruent(Second::load(library)?),
        );
        Guarded::boxed(Calls { common, mapper }, None)
    } else {
        let (common, mapper) = (Common::load(library, "")?, Congruent(Plain::load(library)?));
        Guarded::boxed(Calls { common, mapper }, None)
    })
}

/// `xpmem_attach_2` and `xpmem_detach_2`.
struct Second {
    attach: unsafe extern "C" fn(i64, libc::off_t, usize, *mut c_void) -> *mut c_void,
    detach: unsafe extern "C" fn(*mut c_void, usize) -> c_int,
}

impl Second {
    fn load(library: &Library) -> Result<Self, Unusable> {
        // SAFETY: the fields have the types with which GASNet calls these functions.
        unsafe {
            Ok(Self {
                attach: library.function("xpmem_attach_2")?,
                detach: library.function("xpmem_detach_2")?,
            })
        }
    }
}

impl Mapper for Second {
    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error> {
        // SAFETY: the caller gives up whatever is at `at`.
        checked(
            "xpmem_attach_2",
            || unsafe { (self.attach)(from.apid, from.offset, len, at as _) } as i64,
        )
        .map(|address| address as usize)
    }

    unsafe fn detach(&self, address: usize, len: usize) -> Result<(), Error> {
        // SAFETY: the caller is done with the attachment.
        checked("xpmem_detach_2", || unsafe {
            (self.detach)(address as _, len)
        })
        .map(drop)
    }
}

/// Attaches whole pages, at an address that equals the offset modulo 2 MiB. Anywhere else, HPE's
/// module answers a touch of a huge page with SIGBUS.
struct Congruent<M>(M);

impl<M: Mapper> Congruent<M> {
    fn attach_in_reservation(&self, from: Address, len: usize) -> Result<usize, Error> {
        let room = Mapping::new(len.saturating_add(HUGE_PAGE), ProtFlags::PROT_NONE)?;
        let at = room.address() + (from.offset as usize).wrapping_sub(room.address()) % HUGE_PAGE;
        // SAFETY: `at` and the `len` bytes after it are in the reservation.
        let attached = unsafe { self.0.attach(from, len, at) };
        if attached == Ok(at) {
            room.unmap_around(at..at + len);
        } else if !room.is_intact() {
            // Whatever the library says, it attached here, and to unmap that kills the process.
            std::mem::forget(room);
        }
        attached
    }
}

impl<M: Mapper> Mapper for Congruent<M> {
    unsafe fn attach(&self, from: Address, len: usize, at: usize) -> Result<usize, Error> {
        let len = whole_pages(len)?;
        if at == 0
            && let Ok(address) = self.attach_in_reservation(from, len)
        {
            return Ok(address);
        }
        // The caller's address; or the module's own choice, in case it takes no other.
        // SAFETY: the contract is the same.
        unsafe { self.0.attach(from, len, at) }
    }

    unsafe fn detach(&self, address: usize, len: usize) -> Result<(), Error> {
        // SAFETY: the contract is the same, and attach rounded the length likewise.
        unsafe { self.0.detach(address, whole_pages(len)?) }
    }
}

fn whole_pages(len: usize) -> Result<usize, Error> {
    len.checked_next_multiple_of(page_size())
        .ok_or(Error::Range { start: 0, len })
}
