//! Peers' keys, as a component unpacks them.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::transport::Offer;
use crate::error::Error;
use crate::rma::key::{BareKey, Key};
use crate::rma::remote_key::RemoteKey;
use crate::rma::spare_keys;
use crate::runtime::Runtime;
use crate::ucx::abi::Status;
use crate::ucx::abi::flags::UCT_INVALID_RKEY;
use crate::ucx::calls::{read_record, status};
use crate::ucx::plugin::Component;

/// An unpacked `uct_rkey_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Rkey(*const RemoteKey);

impl Rkey {
    #[inline(always)]
    pub fn get(&self) -> Result<&RemoteKey, Status> {
        if self.0.is_null() || self.0 as usize == UCT_INVALID_RKEY {
            return Err(Status::INVALID_PARAM);
        }
        // SAFETY: UCX hands us only keys that `unpack_13` made, and has not yet released.
        Ok(unsafe { &*self.0 })
    }

    /// For an operation that may outlast UCX's hold on the key.
    #[inline(always)]
    pub fn share(&self) -> Result<Arc<RemoteKey>, Status> {
        self.get()?;
        // SAFETY: as in `get`. `unpack_13` took it from an `Arc`.
        unsafe {
            Arc::increment_strong_count(self.0);
            Ok(Arc::from_raw(self.0))
        }
    }
}

/// The other component's keys are those of windows, and last.
const fn is_for_one_message<T: Offer>() -> bool {
    !T::HAS_MESSAGES
}

#[inline(never)]
fn open<T: Offer>(component: Component, wire: Key) -> Result<Arc<RemoteKey>, Status> {
    let runtime = Runtime::current().ok_or(Status::UNREACHABLE)?;
    let mode = T::error_mode(component.plugin().node_with(&runtime));
    let mut key = match RemoteKey::open(&runtime.context, wire, mode) {
        Ok(key) => key,
        Err(malformed @ Error::Malformed(_)) => return Err(malformed.into()),
        // UCP then sends the bytes as messages. Any other status can make it abort.
        Err(_) => return Err(Status::UNREACHABLE),
    };
    if !T::accepts(&runtime, &mut key) {
        return Err(Status::UNREACHABLE);
    }
    // The shortest path does not ask whether to trace.
    if component.plugin().libuct.traces() {
        key.forgo_direct();
    }
    Ok(Arc::new(key))
}

pub(super) unsafe extern "C" fn unpack_13<T: Offer>(
    component: Component,
    packed: *const u8,
    rkey: *mut Rkey,
    handle: *mut *mut c_void,
) -> Status {
    status(
        #[inline(always)]
        || {
            // SAFETY: UCX passes what a peer's `mkey_pack` wrote, or what its request made of that.
            let wire = unsafe {
                match read_record::<BareKey>(packed, None) {
                    Ok(bare) => bare.into(),
                    Err(_) => read_record::<Key>(packed, None)?,
                }
            };
            let spare = is_for_one_message::<T>().then(|| spare_keys::renew(wire, T::KIND));
            let key = spare
                .flatten()
                .map_or_else(|| open::<T>(component, wire), Ok)?;
            // SAFETY: UCX passes two places for the answer.
            unsafe { (*rkey, *handle) = (Rkey(Arc::into_raw(key)), ptr::null_mut()) };
            Ok(())
        },
    )
}

pub(super) unsafe extern "C" fn unpack_19<T: Offer>(
    component: Component,
    packed: *const u8,
    _params: *const c_void,
    rkey: *mut Rkey,
    handle: *mut *mut c_void,
) -> Status {
    // SAFETY: the same arguments.
    unsafe { unpack_13::<T>(component, packed, rkey, handle) }
}

/// `ucp_rkey_ptr` gets here without the `RKEY_PTR` flags. With them, UCP would do large copies by
/// itself, alone and unguarded.
pub(super) unsafe extern "C" fn pointer(
    _: Component,
    rkey: Rkey,
    _handle: *mut c_void,
    remote: u64,
    local: *mut *mut u8,
) -> Status {
    status(|| {
        let pointer = rkey.get()?.pointer(remote)?;
        // SAFETY: UCX passes a place for the answer.
        unsafe { *local = pointer };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn release<T: Offer>(
    _: Component,
    rkey: Rkey,
    _handle: *mut c_void,
) -> Status {
    status(|| {
        rkey.get()?;
        // SAFETY: this is the count that `unpack_13` gave to UCX, which releases it once.
        let key = unsafe { Arc::from_raw(rkey.0) };
        if is_for_one_message::<T>() {
            spare_keys::keep(key, T::KIND);
        }
        Ok(())
    })
}

pub(super) extern "C" fn compare(
    _: Component,
    first: Rkey,
    second: Rkey,
    field_mask: &u64,
    order: Option<&mut c_int>,
) -> Status {
    status(|| {
        let order = order
            .filter(|_| *field_mask == 0)
            .ok_or(Status::INVALID_PARAM)?;
        *order = first
            .get()?
            .wire
            .as_bytes()
            .cmp(second.get()?.wire.as_bytes()) as c_int;
        Ok(())
    })
}
