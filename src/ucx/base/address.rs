//! Addresses, and whether they can be reached.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};

use super::objects::{Ep, Iface};
use super::transport::Transport;
use crate::boundary::enter;
use crate::error::{Error, Result};
use crate::peer::wire::{Address, Record};
use crate::ucx::abi::flags::{is_connected_field, is_reachable_field as field};
use crate::ucx::abi::{IsConnectedParams, IsReachableParams, Status};
use crate::ucx::calls::{read_record, status};
use crate::ucx::quirks::may_connect_later;

pub const DEVICE_LEN: usize = 8;
pub const IFACE_LEN: usize = Address::PACKED_LEN;

/// One of a peer's two addresses, with its length if this UCX gives it.
#[derive(Clone, Copy)]
pub struct Packed(pub *const u8, pub Option<usize>);

/// The address, if it is that of an interface of our kind on this node.
///
/// # Safety
/// Each is null, or is what a transport of our name has packed.
pub unsafe fn unpack<T: Transport>(
    ours: &Iface<T>,
    (device, iface): (Packed, Packed),
) -> Result<Address> {
    // SAFETY: by the contract.
    let address: Address = unsafe { read_record(iface.0, iface.1) }?;
    if device.0.is_null() || device.1.is_some_and(|len| len < DEVICE_LEN) {
        return Err(Error::Malformed("device address"));
    }
    // SAFETY: the other address was ours, so this one is too.
    if unsafe { device.0.cast::<[u8; DEVICE_LEN]>().read() }
        != ours.runtime.local().node.to_ne_bytes()
    {
        return Err(Error::Unreachable("it is on another node"));
    }
    if address.kind != T::KIND {
        return Err(Error::Unreachable("it is the plugin's other interface"));
    }
    Ok(address)
}

pub unsafe extern "C" fn get_device_address<T: Transport>(
    iface: &Iface<T>,
    packed: *mut [u8; DEVICE_LEN],
) -> Status {
    status(|| {
        // SAFETY: UCX passes a buffer of the length that `query` gave.
        unsafe { packed.write(iface.runtime.local().node.to_ne_bytes()) };
        Ok(())
    })
}

pub unsafe extern "C" fn get_address<T: Transport>(
    iface: &Iface<T>,
    packed: *mut [u8; IFACE_LEN],
) -> Status {
    status(|| {
        let mut bytes = [0; IFACE_LEN];
        iface.state.address().pack(&mut bytes);
        // SAFETY: UCX passes a buffer of the length that `query` gave.
        unsafe { packed.write(bytes) };
        Ok(())
    })
}

/// # Safety
/// As for [`unpack`].
unsafe fn reach<T: Transport>(iface: &Iface<T>, device: Packed, packed: Packed) -> Result<()> {
    // SAFETY: by the contract.
    let address = unsafe { unpack(iface, (device, packed)) }?;
    match iface.runtime.context.directory.find(address.process) {
        Ok(peer) if peer.is_alive() || may_connect_later(Error::PeerGone) => Ok(()),
        Ok(_) => Err(Error::PeerGone),
        Err(error) if may_connect_later(error) || error.is_want_of_descriptors() => Ok(()),
        Err(error) => {
            tracing::debug!(pid = { address.process.pid }, %error, "cannot reach a peer");
            Err(error)
        }
    }
}

pub unsafe extern "C" fn is_reachable_13<T: Transport>(
    iface: &Iface<T>,
    device: *const u8,
    packed: *const u8,
) -> c_int {
    enter(|| {
        // SAFETY: UCX passes a peer's addresses.
        unsafe { reach(iface, Packed(device, None), Packed(packed, None)) }
            .is_ok()
            .into()
    })
}

pub unsafe extern "C" fn is_reachable_15<T: Transport>(
    iface: &Iface<T>,
    params: *const IsReachableParams,
) -> c_int {
    // SAFETY: each field is read only if the mask names it. UCX passes a peer's addresses, and a
    // buffer of the length that it gives.
    enter(|| unsafe {
        let has = |fields| (*params).field_mask & fields == fields;
        if !has(field::DEVICE_ADDR | field::IFACE_ADDR) {
            return 0;
        }
        let device = Packed(
            (*params).device_addr,
            has(field::DEVICE_ADDR_LENGTH).then(|| (*params).device_addr_length),
        );
        let packed = Packed(
            (*params).iface_addr,
            has(field::IFACE_ADDR_LENGTH).then(|| (*params).iface_addr_length),
        );
        let Err(error) = reach(iface, device, packed) else {
            return 1;
        };
        if has(field::INFO_STRING | field::INFO_STRING_LENGTH) && !(*params).info_string.is_null() {
            let reason = CString::new(error.to_string()).unwrap_or_default();
            libc::snprintf(
                (*params).info_string,
                (*params).info_string_length,
                c"%s".as_ptr(),
                reason.as_ptr(),
            );
        }
        0
    })
}

pub unsafe extern "C" fn is_connected<T: Transport>(
    ep: &Ep<T>,
    params: &IsConnectedParams,
) -> c_int {
    enter(|| {
        let both = is_connected_field::DEVICE_ADDR | is_connected_field::IFACE_ADDR;
        // SAFETY: UCX passes a peer's addresses.
        let address = || unsafe {
            unpack(
                ep.iface(),
                (
                    Packed(params.device_addr, None),
                    Packed(params.iface_addr, None),
                ),
            )
        };
        (params.field_mask & both == both && address() == Ok(ep.address)).into()
    })
}
