/* Callers that run far ahead of their peer, for two ranks. Each case is a job of its own, as it reads the peak memory. */
#include "job.h"

#define IGNORE MPI_STATUS_IGNORE

enum { OPERATIONS = 1000000 };

static long *counting(long count, long first) {
    long *words = malloc(count * sizeof *words);
    for (long at = 0; at < count; at++) words[at] = first + at;
    return words;
}

/* Rank 0 works on rank 1's window, whose words count from `first`. */
static void in_one_epoch(long *local, long first, void (*work)(long *, MPI_Win), void (*check)(long *)) {
    MPI_Win window;
    long *words = counting(2 * OPERATIONS, first);
    MPI_Win_create(words, 2 * OPERATIONS * sizeof *words, sizeof *words, MPI_INFO_NULL, WORLD, &window);
    long before = peak_mib();
    MPI_Win_fence(0, window);
    if (rank == 0) work(local, window);
    MPI_Win_fence(0, window);
    AT_MOST(peak_mib() - before, 16);
    check(rank == 0 ? local : words);
    MPI_Win_free(&window);
}

static void are_counting(long *words) {
    for (long at = 0; at < OPERATIONS; at++) EQUAL(words[at], at);
}

static void put_each(long *local, MPI_Win window) {
    for (long at = 0; at < OPERATIONS; at++) MPI_Put(local + at, 1, MPI_LONG, 1, at, 1, MPI_LONG, window);
}

static void put_flood(void) { in_one_epoch(counting(OPERATIONS, 0), -2 * OPERATIONS, put_each, are_counting); }

static void get_each(long *local, MPI_Win window) {
    for (long at = 0; at < OPERATIONS; at++) MPI_Get(local + at, 1, MPI_LONG, 1, at, 1, MPI_LONG, window);
}

static void get_flood(void) { in_one_epoch(counting(OPERATIONS, -OPERATIONS), 0, get_each, are_counting); }

static void put_every_other(long *local, MPI_Win window) {
    MPI_Datatype every_other;
    MPI_Type_vector(OPERATIONS, 1, 2, MPI_LONG, &every_other), MPI_Type_commit(&every_other);
    MPI_Put(local, OPERATIONS, MPI_LONG, 1, 0, 1, every_other, window);
    MPI_Type_free(&every_other);
}

static void are_interleaved(long *words) {
    for (long at = 0; rank == 1 && at < 2 * OPERATIONS; at++) EQUAL(words[at], at % 2 ? at - 2 * OPERATIONS : at / 2);
}

static void put_in_pieces(void) { in_one_epoch(counting(OPERATIONS, 0), -2 * OPERATIONS, put_every_other, are_interleaved); }

/* 458 MiB are started while the receiver is away. If `waits_for_all`, it stays away until the last has been started. */
static void flood_of(MPI_Datatype type, bool waits_for_all) {
    enum { SENDS = 30000, WORDS = 2000 };
    static MPI_Request requests[SENDS];
    long *words = counting(SENDS + 2 * WORDS, 0), before = peak_mib();
    char started[64];
    snprintf(started, sizeof started, "started-%d", (int)getpid());
    MPI_Bcast(started, sizeof started, MPI_CHAR, 0, WORLD);
    if (rank == 0) {
        for (int at = 0; at < SENDS; at++) MPI_Isend(words + at, WORDS, type, 1, 0, WORLD, requests + at);
        fclose(fopen(started, "w"));
        MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
    } else {
        do usleep(500000);
        while (waits_for_all && access(started, F_OK));
        for (int at = 0; at < SENDS; at++) {
            MPI_Recv(words, WORDS, MPI_LONG, 0, 0, WORLD, IGNORE);
            EQUAL(words[0], at);
            EQUAL(words[WORDS - 1], at + (WORDS - 1) * (type == MPI_LONG ? 1 : 2));
        }
    }
    AT_MOST(peak_mib() - before, 96);
}

static void isend_flood(void) { flood_of(MPI_LONG, true); }

static void strided_isend_flood(void) {
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_LONG, 0, 2 * sizeof(long), &spaced), MPI_Type_commit(&spaced);
    flood_of(spaced, false);
}

/* Leans on buffering, as many old programs do: 95 MiB are sent before the message that is received first. */
static void run_ahead(bool blocks, bool is_busy) {
    enum { SENDS = 100000, WORDS = 125 };
    static MPI_Request requests[SENDS];
    long *words = counting(SENDS + WORDS, 0);
    /* Messages to itself stand for traffic with other ranks, which must not hide the deadlock. */
    for (int has_come = !is_busy; rank == 1 && !has_come; MPI_Iprobe(0, 1, WORLD, &has_come, IGNORE))
        MPI_Sendrecv(NULL, 0, MPI_LONG, 1, 2, NULL, 0, MPI_LONG, 1, 2, WORLD, IGNORE);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_LONG, 0, 1, WORLD, IGNORE);
    for (long at = 0; at < SENDS; at++) {
        if (rank == 1) MPI_Recv(words, WORDS, MPI_LONG, 0, 0, WORLD, IGNORE);
        else if (blocks) MPI_Send(words + at, WORDS, MPI_LONG, 1, 0, WORLD);
        else MPI_Isend(words + at, WORDS, MPI_LONG, 1, 0, WORLD, requests + at);
        CHECK(rank == 0 || (words[0] == at && words[WORDS - 1] == at + WORDS - 1));
    }
    if (rank == 0 && !blocks) MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) MPI_Send(NULL, 0, MPI_LONG, 1, 1, WORLD);
}

static void send_ahead(void) { run_ahead(true, false); }

static void send_ahead_of_a_busy_rank(void) { run_ahead(true, true); }

static void isend_ahead(void) { run_ahead(false, false); }

/* The receiver waits four seconds for the later message, and then gives in. */
static void send_ahead_for_a_while(void) {
    enum { SENDS = 2000, BYTES = 1000 };
    static char message[BYTES];
    int found = 0;
    for (double start = MPI_Wtime(); rank == 1 && MPI_Wtime() < start + 4;) MPI_Iprobe(0, 1, WORLD, &found, IGNORE);
    CHECK(!found);
    for (int at = 0; at <= SENDS; at++) {
        if (rank == 0) MPI_Send(fill(message, BYTES, at), BYTES, MPI_BYTE, 1, at == SENDS, WORLD);
        else MPI_Recv(message, BYTES, MPI_BYTE, 0, at == SENDS, WORLD, IGNORE);
        CHECK(holds(message, BYTES, at));
    }
}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(put_flood),           NAMED(get_flood),  NAMED(put_in_pieces), NAMED(isend_flood),
        NAMED(strided_isend_flood), NAMED(send_ahead), NAMED(isend_ahead),   NAMED(send_ahead_for_a_while),
        NAMED(send_ahead_of_a_busy_rank),
    };
    return run_cases(names, cases, COUNT(cases));
}
