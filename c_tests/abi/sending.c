/* Fragments: order, back-pressure, completion, and callbacks that send. */
#include "harness.h"

#include <pthread.h>
#include <stdatomic.h>

static const size_t SIZES[] = {8, 9, 55, 56, 57, 64, 65, 511, 513, 2176, 2177, 4096, 12345, 65536, 65664};

CASE(every_size_between_all_ranks_and_to_self, 3, "valgrind any_link") {
    enum { ROUNDS = 8 };
    start(NULL);
    for (size_t step = 0; step < ROUNDS * COUNT(SIZES); step++)
        for (int to = 0; to < ranks; to++) send_numbered(to, SIZES[step % COUNT(SIZES)]);
    UNTIL(received.total == ranks * ROUNDS * COUNT(SIZES));
    EQUAL(counter("fragments_received"), received.total);
    finish();
}

CASE(a_flood_waits_in_order_for_a_receiver_that_is_away, 4, "valgrind any_link") {
    enum { EACH = 1500 };
    start(NULL);
    for (int step = 0; rank && step < EACH; step++) send_numbered(0, step % 50 ? 8 + step % 300 : 40000);
    CHECK(!rank || counter("fragments_backlogged") > 0);
    barrier();
    if (!rank) UNTIL(received.total == 3 * EACH);
    OK(ferrule_flush(engine, FERRULE_ALL_ENDPOINTS));
    EQUAL(counter("descriptors"), 0);
    finish();
}

CASE(a_backlog_drains_while_its_sender_computes, 2, "any_link") {
    start(NULL);
    for (int step = 0; rank && step < 40; step++) send_numbered(0, 65536);
    barrier();
    if (!rank) UNTIL(received.total == 40);
    barrier();
    finish();
}

CASE(what_was_sent_arrives_after_the_sender_has_gone, 2, "valgrind any_link") {
    start(NULL);
    if (rank) {
        for (int step = 0; step < 8; step++) send_numbered(0, 1000);
        OK(ferrule_finalize(engine));
        return;
    }
    barrier();
    sleep(2);
    UNTIL(received.total == 8);
    finish();
}

CASE(a_peer_that_was_never_added_is_heard_and_answered, 2, "valgrind any_link") {
    open_engine(NULL);
    OK(add_ranks(rank ? 1 : 0));
    if (rank) send_numbered(0, 16);
    UNTIL(received.total == 1);
    if (!rank) send_numbered(1, 16);
    finish();
}

static unsigned completions, bounces;

static void count_arrival(void *context, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    (void)from, (void)tag, (void)data, (void)size;
    ++*(unsigned *)context;
}

static void send_again(void *context, ferrule_endpoint_t to, ferrule_descriptor_t *descriptor, int status) {
    CHECK(context == &completions && status == FERRULE_OK);
    if (++completions < 100) GIVES(ferrule_send(engine, to, descriptor, 1), FERRULE_PENDING);
    else OK(ferrule_free(engine, descriptor));
}

CASE(the_flags_decide_who_calls_back_and_who_frees, 1, "valgrind") {
    ferrule_descriptor_t *descriptor;
    unsigned arrived = 0;
    start(NULL);
    OK(ferrule_register(engine, 1, count_arrival, &arrived));
    OK(ferrule_alloc(engine, peers[0], FERRULE_ORDER_ANY, 0, 0, &descriptor));
    descriptor->callback = send_again;
    descriptor->context = &completions;
    GIVES(ferrule_send(engine, peers[0], descriptor, 1), FERRULE_SENT);
    UNTIL(arrived == 1);
    CHECK(completions == 0 && counter("descriptors") == 1);
    descriptor->flags = FERRULE_SEND_ALWAYS_CALLBACK;
    GIVES(ferrule_send(engine, peers[0], descriptor, 1), FERRULE_PENDING);
    GIVES(ferrule_free(engine, descriptor), FERRULE_ERR_INVALID);
    UNTIL(arrived == 101 && completions == 100);
    OK(ferrule_alloc(engine, peers[0], FERRULE_ORDER_ANY, 0, FERRULE_SEND_OWNERSHIP, &descriptor));
    GIVES(ferrule_send(engine, peers[0], descriptor, 1), FERRULE_SENT);
    EQUAL(counter("descriptors"), 0);
    finish();
}

CASE(finalize_runs_a_chain_of_completions_to_its_end, 1, "valgrind") {
    ferrule_descriptor_t *descriptor;
    start(NULL);
    OK(ferrule_register(engine, 1, count_arrival, &bounces));
    OK(ferrule_alloc(engine, peers[0], FERRULE_ORDER_ANY, 0, FERRULE_SEND_ALWAYS_CALLBACK, &descriptor));
    descriptor->callback = send_again;
    descriptor->context = &completions;
    GIVES(ferrule_send(engine, peers[0], descriptor, 1), FERRULE_PENDING);
    OK(ferrule_finalize(engine));
    EQUAL(completions, 100);
}

static void take_a_while(void *stage, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    (void)from, (void)tag, (void)data, (void)size;
    *(atomic_int *)stage = 1;
    usleep(100000);
    *(atomic_int *)stage = 2;
}

static void *poll_until_delivered(void *stage) {
    UNTIL(*(atomic_int *)stage);
    return NULL;
}

CASE(removing_a_callback_waits_for_a_thread_inside_it, 1, "") {
    pthread_t thread;
    atomic_int stage = 0;
    start("threads=on");
    OK(ferrule_register(engine, 1, take_a_while, &stage));
    OK(ferrule_sendi(engine, peers[0], "x", 1, NULL, 0, FERRULE_ORDER_ANY, 0, 1));
    pthread_create(&thread, NULL, poll_until_delivered, &stage);
    while (!stage) usleep(100);
    OK(ferrule_register(engine, 1, NULL, NULL));
    EQUAL(stage, 2);
    pthread_join(thread, NULL);
    finish();
}

static void bounce(void *context, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    ferrule_descriptor_t *descriptor;
    GIVES(ferrule_flush(context, from), FERRULE_ERR_IN_CALLBACK);
    GIVES(ferrule_finalize(context), FERRULE_ERR_IN_CALLBACK);
    unsigned depth = ++bounces;
    if (bounces < 200) {
        OK(ferrule_alloc(engine, from, FERRULE_ORDER_ANY, size, FERRULE_SEND_OWNERSHIP, &descriptor));
        memcpy(descriptor->segments[0].address, data, size);
        CHECK(ferrule_send(engine, from, descriptor, tag) >= 0);
    }
    CHECK(ferrule_progress(engine) >= 0 && bounces == depth && holds(data, size, 5));
}

CASE(a_callback_may_send_and_poll_but_not_block, 2, "valgrind any_link") {
    char data[300];
    start(NULL);
    OK(ferrule_register(engine, 2, bounce, engine));
    int status;
    while ((status = ferrule_sendi(engine, peers[!rank], NULL, 0, fill(data, 300, 5), 300, FERRULE_ORDER_ANY, 0, 2)))
        CHECK(status == FERRULE_ERR_BUSY && ferrule_wait(engine, 10) >= 0);
    UNTIL(bounces == 200);
    finish();
}

CASE(a_tag_without_a_callback_is_reported_once, 1, "valgrind") {
    start(NULL);
    for (int step = 0; step < 3; step++) OK(ferrule_sendi(engine, peers[0], "x", 1, NULL, 0, FERRULE_ORDER_ANY, 0, 9));
    send_numbered(0, 8);
    UNTIL(received.total == 1 && errors.count);
    CHECK(errors.count-- == 1 && errors.status == FERRULE_ERR_NO_RECEIVER && strstr(errors.text, "tag 9"));
    finish();
}

enum { THREADS = 4, PER_THREAD = 2000 };
static atomic_uint next_serial[THREADS], arrivals;

static void check_thread_order(void *context, ferrule_endpoint_t from, unsigned tag, const void *data, size_t size) {
    (void)context, (void)from;
    unsigned serial = next_serial[tag - 100]++;
    CHECK(size == serial % 700 && holds(data, size, serial));
    arrivals++;
}

static void *send_and_poll(void *number) {
    for (unsigned serial = 0; serial < PER_THREAD; serial++) {
        ferrule_descriptor_t *descriptor;
        OK(ferrule_alloc(engine, peers[!rank], FERRULE_ORDER_ANY, serial % 700, FERRULE_SEND_OWNERSHIP, &descriptor));
        fill(descriptor->segments[0].address, serial % 700, serial);
        CHECK(ferrule_send(engine, peers[!rank], descriptor, 100 + (uintptr_t)number) >= 0);
        CHECK(ferrule_progress(engine) >= 0);
    }
    UNTIL(arrivals == THREADS * PER_THREAD);
    return NULL;
}

CASE(threads_make_first_contact_together, 2, "valgrind any_link") {
    pthread_t threads[THREADS];
    start("threads=on");
    for (int each = 0; each < THREADS; each++) OK(ferrule_register(engine, 100 + each, check_thread_order, NULL));
    for (uintptr_t each = 0; each < THREADS; each++) pthread_create(&threads[each], NULL, send_and_poll, (void *)each);
    for (int each = 0; each < THREADS; each++) pthread_join(threads[each], NULL);
    finish();
}
