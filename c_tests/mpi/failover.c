/* Two ranks trade checked traffic while rank 0 runs shell commands that cut and repair cables.
 * Usage: failover messages|windows|computing COMMAND... After each command, the traffic must go on for some rounds.
 * Rank 0 prints the longest time that a round took. */
#include "job.h"

#include <pthread.h>

enum { LARGE = 2 * MIB, SMALL = 40, ROUNDS_AFTER = 4 };

static _Atomic int rounds, is_over;
static struct {
    int64_t count, stop;
    char bytes[LARGE];
} shared;
static char out[LARGE], in[LARGE];
static MPI_Win window;

static void *meddle(void *commands) {
    for (char **command = commands;; command++) {
        for (int until = rounds + ROUNDS_AFTER; rounds < until;) usleep(5000);
        if (!*command) break;
        CHECK(!system(*command));
    }
    is_over = 1;
    return NULL;
}

/* One word in each KiB, so that nearly all the time is spent in transfers. */
static void mark(char *bytes, int seed) {
    for (int at = 0; at < LARGE; at += KIB) *(int *)(bytes + at) = seed + at;
}

static void check_marks(const char *bytes, int seed) {
    for (int at = 0; at < LARGE; at += KIB) EQUAL(*(const int *)(bytes + at), seed + at);
}

static bool trade_messages(void) {
    MPI_Request requests[2 + 2 * SMALL];
    int mine[SMALL], theirs[SMALL], stop = is_over;
    mark(out, rounds + rank);
    MPI_Irecv(in, LARGE, MPI_BYTE, !rank, 0, WORLD, &requests[0]);
    MPI_Isend(out, LARGE, MPI_BYTE, !rank, 0, WORLD, &requests[1]);
    for (int at = 0; at < SMALL; at++) {
        mine[at] = rounds * SMALL + at;
        MPI_Irecv(&theirs[at], 1, MPI_INT, !rank, 1, WORLD, &requests[2 + 2 * at]);
        MPI_Isend(&mine[at], 1, MPI_INT, !rank, 1, WORLD, &requests[3 + 2 * at]);
    }
    MPI_Waitall(COUNT(requests), requests, MPI_STATUSES_IGNORE);
    check_marks(in, rounds + !rank);
    CHECK(!memcmp(mine, theirs, sizeof mine));
    MPI_Bcast(&stop, 1, MPI_INT, 0, WORLD);
    return !stop;
}

static bool use_window(void) {
    int64_t old;
    mark(out, rounds);
    MPI_Put(out, LARGE, MPI_BYTE, 1, 16, LARGE, MPI_BYTE, window);
    MPI_Fetch_and_op(&(int64_t){1}, &old, MPI_INT64_T, 1, 0, MPI_SUM, window);
    MPI_Win_flush(1, window);
    MPI_Get(in, LARGE, MPI_BYTE, 1, 16, LARGE, MPI_BYTE, window);
    MPI_Win_flush(1, window);
    check_marks(in, rounds);
    EQUAL(old, rounds);
    return !is_over;
}

int main(int, char **words) {
    pthread_t meddler;
    bool is_one_sided = strcmp(words[1], "messages"), goes_on = true;
    double longest = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &(int){0});
    MPI_Comm_rank(WORLD, &rank);
    if (is_one_sided) MPI_Win_create(&shared, sizeof shared, 1, MPI_INFO_NULL, WORLD, &window), MPI_Win_lock_all(0, window);
    if (!rank) pthread_create(&meddler, NULL, meddle, words + 2);
    for (; goes_on && !(rank && is_one_sided); rounds++) {
        double began = MPI_Wtime();
        goes_on = is_one_sided ? use_window() : trade_messages();
        if (rounds && MPI_Wtime() - began > longest) longest = MPI_Wtime() - began;
    }
    if (!rank) printf("longest round: %.1f s\n", longest), pthread_join(meddler, NULL);
    if (!rank && is_one_sided) MPI_Put(&(int64_t){1}, 1, MPI_INT64_T, 1, 8, 1, MPI_INT64_T, window), MPI_Win_flush(1, window);
    while (rank && !strcmp(words[1], "computing") && !*(volatile int64_t *)&shared.stop) usleep(10000);
    if (is_one_sided) MPI_Win_unlock_all(window), MPI_Win_free(&window);
    return MPI_Finalize();
}
