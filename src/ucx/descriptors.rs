//! Receive descriptors: private copies of buffered messages, which a handler may keep.
//!
//! A kept message never holds up the queue. But the copy costs, so a handler that lets large
//! messages go is given most of them in place, without the descriptor flag.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;

use super::boundary::shield;
use super::sys::flags::{UCT_AM_ID_MAX, UCT_CB_PARAM_FLAG_DESC, iface_param_field as field};
use super::sys::{AmHandler, IfaceParams, RecvDesc, Status};
use crate::am::MAX_MESSAGE;
use crate::cpu::copy::copy;
use crate::error::{Error, Result};
use crate::span::Span;

const SMALL: usize = 256;
const MAX_SPARE: usize = 64;
/// After so many large descriptors in a row that were not kept, only one in `RETRY` is offered.
const UNWANTED: u8 = 16;
const RETRY: u8 = 128;

/// Descriptors of one size. Each is laid out as padding, a pointer to its pool, the headroom, and
/// the data. UCX finds `release` through that pointer.
#[repr(C)]
struct Pool {
    release: RecvDesc,
    layout: Layout,
    headroom: usize,
    data_offset: usize,
    spare: RefCell<Vec<NonNull<u8>>>,
}

impl Pool {
    fn new(
        capacity: usize,
        headroom: usize,
        align: usize,
        align_offset: usize,
    ) -> Option<Rc<Self>> {
        let data_offset = headroom
            .checked_add(8 + align_offset)?
            .checked_next_multiple_of(align)?
            - align_offset;
        let layout = Layout::from_size_align(data_offset.checked_add(capacity)?, align).ok()?;
        let pool = Self {
            release: RecvDesc { cb: release },
            layout,
            headroom,
            data_offset,
            spare: RefCell::new(Vec::with_capacity(MAX_SPARE)),
        };
        pool.give(pool.take()?);
        Some(Rc::new(pool))
    }

    fn take(&self) -> Option<NonNull<u8>> {
        // SAFETY: the layout is not empty.
        self.spare
            .borrow_mut()
            .pop()
            .or_else(|| NonNull::new(unsafe { alloc::alloc(self.layout) }))
    }

    fn give(&self, descriptor: NonNull<u8>) {
        let mut spare = self.spare.borrow_mut();
        if spare.len() < MAX_SPARE {
            spare.push(descriptor);
        } else {
            // SAFETY: `take` allocated it, and nobody has it any more.
            unsafe { alloc::dealloc(descriptor.as_ptr(), self.layout) };
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for descriptor in self.spare.take() {
            // SAFETY: `take` allocated it, and it is spare.
            unsafe { alloc::dealloc(descriptor.as_ptr(), self.layout) };
        }
    }
}

unsafe extern "C" fn release(pool: *mut RecvDesc, headroom: *mut c_void) {
    // SAFETY: a kept descriptor holds a count of its pool, and UCX passes the start of its headroom.
    shield((), || unsafe {
        let pool = Rc::from_raw(pool.cast::<Pool>());
        pool.give(NonNull::new_unchecked(
            headroom.cast::<u8>().sub(pool.data_offset - pool.headroom),
        ));
    });
}

pub struct Descriptors {
    small: Rc<Pool>,
    large: Rc<Pool>,
    /// Only a descriptor has the alignment that was asked for.
    always: bool,
    /// For each handler, the large messages since it last kept one.
    unkept: [Cell<u8>; UCT_AM_ID_MAX],
}

impl Descriptors {
    pub fn new(params: &IfaceParams) -> Result<Self> {
        let given = |field, value| (params.field_mask & field != 0).then_some(value);
        let headroom = given(field::RX_HEADROOM, params.rx_headroom).unwrap_or(0);
        let (align, offset) = (
            given(field::AM_ALIGNMENT, params.am_alignment),
            given(field::AM_ALIGN_OFFSET, params.am_align_offset),
        );
        if align.is_none() && offset.is_some() {
            return Err(Error::Invalid("an alignment offset needs an alignment"));
        }
        // As in UCX's transports, an offset that no message reaches is ignored.
        let offset = offset.filter(|&offset| offset < MAX_MESSAGE).unwrap_or(0);
        let pool = |capacity| {
            Pool::new(capacity, headroom, align.unwrap_or(64), offset).ok_or(Error::Invalid(
                "the headroom or alignment cannot be provided",
            ))
        };
        Ok(Self {
            small: pool(SMALL)?,
            large: pool(MAX_MESSAGE)?,
            always: align.is_some_and(|align| align > 1),
            unkept: Default::default(),
        })
    }

    /// Calls the handler with a descriptor, or returns false if it should get the message in place.
    pub fn offer(&self, id: usize, handler: AmHandler, payload: Span) -> bool {
        let (len, unkept) = (payload.len(), &self.unkept[id]);
        if len > SMALL && !self.always {
            unkept.set(if unkept.get() == UNWANTED + RETRY {
                UNWANTED
            } else {
                unkept.get() + 1
            });
            if unkept.get() > UNWANTED {
                return false;
            }
        }
        let pool = if len > SMALL {
            &self.large
        } else {
            &self.small
        };
        let Some(descriptor) = pool.take() else {
            return false;
        };
        // SAFETY: the descriptor has room for all of these parts. The handler may release it before
        // it returns, so the pool's count is taken first.
        let kept = unsafe {
            let data = descriptor.as_ptr().add(pool.data_offset);
            let owner = Rc::into_raw(Rc::clone(pool));
            data.sub(pool.headroom + 8)
                .cast::<*const Pool>()
                .write_unaligned(owner);
            // Neither side can fault.
            let _ = copy(Span::new(data, len), payload);
            let kept = (handler.cb)(handler.arg, data.cast(), len, UCT_CB_PARAM_FLAG_DESC)
                == Status::INPROGRESS;
            if !kept {
                Rc::from_raw(owner).give(descriptor);
            }
            kept
        };
        if kept {
            unkept.set(0);
        }
        true
    }
}
