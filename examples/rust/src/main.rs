//! An Open MPI program with the transport built in: `cargo build && mpirun -n 2 target/debug/ring`.
//!
//! Each rank prints `large=N`: the bytes that it received and checked.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

const COUNT: c_int = 1 << 20;

type Handle = *const c_void;

#[link(name = "mpi")]
unsafe extern "C" {
    static ompi_mpi_comm_world: c_void;
    static ompi_mpi_int: c_void;
    fn MPI_Init(argc: *mut c_int, argv: *mut c_void) -> c_int;
    fn MPI_Comm_rank(comm: Handle, rank: &mut c_int) -> c_int;
    fn MPI_Comm_size(comm: Handle, size: &mut c_int) -> c_int;
    fn MPI_Sendrecv_replace(
        buffer: *mut c_int,
        count: c_int,
        datatype: Handle,
        to: c_int,
        send_tag: c_int,
        from: c_int,
        receive_tag: c_int,
        comm: Handle,
        status: *mut c_void,
    ) -> c_int;
    fn MPI_Finalize() -> c_int;
}

fn main() {
    // SAFETY: there is no other thread yet.
    unsafe { uct_xpshm::launch::configure() };
    uct_xpshm::register();

    let (world, int) = (&raw const ompi_mpi_comm_world, &raw const ompi_mpi_int);
    let (mut rank, mut ranks) = (0, 0);
    // SAFETY: MPI takes null arguments, and aborts on any error.
    unsafe {
        MPI_Init(null_mut(), null_mut());
        MPI_Comm_rank(world, &mut rank);
        MPI_Comm_size(world, &mut ranks);
    }

    let (right, left) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let mut data: Vec<c_int> = (rank..rank + COUNT).collect();
    let start = data.as_mut_ptr();
    // SAFETY: `data` holds COUNT ints, and the status is ignored.
    unsafe {
        MPI_Sendrecv_replace(start, COUNT, int, right, 0, left, 0, world, null_mut());
        MPI_Finalize();
    }
    assert!(data.iter().copied().eq(left..left + COUNT), "wrong data");
    println!("large={}", size_of_val(&data[..]));
}
