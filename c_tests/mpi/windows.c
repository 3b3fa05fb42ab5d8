/* One-sided calls. */
#include "job.h"

#include <pthread.h>

static void put_and_get_through(MPI_Win window, MPI_Aint start, const char *own) {
    int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
    char *local = malloc(MIB);
    for (int size = 1; size <= MIB; size = size * 5 + 3) {
        MPI_Win_fence(0, window);
        MPI_Put(fill(local, size, size + rank), size, MPI_BYTE, next, start + 1, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(own + 1, size, size + last));
        MPI_Get(memset(local, 0, size), size, MPI_BYTE, next, start + 1, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(local, size, size + rank));
    }
    free(local);
}

static void created(void) {
    static char memory[MIB];
    MPI_Win window;
    MPI_Win_create(memory, MIB, 1, MPI_INFO_NULL, WORLD, &window);
    put_and_get_through(window, 0, memory);
    MPI_Win_free(&window);
}

static void allocated(void) {
    char *memory;
    MPI_Win window;
    MPI_Win_allocate(MIB, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    put_and_get_through(window, 0, memory);
    MPI_Win_free(&window);
}

static void dynamic(void) {
    static char memory[MIB];
    MPI_Aint own, all[64];
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, memory, MIB);
    MPI_Get_address(memory, &own);
    MPI_Allgather(&own, 1, MPI_AINT, all, 1, MPI_AINT, WORLD);
    put_and_get_through(window, all[(rank + 1) % ranks], memory);
    MPI_Win_detach(window, memory);
    MPI_Win_free(&window);
}

/* The owner, its neighbours and other hosts all work on the same words. */
static void counters(void) {
    enum { EACH = 40 };
    static struct {
        int64_t wide;
        int32_t narrow, greatest;
        double real;
        int64_t winner;
    } words;
    int64_t sum = 0, total = EACH * ranks, old, wins;
    MPI_Win window;
    MPI_Win_create(&words, sizeof words, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int step = 0; step < EACH; step++) {
        int32_t narrow_old, bid = step * ranks + rank;
        MPI_Fetch_and_op(&(int64_t){1}, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
        MPI_Fetch_and_op(&(int32_t){-1}, &narrow_old, MPI_INT32_T, 0, 8, MPI_SUM, window);
        MPI_Accumulate(&bid, 1, MPI_INT32_T, 0, 12, 1, MPI_INT32_T, MPI_MAX, window);
        MPI_Accumulate(&(double){0.5}, 1, MPI_DOUBLE, 0, 16, 1, MPI_DOUBLE, MPI_SUM, window);
        MPI_Win_flush(0, window);
        sum += old;
    }
    MPI_Compare_and_swap(&(int64_t){rank + 1}, &(int64_t){0}, &old, MPI_INT64_T, 0, 24, window);
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT64_T, MPI_SUM, WORLD);
    MPI_Allreduce(&(int64_t){!old}, &wins, 1, MPI_INT64_T, MPI_SUM, WORLD);
    MPI_Win_free(&window);
    CHECK(sum == total * (total - 1) / 2 && wins == 1);
    CHECK(rank || (words.wide == total && words.narrow == -total && words.greatest == total - 1 && words.real == total / 2.0));
}

/* The last rank is the origin. Every other rank stays outside MPI until the origin has been and gone. */
static void sleeping_targets(void) {
    static volatile int64_t words[3];
    MPI_Win window;
    MPI_Win_create((void *)words, sizeof words, 8, MPI_INFO_NULL, WORLD, &window);
    for (int target = ranks - 2; rank == ranks - 1 && target >= 0; target--) {
        int64_t old = -1;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
        MPI_Put(&(int64_t){7}, 1, MPI_INT64_T, target, 0, 1, MPI_INT64_T, window);
        MPI_Fetch_and_op(&(int64_t){5}, &old, MPI_INT64_T, target, 1, MPI_SUM, window);
        MPI_Win_unlock(target, window);
        EQUAL(old, 0);
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
        MPI_Put(&(int64_t){1}, 1, MPI_INT64_T, target, 2, 1, MPI_INT64_T, window);
        MPI_Win_unlock(target, window);
    }
    while (rank != ranks - 1 && !words[2]) usleep(1000);
    CHECK(rank == ranks - 1 || (words[0] == 7 && words[1] == 5));
    MPI_Win_free(&window);
}

static void *add_often(void *handle) {
    MPI_Win window = *(MPI_Win *)handle;
    for (int step = 0; step < 50; step++) {
        int64_t old;
        MPI_Fetch_and_op(&(int64_t){1}, &old, MPI_INT64_T, (rank + 1) % ranks, 0, MPI_SUM, window);
        MPI_Win_flush((rank + 1) % ranks, window);
    }
    return NULL;
}

static void threads(void) {
    static int64_t word;
    pthread_t all[4];
    MPI_Win window;
    MPI_Win_create(&word, 8, 8, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (size_t each = 0; each < COUNT(all); each++) pthread_create(&all[each], NULL, add_often, &window);
    for (size_t each = 0; each < COUNT(all); each++) pthread_join(all[each], NULL);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    EQUAL(word, 200);
}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(created), NAMED(allocated), NAMED(dynamic), NAMED(counters), NAMED(sleeping_targets), NAMED(threads),
    };
    return run_cases(names, cases, COUNT(cases));
}
