//! Enough of MPI for the probe, from a library with either Open MPI's or MPICH's ABI.
//!
//! A handle is a pointer in one and an `int` in the other. On the little-endian 64-bit targets
//! that we build for, both travel in one register or stack slot, so a `usize` serves for both.
//! MPI's default error handler ends the job, so the calls' results say nothing.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::ranks::bursts::{self, Burst};

type Handle = usize;
type Start = unsafe extern "C" fn(*const u8, c_int, Handle, c_int, c_int, Handle, &mut Handle);
type Query = unsafe extern "C" fn(Handle, &mut c_int);

const MPICH_COMM_WORLD: Handle = 0x4400_0000;
const MPICH_BYTE: Handle = 0x4c00_010d;

pub struct Mpi {
    pub rank: usize,
    pub size: usize,
    world: Handle,
    byte: Handle,
    send: Start,
    receive: Start,
    barrier: unsafe extern "C" fn(Handle, &mut Handle),
    test: unsafe extern "C" fn(&mut Handle, &mut c_int, &mut [u64; 8]),
    finalize: unsafe extern "C" fn(),
}

fn load(candidates: &[PathBuf]) -> Result<Library> {
    let mut failures = String::new();
    for path in candidates {
        // SAFETY: an MPI library's constructors are fit to run in any program.
        match unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) } {
            Ok(library) => return Ok(library),
            Err(error) => failures += &format!("\n  {error}"),
        }
    }
    bail!("cannot load MPI; name its library with --mpi-library{failures}")
}

impl Mpi {
    pub fn init(candidates: &[PathBuf]) -> Result<Self> {
        let library = ManuallyDrop::new(load(candidates)?);
        // SAFETY: the types are the MPI standard's, and the library is never unloaded.
        unsafe {
            let object = |name| {
                library
                    .get::<*mut c_void>(name)
                    .map(|at| at.into_raw() as Handle)
            };
            let world = object(b"ompi_mpi_comm_world".as_slice()).unwrap_or(MPICH_COMM_WORLD);
            let byte = object(b"ompi_mpi_byte").unwrap_or(MPICH_BYTE);
            let init = library.get::<unsafe extern "C" fn(*mut c_int, *mut c_void)>(b"MPI_Init");
            init.context("this is not an MPI library")?(null_mut(), null_mut());
            let (mut rank, mut size) = (0, 0);
            library.get::<Query>(b"MPI_Comm_rank")?(world, &mut rank);
            library.get::<Query>(b"MPI_Comm_size")?(world, &mut size);
            Ok(Self {
                rank: rank.try_into()?,
                size: size.try_into()?,
                world,
                byte,
                send: *library.get(b"MPI_Isend")?,
                receive: *library.get(b"MPI_Irecv")?,
                barrier: *library.get(b"MPI_Ibarrier")?,
                test: *library.get(b"MPI_Test")?,
                finalize: *library.get(b"MPI_Finalize")?,
            })
        }
    }

    pub fn barrier(&self) {
        let mut request = 0;
        // SAFETY: MPI is initialized.
        unsafe { (self.barrier)(self.world, &mut request) };
        self.wait(request);
    }

    /// Makes progress, by waiting for a message from this rank itself.
    pub fn poll_for(&self, time: Duration) {
        // SAFETY: an empty buffer is never used.
        let mut request = unsafe { self.start(self.receive, self.rank, &[]) };
        let start = Instant::now();
        while start.elapsed() < time {
            self.is_done(&mut request);
        }
        self.exchange([(self.rank, &[][..])], []);
        self.wait(request);
    }

    /// Sends and receives all these messages at once. Each comes with its peer's rank.
    pub fn exchange<'a>(
        &self,
        outgoing: impl IntoIterator<Item = (usize, &'a [u8])>,
        incoming: impl IntoIterator<Item = (usize, &'a mut [u8])>,
    ) {
        let mut requests = Vec::new();
        // SAFETY: the buffers are borrowed until the requests have been waited for.
        unsafe {
            for (peer, buffer) in incoming {
                requests.push(self.start(self.receive, peer, buffer as *mut [u8]));
            }
            for (peer, message) in outgoing {
                requests.push(self.start(self.send, peer, message));
            }
        }
        requests.into_iter().for_each(|request| self.wait(request));
    }

    pub fn burst(&self, burst: &Burst) -> Result<()> {
        // SAFETY: the message is borrowed until the requests have been waited for.
        let send = |()| unsafe { self.start(self.send, burst.to, &burst.message[..]) };
        let sends = [(); bursts::MESSAGES].map(send);
        let (mut inbox, mut checked) = (vec![0; burst.message.len()], Ok(()));
        for _ in 0..bursts::MESSAGES {
            self.exchange([], [(burst.from, &mut inbox[..])]);
            checked = checked.and(burst.check(&mut inbox));
        }
        sends.into_iter().for_each(|request| self.wait(request));
        checked
    }

    /// # Safety
    ///
    /// `call` must be free to use the buffer until the request has been waited for.
    unsafe fn start(&self, call: Start, peer: usize, buffer: *const [u8]) -> Handle {
        let (mut request, peer, length) = (0, peer as c_int, buffer.len() as c_int);
        // SAFETY: the caller vouches for the buffer.
        unsafe {
            call(
                buffer.cast(),
                length,
                self.byte,
                peer,
                0,
                self.world,
                &mut request,
            )
        };
        request
    }

    fn wait(&self, mut request: Handle) {
        while !self.is_done(&mut request) {}
    }

    /// If not, it yields, as not every MPI does when ranks outnumber cores.
    fn is_done(&self, request: &mut Handle) -> bool {
        let (mut is_done, mut status) = (0, [0; 8]);
        // SAFETY: the request is live, and `status` is larger than either ABI's.
        unsafe { (self.test)(request, &mut is_done, &mut status) };
        if is_done == 0 {
            std::thread::yield_now();
        }
        is_done != 0
    }

    pub fn finalize(self) {
        // SAFETY: no request is outstanding, and no call can follow.
        unsafe { (self.finalize)() };
    }
}
