/* Nanoseconds for an idle ferrule_progress, after 1 and after 256 local peers have each sent a message. */
#define _GNU_SOURCE
#include <ferrule.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void check(int status) {
    if (status >= 0) return;
    fprintf(stderr, "%s\n", ferrule_last_error());
    exit(1);
}

static void count(void *arrived, ferrule_endpoint_t, unsigned, const void *, size_t) { ++*(int *)arrived; }

static void be_a_peer(ferrule_address_t address, const int *hold) {
    ferrule_t *ferrule;
    ferrule_endpoint_t parent;
    close(hold[1]);
    check(ferrule_open(NULL, &ferrule));
    check(ferrule_add_procs(ferrule, 1, &address, &parent));
    check(ferrule_sendi(ferrule, parent, NULL, 0, NULL, 0, FERRULE_ORDER_ANY, 0, 0));
    exit(read(hold[0], &(char){0}, 1) || ferrule_finalize(ferrule));
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median_poll(ferrule_t *ferrule) {
    enum { ROUNDS = 201, POLLS = 100000 };
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int poll = 0; poll < POLLS; poll++) ferrule_progress(ferrule);
        clock_gettime(CLOCK_MONOTONIC, &end);
        times[round] = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / POLLS;
    }
    qsort(times, ROUNDS, sizeof *times, ascending);
    return times[ROUNDS / 2];
}

int main(void) {
    ferrule_t *ferrule;
    ferrule_address_t address;
    int arrived = 0, started = 0, hold[2];
    if (pipe(hold)) return 1;
    check(ferrule_open(NULL, &ferrule));
    check(ferrule_register(ferrule, 0, count, &arrived));
    check(ferrule_address(ferrule, &address));
    for (int peers = 1; peers <= 256; peers *= 256) {
        for (; started < peers; started++)
            if (!fork()) be_a_peer(address, hold);
        while (arrived < peers) check(ferrule_wait(ferrule, -1));
        printf("idle poll with %3d peers: %.1f ns\n", peers, median_poll(ferrule));
        fflush(stdout);
    }
    close(hold[1]);
    while (wait(NULL) > 0) {}
    return ferrule_finalize(ferrule);
}
