/* A program that uses the C API beside MPI gets the same engine, and keeps it after MPI_Finalize. */
#include "job.h"

#include <ferrule.h>

static void note(void *arrived, ferrule_endpoint_t, unsigned, const void *, size_t) { *(bool *)arrived = true; }

int main(void) {
    ferrule_t *engine;
    ferrule_address_t own;
    ferrule_endpoint_t peer;
    char theirs[1024];
    uint64_t sent;
    bool arrived = false;
    MPI_Status status;
    int length;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    CHECK(!ferrule_open(NULL, &engine) && !ferrule_register(engine, 65, note, &arrived) && !ferrule_address(engine, &own));
    MPI_Sendrecv(own.bytes, own.length, MPI_BYTE, !rank, 0, theirs, sizeof theirs, MPI_BYTE, !rank, 0, WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &length);
    CHECK(!ferrule_counter(engine, "fragments_sent", &sent) && sent > 0);
    CHECK(!ferrule_add_procs(engine, 1, &(ferrule_address_t){theirs, length}, &peer));
    MPI_Finalize();
    CHECK(!ferrule_sendi(engine, peer, NULL, 0, NULL, 0, FERRULE_ORDER_ANY, 0, 65));
    while (!arrived) CHECK(ferrule_wait(engine, -1) >= 0);
    return ferrule_finalize(engine);
}
