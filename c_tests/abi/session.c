/* An open engine with every rank added, and checked traffic over it. */
#include "harness.h"

#include <dirent.h>
#include <time.h>

ferrule_t *engine;
ferrule_endpoint_t peers[MOST_RANKS];
struct inbox received;
struct errors errors;
static unsigned sent_to[MOST_RANKS];

struct number {
    uint32_t from : 8, size : 24, serial;
};

static void check_numbered(void *context, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    const struct number *number = data;
    CHECK(context == &received && tag == DATA_TAG && (uintptr_t)data % 8 == 0 && size == number->size);
    if (!peers[number->from]) peers[number->from] = from;
    CHECK(from == peers[number->from]);
    EQUAL(number->serial, received.from[number->from]++);
    CHECK(holds(number + 1, size - sizeof *number, number->serial));
    received.total++;
}

static void record_error(void *context, ferrule_endpoint_t endpoint, int status, const char *text) {
    CHECK(context == &errors);
    errors = (struct errors){.count = errors.count + 1, .endpoint = endpoint, .status = status};
    snprintf(errors.text, sizeof errors.text, "%s", text);
}

void open_engine(const char *settings) {
    OK(ferrule_open(settings, &engine));
    OK(ferrule_register(engine, DATA_TAG, check_numbered, &received));
    OK(ferrule_register_error(engine, record_error, &errors));
}

int add_ranks(unsigned mask) {
    struct {
        size_t length;
        char bytes[1024];
    } mine = {0}, all[MOST_RANKS];
    ferrule_address_t address;
    OK(ferrule_address(engine, &address));
    CHECK(address.length <= sizeof mine.bytes);
    memcpy(mine.bytes, address.bytes, mine.length = address.length);
    gather(&mine, sizeof mine, all);
    int status = FERRULE_OK;
    for (int each = 0; each < ranks && !status; each++)
        if (mask >> each & 1)
            status = ferrule_add_procs(engine, 1, &(ferrule_address_t){all[each].bytes, all[each].length}, &peers[each]);
    return status;
}

void start(const char *settings) {
    open_engine(settings);
    OK(add_ranks(~0u));
}

void finish(void) {
    OK(ferrule_flush(engine, FERRULE_ALL_ENDPOINTS));
    barrier();
    if (errors.count) FAIL("unexpected error: %s", errors.text);
    OK(ferrule_finalize(engine));
}

static void free_data(void *data, ferrule_endpoint_t endpoint, ferrule_descriptor_t *descriptor, int status) {
    (void)endpoint, (void)descriptor, (void)status;
    free(data);
}

void send_numbered(int to, size_t size) {
    struct number number = {rank, size, sent_to[to]++};
    size_t length = size - sizeof number;
    void *data = fill(malloc(length + 1), length, number.serial);
    ferrule_descriptor_t *descriptor;
    uint32_t flags = FERRULE_SEND_OWNERSHIP | (number.serial % 5 ? 0 : FERRULE_SEND_PRIORITY);
    int way = number.serial % 4, status = FERRULE_ERR_BUSY;
    if (way < 2)
        status = ferrule_sendi(engine, peers[to], &number, sizeof number, data, length, FERRULE_ORDER_ANY, flags, DATA_TAG);
    if (status != FERRULE_ERR_BUSY) {
        OK(status);
        free(data);
        return;
    }
    flags |= FERRULE_SEND_ALWAYS_CALLBACK;
    if (way == 2) {
        OK(ferrule_prepare_src(engine, peers[to], data, FERRULE_ORDER_ANY, sizeof number, &length, flags, &descriptor));
    } else {
        OK(ferrule_alloc(engine, peers[to], FERRULE_ORDER_ANY, size, flags, &descriptor));
        memcpy((char *)descriptor->segments[0].address + sizeof number, data, length);
    }
    memcpy(descriptor->segments[0].address, &number, sizeof number);
    descriptor->callback = free_data;
    descriptor->context = data;
    GIVES(ferrule_send(engine, peers[to], descriptor, DATA_TAG), FERRULE_PENDING);
}

void share_window(void *base, size_t size, uint32_t access, struct window *all) {
    struct window mine = {.base = (uintptr_t)base};
    OK(ferrule_register_mem(engine, base, size, access, &mine.handle));
    gather(&mine, sizeof mine, all);
}

int put(int to, const struct window *window, size_t offset, const void *data, size_t size) {
    int status = ferrule_put(engine, peers[to], data, window->base + offset, NULL, &window->handle, size, 0,
                             FERRULE_ORDER_ANY, NULL, NULL);
    return status ? status : ferrule_flush(engine, peers[to]);
}

int get(int from, const struct window *window, size_t offset, void *data, size_t size) {
    int status = ferrule_get(engine, peers[from], data, window->base + offset, NULL, &window->handle, size, 0,
                             FERRULE_ORDER_ANY, NULL, NULL);
    return status ? status : ferrule_flush(engine, peers[from]);
}

uint64_t fetch_add(int to, const struct window *window, size_t offset, uint64_t operand) {
    uint64_t old;
    OK(ferrule_atomic_fop(engine, peers[to], &old, window->base + offset, NULL, &window->handle, FERRULE_ATOMIC_ADD,
                          operand, 0, FERRULE_ORDER_ANY, NULL, NULL));
    OK(ferrule_flush(engine, peers[to]));
    return old;
}

uint64_t counter(const char *name) {
    uint64_t value;
    OK(ferrule_counter(engine, name, &value));
    return value;
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int entries_in(const char *folder) {
    int count = 0;
    DIR *listing = opendir(folder);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}
