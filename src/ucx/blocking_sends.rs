//! Lets Open MPI's blocking sends from the shared heap take a rendezvous as early as its other sends.
//!
//! Open MPI asks UCP to complete them quickly, and UCP then copies up to 256 KiB through the queue. UCP's
//! setting for that limit would also hold for the stack, derived datatypes and the network, which lose by it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr;
use std::sync::OnceLock;

use super::abi::Status;
use super::abi::library::{self, Library};
use super::abi::ucp::*;
use crate::boundary::catch;
use crate::cpu::tuning::MAPPED_BLOCKING_SEND_BYTES;
use crate::os::imports;
use crate::rma::staging::Offered;
use crate::runtime::heap;
use crate::span::Span;

const SEND: &CStr = c"ucp_tag_send_nbx";
/// More than an endpoint within a node has.
const LANES: usize = 8;
/// What Open MPI's own layer buffers between nodes, and between jobs. A program may count on it.
const BUFFERED_OVER_TCP_BYTES: usize = 64 << 10;
const _: () = assert!(MAPPED_BLOCKING_SEND_BYTES[1] > BUFFERED_OVER_TCP_BYTES);
/// The bits of Open MPI's tag that mark a collective. Those often send from scratch memory, and both ways at once.
const COLLECTIVE: u64 = 1 << 63;
/// Those that number the communicator. Any but `MPI_COMM_WORLD`, which is 0, may lead to another job.
const COMMUNICATOR: u64 = (1 << 20) - 1;

struct Ucp {
    send: TagSend,
    query: EpQuery,
    our_name: String,
}

static UCP: OnceLock<Ucp> = OnceLock::new();

/// Does nothing unless Open MPI's sends go straight to the libucp on top of `libuct`.
pub fn intercept(libuct: Library, our_name: &str) {
    if UCP.get().is_some() {
        return;
    }
    let functions = (libuct.libucp())
        .and_then(|libucp| Some((libucp.symbol(SEND)?, libucp.symbol(c"ucp_ep_query")?)));
    let Some((send, query)) = functions else {
        return;
    };
    let is_first = library::global(SEND).is_none_or(|first| first == send);
    let callers: Vec<_> = library::open_mpi()
        .filter(|caller| is_first && caller.symbol(SEND) == Some(send))
        .filter_map(Library::base)
        .collect();
    // SAFETY: both are public, with these signatures in every release.
    let ucp = unsafe {
        Ucp {
            send: transmute::<*mut c_void, TagSend>(send),
            query: transmute::<*mut c_void, EpQuery>(query),
            our_name: our_name.into(),
        }
    };
    if !callers.is_empty() && UCP.set(ucp).is_ok() {
        for base in callers {
            // SAFETY: a `Library` stays loaded, and `tag_send` passes each call on to its own `send`.
            let is_done = unsafe { imports::redirect(base, "ucp_tag_send_nbx", tag_send as _) };
            tracing::debug!(base, is_done, "asked for Open MPI's blocking sends");
        }
    }
}

unsafe extern "C" fn tag_send(
    ep: *mut c_void,
    buffer: *const u8,
    count: usize,
    tag: u64,
    params: *const RequestParams,
) -> *mut c_void {
    // SAFETY: `UCP` is set before any call comes here, and the arguments are Open MPI's for `send`.
    unsafe {
        let len = blocking_bytes(count, params);
        if len >= MAPPED_BLOCKING_SEND_BYTES[0] && heap::holds(buffer as usize) {
            send_from_heap(ep, buffer, count, tag, params, len)
        } else {
            (UCP.get().unwrap_unchecked().send)(ep, buffer, count, tag, params)
        }
    }
}

/// The length of a send that is blocking and contiguous, and sets no field that [`RequestParams`] lacks. Else 0.
///
/// # Safety
/// `params` is valid for UCP.
#[inline(always)]
unsafe fn blocking_bytes(count: usize, params: *const RequestParams) -> usize {
    const BLOCKING: u32 = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FAST_CMPL;
    // SAFETY: the datatype is read only if the mask names it.
    unsafe {
        match (*params).op_attr_mask ^ BLOCKING {
            0 => count,
            UCP_OP_ATTR_FIELD_DATATYPE if (*params).datatype & UCP_DATATYPE_CLASS_MASK == 0 => {
                count.wrapping_mul((*params).datatype as usize >> UCP_DATATYPE_SHIFT)
            }
            _ => 0,
        }
    }
}

#[inline(never)]
unsafe extern "C" fn send_from_heap(
    ep: *mut c_void,
    buffer: *const u8,
    count: usize,
    tag: u64,
    params: *const RequestParams,
    len: usize,
) -> *mut c_void {
    // SAFETY: as in `tag_send`, so the buffer has `len` bytes. The flags are only hints, and the copy
    // has every field that is set.
    unsafe {
        let ucp = UCP.get().unwrap_unchecked();
        let gains = || {
            pays(ep as u64, Span::new(buffer, len), tag)
                && (ucp.leads_to_neighbour(ep)).unwrap_or(len > BUFFERED_OVER_TCP_BYTES)
        };
        if !catch(gains, || false) {
            return (ucp.send)(ep, buffer, count, tag, params);
        }
        let mut changed = params.cast::<MaybeUninit<RequestParams>>().read();
        (*changed.as_mut_ptr()).op_attr_mask ^=
            UCP_OP_ATTR_FLAG_FAST_CMPL | UCP_OP_ATTR_FLAG_MULTI_SEND;
        (ucp.send)(ep, buffer, count, tag, changed.as_ptr())
    }
}

/// Bytes that were just written go faster through the queue, unless there are many.
fn pays(peer: u64, buffer: Span, tag: u64) -> bool {
    thread_local!(static OFFERED: Offered = Offered::default());
    buffer.len() >= MAPPED_BLOCKING_SEND_BYTES[1]
        || tag & (COLLECTIVE | COMMUNICATOR) == 0
            && !OFFERED.with(|offered| offered.is_new_to(peer, buffer))
}

impl Ucp {
    /// Whether we carry the endpoint's messages, and to another process. UCX 1.13 does not tell.
    ///
    /// # Safety
    /// `ep` is a live endpoint of this libucp.
    unsafe fn leads_to_neighbour(&self, ep: *mut c_void) -> Option<bool> {
        let mut names = [ptr::null(); LANES];
        let mut attr = EpAttr {
            field_mask: UCP_EP_ATTR_FIELD_TRANSPORTS,
            name_and_sockaddrs: MaybeUninit::uninit(),
            entries: names.as_mut_ptr(),
            num_entries: LANES as _,
            entry_size: size_of_val(&names[0]),
        };
        // SAFETY: UCP fills in at most that many names, each a string that its context keeps.
        unsafe {
            let is_known = (self.query)(ep, &mut attr) == Status::OK && !names[0].is_null();
            let lanes = names.iter().take_while(|name| !name.is_null());
            let has = |wanted: &[u8]| {
                lanes
                    .clone()
                    .any(|&it| CStr::from_ptr(it).to_bytes() == wanted)
            };
            is_known.then(|| has(self.our_name.as_bytes()) && !has(b"self"))
        }
    }
}
