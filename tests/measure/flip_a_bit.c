/* Preloaded, this spoils one bit of whatever MPI_Recv or a collective delivers. */
#include <mpi.h>

/* Spoils byte count / 2. For a collective of two ranks, 3 * count puts that in the second block. */
static int spoil(void *buffer, int count, int result) {
    if (count) ((char *)buffer)[count / 2] ^= 1;
    return result;
}

int MPI_Recv(void *in, int count, MPI_Datatype type, int source, int tag, MPI_Comm comm, MPI_Status *status) {
    return spoil(in, count, PMPI_Recv(in, count, type, source, tag, comm, status));
}

int MPI_Alltoall(const void *out, int sent, MPI_Datatype from, void *in, int count, MPI_Datatype to, MPI_Comm comm) {
    return spoil(in, 3 * count, PMPI_Alltoall(out, sent, from, in, count, to, comm));
}

int MPI_Allgather(const void *out, int sent, MPI_Datatype from, void *in, int count, MPI_Datatype to, MPI_Comm comm) {
    return spoil(in, 3 * count, PMPI_Allgather(out, sent, from, in, count, to, comm));
}

int MPI_Allreduce(const void *out, void *in, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    return spoil(in, count, PMPI_Allreduce(out, in, count, type, op, comm));
}

int MPI_Bcast(void *buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    return spoil(buffer, rank == root ? 0 : count, PMPI_Bcast(buffer, count, type, root, comm));
}

int MPI_Alltoallw(const void *out, const int sent[], const int out_places[], const MPI_Datatype from[], void *in,
                  const int counts[], const int in_places[], const MPI_Datatype to[], MPI_Comm comm) {
    return spoil(in, 1, PMPI_Alltoallw(out, sent, out_places, from, in, counts, in_places, to, comm));
}
