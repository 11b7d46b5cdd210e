//! What UCX lends us until later: requests that wait for room, and completions.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::{self, NonNull};

use crate::ucx::abi::{Completion, PendingReq, PurgeCallback, Status};

/// A request that UCX has lent us until we run it to completion, or hand it back.
#[repr(transparent)]
pub struct Request(NonNull<PendingReq>);

impl Request {
    /// Gives the request back unless it is finished, in which case UCX may have freed it.
    pub fn run(self) -> Result<(), (Self, Status)> {
        // SAFETY: it is ours until its function says that it is done.
        match unsafe { (self.0.as_ref().func)(self.0.as_ptr()) } {
            Status::OK => Ok(()),
            status => Err((self, status)),
        }
    }

    /// # Safety
    /// `callback` and `argument` came together from UCX.
    pub unsafe fn hand_back(self, callback: PurgeCallback, argument: *mut std::ffi::c_void) {
        // SAFETY: by the contract.
        unsafe { callback(self.0.as_ptr(), argument) };
    }

    fn link(&self, next: *mut PendingReq) {
        // SAFETY: the bytes after the function are the transport's while it holds the request.
        unsafe { (*self.0.as_ptr()).next = next };
    }
}

/// A completion that UCX has lent us until we count it down. Only UCX makes these, as arguments.
#[repr(transparent)]
pub struct Notice(NonNull<Completion>);

impl Notice {
    /// # Safety
    /// The completion is valid until it is fired, and counts this operation.
    pub unsafe fn new(completion: *mut Completion) -> Option<Self> {
        NonNull::new(completion).map(Self)
    }

    /// As `uct_invoke_completion`.
    pub fn fire(self, status: Status) {
        let completion = self.0.as_ptr();
        // SAFETY: it is still lent. The callback may free it, and is the last to see it.
        unsafe {
            if (*completion).status == Status::OK {
                (*completion).status = status;
            }
            (*completion).count -= 1;
            if (*completion).count == 0 {
                ((*completion).func)(completion);
            }
        }
    }
}

/// A queue that is linked through its requests.
pub struct Pending {
    first: Cell<*mut PendingReq>,
    last: Cell<*mut PendingReq>,
}

impl Pending {
    pub fn new() -> Self {
        Self {
            first: Cell::new(ptr::null_mut()),
            last: Cell::new(ptr::null_mut()),
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.get().is_null()
    }

    pub fn push_back(&self, request: Request) {
        request.link(ptr::null_mut());
        let previous = self.last.replace(request.0.as_ptr());
        match NonNull::new(previous).filter(|_| !self.is_empty()) {
            Some(previous) => Request(previous).link(request.0.as_ptr()),
            None => self.first.set(request.0.as_ptr()),
        }
    }

    pub fn push_front(&self, request: Request) {
        if self.is_empty() {
            self.last.set(request.0.as_ptr());
        }
        request.link(self.first.replace(request.0.as_ptr()));
    }

    pub fn pop(&self) -> Option<Request> {
        let first = NonNull::new(self.first.get())?;
        // SAFETY: every request on the list is still ours.
        self.first.set(unsafe { first.as_ref().next });
        Some(Request(first))
    }
}
