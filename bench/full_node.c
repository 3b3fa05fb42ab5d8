/* What a host with many ranks costs. The argument names a measurement, and rank 0 prints its figure. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
static int rank, ranks;

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static double reduced(double mine, MPI_Op op) {
    MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, op, WORLD);
    return mine;
}

/* Every pair talks, which MPI_Alltoall does not promise. */
static void all_to_all(int bytes) {
    char *out = calloc(ranks, bytes), *in = calloc(ranks, bytes);
    MPI_Request *requests = malloc(2 * ranks * sizeof *requests);
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Irecv(in + peer * bytes, bytes, MPI_BYTE, peer, 0, WORLD, requests + peer);
        MPI_Isend(out + peer * bytes, bytes, MPI_BYTE, peer, 0, WORLD, requests + ranks + peer);
    }
    MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
    free(out), free(in), free(requests);
}

/* MiB of shared memory on the whole host, after all-to-alls of three sizes. */
static double memory(void) {
    char line[256];
    double kib = 0;
    for (int round = 0; round < 12; round++) all_to_all((int[]){8, 4096, 65536}[round / 4]);
    MPI_Barrier(WORLD);
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, file) && sscanf(line, "Pss_Shmem: %lf", &kib) != 1) {}
    fclose(file);
    return reduced(kib, MPI_SUM) / 1024;
}

static double started;

/* Seconds from the first rank's call of MPI_Init to the end of the last rank's first all-to-all. */
static double first_contact(void) {
    all_to_all(8);
    double ended = seconds(CLOCK_MONOTONIC);
    return reduced(ended, MPI_MAX) - reduced(started, MPI_MIN);
}

static double microseconds_each(void (*step)(void), int steps) {
    for (int at = 0; at < steps / 10; at++) step();
    double start = MPI_Wtime();
    for (int at = 0; at < steps; at++) step();
    return (MPI_Wtime() - start) * 1e6 / steps;
}

static void pass_token(void) {
    int token = 0;
    if (rank == 0) MPI_Send(&token, 1, MPI_INT, 1, 0, WORLD);
    MPI_Recv(&token, 1, MPI_INT, (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank != 0) MPI_Send(&token, 1, MPI_INT, (rank + 1) % ranks, 0, WORLD);
}

static double token(void) { return microseconds_each(pass_token, 10000); }

static void add_up(void) { reduced(1, MPI_SUM); }

static double allreduce(void) { return microseconds_each(add_up, 10000); }

static void meet(void) { MPI_Barrier(WORLD); }

static double barrier(void) { return microseconds_each(meet, 5000); }

enum { LONG_COUNT = 1 << 17 };
static double long_in[LONG_COUNT], long_out[LONG_COUNT];

static void add_up_many(void) { MPI_Allreduce(long_in, long_out, LONG_COUNT, MPI_DOUBLE, MPI_SUM, WORLD); }

static double long_allreduce(void) { return microseconds_each(add_up_many, 100); }

static void send_to_all(void) {
    static int turn;
    MPI_Bcast(long_out, 8192, MPI_DOUBLE, turn++ % ranks, WORLD);
}

static double bcast(void) { return microseconds_each(send_to_all, 2000); }

static void swap_blocks(void) { MPI_Alltoall(long_in, 128, MPI_DOUBLE, long_out, 128, MPI_DOUBLE, WORLD); }

static double alltoall(void) { return microseconds_each(swap_blocks, 2000); }

/* The percentage of a core that the busiest rank uses while it waits ten seconds for one message. */
static double waiting(void) {
    MPI_Barrier(WORLD);
    double before = seconds(CLOCK_PROCESS_CPUTIME_ID);
    if (rank == 0) sleep(10);
    pass_token();
    return reduced(seconds(CLOCK_PROCESS_CPUTIME_ID) - before, MPI_MAX) * 10;
}

int main(int count, char **words) {
    static const struct {
        const char *name;
        double (*measure)(void);
    } all[] = {{"memory", memory}, {"first_contact", first_contact}, {"token", token}, {"allreduce", allreduce}, {"waiting", waiting},
               {"barrier", barrier}, {"long_allreduce", long_allreduce}, {"bcast", bcast}, {"alltoall", alltoall}};
    started = seconds(CLOCK_MONOTONIC);
    MPI_Init(&count, &words);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    while (*++words)
        for (size_t at = 0; at < sizeof all / sizeof *all; at++) {
            if (strcmp(all[at].name, *words)) continue;
            double figure = all[at].measure();
            if (rank == 0) printf("%s %f\n", *words, figure);
        }
    return MPI_Finalize();
}
