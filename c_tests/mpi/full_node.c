/* What many ranks on one host may cost: memory, mappings, descriptors and wake-ups. */
#include "job.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <time.h>

/* Every pair talks, which MPI_Alltoall does not promise. */
static void all_to_all(int bytes) {
    char *out = fill(malloc(bytes), bytes, rank), *in = malloc((size_t)ranks * bytes);
    MPI_Request *requests = malloc(2 * ranks * sizeof *requests);
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Irecv(in + peer * bytes, bytes, MPI_BYTE, peer, 0, WORLD, requests + peer);
        MPI_Isend(out, bytes, MPI_BYTE, peer, 0, WORLD, requests + ranks + peer);
    }
    MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
    for (int peer = 0; peer < ranks; peer++) CHECK(holds(in + peer * bytes, bytes, peer));
    free(out), free(in), free(requests);
}

static void put_and_get_all(int bytes) {
    char *out = fill(malloc(bytes), bytes, rank), *memory = malloc((size_t)ranks * bytes), *back = malloc((size_t)ranks * bytes);
    MPI_Win window;
    MPI_Win_create(memory, (MPI_Aint)ranks * bytes, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    for (int peer = 0; peer < ranks; peer++) MPI_Put(out, bytes, MPI_BYTE, peer, rank * bytes, bytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    for (int peer = 0; peer < ranks; peer++) MPI_Get(back + peer * bytes, bytes, MPI_BYTE, peer, rank * bytes, bytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    for (int peer = 0; peer < ranks; peer++) CHECK(holds(memory + peer * bytes, bytes, peer) && holds(back + peer * bytes, bytes, rank));
    MPI_Win_free(&window);
    free(out), free(memory), free(back);
}

/* The sum of the figures that `format` reads from the lines of a file. */
static long sum_in(const char *path, const char *format) {
    char line[512];
    long sum = 0, figure;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file)) sum += sscanf(line, format, &figure) == 1 ? figure : 0;
    fclose(file);
    return sum;
}

static long mappings(void) {
    char line[512];
    long count = 0;
    FILE *file = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, file)) count += strstr(line, "memfd:ferrule") != NULL;
    fclose(file);
    return count;
}

static long descriptors(void) {
    long count = 0;
    DIR *listing = opendir("/proc/self/fd");
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

static long summed(long mine) {
    MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_LONG, MPI_SUM, WORLD);
    return mine;
}

static void check_memory(void) {
    MPI_Barrier(WORLD);
    AT_MOST(summed(sum_in("/proc/self/smaps_rollup", "Pss_Shmem: %ld")) / ranks, 1536);
}

static void memory(void) {
    long before = descriptors();
    for (int round = 0; round < 9; round++) all_to_all((int[]){8, 4096, 65536}[round % 3]);
    check_memory();
    /* Each rank has a segment, and so have the collectives of MPI_COMM_WORLD. */
    EQUAL(mappings(), ranks + 1);
    /* A greeting that is under way at either count holds a spare's place, or up to four more. */
    AT_MOST(descriptors(), before + 4);
    for (int round = 0; round < 3; round++) put_and_get_all((int[]){8, 4096, 32768}[round]);
    check_memory();
}

/* How often ferrule's threads have gone to sleep. */
static long sleeps_of_threads(void) {
    glob_t threads;
    long sleeps = 0;
    CHECK(!glob("/proc/self/task/*/status", 0, NULL, &threads));
    for (size_t at = 0; at < threads.gl_pathc; at++) {
        char name[32] = "";
        FILE *file = fopen(threads.gl_pathv[at], "r");
        CHECK(fscanf(file, "Name: %31s", name) == 1 && !fclose(file));
        if (!strncmp(name, "ferrule", 7)) sleeps += sum_in(threads.gl_pathv[at], "voluntary_ctxt_switches: %ld");
    }
    globfree(&threads);
    return sleeps;
}

static void quiet(void) {
    all_to_all(8), all_to_all(65536);
    /* The work that an all-to-all leaves takes a few ticks, and longer on a busy machine. */
    for (int attempt = 0;; attempt++) {
        MPI_Barrier(WORLD);
        sleep(1);
        long before = sleeps_of_threads();
        sleep(3);
        CHECK(before > 0 && attempt < 5);
        if (summed(sleeps_of_threads() - before) == 0) return;
    }
}

static void descriptors_full(void) {
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}));
    for (int time = 0; time < 2; time++) {
        int held[256], count = 0;
        while ((held[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
        usleep(1200000);
        all_to_all(8), all_to_all(65536);
        while (count) close(held[--count]);
    }
}

static long cpu_milliseconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

/* Each way of waiting, for a rank that is away for a second. A rank that polled would use a quarter of that at least. */
static void waiting(void) {
    for (int way = 0; way < 4; way++) {
        int word = way;
        MPI_Request request;
        MPI_Barrier(WORLD);
        long before = cpu_milliseconds();
        if (rank == 0) sleep(1);
        for (int peer = 1; rank == 0 && way < 3 && peer < ranks; peer++) MPI_Send(&(int){7}, 1, MPI_INT, peer, way, WORLD);
        if (rank > 0 && way == 1) MPI_Probe(0, way, WORLD, MPI_STATUS_IGNORE);
        if (rank > 0 && way < 2) MPI_Recv(&word, 1, MPI_INT, 0, way, WORLD, MPI_STATUS_IGNORE);
        if (rank > 0 && way == 2) MPI_Irecv(&word, 1, MPI_INT, 0, way, WORLD, &request), MPI_Waitall(1, &request, MPI_STATUSES_IGNORE);
        if (way == 3) MPI_Barrier(WORLD);
        CHECK(rank == 0 || way == 3 || word == 7);
        AT_MOST(cpu_milliseconds() - before, 100);
    }
}

int main(int count, char **names) {
    static const struct test_case cases[] = {NAMED(memory), NAMED(quiet), NAMED(descriptors_full), NAMED(waiting)};
    (void)count;
    return run_cases(names, cases, COUNT(cases));
}
