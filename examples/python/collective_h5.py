"""Write an HDF5 file collectively, with collective metadata, then read it back and check it.

    xpshm run -- mpirun -n 8 python3 collective_h5.py data.h5

Rank 0 prints `large=N`: the bytes of data in the file.
"""

import ctypes
import sys

import h5py
import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

WORLD = MPI.COMM_WORLD
STEPS = 3
ROWS = 256
COLUMNS_PER_RANK = 512


def collective_access() -> h5py.h5p.PropFAID:
    """File access through MPI-IO, with metadata read and written collectively."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fapl_mpio(WORLD, MPI.INFO_NULL)

    # h5py wraps neither call. A look-up through its own extension module finds them in
    # the very HDF5 library that it uses.
    hdf5 = ctypes.CDLL(h5py.h5p.__file__)
    handle = ctypes.c_int64(access.id)
    for option in ("all_coll_metadata_ops", "coll_metadata_write"):
        enabled = ctypes.c_bool(False)
        hdf5[f"H5Pset_{option}"](handle, ctypes.c_bool(True))
        hdf5[f"H5Pget_{option}"](handle, ctypes.byref(enabled))
        if not enabled:
            raise RuntimeError(f"H5Pset_{option} failed")
    return access


def columns_of(rank: int) -> slice:
    """Ranks own columns, which interleave in the file, so MPI-IO moves them between ranks."""
    return slice(rank * COLUMNS_PER_RANK, (rank + 1) * COLUMNS_PER_RANK)


def block_of(rank: int, step: int) -> NDArray[np.float64]:
    return np.random.default_rng([rank, step]).random((ROWS, COLUMNS_PER_RANK))


def write(path: bytes) -> None:
    with h5py.File(h5py.h5f.create(path, fapl=collective_access())) as file:
        for step in range(STEPS):
            # With collective metadata, every rank must create and open every object.
            shape = (ROWS, COLUMNS_PER_RANK * WORLD.size)
            data = file.create_dataset(f"step{step}", shape, np.float64)
            data.attrs["step"] = step
            with data.collective:
                data[:, columns_of(WORLD.rank)] = block_of(WORLD.rank, step)


def check(path: bytes) -> int:
    """Read a neighbour's columns. Returns the size of all data sets."""
    neighbour = (WORLD.rank + 1) % WORLD.size
    size = 0
    with h5py.File(h5py.h5f.open(path, h5py.h5f.ACC_RDONLY, collective_access())) as file:
        for step in range(STEPS):
            data = file[f"step{step}"]
            with data.collective:
                block = data[:, columns_of(neighbour)]
            if data.attrs["step"] != step or not np.array_equal(block, block_of(neighbour, step)):
                print(f"rank {WORLD.rank}: wrong data in step {step}", file=sys.stderr)
                WORLD.Abort(1)
            size += data.nbytes
    return size


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    path = sys.argv[1].encode()
    write(path)
    size = check(path)
    if WORLD.rank == 0:
        print(f"large={size}")


if __name__ == "__main__":
    main()
