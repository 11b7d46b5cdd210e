/* Preloaded, this spoils one bit in the middle of whatever MPI_Recv delivers. */
#include <mpi.h>

int MPI_Recv(void *buffer, int count, MPI_Datatype type, int source, int tag, MPI_Comm comm, MPI_Status *status) {
    int result = PMPI_Recv(buffer, count, type, source, tag, comm, status);
    if (count) ((char *)buffer)[count / 2] ^= 1;
    return result;
}
