/* For valgrind: rank 1 branches on memory that only its peer has written. */
#include "job.h"

static void put_into_fresh_memory(void) {
    enum { BYTES = 256 * KIB };
    char *bytes = malloc(BYTES);
    MPI_Win window;
    MPI_Win_create(bytes, BYTES, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    for (int at = 0; rank == 0 && at < BYTES; at += BYTES / 8) {
        if (!at) fill(bytes, BYTES, 1);
        MPI_Put(bytes + at, BYTES / 8, MPI_BYTE, 1, at, BYTES / 8, MPI_BYTE, window);
    }
    MPI_Win_fence(0, window);
    CHECK(holds(bytes, BYTES, 1));
    MPI_Win_free(&window);
    free(bytes);
}

int main(int, char **names) { return run_cases(names, (struct test_case[]){NAMED(put_into_fresh_memory)}, 1); }
