/* An all-to-all that goes on while some of its ranks are stopped or killed at random moments. */
#include "harness.h"

#include <pthread.h>

enum { CROWD = 12, SURVIVORS = 6, KILLED = 3, ROUNDS = 200, SEED = 20 };
static unsigned lost;

static void note_loss(void *context, ferrule_endpoint_t endpoint, int status, const char *text) {
    (void)context, (void)text;
    EQUAL(status, FERRULE_ERR_PEER_LOST);
    for (int each = 0; each < ranks; each++) lost |= (peers[each] == endpoint) << each;
}

struct numbered {
    uint32_t serial;
    unsigned char data[32 * KIB - 4];
};
static uint32_t taken[CROWD], sent[CROWD];

static void take(void *context, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    const struct numbered *fragment = data;
    (void)context, (void)tag;
    for (int each = 0; each < ranks; each++)
        if (peers[each] == from) EQUAL(fragment->serial, taken[each]++);
    CHECK(holds(fragment->data, size - 4, fragment->serial));
}

static void offer(int to) {
    static struct numbered fragment;
    size_t size = (size_t[]){0, 40, 1500, 9000, sizeof fragment.data}[(sent[to] + to) % 5];
    fill(fragment.data, size, fragment.serial = sent[to]);
    int status = ferrule_sendi(engine, peers[to], NULL, 0, &fragment, 4 + size, FERRULE_ORDER_ANY, 0, DATA_TAG + 1);
    CHECK(status == FERRULE_OK || status == FERRULE_ERR_BUSY || status == FERRULE_ERR_PEER_LOST);
    sent[to] += status == FERRULE_OK;
}

static bool is_killed(int each) { return each >= SURVIVORS && each < SURVIVORS + KILLED; }

/* A thread of its own lets the signal strike the rank in the middle of any call. */
static void *strike(void *unused) {
    unsigned seed = SEED + rank;
    usleep(rand_r(&seed) % 30000);
    if (is_killed(rank)) die();
    kill(getpid(), SIGSTOP);
    return unused;
}

static bool is_stopped(pid_t pid) {
    char path[32], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    CHECK(fscanf(file, "%*d %*s %c", &state) == 1 && !fclose(file));
    return state == 'T';
}

/* Until this rank has exchanged so many fragments with each of those in the mask. */
static void exchange_with(unsigned mask, uint32_t rounds) {
    for (bool is_done = false; !is_done;) {
        is_done = true;
        for (int each = 0; each < ranks; each++) {
            if (sent[each] < rounds) offer(each);
            is_done &= !(mask >> each & 1) || (sent[each] >= rounds && taken[each] >= rounds);
        }
        CHECK(ferrule_wait(engine, 1) >= 0);
    }
}

CASE(an_all_to_all_outlives_ranks_that_are_stopped_or_killed, CROWD, "") {
    const unsigned survivors = (1 << SURVIVORS) - 1, killed = ((1 << KILLED) - 1) << SURVIVORS;
    pid_t pids[CROWD];
    pthread_t striker;
    start(NULL);
    OK(ferrule_register(engine, DATA_TAG + 1, take, NULL));
    OK(ferrule_register_error(engine, note_loss, NULL));
    gather(&(pid_t){getpid()}, sizeof(pid_t), pids);
    exchange_with(~0u, 1);
    if (rank >= SURVIVORS) CHECK(!pthread_create(&striker, NULL, strike, NULL));
    if (rank < SURVIVORS) {
        exchange_with(survivors, ROUNDS);
        for (int each = SURVIVORS + KILLED; each < ranks; each++) UNTIL(is_stopped(pids[each]));
        /* By now the stopped ranks hold all the buffers that they can get. */
        exchange_with(survivors, 2 * ROUNDS);
    }
    /* One more fragment from each survivor shows that all of them have come through. */
    if (rank == 0) {
        exchange_with(survivors, 2 * ROUNDS + 1);
        for (int each = SURVIVORS + KILLED; each < ranks; each++) CHECK(!kill(pids[each], SIGCONT));
    }
    exchange_with(~killed, 3 * ROUNDS);
    if (rank >= SURVIVORS) pthread_join(striker, NULL);
    UNTIL(lost == killed);
    barrier();
    OK(ferrule_finalize(engine));
}
