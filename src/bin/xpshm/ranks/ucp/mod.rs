//! Blocking UCP calls. Contexts, workers and endpoints last as long as the process.
//!
//! An error ends the rank before it progresses again, so an abandoned request touches no buffer.
#![allow(unsafe_code)]

mod memory;
mod sys;

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use anyhow::{Context as _, Result, bail};

use super::Unavailable;
use super::bursts::{self, Burst};
pub use memory::{Allocation, RemoteMemory};
use sys::{Calls, Handle, Params, Request, Status};

const FILE_NAME: &str = "libucp.so.0";
/// Far longer than any wait for a peer that has a core.
const POLLS_BEFORE_YIELDING: u32 = 20_000;

/// The libucp under `prefix`, if there is one.
pub fn library_in(prefix: &Path) -> Option<PathBuf> {
    let candidates = ["lib", "lib64"].map(|lib| prefix.join(lib).join(FILE_NAME));
    let found = candidates.into_iter().find(|path| path.exists());
    found.and_then(|path| std::path::absolute(path).ok())
}

/// The libucp under `prefix`, or with no prefix the one that the loader finds.
pub fn library(prefix: Option<&Path>) -> Result<PathBuf> {
    let Some(prefix) = prefix else {
        return Ok(FILE_NAME.into());
    };
    library_in(prefix).with_context(|| format!("{} has no lib/{FILE_NAME}", prefix.display()))
}

#[derive(Clone, Copy)]
pub struct Context {
    calls: &'static Calls,
    handle: Handle,
}

#[derive(Clone, Copy)]
pub struct Worker {
    calls: &'static Calls,
    handle: Handle,
}

#[derive(Clone, Copy)]
pub struct Endpoint {
    pub worker: Worker,
    handle: Handle,
}

impl Calls {
    fn check(&self, status: Status, call: &str) -> Result<()> {
        if status == sys::OK {
            return Ok(());
        }
        // SAFETY: every status has a C string.
        let text = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        bail!("{call}: {}", text.to_string_lossy())
    }

    /// Whether `request` is over, in which case it is freed. It must not be asked about again.
    fn is_done(&self, request: Request) -> Result<bool> {
        let status = match request as isize {
            status @ sys::LAST_ERROR..=0 => status as Status,
            // SAFETY: anything else is a live request.
            _ => unsafe {
                let status = (self.ucp_request_check_status)(request);
                if status == sys::IN_PROGRESS {
                    return Ok(false);
                }
                (self.ucp_request_free)(request);
                status
            },
        };
        self.check(status, "a transfer failed").map(|()| true)
    }
}

impl Context {
    pub fn open(library: &Path) -> Result<Self> {
        let calls = Calls::load(library)
            .map_err(|error| Unavailable(format!("{error}; install UCX, or name it with --ucx")))?;
        let calls = &*Box::leak(Box::new(calls));
        let params = Params::context(sys::FEATURE_TAG | sys::FEATURE_RMA | sys::FEATURE_AMO64);
        let mut handle = null_mut();
        // SAFETY: a null configuration asks UCP to read the environment.
        let status = unsafe { (calls.ucp_init_version)(1, 13, &params, null_mut(), &mut handle) };
        calls.check(status, "ucp_init")?;
        Ok(Self { calls, handle })
    }

    pub fn version(self) -> String {
        // SAFETY: it returns a static C string.
        let version = unsafe { CStr::from_ptr((self.calls.ucp_get_version_string)()) };
        version.to_string_lossy().into()
    }

    pub fn worker(self) -> Result<Worker> {
        let (calls, mut handle) = (self.calls, null_mut());
        // SAFETY: the context is never closed.
        let status = unsafe { (calls.ucp_worker_create)(self.handle, &Params::NONE, &mut handle) };
        calls.check(status, "ucp_worker_create")?;
        Ok(Worker { calls, handle })
    }
}

impl Worker {
    pub fn address(self) -> Result<Vec<u8>> {
        let (mut start, mut length) = (null_mut(), 0);
        // SAFETY: UCP lends `length` bytes at `start`, until they are released.
        unsafe {
            let status = (self.calls.ucp_worker_get_address)(self.handle, &mut start, &mut length);
            self.calls.check(status, "ucp_worker_get_address")?;
            let address = std::slice::from_raw_parts(start, length).to_vec();
            (self.calls.ucp_worker_release_address)(self.handle, start);
            Ok(address)
        }
    }

    pub fn connect(self, address: &[u8]) -> Result<Endpoint> {
        let (params, mut handle) = (Params::endpoint(address), null_mut());
        // SAFETY: the address comes from `address`, in a rank of this job.
        let status = unsafe { (self.calls.ucp_ep_create)(self.handle, &params, &mut handle) };
        self.calls.check(status, "ucp_ep_create")?;
        let worker = self;
        Ok(Endpoint { worker, handle })
    }

    /// Whether anything happened.
    pub fn progress(self) -> bool {
        // SAFETY: the worker is never destroyed, and stays on its thread.
        unsafe { (self.calls.ucp_worker_progress)(self.handle) > 0 }
    }

    pub fn receive(self, tag: u64, buffer: &mut [u8]) -> Result<()> {
        self.wait(self.start_receive(tag, buffer))
    }

    fn start_receive(self, tag: u64, buffer: &mut [u8]) -> Request {
        let (start, length) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: callers hold the buffer until the request is over.
        unsafe { (self.calls.ucp_tag_recv_nbx)(self.handle, start, length, tag, !0, &Params::NONE) }
    }

    /// Progresses all of `workers`, and gives the core away whenever they are idle.
    fn wait_among(self, workers: &[Worker], request: Request) -> Result<()> {
        while !self.calls.is_done(request)? {
            progress_or_yield(workers);
        }
        Ok(())
    }

    fn wait(self, request: Request) -> Result<()> {
        let mut polls = 0;
        while !self.calls.is_done(request)? {
            self.progress();
            polls += 1;
            if polls == POLLS_BEFORE_YIELDING {
                polls = 0;
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl Endpoint {
    pub fn send(self, tag: u64, message: &[u8]) -> Result<()> {
        self.worker.wait(self.start_send(tag, message))
    }

    /// This endpoint leads to `burst.to`. A message's tag is its sender's number.
    pub fn burst(self, own: usize, burst: &Burst) -> Result<()> {
        let wait = |request| self.worker.wait_among(&[self.worker], request);
        let sends = [(); bursts::MESSAGES].map(|()| self.start_send(own as u64, &burst.message));
        let mut inbox = vec![0; burst.message.len()];
        for _ in 0..bursts::MESSAGES {
            wait(self.worker.start_receive(burst.from as u64, &mut inbox))?;
            burst.check(&mut inbox)?;
        }
        sends.into_iter().try_for_each(wait)
    }

    pub fn flush(self) -> Result<()> {
        // SAFETY: the endpoint is never closed.
        let request = unsafe { (self.worker.calls.ucp_ep_flush_nbx)(self.handle, &Params::NONE) };
        self.worker.wait(request)
    }

    fn start_send(self, tag: u64, message: &[u8]) -> Request {
        let send = self.worker.calls.ucp_tag_send_nbx;
        let (start, length) = (message.as_ptr(), message.len());
        // SAFETY: callers hold the message until the request is over.
        unsafe { send(self.handle, start, length, tag, &Params::NONE) }
    }
}

/// One message each way over an endpoint.
pub struct Exchange<'a> {
    pub endpoint: Endpoint,
    pub outgoing: (u64, &'a [u8]),
    pub incoming: (u64, &'a mut [u8]),
}

/// Runs all the exchanges at once, and gives the core away whenever `workers` are idle.
pub fn exchange_all(workers: &[Worker], exchanges: &mut [Exchange]) -> Result<()> {
    let mut requests = Vec::new();
    for exchange in exchanges {
        let (endpoint, (tag, buffer)) = (exchange.endpoint, &mut exchange.incoming);
        let worker = endpoint.worker;
        requests.push((worker, worker.start_receive(*tag, buffer)));
        let (tag, message) = exchange.outgoing;
        requests.push((worker, endpoint.start_send(tag, message)));
    }
    (requests.into_iter()).try_for_each(|(worker, request)| worker.wait_among(workers, request))
}

pub fn progress_or_yield(workers: &[Worker]) {
    if workers.iter().filter(|worker| worker.progress()).count() == 0 {
        std::thread::yield_now();
    }
}
