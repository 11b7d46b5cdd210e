/* A parent exports a table of squares, and its child reads a few of them in one call.
 *
 *     cc slices.c $(pkg-config --cflags --libs xpshm) -o slices && ./slices
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xpshm.h>

enum { ROWS = 100000, WANTED = 4 };

static void check(xpshm_status status)
{
    if (status != XPSHM_OK) {
        fprintf(stderr, "slices: %s\n", xpshm_last_error());
        exit(1);
    }
}

static void read_squares(const xpshm_key *key)
{
    const size_t wanted[WANTED] = {99999, 12, 500, 12};
    xpshm_range ranges[WANTED];
    long found[WANTED];
    xpshm_remote *remote;

    for (int i = 0; i < WANTED; i++)
        ranges[i] = (xpshm_range){wanted[i] * sizeof(long), sizeof(long)};
    check(xpshm_remote_open(key, sizeof *key, &remote));
    check(xpshm_gather(remote, ranges, WANTED, found, sizeof found));
    xpshm_remote_close(remote);
    for (int i = 0; i < WANTED; i++)
        printf("%zu squared is %ld\n", wanted[i], found[i]);
}

int main(void)
{
    xpshm_export *table;
    xpshm_key key;
    int status = 1;

    check(xpshm_export_allocate(ROWS * sizeof(long), XPSHM_READ, &table));
    long *squares = xpshm_export_address(table);
    for (long n = 0; n < ROWS; n++)
        squares[n] = n * n;

    /* A key is plain bytes. An MPI program would send it with MPI_Bcast. */
    check(xpshm_export_key(table, &key));
    if (fork() == 0) {
        read_squares(&key);
        return 0;
    }
    wait(&status);
    xpshm_export_close(table);
    return status != 0;
}
