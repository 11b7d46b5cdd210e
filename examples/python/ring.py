"""Pass data round a ring of ranks in the ways that mpi4py programs do, and check it.

    xpshm run -- mpirun -n 4 python3 ring.py arrays

Each rank prints `large=N`: the bytes of array data that it received.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

WORLD = MPI.COMM_WORLD
RIGHT = (WORLD.rank + 1) % WORLD.size
LEFT = (WORLD.rank - 1) % WORLD.size
STEPS = 8
THREADS = 4
ELEMENTS = 1 << 18


def array_of(rank: int, step: int, tag: int = 0) -> NDArray[np.float64]:
    return np.random.default_rng([rank, step, tag]).random(ELEMENTS)


def require(holds: bool, complaint: str) -> None:
    if not holds:
        print(f"rank {WORLD.rank}: {complaint}", file=sys.stderr)
        WORLD.Abort(1)


def arrays(tag: int = 0) -> int:
    """New arrays at each step: NumPy gets the same addresses back, with other pages."""
    size = 0
    for step in range(STEPS):
        received = np.empty(ELEMENTS)
        WORLD.Sendrecv(array_of(WORLD.rank, step, tag), RIGHT, tag, received, LEFT, tag)
        require(np.array_equal(received, array_of(LEFT, step, tag)), f"wrong array {step}")
        size += received.nbytes
    return size


def objects() -> int:
    """Pickled objects, whose size the receiver learns by probing."""
    size = 0
    for step in range(STEPS):
        sent = {"rank": WORLD.rank, "text": "x" * 7**step, "array": array_of(WORLD.rank, step)}
        received = WORLD.sendrecv(sent, RIGHT, source=LEFT)
        array = received.pop("array")
        require(received == {"rank": LEFT, "text": sent["text"]}, f"wrong object {step}")
        require(np.array_equal(array, array_of(LEFT, step)), f"wrong array {step}")
        size += array.nbytes
    return size


def threads() -> int:
    """Several threads in MPI at once, each with a tag of its own."""
    require(MPI.Query_thread() == MPI.THREAD_MULTIPLE, "this MPI lacks THREAD_MULTIPLE")
    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(arrays, range(THREADS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("style", choices=["arrays", "objects", "threads"])
    style = parser.parse_args().style
    size = arrays() if style == "arrays" else objects() if style == "objects" else threads()
    # One write, so that the lines of different ranks stay whole.
    sys.stdout.write(f"large={size}\n")


if __name__ == "__main__":
    main()
