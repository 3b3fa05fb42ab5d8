/* Point-to-point and collective traffic, checked byte for byte. */
#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

static void pass_round(size_t size, unsigned seed) {
    int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
    char *out = fill(calloc(1, size + 1), size, seed + rank), *in = calloc(1, size + 1);
    MPI_Sendrecv(out, size, MPI_BYTE, next, 0, in, size, MPI_BYTE, last, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(in, size, seed + last) && !in[size]);
    free(out);
    free(in);
}

static void sizes(void) {
    for (size_t size = 0; size < 70; size++) pass_round(size, size);
    for (size_t power = 128; power <= 4 * MIB; power *= 2)
        for (int off = -15; off <= 129; off += 48) pass_round(power + off, power);
}

static void datatypes(void) {
    for (int count = 1; count < 400000; count = count * 7 + 1) {
        int *out = malloc(count * 5 * sizeof(int)), *in = calloc(count * 4, sizeof(int));
        MPI_Datatype spread, other_spread, shifted;
        MPI_Type_vector(count, 3, 5, MPI_INT, &spread);
        MPI_Type_vector(count, 3, 4, MPI_INT, &other_spread);
        MPI_Type_indexed(1, (int[]){count * 3}, (int[]){2}, MPI_INT, &shifted);
        MPI_Datatype *types[] = {&spread, &other_spread, &shifted};
        for (size_t each = 0; each < COUNT(types); each++) MPI_Type_commit(types[each]);
        for (int at = 0; at < count * 5; at++) out[at] = at + 1;
        int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
        MPI_Sendrecv(out, 1, spread, next, 1, in, 1, other_spread, last, 1, WORLD, MPI_STATUS_IGNORE);
        for (int at = 0; at < count * 4; at++) EQUAL(in[at], at % 4 < 3 ? at / 4 * 5 + at % 4 + 1 : 0);
        MPI_Sendrecv(out, 1, shifted, next, 1, in, count * 3, MPI_INT, last, 1, WORLD, MPI_STATUS_IGNORE);
        for (int at = 0; at < count * 3; at++) EQUAL(in[at], at + 3);
        for (size_t each = 0; each < COUNT(types); each++) MPI_Type_free(types[each]);
        free(out);
        free(in);
    }
}

static void collectives(void) {
    for (int size = 1; size < 200 * KIB; size *= 17) {
        char *out = malloc(size * ranks), *in = malloc(size * ranks);
        for (int to = 0; to < ranks; to++) fill(out + to * size, size, rank * ranks + to);
        MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
        for (int from = 0; from < ranks; from++) CHECK(holds(in + from * size, size, from * ranks + rank));
        int sum;
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
        EQUAL(sum, ranks * (ranks - 1) / 2);
        free(out);
        free(in);
    }
}

static void flood(void) {
    int count = 100000, *out = malloc(count * sizeof(int)), peer = rank ^ 1, got;
    MPI_Request *requests = malloc(count * sizeof(MPI_Request));
    for (int at = 0; at < count; at++) {
        out[at] = at;
        MPI_Isend(&out[at], 1, MPI_INT, peer, 2, WORLD, &requests[at]);
    }
    for (int at = 0; at < count; at++) {
        MPI_Recv(&got, 1, MPI_INT, peer, 2, WORLD, MPI_STATUS_IGNORE);
        EQUAL(got, at);
    }
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    free(out);
    free(requests);
}

/* Rank 0 names no source, so its peers are added late or never. */
static void many_to_one(void) {
    enum { SIZE = 80000, EACH = 10 };
    static char data[SIZE];
    MPI_Status status;
    for (int step = 0; rank && step < EACH; step++) MPI_Send(fill(data, SIZE, rank), SIZE, MPI_BYTE, 0, 3, WORLD);
    if (!rank) sleep(1);
    for (int step = 0; !rank && step < EACH * (ranks - 1); step++) {
        MPI_Recv(data, SIZE, MPI_BYTE, MPI_ANY_SOURCE, 3, WORLD, &status);
        CHECK(holds(data, SIZE, status.MPI_SOURCE));
    }
}

/* Touching 8 GiB takes minutes on a virtual machine. So between the first and last stretches the sender has zeros
 * that it never wrote, and the receiver one stretch mapped many times. */
static void over_4_gib(void) {
    size_t words = (1ul << 29) + 13, stretch = 1ul << 21, last = (1ul << 29) - stretch;
    uint64_t *data = mmap(NULL, words * 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int middle = memfd_create("middle", 0);
    EQUAL(data == MAP_FAILED || ftruncate(middle, stretch * 8), 0);
    for (size_t at = stretch; rank && at < last; at += stretch) {
        int flags = MAP_SHARED | MAP_FIXED | MAP_POPULATE;
        EQUAL(mmap(data + at, stretch * 8, PROT_READ | PROT_WRITE, flags, middle, 0) == data + at, 1);
    }
    if (rank) memset(data + stretch, 0xff, stretch * 8);
    for (size_t at = 0; !rank && at < words; at = at + 1 == stretch ? last : at + 1) data[at] = at;
    if (!rank) MPI_Send(data, words, MPI_UINT64_T, 1, 4, WORLD);
    else MPI_Recv(data, words, MPI_UINT64_T, 0, 4, WORLD, MPI_STATUS_IGNORE);
    for (size_t at = 0; at < words; at = at + 1 == 2 * stretch ? last : at + 1)
        EQUAL(data[at], at < stretch || at >= last ? at : 0);
    munmap(data, words * 8);
    close(middle);
}

static void *trade(void *number) {
    int tag = 10 + (uintptr_t)number;
    char *out = malloc(100 * KIB), *in = malloc(100 * KIB);
    for (int step = 0; step < 60; step++) {
        int size = step % 20 ? step * 37 : 100 * KIB;
        fill(out, size, tag + step);
        MPI_Sendrecv(out, size, MPI_BYTE, rank ^ 1, tag, in, size, MPI_BYTE, rank ^ 1, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, size, tag + step));
    }
    free(out);
    free(in);
    return NULL;
}

static void threads(void) {
    pthread_t all[8];
    for (uintptr_t each = 0; each < COUNT(all); each++) pthread_create(&all[each], NULL, trade, (void *)each);
    for (size_t each = 0; each < COUNT(all); each++) pthread_join(all[each], NULL);
}

/* Meant as a job's last case: the sender goes straight on to finalize. */
static void buffered_send_at_the_end(void) {
    static char room[2 * MIB], data[MIB];
    if (!rank) {
        MPI_Buffer_attach(room, sizeof room);
        MPI_Bsend(fill(data, MIB, 9), MIB, MPI_BYTE, ranks - 1, 5, WORLD);
    } else if (rank == ranks - 1) {
        usleep(300000);
        MPI_Recv(data, MIB, MPI_BYTE, 0, 5, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(data, MIB, 9));
    }
}

static void killed_peer(void) {
    MPI_Barrier(WORLD);
    if (rank) raise(SIGKILL);
    MPI_Recv(NULL, 0, MPI_BYTE, 1, 6, WORLD, MPI_STATUS_IGNORE);
}

static void killed_sender(void) {
    if (rank) {
        MPI_Send(NULL, 0, MPI_BYTE, 0, 6, WORLD);
        sleep(1);
        raise(SIGKILL);
    }
    for (;;) MPI_Recv(NULL, 0, MPI_BYTE, 1, 6, WORLD, MPI_STATUS_IGNORE);
}

static void nothing(void) {}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(sizes),      NAMED(datatypes), NAMED(collectives), NAMED(flood),       NAMED(many_to_one),
        NAMED(over_4_gib), NAMED(threads),   NAMED(nothing),     NAMED(killed_peer), NAMED(buffered_send_at_the_end),
        NAMED(killed_sender),
    };
    return run_cases(names, cases, COUNT(cases));
}
