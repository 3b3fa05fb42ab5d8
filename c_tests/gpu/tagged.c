/* The C API's tagged messages in the memory of a real GPU. */
#include "../abi/harness.h"

#include <pthread.h>

#include "memory.h"

static const ferrule_tag_t ANY_TAG = {0, 0};
static char host[GPU_BYTES];

static void start_with_cuda(void) {
    start_cuda();
    start("");
    OK(ferrule_use_cuda(engine));
}

/* Rank 0 sends straight after its copy, and rank 1 checks that the byte after the message is untouched. */
static void pass(char *buffer, size_t size, size_t capacity) {
    static int serial;
    ferrule_tagged_status_t found = {.size = sizeof found};
    ferrule_request_t request;
    bool is_late = ++serial % 2;
    if (rank) copy(buffer, memset(host, 0, size + 1), size + 1);
    if (rank && is_late) UNTIL(ferrule_tagged_probe(engine, peers[0], ANY_TAG, ANY_TAG, NULL, NULL));
    if (rank) OK(ferrule_tagged_irecv(engine, peers[0], ANY_TAG, ANY_TAG, buffer, capacity, &request));
    if (!is_late) barrier();
    if (!rank) OK(ferrule_tagged_isend(engine, peers[1], ANY_TAG, copy(buffer, fill(host, size, serial), size), size, 0, &request));
    GIVES(ferrule_tagged_wait(engine, request, -1, &found), rank && capacity < size ? FERRULE_ERR_TRUNCATED : 1);
    if (rank) CHECK(found.delivered == capacity && holds(copy(host, buffer, size + 1), capacity, serial) && !host[capacity]);
    barrier();
}

CASE(every_kind_of_memory_reaches_every_other, 2, "") {
    char *memory[KINDS];
    start_with_cuda();
    for (int kind = 0; kind < KINDS; kind++) memory[kind] = allocate(kind);
    for (int ends = 0; ends < KINDS * KINDS; ends++)
        for (size_t at = 0, sizes[] = {1, 41, 9000, 50000, MIB + 77, 17 * MIB + 5}; at < COUNT(sizes); at++) {
            char *buffer = memory[rank ? ends % KINDS : ends / KINDS] + 3;
            pass(buffer, sizes[at], sizes[at]);
            pass(buffer, sizes[at], sizes[at] * 2 / 3);
            pass(buffer, sizes[at], sizes[at]);
        }
    CHECK(counter("staged_bytes") > 17 * MIB && counter("staging_overlaps") && !counter("staging_buffers"));
    finish();
}

/* The copy waits in the default stream behind other work, and so returns long before it lands. */
CASE(a_send_waits_for_a_copy_that_has_returned, 2, "") {
    CUdeviceptr scratch;
    start_with_cuda();
    CUDA(cuMemAllocAsync(&scratch, 1ul << 30, NULL));
    for (int kind = ALLOCATED; kind <= POOLED; kind++) {
        char *buffer = allocate(kind);
        for (int step = 0; step < 50; step++) {
            ferrule_request_t request;
            if (rank) {
                OK(ferrule_tagged_irecv(engine, peers[0], ANY_TAG, ANY_TAG, host, 9000, &request));
                GIVES(ferrule_tagged_wait(engine, request, -1, NULL), 1);
                if (!holds(host, 9000, step)) FAIL("memory of kind %d had old bytes at step %d", kind, step);
            } else {
                for (int each = 0; each < 4; each++) CUDA(cuMemsetD8Async(scratch, step, 1ul << 30, NULL));
                OK(ferrule_tagged_send(engine, peers[1], ANY_TAG, copy(buffer, fill(host, 9000, step), 9000), 9000, 0));
            }
        }
    }
    finish();
}

CASE(an_address_that_is_allocated_again_has_the_new_bytes, 2, "") {
    start_with_cuda();
    for (int step = 0; step < 20; step++) {
        char *buffer = allocate(ALLOCATED);
        pass(buffer, 2 * MIB, 2 * MIB);
        CUDA(cuMemFree((CUdeviceptr)buffer));
    }
    finish();
}

static void *exchange(void *buffer) {
    CUcontext context;
    if (rank) OK(ferrule_tagged_recv(engine, peers[0], ANY_TAG, ANY_TAG, buffer, MIB, NULL));
    else OK(ferrule_tagged_send(engine, peers[1], ANY_TAG, buffer, MIB, 0));
    CUDA(cuCtxGetCurrent(&context));
    CHECK(!context);
    return NULL;
}

CASE(a_thread_needs_no_context_and_is_left_with_none, 2, "") {
    start_with_cuda();
    for (int kind = ALLOCATED; kind <= POOLED; kind++) {
        pthread_t thread;
        char *buffer = copy(allocate(kind), fill(host, MIB, kind + rank), MIB);
        CHECK(!pthread_create(&thread, NULL, exchange, buffer) && !pthread_join(thread, NULL));
        CHECK(holds(copy(host, buffer, MIB), MIB, kind));
    }
    finish();
}
