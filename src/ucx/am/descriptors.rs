//! Receive descriptors: private copies of buffered messages, which a handler may keep.
//!
//! A kept message never holds up the queue. But the copy costs, so a handler that lets large
//! messages go is given most of them in place, without the descriptor flag. To keep one of those, UCP
//! makes pools that it never gives back, so on a full node it must first have let go of many more.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;

use crate::am::MAX_PAYLOAD;
use crate::am::backlog::Backlog;
use crate::boundary::enter;
use crate::cpu::copy::copy;
use crate::cpu::tuning::{COUNTED_BACKLOG_BYTES, OFFER_EVERY_MESSAGES, UNKEPT_MESSAGES};
use crate::error::{Error, Result};
use crate::os::slabs::Slabs;
use crate::span::{Span, SpanMut};
use crate::ucx::abi::flags::{UCT_AM_ID_MAX, UCT_CB_PARAM_FLAG_DESC, iface_param_field as field};
use crate::ucx::abi::{AmHandler, IfaceParams, RecvDesc, Status};

/// A kept message should not take much more memory than it needs.
const CAPACITIES: [usize; 4] = [SMALL, 1280, 4352, MAX_PAYLOAD];
const SMALL: usize = 256;

/// What lies just before a descriptor's headroom. UCX finds `release` through its last word.
#[repr(C, packed)]
struct Label {
    /// What it adds to the backlog.
    bytes: usize,
    /// [`u64::MAX`], which is no ticket's number, if it has none.
    ticket: u64,
    pool: *const Pool,
}

/// Descriptors of one size. Each is laid out as padding, a [`Label`], the headroom, and the data.
#[repr(C)]
struct Pool {
    release: RecvDesc,
    slabs: Slabs,
    headroom: usize,
    data_offset: usize,
    backlog: Rc<Backlog>,
}

impl Pool {
    fn new(
        capacity: usize,
        headroom: usize,
        align: usize,
        align_offset: usize,
        backlog: &Rc<Backlog>,
    ) -> Option<Rc<Self>> {
        let data_offset = headroom
            .checked_add(size_of::<Label>() + align_offset)?
            .checked_next_multiple_of(align)?
            - align_offset;
        let layout = Layout::from_size_align(data_offset.checked_add(capacity)?, align).ok()?;
        Some(Rc::new(Self {
            release: RecvDesc { cb: release },
            slabs: Slabs::new(layout)?,
            headroom,
            data_offset,
            backlog: Rc::clone(backlog),
        }))
    }
}

unsafe extern "C" fn release(_: *mut RecvDesc, headroom: *mut c_void) {
    // SAFETY: a descriptor that was offered has a label, which holds a count of its pool.
    enter(|| unsafe {
        let label = headroom.cast::<Label>().sub(1).read();
        let pool = Rc::from_raw(label.pool);
        pool.backlog.let_go(label.bytes);
        pool.backlog.redeem(label.ticket);
        pool.slabs.give(NonNull::new_unchecked(
            headroom.cast::<u8>().sub(pool.data_offset - pool.headroom),
        ));
    });
}

pub struct Descriptors {
    /// One for each of [`CAPACITIES`].
    pools: Vec<Rc<Pool>>,
    /// Only a descriptor has the alignment that was asked for.
    always: bool,
    /// For each handler, the large messages since it last kept one.
    unkept: [Cell<u16>; UCT_AM_ID_MAX],
}

impl Descriptors {
    pub fn new(params: &IfaceParams, backlog: &Rc<Backlog>) -> Result<Self> {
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
        let offset = offset.filter(|&offset| offset < MAX_PAYLOAD).unwrap_or(0);
        let pool = |capacity| {
            Pool::new(capacity, headroom, align.unwrap_or(64), offset, backlog).ok_or(
                Error::Invalid("the headroom or alignment cannot be provided"),
            )
        };
        Ok(Self {
            pools: CAPACITIES.into_iter().map(pool).collect::<Result<_>>()?,
            always: align.is_some_and(|align| align > 1),
            unkept: Default::default(),
        })
    }

    /// Gives back what a burst has taken, once none of it is kept.
    pub fn shrink(&self) {
        self.pools.iter().for_each(|pool| pool.slabs.shrink());
    }

    /// Notes a buffered message. Returns whether its handler is to get it in place.
    #[inline(always)]
    pub fn trusts(&self, id: u8, len: usize, backlog: &Backlog, is_crowded: bool) -> bool {
        if len <= SMALL || self.always || backlog.bytes() >= COUNTED_BACKLOG_BYTES {
            return false;
        }
        let unkept = &self.unkept[usize::from(id) % UCT_AM_ID_MAX];
        let trusted = UNKEPT_MESSAGES[usize::from(is_crowded)];
        let has_waited = unkept.get() >= trusted + OFFER_EVERY_MESSAGES - 1;
        unkept.set(if has_waited {
            trusted
        } else {
            unkept.get() + 1
        });
        unkept.get() > trusted
    }

    /// Calls the handler with a descriptor, or returns false if there is none.
    pub fn offer(&self, id: u8, handler: AmHandler, payload: Span, ticket: Option<u64>) -> bool {
        let (len, unkept) = (payload.len(), &self.unkept[usize::from(id)]);
        let Some(class) = CAPACITIES.iter().position(|&capacity| len <= capacity) else {
            return false;
        };
        let pool = &self.pools[class];
        let Some(descriptor) = pool.slabs.take() else {
            return false;
        };
        let bytes = if len > SMALL { len } else { 0 };
        pool.backlog.keep(bytes);
        // SAFETY: the descriptor has room for all of these parts. The handler may release it before it
        // returns, so its label is written first.
        unsafe {
            let data = descriptor.as_ptr().add(pool.data_offset);
            let headroom = data.sub(pool.headroom);
            headroom.cast::<Label>().sub(1).write(Label {
                bytes,
                ticket: ticket.unwrap_or(u64::MAX),
                pool: Rc::into_raw(Rc::clone(pool)),
            });
            copy(SpanMut::new(data, len), payload);
            match (handler.cb)(handler.arg, data.cast(), len, UCT_CB_PARAM_FLAG_DESC) {
                Status::INPROGRESS => unkept.set(0),
                _ => release(std::ptr::null_mut(), headroom.cast()),
            }
        }
        true
    }
}
