/* A program that uses the C API beside MPI gets the same engine, and keeps it after MPI_Finalize. */
#include "job.h"

#include <ferrule.h>
#include <sys/mman.h>

static void note(void *arrived, ferrule_endpoint_t, unsigned, const void *, size_t) { *(bool *)arrived = true; }

/* The pages are new each time and the address is not, which Open MPI's memory hooks report only until it ends. */
static void pass_new_pages(ferrule_t *engine, ferrule_endpoint_t peer, unsigned seed) {
    enum { SIZE = 256 * KIB };
    static char *buffer;
    ferrule_tag_t tag = {1, 1};
    ferrule_request_t request;
    buffer = mmap(buffer, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (buffer ? MAP_FIXED : 0), -1, 0);
    if (!rank) {
        CHECK(!ferrule_tagged_send(engine, peer, tag, fill(buffer, SIZE, seed), SIZE, 0));
        return;
    }
    CHECK(!ferrule_tagged_irecv(engine, peer, tag, (ferrule_tag_t){0}, buffer, SIZE, &request));
    CHECK(ferrule_tagged_wait(engine, request, -1, NULL) == 1 && holds(buffer, SIZE, seed));
}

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
    pass_new_pages(engine, peer, 1);
    MPI_Finalize();
    for (unsigned seed = 2; seed < 5; seed++) pass_new_pages(engine, peer, seed);
    CHECK(!ferrule_sendi(engine, peer, NULL, 0, NULL, 0, FERRULE_ORDER_ANY, 0, 65));
    while (!arrived) CHECK(ferrule_wait(engine, -1) >= 0);
    return ferrule_finalize(engine);
}
