/* Opening, sleeping, forking, dying and closing. */
#include "harness.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* Lines of a file in /proc that name one of ferrule's sockets or mappings. */
static int traces_in(const char *path, const char *name) {
    char line[512];
    int count = 0;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file)) count += strstr(line, name) != NULL;
    fclose(file);
    return count;
}

static int mappings(void) { return traces_in("/proc/self/maps", "memfd:ferrule"); }

CASE(users_share_one_engine_and_the_last_frees_it, 1, "valgrind") {
    int files = entries_in("/proc/self/fd");
    ferrule_t *second;
    ferrule_address_t one, other;
    ferrule_descriptor_t *never_freed;
    open_engine(NULL);
    GIVES(ferrule_open("max_send_size=1k", &second), FERRULE_ERR_SETTING);
    OK(ferrule_open("threads=on", &second));
    OK(ferrule_address(engine, &one));
    OK(ferrule_address(second, &other));
    CHECK(one.length == other.length && !memcmp(one.bytes, other.bytes, one.length));
    GIVES(ferrule_register(second, DATA_TAG, NULL, NULL), FERRULE_ERR_INVALID);
    OK(ferrule_finalize(second));
    OK(add_ranks(1));
    send_numbered(0, 5000);
    UNTIL(received.total == 1);
    OK(ferrule_alloc(engine, peers[0], FERRULE_ORDER_ANY, 100, 0, &never_freed));
    CHECK(mappings() > 0);
    finish();
    CHECK(mappings() == 0 && entries_in("/proc/self/fd") == files);
    start("max_send_size=1k");
    finish();
}

static void *wake_soon(void *unused) {
    usleep(100000);
    OK(ferrule_wake(engine));
    return unused;
}

static double processor_seconds(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_utime.tv_sec + usage.ru_stime.tv_sec + (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1e-6;
}

CASE(wait_sleeps_until_a_time_out_a_wake_up_or_work, 2, "any_link") {
    pthread_t thread;
    start(NULL);
    barrier();
    double began = seconds(), used = processor_seconds();
    GIVES(ferrule_wait(engine, 1000), 0);
    CHECK(seconds() - began >= 1 && processor_seconds() - used < 0.5);
    pthread_create(&thread, NULL, wake_soon, NULL);
    GIVES(ferrule_wait(engine, -1), 0);
    pthread_join(thread, NULL);
    barrier();
    for (unsigned step = 1; step <= 40; step++) {
        if (rank) usleep(step * 100);
        if (rank) send_numbered(0, 8);
        while (received.total < step) CHECK(ferrule_wait(engine, -1) > 0);
        if (!rank) send_numbered(1, 8);
    }
    finish();
}

CASE(a_forked_child_opens_its_own_engine, 2, "any_link") {
    int status;
    start(NULL);
    send_numbered(!rank, 100);
    UNTIL(received.total == 1);
    if (!fork()) {
        GIVES(ferrule_progress(engine), FERRULE_ERR_INTERNAL);
        OK(ferrule_open(NULL, &engine));
        OK(ferrule_finalize(engine));
        _exit(0);
    }
    CHECK(wait(&status) > 0 && !status && !system("true"));
    send_numbered(!rank, 100);
    UNTIL(received.total == 2);
    finish();
}

CASE(a_killed_peer_is_reported_after_its_last_words, 2, "") {
    start(NULL);
    if (rank) {
        send_numbered(0, 100);
        die();
    }
    barrier();
    double began = seconds();
    UNTIL(errors.count);
    CHECK(seconds() - began < 5 && received.total == 1);
    CHECK(errors.status == FERRULE_ERR_PEER_LOST && errors.endpoint == peers[1] && strstr(errors.text, "without finalizing"));
    GIVES(ferrule_sendi(engine, peers[1], NULL, 0, NULL, 0, FERRULE_ORDER_ANY, 0, 0), FERRULE_ERR_PEER_LOST);
    OK(ferrule_del_procs(engine, 1, &peers[1]));
    UNTIL(mappings() == 1);
    CHECK(errors.count-- == 1);
    finish();
}

CASE(a_peer_killed_before_any_contact_is_reported_at_first_use, 2, "") {
    start(NULL);
    if (rank) die();
    barrier();
    GIVES(ferrule_sendi(engine, peers[1], NULL, 0, NULL, 0, FERRULE_ORDER_ANY, 0, 0), FERRULE_ERR_PEER_LOST);
    UNTIL(errors.count);
    CHECK(errors.status == FERRULE_ERR_PEER_LOST && errors.count-- == 1);
    finish();
}

CASE(a_death_fails_queued_work_and_spares_other_peers, 3, "any_link") {
    start(NULL);
    for (int step = 0; !rank && step < 200; step++) send_numbered(1, 30000);
    barrier();
    if (rank == 1) die();
    if (!rank) {
        GIVES(ferrule_flush(engine, peers[1]), FERRULE_ERR_PEER_LOST);
        UNTIL(errors.count);
        EQUAL(counter("descriptors"), 0);
    }
    send_numbered(2 - rank, 100);
    UNTIL(received.total == 1);
    errors.count = 0;
    finish();
}

CASE(nothing_is_left_after_sigkill, 2, "") {
    int sockets = traces_in("/proc/net/unix", "@ferrule-"), files = entries_in("/dev/shm");
    barrier();
    start(NULL);
    send_numbered(!rank, 60000);
    UNTIL(received.total == 1);
    CHECK(traces_in("/proc/net/unix", "@ferrule-") > sockets);
    barrier();
    if (rank) die();
    barrier();
    OK(ferrule_finalize(engine));
    CHECK(traces_in("/proc/net/unix", "@ferrule-") <= sockets && entries_in("/dev/shm") <= files);
}

CASE(finalize_gives_up_on_a_peer_that_takes_nothing, 2, "any_link") {
    start("linger_ms=300");
    for (int step = 0; rank && step < 200; step++) send_numbered(0, 30000);
    if (rank) GIVES(ferrule_finalize(engine), FERRULE_ERR_TIMED_OUT);
    barrier();
    if (!rank) OK(ferrule_finalize(engine));
}

CASE(one_user_giving_up_spares_the_others, 2, "any_link") {
    ferrule_t *second;
    ferrule_descriptor_t *descriptor;
    start("linger_ms=300");
    if (rank) {
        for (int step = 0; step < 200; step++) send_numbered(0, 30000);
        OK(ferrule_open(NULL, &second));
        OK(ferrule_alloc(second, peers[0], FERRULE_ORDER_ANY, 30000, FERRULE_SEND_OWNERSHIP, &descriptor));
        GIVES(ferrule_send(second, peers[0], descriptor, 1), FERRULE_PENDING);
        GIVES(ferrule_finalize(second), FERRULE_ERR_TIMED_OUT);
    }
    barrier();
    if (!rank) UNTIL(received.total == 200);
    finish();
}

static void *wait_for_a_wake_up(void *unused) {
    GIVES(ferrule_wait(engine, -1), 0);
    return unused;
}

CASE(a_wake_up_ends_every_wait, 1, "") {
    pthread_t threads[3];
    start("threads=on");
    for (int each = 0; each < 3; each++) pthread_create(&threads[each], NULL, wait_for_a_wake_up, NULL);
    while (counter("sleeps") < 20) usleep(1000);
    OK(ferrule_wake(engine));
    for (int each = 0; each < 3; each++) pthread_join(threads[each], NULL);
    finish();
}

/* KiB of ferrule's shared memory that this process has touched. */
static long touched(void) {
    char line[256];
    long total = 0, kib;
    FILE *file = fopen("/proc/self/smaps", "r");
    for (bool shared = false; fgets(line, sizeof line, file);) {
        if (strchr(line, '-')) shared = strstr(line, "memfd:ferrule");
        if (shared && sscanf(line, "Rss: %ld", &kib) == 1) total += kib;
    }
    fclose(file);
    return total;
}

CASE(memory_grows_only_with_the_peers_in_use, 8, "") {
    static char memory[MIB], local[MIB];
    struct window windows[8];
    start("single_copy=off");
    share_window(memory, MIB, FERRULE_ACCESS_ALL, windows);
    long idle = touched();
    CHECK(idle <= 4);
    barrier();
    for (int step = 0; step < 2000; step++) send_numbered(rank ^ 1, 8 + step % KIB);
    UNTIL(received.total == 2000);
    OK(ferrule_flush(engine, FERRULE_ALL_ENDPOINTS));
    CHECK(touched() - idle <= 64);
    barrier();
    for (int step = 0; step < 100; step++) send_numbered(rank ^ 1, 65536);
    OK(put(rank ^ 1, &windows[rank ^ 1], 0, local, MIB));
    UNTIL(received.total == 2100);
    /* Both ends count, and each has a budget of 816 KiB for buffers. */
    CHECK(touched() - idle > 64 && touched() - idle <= 2 * 816 + 64);
    finish();
}
