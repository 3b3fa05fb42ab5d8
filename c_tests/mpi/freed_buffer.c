/* For AddressSanitizer: a fault that shows only where ferrule itself reads the buffer. */
#include "job.h"

static void send_from_freed_memory(void) {
    char *volatile bytes = malloc(8);
    free(bytes);
    MPI_Send(bytes, 8, MPI_BYTE, 0, 0, WORLD);
}

int main(int, char **names) { return run_cases(names, (struct test_case[]){NAMED(send_from_freed_memory)}, 1); }
