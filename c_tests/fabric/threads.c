/* The threading models of fi_domain(3). */
#include "end.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 4, ROUNDS = 300 };
static struct end common;
static atomic_bool is_over;

static void in_threads(void *(*body)(void *)) {
    pthread_t threads[THREADS];
    for (size_t at = 0; at < THREADS; at++) OK(pthread_create(&threads[at], NULL, body, (void *)at));
    for (size_t at = 0; at < THREADS; at++) OK(pthread_join(threads[at], NULL));
}

/* Any thread may read any entry, so a context is a flag for the reader to set. */
static void talk_to_itself(const struct end *end, uint64_t tag) {
    char *out = malloc(200 * KIB), *in = malloc(200 * KIB);
    for (unsigned round = 0; round < ROUNDS; round++) {
        size_t size = round % 50 ? round * 7 : 200 * KIB;
        atomic_bool is_sent = false, is_received = false;
        OK(fi_tsend(end->ep, fill(out, size, round + tag), size, NULL, 0, tag, &is_sent));
        OK(fi_trecv(end->ep, in, size, NULL, 0, tag, 0, &is_received));
        for (entry found; !is_sent || !is_received;)
            if (fi_cq_sread(end->cq, &found, 1, NULL, 1) == 1) *(atomic_bool *)found.op_context = true;
        CHECK(holds(in, size, round + tag));
    }
    free(out), free(in);
}

static void *share_an_endpoint(void *number) { return talk_to_itself(&common, (uintptr_t)number), NULL; }

TEST(threads_share_an_endpoint) {
    common = open_end((struct wishes){.has_threads = true});
    insert(&common, common.name);
    in_threads(share_an_endpoint);
    EQUAL(fi_cntr_read(common.counter), 2 * THREADS * ROUNDS);
    close_end(&common);
}

static void *have_a_domain(void *unused) {
    for (int life = 0; life < 2; life++) {
        struct end end = open_end((struct wishes){0});
        insert(&end, end.name), talk_to_itself(&end, 0), close_end(&end);
    }
    return unused;
}

TEST(threads_have_a_domain_each) { in_threads(have_a_domain); }

static void *make_control_calls(void *unused) {
    while (!is_over) {
        struct fid_mr *region;
        OK(fi_mr_reg(common.domain, &common, 8, FI_REMOTE_READ, 0, 1, 0, &region, NULL));
        fi_addr_t address = insert(&common, common.name);
        OK(fi_av_remove(common.av, &address, 1, 0) | fi_close(&region->fid));
    }
    OK(fi_cq_signal(common.cq));
    return unused;
}

TEST(control_calls_and_signals_may_come_from_any_thread) {
    pthread_t thread;
    common = open_end((struct wishes){0});
    insert(&common, common.name);
    OK(pthread_create(&thread, NULL, make_control_calls, NULL));
    talk_to_itself(&common, 0);
    is_over = true;
    EQUAL(fi_cq_sread(common.cq, &(entry){0}, 1, NULL, -1), -FI_EAGAIN);
    OK(pthread_join(thread, NULL));
    close_end(&common);
}
