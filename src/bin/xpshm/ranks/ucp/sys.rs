//! The few calls of libucp that the ranks make. UCP's public ABI is the same in every release.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_uint, c_void};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

pub type Handle = *mut c_void;
pub type Status = i8;
/// Null when done, a small negative number for an error, and otherwise a request.
pub type Request = *mut c_void;

pub const OK: Status = 0;
pub const IN_PROGRESS: Status = 1;
pub const LAST_ERROR: isize = -100;
pub const FEATURE_TAG: u64 = 1;
pub const FEATURE_RMA: u64 = 2;
pub const FEATURE_AMO64: u64 = 8;
pub const ATOMIC_ADD: c_uint = 0;

/// One of UCP's parameter structs: a mask of the fields that are set, and then fields.
#[repr(C)]
pub struct Params(pub [u64; 32]);

impl Params {
    pub const NONE: Self = Self([0; 32]);

    fn of(words: &[u64]) -> Self {
        let mut params = Self::NONE;
        params.0[..words.len()].copy_from_slice(words);
        params
    }

    pub fn context(features: u64) -> Self {
        Self::of(&[1, features])
    }

    pub fn endpoint(address: &[u8]) -> Self {
        Self::of(&[1, address.as_ptr() as u64])
    }

    pub fn allocation(length: usize) -> Self {
        const ADDRESS_LENGTH_AND_FLAGS: u64 = 7;
        const ALLOCATE: u64 = 2;
        Self::of(&[ADDRESS_LENGTH_AND_FLAGS, 0, length as u64, ALLOCATE])
    }

    /// `ucp_mem_query` puts the address in the second word.
    pub fn address_query() -> Self {
        Self::of(&[1])
    }

    pub fn fetch_into(reply: *mut u64) -> Self {
        const DATATYPE_AND_REPLY_BUFFER: u64 = 8 | 32;
        const EIGHT_BYTES: u64 = 8 << 3;
        Self::of(&[
            DATATYPE_AND_REPLY_BUFFER,
            0,
            0,
            EIGHT_BYTES,
            0,
            reply as u64,
        ])
    }
}

macro_rules! calls {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Calls {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Calls {
            /// The library stays loaded for good.
            pub fn load(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the user names this library as libucp, whose calls have these types.
                unsafe {
                    let library = Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?;
                    let library = std::mem::ManuallyDrop::new(library);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

calls! {
    ucs_status_string(Status) -> *const c_char;
    ucp_get_version_string() -> *const c_char;
    ucp_init_version(c_uint, c_uint, &Params, Handle, &mut Handle) -> Status;
    ucp_worker_create(Handle, &Params, &mut Handle) -> Status;
    ucp_worker_get_address(Handle, &mut *mut u8, &mut usize) -> Status;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_progress(Handle) -> c_uint;
    ucp_ep_create(Handle, &Params, &mut Handle) -> Status;
    ucp_ep_flush_nbx(Handle, &Params) -> Request;
    ucp_tag_send_nbx(Handle, *const u8, usize, u64, &Params) -> Request;
    ucp_tag_recv_nbx(Handle, *mut u8, usize, u64, u64, &Params) -> Request;
    ucp_request_check_status(Request) -> Status;
    ucp_request_free(Request);
    ucp_mem_map(Handle, &Params, &mut Handle) -> Status;
    ucp_mem_query(Handle, &mut Params) -> Status;
    ucp_mem_unmap(Handle, Handle) -> Status;
    ucp_rkey_pack(Handle, Handle, &mut *mut u8, &mut usize) -> Status;
    ucp_rkey_buffer_release(*mut u8);
    ucp_ep_rkey_unpack(Handle, *const u8, &mut Handle) -> Status;
    ucp_rkey_destroy(Handle);
    ucp_put_nbx(Handle, *const u8, usize, u64, Handle, &Params) -> Request;
    ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, &Params) -> Request;
    ucp_atomic_op_nbx(Handle, c_uint, &u64, usize, u64, Handle, &Params) -> Request;
}
