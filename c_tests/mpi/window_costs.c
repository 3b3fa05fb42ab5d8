/* What windows cost in messages and memory. Rank 0 works on rank 1, and the runner reads the counters. */
#include "any_window.h"

#include <signal.h>

enum { TIMES = 1000 };

static void locked_puts(void) {
    struct window window = open_window(CREATED, sizeof(int));
    for (int step = 1; !rank && step <= TIMES; step++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.win);
        MPI_Put(&step, 1, MPI_INT, 1, 0, 1, MPI_INT, window.win);
        MPI_Win_unlock(1, window.win);
    }
    MPI_Barrier(WORLD);
    EQUAL(*(int *)window.own, rank == 1 ? TIMES : 0);
    close_window(&window);
}

/* Each operation has a new datatype, of two nested kinds in turn. */
static void repeated_layouts(void) {
    struct window window = open_window(CREATED, 16 * sizeof(int));
    MPI_Win_lock_all(0, window.win);
    for (int step = 0; !rank && step < TIMES; step++) {
        MPI_Datatype type;
        MPI_Type_indexed(3, (int[]){1, 2, 3}, (int[]){0, 3, 8 + step % 2}, MPI_INT, &type), MPI_Type_commit(&type);
        MPI_Accumulate((int[]){1, 1, 1, 1, 1, 1}, 6, MPI_INT, 1, 0, 1, type, MPI_SUM, window.win);
        MPI_Type_free(&type);
        MPI_Win_flush_local(1, window.win);
    }
    MPI_Win_unlock_all(window.win);
    MPI_Barrier(WORLD);
    CHECK(rank != 1 || (((int *)window.own)[8] == TIMES / 2 && ((int *)window.own)[9] == TIMES));
    close_window(&window);
}

/* No flush comes between them, and the memory that they take stays small. */
static void a_million_operations(void) {
    enum { ALL = 1000000 };
    static int values[ALL];
    struct window window = open_window(CREATED, sizeof values);
    for (int at = 0; at < ALL; at++) values[at] = at;
    long before = peak_mib();
    MPI_Win_fence(0, window.win);
    for (int at = 0; !rank && at < ALL; at++) {
        if (at % 3 == 0) MPI_Put(&values[at], 1, MPI_INT, 1, 4 * at, 1, MPI_INT, window.win);
        if (at % 3 == 1) MPI_Accumulate(&values[at], 1, MPI_INT, 1, 4 * at, 1, MPI_INT, MPI_SUM, window.win);
        if (at % 3 == 2) MPI_Get(&values[at], 1, MPI_INT, 1, 4 * at, 1, MPI_INT, window.win);
    }
    MPI_Win_fence(0, window.win);
    for (int at = 0; rank < 2 && at < ALL; at++) EQUAL(rank ? ((int *)window.own)[at] : values[at], at % 3 == 2 ? 0 : at);
    AT_MOST(peak_mib() - before, 12);
    close_window(&window);
}

/* Open MPI's own osc/rdma refuses the 65th. */
static void many_attached(void) {
    enum { ALL = 100000, ROW = 20000 };
    static int words[2 * ALL], found[ROW];
    struct window window = open_window(DYNAMIC, 1);
    MPI_Aint start;
    MPI_Datatype every_other;
    int next = (rank + 1) % ranks;
    MPI_Get_address(words, &start), MPI_Allgather(&start, 1, MPI_AINT, window.start, 1, MPI_AINT, WORLD);
    for (int at = 0; at < 2 * ALL; at++) words[at] = at + rank;
    for (int at = 0; at < ALL; at++) MPI_Win_attach(window.win, &words[2 * at], sizeof(int));
    MPI_Type_vector(ROW, 1, 2, MPI_INT, &every_other), MPI_Type_commit(&every_other);
    MPI_Win_fence(0, window.win);
    MPI_Get(found, ROW, MPI_INT, next, window.start[next] + 8 * (ALL - ROW), 1, every_other, window.win);
    MPI_Win_fence(0, window.win);
    for (int at = 0; at < ROW; at++) EQUAL(found[at], 2 * (ALL - ROW + at) + next);
    /* With the gaps attached too, one contiguous get crosses many regions. */
    for (int at = 0; at < ROW; at++) MPI_Win_attach(window.win, &words[2 * at + 1], sizeof(int));
    MPI_Win_fence(0, window.win);
    MPI_Get(found, ROW, MPI_INT, next, window.start[next], ROW, MPI_INT, window.win);
    MPI_Win_fence(0, window.win);
    for (int at = 0; at < ROW; at++) EQUAL(found[at], at + next);
    for (int at = 0; at < ALL; at++) MPI_Win_detach(window.win, &words[2 * at]);
    MPI_Type_free(&every_other);
    close_window(&window);
}

static void many_windows(void) {
    enum { ALL = 3000 };
    static struct window all[ALL];
    int next = (rank + 1) % ranks;
    long before = peak_mib();
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256});
    for (int at = 0; at < ALL; at++) {
        all[at] = open_window(at % FLAVORS, sizeof(int));
        MPI_Win_lock_all(0, all[at].win);
        MPI_Accumulate(&(int){at}, 1, MPI_INT, next, all[at].start[next], 1, MPI_INT, MPI_SUM, all[at].win);
    }
    for (int at = 0; at < ALL; at++) MPI_Win_unlock_all(all[at].win);
    MPI_Barrier(WORLD);
    AT_MOST(peak_mib() - before, 24);
    for (int at = 0; at < ALL; at++) {
        EQUAL(*(int *)all[at].own, at);
        close_window(&all[at]);
    }
}

/* The last rank dies with rank 0's lock, for which the others then wait. */
static void die_in_a_lock(enum flavor flavor) {
    struct window window = open_window(flavor, sizeof(int));
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.win);
    if (rank == ranks - 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.win), MPI_Win_flush(0, window.win);
    MPI_Barrier(WORLD);
    if (rank == ranks - 1) usleep(100000), raise(SIGKILL);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.win), MPI_Win_flush(0, window.win);
    FAIL("rank %d has a lock that was never released", rank);
}

static void death_in_a_created_window(void) { die_in_a_lock(CREATED); }
static void death_in_an_allocated_window(void) { die_in_a_lock(ALLOCATED); }

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(locked_puts), NAMED(repeated_layouts), NAMED(a_million_operations), NAMED(many_attached), NAMED(many_windows),
        NAMED(death_in_a_created_window), NAMED(death_in_an_allocated_window),
    };
    return run_cases(names, cases, COUNT(cases));
}
