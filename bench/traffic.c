/* What messages cost between the two guests, in things that can be counted.  Usage: traffic 0|1
 * The two ends swap addresses through files in the current folder. End 0 prints lines of NAME VALUE. */
#include <ferrule.h>
#include <inttypes.h>
#include <sched.h>
#include <string.h>

#include "../c_tests/check.h"

enum { TAG = 1, WARM_UP = 64, ROUND_TRIPS = 2000, LARGE = 1 << 20 };
static const char *const COUNTERS[] = {"work_requests", "receive_completions", "send_completions"};

static ferrule_t *engine;
static ferrule_endpoint_t peer;
static int end;
static unsigned arrived;

static void count(void *context, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    (void)context, (void)from, (void)tag, (void)data, (void)size;
    arrived++;
}

static size_t swap(const char *what, const void *mine, size_t size, void *theirs, size_t room) {
    char name[64], draft[64];
    snprintf(draft, sizeof draft, "draft.%d", end);
    snprintf(name, sizeof name, "%s.%d", what, end);
    FILE *file = fopen(draft, "w");
    CHECK(fwrite(mine, size, 1, file) && !fclose(file) && !rename(draft, name));
    snprintf(name, sizeof name, "%s.%d", what, !end);
    while (!(file = fopen(name, "r"))) usleep(50000);
    size = fread(theirs, 1, room, file);
    CHECK(!fclose(file) && !unlink(name));
    return size;
}

static void poll_once(void) { CHECK(ferrule_progress(engine) >= 0 && !sched_yield()); }

static int send_8_bytes(void) { return ferrule_sendi(engine, peer, NULL, 0, "8 bytes", 8, FERRULE_ORDER_ANY, 0, TAG); }

static void ping_pong(unsigned round_trips) {
    for (unsigned next = arrived + 1, last = arrived + round_trips; next <= last; next++) {
        while (end && arrived < next) poll_once();
        while (send_8_bytes()) poll_once();
        while (arrived < next) poll_once();
    }
}

static uint64_t counter(const char *name) {
    uint64_t value;
    CHECK(!ferrule_counter(engine, name, &value));
    return value;
}

static uint64_t number_in(const char *path, const char *format) {
    char line[256];
    uint64_t value = 0;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file)) sscanf(line, format, &value);
    fclose(file);
    return value;
}

static uint64_t packets(void) {
    return number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts", "%" SCNu64) +
           number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts", "%" SCNu64);
}

static void traffic(void) {
    uint64_t before[COUNT(COUNTERS)], packets_before = packets();
    for (size_t each = 0; each < COUNT(COUNTERS); each++) before[each] = counter(COUNTERS[each]);
    ping_pong(ROUND_TRIPS);
    printf("packets_per_message %.3f\n", (packets() - packets_before) / (2.0 * ROUND_TRIPS));
    for (size_t each = 0; each < COUNT(COUNTERS); each++)
        printf("%s_per_message %.3f\n", COUNTERS[each], (counter(COUNTERS[each]) - before[each]) / (double)ROUND_TRIPS);
    printf("pinned_KiB %" PRIu64 "\n", number_in("/proc/self/status", "VmPin: %" SCNu64));

    struct {
        ferrule_handle_t handle;
        void *base;
    } mine = {.base = calloc(1, LARGE)}, theirs;
    void *buffer = calloc(1, LARGE);
    uint64_t pins = 0;
    CHECK(!ferrule_register_mem(engine, mine.base, LARGE, FERRULE_ACCESS_ALL, &mine.handle));
    swap("window", &mine, sizeof mine, &theirs, sizeof theirs);
    for (int step = 0; !end && step < 11; step++) {
        CHECK(!ferrule_put(engine, peer, buffer, (uintptr_t)theirs.base, NULL, &theirs.handle, LARGE, 0, 0, NULL, NULL));
        CHECK(!ferrule_flush(engine, peer));
        if (!step) pins = counter("pins");
    }
    printf("registrations_in_10_reuses %" PRIu64 "\n", counter("pins") - pins);
}

int main(int words, char **word) {
    char theirs[4096];
    ferrule_address_t address;
    CHECK(words == 2 && !ferrule_open(NULL, &engine) && !ferrule_register(engine, TAG, count, NULL));
    CHECK(!ferrule_address(engine, &address));
    end = atoi(word[1]);
    address = (ferrule_address_t){theirs, swap("address", address.bytes, address.length, theirs, sizeof theirs)};
    if (ferrule_add_procs(engine, 1, &address, &peer)) FAIL("%s", ferrule_last_error());
    ping_pong(WARM_UP);
    traffic();
    ping_pong(1);
    return ferrule_finalize(engine);
}
