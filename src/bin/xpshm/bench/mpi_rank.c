/* The MPI program of `xpshm bench`. Each rank sleeps on a socket until it is given a turn:
 *   turn OPERATION BYTES ITERATIONS  ->  ok SECONDS MESSAGES BYTES_SENT  |  error TEXT
 * It ends when the socket closes. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { MAX_WINDOW = 64, WINDOW_BYTES = 32 << 20, LINE = 64, TAG = 1, TAG_ACK = 2 };

static int control, rank, ranks, peer, size, window;
static unsigned char *outbox, *inbox;
static unsigned long long bytes_sent;

static void fail(const char *why) {
    dprintf(control, "error %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Every word differs from its neighbours, and from the same word in any other turn or rank. */
static uint64_t word(uint64_t seed, size_t at) { return (seed << 32 | at) * 0x9e3779b97f4a7c15u; }

static void fill(unsigned char *buffer, uint64_t seed) {
    size_t whole = size / 8;
    for (size_t i = 0; i < whole; i++) ((uint64_t *)buffer)[i] = word(seed, i);
    uint64_t last = word(seed, whole);
    memcpy(buffer + whole * 8, &last, size % 8);
}

static void check(const unsigned char *buffer, uint64_t seed) {
    size_t whole = size / 8;
    uint64_t wrong = 0, last = word(seed, whole);
    for (size_t i = 0; i < whole; i++) wrong |= ((const uint64_t *)buffer)[i] ^ word(seed, i);
    if (wrong || memcmp(buffer + whole * 8, &last, size % 8)) fail("wrong bytes arrived");
}

static void send_to_peer(const void *buffer) {
    MPI_Send(buffer, size, MPI_BYTE, peer, TAG, MPI_COMM_WORLD);
    bytes_sent += size;
}

static void receive_from(int source, void *buffer) {
    MPI_Recv(buffer, size, MPI_BYTE, source, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static int sends_at(long step) { return (step & 1) == (rank & 1); }

/* Each operation returns the number of messages that its time is divided by. */

static long pingpong(long iterations) {
    for (long step = 0; step < 2 * iterations; step++) {
        if (sends_at(step)) send_to_peer(outbox);
        else receive_from(peer, inbox);
    }
    return 2 * iterations;
}

/* The C library writes and reads as fast as this CPU can, whatever the compiler's options. */
static long rewrite(long iterations) {
    int shift = size > LINE ? LINE : 1;
    for (long step = 0; step < 2 * iterations; step++) {
        unsigned char value = step;
        if (sends_at(step)) {
            memset(outbox, value, size);
            send_to_peer(outbox);
        } else {
            receive_from(peer, inbox);
            if (inbox[0] != value || memcmp(inbox, inbox + shift, size - shift)) fail("wrong bytes arrived");
        }
    }
    return 2 * iterations;
}

/* malloc would hand the same pages back. */
static long fresh(long iterations) {
    for (long step = 0; step < 2 * iterations; step++) {
        unsigned char value = step | 0x80;
        unsigned char *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (buffer == MAP_FAILED) fail("out of memory");
        if (sends_at(step)) {
            memset(buffer, value, size);
            send_to_peer(buffer);
        } else {
            receive_from(peer, buffer);
            if (buffer[0] != value || buffer[size - 1] != value) fail("wrong bytes arrived");
        }
        munmap(buffer, size);
    }
    return 2 * iterations;
}

static long exchange(long iterations) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    for (long i = 0; i < iterations; i++) {
        MPI_Irecv(inbox, size, MPI_BYTE, peer, TAG, MPI_COMM_WORLD, &requests[0]);
        MPI_Isend(outbox, size, MPI_BYTE, peer, TAG, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        bytes_sent += size;
    }
    return 2 * iterations;
}

static void post_window(int other) {
    static MPI_Request requests[MAX_WINDOW];
    static MPI_Status statuses[MAX_WINDOW];
    for (int i = 0; i < window; i++) {
        if (rank == 0) MPI_Irecv(inbox, size, MPI_BYTE, other, TAG, MPI_COMM_WORLD, &requests[i]);
        else MPI_Isend(outbox, size, MPI_BYTE, other, TAG, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(window, requests, statuses);
}

/* Every other rank sends windows of messages to rank 0, which acknowledges each round. */
static long stream(long iterations) {
    for (long i = 0; i < iterations; i++) {
        if (rank == 0) {
            for (int sender = 1; sender < ranks; sender++) post_window(ranks == 2 ? 1 : MPI_ANY_SOURCE);
            for (int sender = 1; sender < ranks; sender++) MPI_Send(NULL, 0, MPI_BYTE, sender, TAG_ACK, MPI_COMM_WORLD);
        } else {
            post_window(0);
            bytes_sent += (unsigned long long)window * size;
            MPI_Recv(NULL, 0, MPI_BYTE, 0, TAG_ACK, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    }
    return iterations * window * (ranks - 1);
}

static const struct operation {
    const char *name;
    long (*run)(long iterations);
    int keeps_pattern;
} operations[] = {
    {"pingpong", pingpong, 1}, {"rewrite", rewrite, 0}, {"fresh", fresh, 0},
    {"exchange", exchange, 1}, {"stream", stream, 1},
};

static const struct operation *find(const char *name) {
    for (size_t i = 0; i < sizeof operations / sizeof *operations; i++)
        if (!strcmp(operations[i].name, name)) return &operations[i];
    fail("unknown operation");
    return NULL;
}

static void resize(int wanted) {
    if (wanted == size) return;
    free(outbox);
    free(inbox);
    size = wanted;
    outbox = malloc(size);
    inbox = malloc(size);
    if (!outbox || !inbox) fail("out of memory");
    window = WINDOW_BYTES / size;
    window = window > MAX_WINDOW ? MAX_WINDOW : window < 2 ? 2 : window;
}

static void take_turn(const struct operation *operation, long iterations) {
    static uint64_t turn;
    /* A stream's senders share one inbox, so they share one pattern. */
    int to_one = operation->run == stream;
    uint64_t seed = ++turn * ranks, own = to_one ? seed : seed + rank, theirs = to_one ? seed : seed + peer;
    bytes_sent = 0;
    if (operation->keeps_pattern) fill(outbox, own);
    operation->run(1 + iterations / 4);

    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    long messages = operation->run(iterations);
    double own_end = now();
    MPI_Barrier(MPI_COMM_WORLD);
    /* Pairs that share cores may run one after another, so a crowd's time lasts until all are done. */
    double seconds = (ranks > 2 ? now() : own_end) - start;

    if (!operation->keeps_pattern) {
        fill(outbox, own);
        pingpong(1);
    }
    if (!to_one || rank == 0) check(inbox, theirs);
    MPI_Barrier(MPI_COMM_WORLD);
    dprintf(control, "ok %.9f %ld %llu\n", seconds, messages, bytes_sent);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    peer = rank ^ 1;

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", argc > 1 ? argv[1] : ".");
    control = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(control, (struct sockaddr *)&address, sizeof address)) {
        perror(address.sun_path);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (ranks < 2) fail("mpirun and mpicc belong to different MPIs: each rank is alone");
    MPI_Barrier(MPI_COMM_WORLD);
    dprintf(control, "ok %d\n", rank);

    FILE *commands = fdopen(control, "r");
    char name[32];
    int bytes;
    long iterations;
    while (fscanf(commands, " turn %31s %d %ld", name, &bytes, &iterations) == 3) {
        resize(bytes);
        take_turn(find(name), iterations);
    }
    return MPI_Finalize();
}
