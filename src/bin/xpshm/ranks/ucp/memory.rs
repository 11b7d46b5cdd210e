//! Memory that UCP allocates, and one-sided access to a peer's.

use std::ptr::null_mut;

use anyhow::{Context as _, Result};

use super::sys::{self, Handle, Params};
use super::{Context, Endpoint};

pub struct Allocation {
    context: Context,
    handle: Handle,
    start: *mut u8,
    length: usize,
}

impl Allocation {
    pub fn new(context: Context, length: usize) -> Result<Self> {
        let (calls, mut handle) = (context.calls, null_mut());
        let mut query = Params::address_query();
        // SAFETY: the context is never closed, and `handle` is used only once it is set.
        unsafe {
            let params = Params::allocation(length);
            let status = (calls.ucp_mem_map)(context.handle, &params, &mut handle);
            calls.check(status, "ucp_mem_map")?;
            calls.check((calls.ucp_mem_query)(handle, &mut query), "ucp_mem_query")?;
        }
        let start = query.0[1] as *mut u8;
        Ok(Self {
            context,
            handle,
            start,
            length,
        })
    }

    /// Must not be held while a peer uses the key.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: UCP mapped this many bytes, and they stay until `drop`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }

    /// What a peer needs for [`RemoteMemory::new`]: the address, and then UCP's key.
    pub fn key(&self) -> Result<Vec<u8>> {
        let calls = self.context.calls;
        let (mut start, mut length) = (null_mut(), 0);
        let mut key = (self.start as u64).to_ne_bytes().to_vec();
        // SAFETY: UCP lends `length` bytes at `start`, until they are released.
        unsafe {
            let pack = calls.ucp_rkey_pack;
            let status = pack(self.context.handle, self.handle, &mut start, &mut length);
            calls.check(status, "ucp_rkey_pack")?;
            key.extend(std::slice::from_raw_parts(start, length));
            (calls.ucp_rkey_buffer_release)(start);
        }
        Ok(key)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handle came from `ucp_mem_map` on this context.
        unsafe { (self.context.calls.ucp_mem_unmap)(self.context.handle, self.handle) };
    }
}

/// A peer's [`Allocation`]. Callers stay within its length.
pub struct RemoteMemory {
    endpoint: Endpoint,
    address: u64,
    key: Handle,
}

impl RemoteMemory {
    pub fn new(endpoint: Endpoint, key: &[u8]) -> Result<Self> {
        let (address, packed) = key.split_first_chunk().context("a key is too short")?;
        let (calls, mut key) = (endpoint.worker.calls, null_mut());
        // SAFETY: the bytes come from `Allocation::key`, in a rank of this job.
        let status =
            unsafe { (calls.ucp_ep_rkey_unpack)(endpoint.handle, packed.as_ptr(), &mut key) };
        calls.check(status, "ucp_ep_rkey_unpack")?;
        let address = u64::from_ne_bytes(*address);
        Ok(Self {
            endpoint,
            address,
            key,
        })
    }

    /// Returns once the bytes are in the peer's memory.
    pub fn put(&self, bytes: &[u8]) -> Result<()> {
        let Endpoint { worker, handle } = self.endpoint;
        let (put, start, length) = (worker.calls.ucp_put_nbx, bytes.as_ptr(), bytes.len());
        // SAFETY: the bytes are held until the request is over.
        let request = unsafe { put(handle, start, length, self.address, self.key, &Params::NONE) };
        worker.wait(request)?;
        self.endpoint.flush()
    }

    pub fn get(&self, buffer: &mut [u8]) -> Result<()> {
        let Endpoint { worker, handle } = self.endpoint;
        let (get, start, length) = (worker.calls.ucp_get_nbx, buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the buffer is held until the request is over.
        worker.wait(unsafe { get(handle, start, length, self.address, self.key, &Params::NONE) })
    }

    /// Adds one to the first word, and returns what it held.
    pub fn fetch_and_increment(&self) -> Result<u64> {
        let Endpoint { worker, handle } = self.endpoint;
        let (atomic, mut before) = (worker.calls.ucp_atomic_op_nbx, 0);
        let params = Params::fetch_into(&raw mut before);
        let (add, address) = (sys::ATOMIC_ADD, self.address);
        // SAFETY: the operand is static, and `before` is held until the request is over.
        worker.wait(unsafe { atomic(handle, add, &1, 1, address, self.key, &params) })?;
        Ok(before)
    }
}

impl Drop for RemoteMemory {
    fn drop(&mut self) {
        // SAFETY: the key came from `ucp_ep_rkey_unpack`.
        unsafe { (self.endpoint.worker.calls.ucp_rkey_destroy)(self.key) };
    }
}
