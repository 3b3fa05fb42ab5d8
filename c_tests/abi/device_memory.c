/* Tagged messages in the memory of a stand-in device, and of a stand-in CUDA. */
#include "harness.h"

#include <dlfcn.h>

#include "../stand_in_device.h"

enum { DEPTH = 3, LONGEST = MIB + 77, COPY_MICROSECONDS = 300 };
#define SETTINGS "staging_window=100k staging_depth=3 dmabuf_min=1m"

static const ferrule_tag_t ANY_TAG = {0, 0};
static char *device, host[LONGEST + 1];
static struct {
    char *to;
    const char *from;
    size_t size;
    double ends;
} copies[64];
static int under_way, most_under_way, exports, failure;

static int classify(void *context, const void *address, size_t size) {
    CHECK(context == &device && size);
    return is_on(device, address);
}

static int start_copy(void *, void *to, const void *from, size_t size, uint64_t *copy) {
    CHECK(is_on(device, to) != is_on(device, from) && gettid() == getpid());
    for (*copy = 0; copies[*copy].size;) CHECK(++*copy < COUNT(copies));
    copies[*copy] = (typeof(*copies)){bytes_of(device, to), bytes_of(device, from), size, seconds() + COPY_MICROSECONDS * 1e-6};
    if (++under_way > most_under_way) most_under_way = under_way;
    return 0;
}

static int poll_copy(void *, uint64_t copy) {
    CHECK(copies[copy].size && gettid() == getpid());
    if (seconds() < copies[copy].ends) return 0;
    memcpy(copies[copy].to, copies[copy].from, copies[copy].size);
    copies[copy].size = 0, under_way--;
    return failure ? failure : 1;
}

/* No adapter takes the file for a dma-buf. */
static int export_dmabuf(void *, const void *, size_t, uint64_t *) { return exports++, memfd_create("exported", 0); }

static const ferrule_device_memory_t OPERATIONS = {sizeof OPERATIONS, &device, classify, start_copy, poll_copy, export_dmabuf};

static void start_with_a_device(void) {
    device = map_device();
    start(SETTINGS);
    OK(ferrule_set_device_memory(engine, &OPERATIONS));
}

/* Rank 0 sends, and the receive is posted before the message comes or after. */
static void pass(char *buffer, size_t size, size_t capacity, bool is_late) {
    static int serial;
    ferrule_tagged_status_t found = {.size = sizeof found};
    ferrule_request_t request;
    char *bytes = bytes_of(device, buffer);
    if (rank) memset(bytes, 0, size + 1);
    else fill(bytes, size, serial);
    if (rank && is_late) UNTIL(ferrule_tagged_probe(engine, peers[0], ANY_TAG, ANY_TAG, NULL, NULL));
    if (rank) OK(ferrule_tagged_irecv(engine, peers[0], ANY_TAG, ANY_TAG, buffer, capacity, &request));
    if (!is_late) barrier();
    if (!rank) OK(ferrule_tagged_isend(engine, peers[1], ANY_TAG, buffer, size, serial % 3 ? 0 : FERRULE_TAGGED_SYNCHRONOUS, &request));
    GIVES(ferrule_tagged_wait(engine, request, -1, &found), rank && capacity < size ? FERRULE_ERR_TRUNCATED : 1);
    CHECK(!rank || (found.length == size && found.delivered == capacity && holds(bytes, capacity, serial) && !bytes[capacity]));
    EQUAL(counter("staging_buffers"), 0);
    serial++;
    barrier();
}

static void pass_every_way(char *memory) {
    for (int ends = 1; ends < 4; ends++)
        for (size_t at = 0, sizes[] = {1, 41, 9000, 12272, 50000, LONGEST}; at < COUNT(sizes); at++) {
            char *buffer = ends >> rank & 1 ? memory + 3 : host;
            pass(buffer, sizes[at], sizes[at], (at + ends) % 2);
            pass(buffer, sizes[at], sizes[at] * 2 / 3, (at + ends + 1) % 2);
        }
    CHECK(counter("staged_bytes") > 2 * LONGEST && counter("registrations") == 0);
    const char *protocols[] = {"tiny_messages", "short_messages", "rendezvous_messages"};
    for (size_t at = 0; !rank && at < COUNT(protocols); at++) CHECK(counter(protocols[at]));
}

CASE(device_memory_takes_every_protocol_and_overlaps_its_copies, 2, "any_link valgrind") {
    start_with_a_device();
    pass(host, 8, 8, false);
    int files = entries_in("/proc/self/fd");
    pass_every_way(device);
    bool is_remote = counter("connections");
    CHECK(most_under_way <= DEPTH && (rank || most_under_way == DEPTH) && (rank || counter("staging_overlaps")));
    CHECK(!under_way && entries_in("/proc/self/fd") <= files + 1 && (is_remote || rank || counter("eager_messages")));
    CHECK(!exports || is_remote);
    finish();
}

CASE(cuda_is_used_once_the_application_has_loaded_it, 2, "cuda") {
    start(SETTINGS);
    GIVES(ferrule_use_cuda(engine), FERRULE_ERR_UNREACHABLE);
    CHECK(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
    device = ((char *(*)(void))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_memory"))();
    OK(ferrule_use_cuda(engine));
    pass_every_way(device);
    pass_every_way(device + DEVICE_BYTES / 2);
    CHECK(counter("staging_overlaps"));
    finish();
}

/* The first buffer takes the SYNC_MEMOPS attribute, and the second refuses it. */
CASE(a_send_after_cudamemcpy_has_the_new_bytes, 2, "cuda") {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    void (*copy_to_device)(char *, char *, size_t) = dlsym(cuda, "stand_in_memcpy");
    device = ((char *(*)(void))dlsym(cuda, "stand_in_memory"))();
    start(SETTINGS);
    OK(ferrule_use_cuda(engine));
    for (int step = 0; step < 6; step++) {
        char *buffer = device + step / 3 * DEVICE_BYTES / 2;
        ferrule_request_t request;
        if (rank) {
            OK(ferrule_tagged_irecv(engine, peers[0], ANY_TAG, ANY_TAG, host, 9000, &request));
            GIVES(ferrule_tagged_wait(engine, request, -1, NULL), 1);
            CHECK(holds(host, 9000, step));
        } else {
            copy_to_device(buffer, fill(host, 9000, step), 9000);
            OK(ferrule_tagged_send(engine, peers[1], ANY_TAG, buffer, 9000, 0));
        }
    }
    /* Only the first use of each buffer waits for the application's stream, where the driver allows. */
    CHECK(rank || getenv("STAND_IN_CUDA_IS_OLD") || *(int *)dlsym(cuda, "stand_in_waits") == 2);
    finish();
}

CASE(a_copy_that_fails_is_an_error_and_leaks_nothing, 2, "valgrind") {
    ferrule_request_t request;
    start_with_a_device();
    failure = -5;
    if (rank) {
        OK(ferrule_tagged_irecv(engine, peers[0], ANY_TAG, ANY_TAG, device, LONGEST, &request));
        GIVES(ferrule_tagged_wait(engine, request, -1, NULL), FERRULE_ERR_SYSTEM);
        OK(ferrule_tagged_irecv(engine, peers[0], ANY_TAG, ANY_TAG, device, LONGEST, &request));
        GIVES(ferrule_tagged_wait(engine, request, -1, NULL), FERRULE_ERR_PEER_LOST);
    } else {
        OK(ferrule_tagged_send(engine, peers[1], ANY_TAG, host, LONGEST, 0));
        CHECK(ferrule_tagged_send(engine, peers[1], ANY_TAG, device, LONGEST, 0) < 0);
        UNTIL(errors.count);
        CHECK(strstr(errors.text, "cannot copy device memory: the host's poll_copy gave -5"));
    }
    CHECK(!under_way && !counter("staging_buffers"));
    barrier();
    ferrule_finalize(engine);
}

CASE(calls_that_would_touch_device_memory_refuse_it, 1, "") {
    ferrule_handle_t handle;
    ferrule_descriptor_t *descriptor;
    start_with_a_device();
    GIVES(ferrule_set_device_memory(engine, &OPERATIONS), FERRULE_ERR_INVALID);
    GIVES(ferrule_set_device_memory(engine, &(ferrule_device_memory_t){.size = sizeof OPERATIONS}), FERRULE_ERR_INVALID);
    CHECK(strstr(ferrule_last_error(), "must not be NULL"));
    GIVES(ferrule_register_mem(engine, device, 8, FERRULE_ACCESS_ALL, &handle), FERRULE_ERR_INVALID);
    OK(ferrule_register_mem(engine, host, 8, FERRULE_ACCESS_ALL, &handle));
    GIVES(ferrule_put(engine, peers[0], device, (uintptr_t)host, NULL, &handle, 8, 0, 0, NULL, NULL), FERRULE_ERR_INVALID);
    GIVES(ferrule_getv(engine, peers[0], &(ferrule_segment_t){device, 8}, 1, (uintptr_t)host, &handle, 0, 0, NULL, NULL), FERRULE_ERR_INVALID);
    GIVES(ferrule_prepare_src(engine, peers[0], device, 0, 0, &(size_t){8}, 0, &descriptor), FERRULE_ERR_INVALID);
    GIVES(ferrule_sendi(engine, peers[0], NULL, 0, device, 8, 0, 0, DATA_TAG), FERRULE_ERR_INVALID);
    CHECK(strstr(ferrule_last_error(), "device memory"));
    finish();
}
