/* The MPI program of `xpshm bench`. Each rank sleeps on a socket until it is given a turn:
 *   turn OPERATION BYTES ITERATIONS   ->  ok SECONDS MESSAGES BYTES_SENT  |  error TEXT
 *   touch OPERATION BYTES PERCENT     ->  ok PERCENT
 * It ends when the socket closes.
 *
 * Usage: mpi_rank FOLDER [CPU CPU]
 * With CPUs, all ranks first talk, and then the last two take the turns there while the rest sleep. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#ifndef HUGE_PAGES
#define HUGE_PAGES 0
#endif

enum { MAX_WINDOW = 64, WINDOW_BYTES = 32 << 20, LINE = 64, TAG = 1, TAG_ACK = 2 };
/* No cache keeps a message of this size from one iteration to the next. */
enum { UNCACHED_BYTES = 32 << 20 };
/* Enough messages for each pair of a crowd to ask for whatever a transport keeps for busy peers. */
enum { CROWD_ROUNDS = 32 };
enum { CROWD_NAP_NS = 50000000, LONGEST_VECTOR_RUN = 256 };
enum { PAGE = 4096, HUGE_PAGE = 2 << 20, MAPPED_BLOCK_OFFSET = 16 };
static const uint64_t ODD = 0x9e3779b97f4a7c15u;

static MPI_Comm players;
static int control, rank, ranks, peer, size, window, root;
static uint64_t turn;
/* Bytes that must have crossed between ranks in this turn. */
static unsigned long long bytes_sent;

/* Each box has `blocks` messages. A row of the box holds `run` bytes of each, side by side. */
static unsigned char *outbox, *inbox, *allocated[2];
static int blocks, run, boxes_are_new;
/* For each block, where its bytes lie. Only for operations on derived datatypes. */
static MPI_Datatype *block_types;

static void fail(const char *why) {
    dprintf(control, "error %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) fail("out of memory");
    return memory;
}

/* A block's words count up in steps of ODD, from a start that no other turn, rank or block has. */
static uint64_t first_word(int sender, int block) {
    uint64_t mixed = ((turn * ranks + sender) * blocks + block) * ODD;
    return mixed ^ mixed >> 32;
}

static unsigned char *run_of(unsigned char *box, int block, size_t row) { return box + (row * blocks + block) * run; }

static void fill(int block, uint64_t word) {
    const size_t whole = run / 8 * 8, rest = run % 8;
    for (int row = 0; row < size / run; row++, word += ODD) {
        unsigned char *bytes = run_of(outbox, block, row);
        for (size_t at = 0; at < whole; at += 8, word += ODD) memcpy(bytes + at, &(uint64_t){word}, 8);
        if (rest) memcpy(bytes + whole, &(uint64_t){word}, rest);
    }
}

static void check(int block, uint64_t word, uint64_t step) {
    const size_t whole = run / 8 * 8, rest = run % 8;
    uint64_t wrong = 0, found;
    for (int row = 0; row < size / run; row++, word += step) {
        const unsigned char *bytes = run_of(inbox, block, row);
        for (size_t at = 0; at < whole; at += 8, word += step) {
            memcpy(&found, bytes + at, 8);
            wrong |= found ^ word;
        }
        if (rest) wrong |= memcmp(bytes + whole, &(uint64_t){word}, rest);
    }
    if (wrong) fail("wrong bytes arrived");
}

static void send_to_peer(const void *buffer) {
    MPI_Send(buffer, size, MPI_BYTE, peer, TAG, players);
    bytes_sent += size;
}

static void receive_from(int source, void *buffer) {
    MPI_Recv(buffer, size, MPI_BYTE, source, TAG, players, MPI_STATUS_IGNORE);
}

static int sends_at(long step) { return (step & 1) == (rank & 1); }

/* Each operation returns the number of messages, or of calls, that its time is divided by. */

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
        MPI_Irecv(inbox, size, MPI_BYTE, peer, TAG, players, &requests[0]);
        MPI_Isend(outbox, size, MPI_BYTE, peer, TAG, players, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        bytes_sent += size;
    }
    return 2 * iterations;
}

static void post_window(int other) {
    static MPI_Request requests[MAX_WINDOW];
    static MPI_Status statuses[MAX_WINDOW];
    for (int i = 0; i < window; i++) {
        if (rank == 0) MPI_Irecv(inbox, size, MPI_BYTE, other, TAG, players, &requests[i]);
        else MPI_Isend(outbox, size, MPI_BYTE, other, TAG, players, &requests[i]);
    }
    MPI_Waitall(window, requests, statuses);
}

/* Every other rank sends windows of messages to rank 0, which acknowledges each round. */
static long stream(long iterations) {
    for (long i = 0; i < iterations; i++) {
        if (rank == 0) {
            for (int sender = 1; sender < ranks; sender++) post_window(ranks == 2 ? 1 : MPI_ANY_SOURCE);
            for (int sender = 1; sender < ranks; sender++) MPI_Send(NULL, 0, MPI_BYTE, sender, TAG_ACK, players);
        } else {
            post_window(0);
            bytes_sent += (unsigned long long)window * size;
            MPI_Recv(NULL, 0, MPI_BYTE, 0, TAG_ACK, players, MPI_STATUS_IGNORE);
        }
    }
    return iterations * window * (ranks - 1);
}

static int right(void) { return (rank + 1) % ranks; }

/* The Exchange of the Intel MPI Benchmarks. */
static long neighbours(long iterations) {
    int left = (rank + ranks - 1) % ranks;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    for (long i = 0; i < iterations; i++) {
        MPI_Isend(outbox, size, MPI_BYTE, right(), TAG, players, &requests[0]);
        MPI_Isend(outbox + size, size, MPI_BYTE, left, TAG, players, &requests[1]);
        receive_from(left, inbox);
        receive_from(right(), inbox);
        MPI_Waitall(2, requests, statuses);
    }
    bytes_sent += 2 * iterations * size;
    return iterations;
}

static long alltoall(long iterations) {
    for (long i = 0; i < iterations; i++) MPI_Alltoall(outbox, size, MPI_BYTE, inbox, size, MPI_BYTE, players);
    bytes_sent += iterations * (ranks - 1) * size;
    return iterations;
}

static long allgather(long iterations) {
    for (long i = 0; i < iterations; i++) MPI_Allgather(outbox, size, MPI_BYTE, inbox, size, MPI_BYTE, players);
    bytes_sent += iterations * (ranks - 1) * size;
    return iterations;
}

static long allreduce(long iterations) {
    for (long i = 0; i < iterations; i++) MPI_Allreduce(outbox, inbox, (size + 7) / 8, MPI_UINT64_T, MPI_SUM, players);
    bytes_sent += iterations * size;
    return iterations;
}

/* The root moves on each time, or it could run ahead of the others. */
static long bcast(long iterations) {
    for (long i = 0; i < iterations; i++) {
        root = (root + 1) % ranks;
        MPI_Bcast(rank == root ? outbox : inbox, size, MPI_BYTE, root, players);
        if (rank != root) bytes_sent += size;
    }
    return iterations;
}

/* As a distributed FFT transposes its array. */
static long alltoallw(long iterations) {
    int ones[ranks], zeros[ranks];
    for (int other = 0; other < ranks; other++) ones[other] = 1, zeros[other] = 0;
    for (long i = 0; i < iterations; i++)
        MPI_Alltoallw(outbox, ones, zeros, block_types, inbox, ones, zeros, block_types, players);
    bytes_sent += iterations * (ranks - 1) * size;
    return iterations;
}

static long vector(long iterations) {
    for (long step = 0; step < 2 * iterations; step++) {
        if (sends_at(step)) MPI_Send(outbox, 1, block_types[0], peer, TAG, players);
        else MPI_Recv(inbox, 1, block_types[0], peer, TAG, players, MPI_STATUS_IGNORE);
    }
    bytes_sent += iterations * size;
    return 2 * iterations;
}

/* Like NumPy, asks for huge pages for a large array. */
static uint64_t *as_array(void *box) {
    size_t skipped = -(uintptr_t)box % sysconf(_SC_PAGESIZE);
    if (size >= 4 << 20) madvise((char *)box + skipped, size - skipped, MADV_HUGEPAGE);
    return box;
}

static void fill_arrays(void) {
    memset(as_array(outbox), 1, size);
    memset(as_array(inbox), 2, size);
}

/* These three send nothing. They time the memory that malloc gives. */

static long add(long iterations) {
    uint64_t *from = (uint64_t *)outbox, *to = (uint64_t *)inbox;
    for (long i = 0, count = size / 8; i < iterations; i++)
        for (long at = 0; at < count; at++) to[at] += from[at];
    return iterations;
}

static long transpose(long iterations) {
    uint64_t *from = (uint64_t *)outbox, *to = (uint64_t *)inbox;
    long side = 0;
    while ((side + 1) * (side + 1) <= size / 8) side++;
    for (long i = 0; i < iterations; i++)
        for (long row = 0; row < side; row++)
            for (long column = 0; column < side; column++) to[row * side + column] += from[column * side + row];
    return iterations;
}

static long allocate_and_free(long iterations) {
    for (long i = 0; i < iterations; i++) {
        volatile char *block = allocate(size);
        for (int at = 0; at < size; at += 4096) block[at] = 1;
        free((char *)block);
    }
    return iterations;
}

static void fill_first(void) { fill(0, first_word(rank, 0)); }

static void fill_all(void) {
    for (int block = 0; block < blocks; block++) fill(block, first_word(rank, block));
}

/* A stream's senders share one inbox, so they share one pattern. */
static void fill_senders(void) {
    if (rank != 0) fill(0, first_word(0, 0));
}

static void fill_nothing(void) {}

static void check_peer(void) { check(0, first_word(peer, 0), ODD); }

/* For operations that write bytes of their own, and check those as they go. */
static void check_afresh(void) {
    fill_first();
    pingpong(1);
    check_peer();
}

static void check_stream(void) {
    if (rank == 0) check(0, first_word(0, 0), ODD);
}

static void check_right(void) { check(0, first_word(right(), 1), ODD); }

static void check_transposed(void) {
    for (int sender = 0; sender < ranks; sender++) check(sender, first_word(sender, rank), ODD);
}

static void check_gathered(void) {
    for (int sender = 0; sender < ranks; sender++) check(sender, first_word(sender, 0), ODD);
}

static void check_sum(void) {
    uint64_t sum = 0;
    for (int sender = 0; sender < ranks; sender++) sum += first_word(sender, 0);
    check(0, sum, ranks * ODD);
}

static void check_root(void) {
    if (rank != root) check(0, first_word(root, 0), ODD);
}

enum { ONE_FOR_EACH_RANK = 0 };

static const struct operation {
    const char *name;
    long (*repeat)(long iterations);
    int blocks;
    void (*fill)(void), (*check)(void);
} operations[] = {
    {"pingpong", pingpong, 1, fill_first, check_peer},
    {"rewrite", rewrite, 1, fill_nothing, check_afresh},
    {"fresh", fresh, 1, fill_nothing, check_afresh},
    {"exchange", exchange, 1, fill_first, check_peer},
    {"stream", stream, 1, fill_senders, check_stream},
    {"neighbours", neighbours, 2, fill_all, check_right},
    {"alltoall", alltoall, ONE_FOR_EACH_RANK, fill_all, check_transposed},
    {"allgather", allgather, ONE_FOR_EACH_RANK, fill_first, check_gathered},
    {"allreduce", allreduce, 1, fill_first, check_sum},
    {"bcast", bcast, 1, fill_first, check_root},
    {"alltoallw", alltoallw, ONE_FOR_EACH_RANK, fill_all, check_transposed},
    {"vector", vector, 2, fill_first, check_peer},
    {"add", add, 1, fill_arrays, check_afresh},
    {"transpose", transpose, 1, fill_arrays, check_afresh},
    {"allocate", allocate_and_free, 1, fill_nothing, check_afresh},
};

static const struct operation *find(const char *name) {
    for (size_t i = 0; i < sizeof operations / sizeof *operations; i++)
        if (!strcmp(operations[i].name, name)) return &operations[i];
    fail("unknown operation");
    return NULL;
}

/* A subarray is about as wide as it is high, in elements of 16 bytes. A vector's runs are short. */
static void make_block_types(int are_subarrays) {
    for (long length = 1; are_subarrays ? length * length <= 16L * size : length <= LONGEST_VECTOR_RUN; length++)
        if (size % length == 0) run = length;
    block_types = allocate(blocks * sizeof *block_types);
    for (int block = 0; block < blocks; block++) {
        int whole[] = {size / run, blocks * run}, part[] = {size / run, run}, corner[] = {0, block * run};
        if (are_subarrays) MPI_Type_create_subarray(2, whole, part, corner, MPI_ORDER_C, MPI_BYTE, &block_types[block]);
        else MPI_Type_vector(size / run, run, blocks * run, MPI_BYTE, &block_types[block]);
        MPI_Type_commit(&block_types[block]);
    }
}

static void free_boxes(void) {
    for (int block = 0; block_types && block < blocks; block++) MPI_Type_free(&block_types[block]);
    free(block_types);
    free(allocated[0]);
    free(allocated[1]);
    block_types = NULL;
}

static unsigned char *make_huge_box(size_t bytes, int which) {
    bytes = (MAPPED_BLOCK_OFFSET + bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    allocated[which] = allocate(bytes + HUGE_PAGE);
    unsigned char *start = allocated[which] + -(uintptr_t)allocated[which] % HUGE_PAGE;
    /* malloc may give back small pages that have been touched. */
    if (madvise(start, bytes, MADV_DONTNEED) || madvise(start, bytes, MADV_HUGEPAGE)) fail("cannot have huge pages");
    return start + MAPPED_BLOCK_OFFSET;
}

/* A copy's speed depends on where in a page its ends lie, and malloc's choice differs between contenders. So each box
 * starts where glibc starts a block that it has mapped, unless it is malloc's choice that is timed. */
static unsigned char *make_box(const struct operation *operation, int which) {
    /* A reduction rounds up to whole words. */
    size_t bytes = (size_t)blocks * size + 7;
    if (operation->fill == fill_arrays) return allocated[which] = allocate(bytes);
    if (HUGE_PAGES) return make_huge_box(bytes, which);
    allocated[which] = allocate(bytes + PAGE);
    return allocated[which] + (MAPPED_BLOCK_OFFSET - (uintptr_t)allocated[which]) % PAGE;
}

static void make_boxes(const struct operation *operation, int bytes) {
    static const struct operation *made_for;
    if (operation == made_for && bytes == size) return;
    free_boxes();
    made_for = operation;
    size = run = bytes;
    blocks = operation->blocks == ONE_FOR_EACH_RANK ? ranks : operation->blocks;
    outbox = make_box(operation, 0);
    inbox = make_box(operation, 1);
    if (operation->repeat == alltoallw || operation->repeat == vector) make_block_types(operation->repeat == alltoallw);
    window = WINDOW_BYTES / size;
    window = window > MAX_WINDOW ? MAX_WINDOW : window < 2 ? 2 : window;
    boxes_are_new = 1;
}

/* Gives that much of each box its pages. An array must first ask for huge ones. */
static void touch(const struct operation *operation, int bytes, long percent) {
    make_boxes(operation, bytes);
    for (size_t at = 0; operation->fill != fill_arrays && at < (size_t)blocks * size * percent / 100; at += PAGE)
        outbox[at] = inbox[at] = 0;
    dprintf(control, "ok %ld\n", percent);
}

static void take_turn(const struct operation *operation, int bytes, long iterations) {
    make_boxes(operation, bytes);
    /* A transport may map a buffer only once it has seen it reused. */
    int least_warm_up = boxes_are_new ? 2 : bytes < UNCACHED_BYTES;
    boxes_are_new = 0;
    turn++;
    bytes_sent = 0;
    operation->fill();
    operation->repeat(least_warm_up + iterations / 4);

    MPI_Barrier(players);
    double start = now();
    long messages = operation->repeat(iterations);
    double own_end = now();
    MPI_Barrier(players);
    /* Ranks that share cores may run one after another, so their time lasts until all are done. */
    double seconds = (ranks > 2 ? now() : own_end) - start;

    operation->check();
    MPI_Barrier(players);
    dprintf(control, "ok %.9f %ld %llu\n", seconds, messages, bytes_sent);
}

/* MPI would spin, as it must for the two ranks that are timed later. */
static void wait_yielding(int count, MPI_Request *requests) {
    for (int i = 0, is_done; i < count; i += is_done) {
        MPI_Test(&requests[i], &is_done, MPI_STATUS_IGNORE);
        if (!is_done) sched_yield();
    }
}

static void talk_to_everyone(void) {
    MPI_Request *requests = allocate(2 * ranks * sizeof *requests);
    uint64_t *heard = allocate(ranks * sizeof *heard);
    for (uint64_t round = 0; round < CROWD_ROUNDS; round++) {
        uint64_t said = round * ranks + rank;
        for (int other = 0; other < ranks; other++) {
            MPI_Irecv(&heard[other], 1, MPI_UINT64_T, other, TAG, players, &requests[2 * other]);
            MPI_Isend(&said, 1, MPI_UINT64_T, other, TAG, players, &requests[2 * other + 1]);
        }
        wait_yielding(2 * ranks, requests);
        for (int other = 0; other < ranks; other++)
            if (heard[other] != round * ranks + other) fail("wrong bytes arrived");
    }
    MPI_Ibarrier(players, requests);
    wait_yielding(1, requests);
    free(heard);
    free(requests);
}

/* The last two ranks, which come last for whatever is given out in order, become players 0 and 1. */
static void leave_the_crowd(char **cpus) {
    int last_two[] = {ranks - 2, ranks - 1};
    rank = (rank + 2) % ranks;
    ranks = 2;
    if (rank >= 2) return;
    prctl(PR_SET_TIMERSLACK, 0);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(atoi(cpus[rank]), &one);
    if (sched_setaffinity(0, sizeof one, &one)) fail("cannot bind to a core");
    MPI_Group everyone, pair;
    MPI_Comm_group(MPI_COMM_WORLD, &everyone);
    MPI_Group_incl(everyone, 2, last_two, &pair);
    MPI_Comm_create_group(MPI_COMM_WORLD, pair, TAG_ACK, &players);
}

int main(int argc, char **argv) {
    int is_crowd = argc > 3;
    /* Ranks that wait in MPI_Init and MPI_Finalize wake so often that the others get no core. */
    if (is_crowd) prctl(PR_SET_TIMERSLACK, CROWD_NAP_NS);
    MPI_Init(&argc, &argv);
    players = MPI_COMM_WORLD;
    MPI_Comm_rank(players, &rank);
    MPI_Comm_size(players, &ranks);

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", argc > 1 ? argv[1] : ".");
    control = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(control, (struct sockaddr *)&address, sizeof address)) {
        perror(address.sun_path);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (ranks < 2) fail("mpirun and mpicc belong to different MPIs: each rank is alone");
    if (is_crowd) {
        talk_to_everyone();
        leave_the_crowd(argv + 2);
    } else {
        MPI_Barrier(players);
    }
    peer = rank ^ 1;
    dprintf(control, "ok %d\n", rank);

    FILE *commands = fdopen(control, "r");
    char verb[8], name[32];
    int bytes;
    long number;
    while (fscanf(commands, " %7s %31s %d %ld", verb, name, &bytes, &number) == 4)
        (strcmp(verb, "touch") ? take_turn : touch)(find(name), bytes, number);
    free_boxes();
    return MPI_Finalize();
}
