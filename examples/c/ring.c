/* Passes large messages round a ring of ranks, and checks them. Nothing here names the plugin:
 *
 *     mpicc ring.c $(pkg-config --libs xpshm) -o ring
 *     mpirun -n 2 ./ring
 *
 * Each rank prints `large=N`: the bytes that it received. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1 << 20, ROUNDS = 4 };
static int sent[COUNT], received[COUNT];

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int right = (rank + 1) % ranks, left = (rank + ranks - 1) % ranks;

    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < COUNT; i++)
            sent[i] = i + round * ranks + rank;
        MPI_Sendrecv(sent, COUNT, MPI_INT, right, 0, received, COUNT, MPI_INT, left, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < COUNT; i++) {
            if (received[i] != i + round * ranks + left) {
                fprintf(stderr, "rank %d: element %d is wrong\n", rank, i);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
    }
    printf("large=%zu\n", ROUNDS * sizeof received);
    return MPI_Finalize();
}
