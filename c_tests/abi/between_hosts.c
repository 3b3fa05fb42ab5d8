/* Cases for the two-guest rig, where odd ranks are on the other host. */
#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static struct window windows[MOST_RANKS];

static void ping_pong(unsigned round_trips) {
    for (unsigned end = received.total + round_trips; received.total < end;) {
        unsigned before = received.total;
        if (!rank) send_numbered(1, 8);
        while (received.total == before) CHECK(ferrule_progress(engine) >= 0 && !sched_yield());
        if (rank) send_numbered(0, 8);
    }
}

CASE(a_small_message_is_one_write_and_no_receive, 2, "rdma") {
    start(NULL);
    ping_pong(50);
    uint64_t written = counter("ring_fragments"), completions = counter("send_completions");
    uint64_t received_before = counter("receive_completions"), control = counter("control_messages");
    ping_pong(320);
    EQUAL(counter("ring_fragments") - written, 320);
    /* A guest that stalls for a moment is acknowledged and probed. */
    CHECK(counter("send_completions") - completions <= 20 && counter("control_messages") - control < 10);
    CHECK(counter("receive_completions") - received_before < 10 && counter("pinned_bytes") < MIB);
    finish();
}

static void *poll_without_system_calls(void *unused) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        /* The gate's mutex may wait while the service thread visits. */
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_futex, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){COUNT(code), code}));
    for (int step = 0; step < 200000; step++) CHECK(ferrule_progress(engine) >= 0);
    syscall(SYS_exit, 0);
    return unused;
}

CASE(an_idle_poll_makes_no_system_call, 2, "rdma") {
    pthread_t thread;
    start(NULL);
    ping_pong(20);
    usleep(800000);
    OK(ferrule_flush(engine, FERRULE_ALL_ENDPOINTS));
    CHECK(!pthread_create(&thread, NULL, poll_without_system_calls, NULL) && !pthread_join(thread, NULL));
    finish();
}

CASE(puts_and_gets_are_split_and_pin_a_buffer_once, 2, "rdma") {
    char *memory = calloc(1, MIB), *local = malloc(MIB);
    start("max_hw_msg_size=64k");
    share_window(memory, MIB, FERRULE_ACCESS_ALL, windows);
    for (unsigned step = 0, pins = 0; !rank && step < 4; step++) {
        uint64_t requests = counter("work_requests");
        OK(put(1, &windows[1], 0, fill(local, MIB, step), MIB));
        OK(get(1, &windows[1], 0, memset(local, 0, MIB), MIB));
        CHECK(holds(local, MIB, step) && counter("work_requests") - requests >= 32);
        if (!step) pins = counter("pins");
        EQUAL(counter("pins"), pins);
    }
    barrier();
    EQUAL(counter(rank ? "requests_served" : "rdma_bytes"), rank ? 0 : 8 * MIB);
    finish();
}

/* The sender registers for the second message. Only then is the receiver offered a get, so it registers for the third. */
CASE(a_short_rendezvous_is_copied_until_its_buffer_comes_again, 2, "rdma") {
    enum { SIZE = 60 * KIB };
    char *buffer = malloc(SIZE);
    start("max_rails=1");
    ping_pong(20);
    for (int step = 0; step < 5; step++) {
        ferrule_request_t request;
        if (rank) OK(ferrule_tagged_irecv(engine, peers[0], (ferrule_tag_t){0}, (ferrule_tag_t){0}, buffer, SIZE, &request));
        else OK(ferrule_tagged_isend(engine, peers[1], (ferrule_tag_t){0}, fill(buffer, SIZE, step), SIZE, 0, &request));
        GIVES(ferrule_tagged_wait(engine, request, -1, NULL), 1);
        CHECK(holds(buffer, SIZE, step));
        EQUAL(counter("pins"), step > rank);
        EQUAL(counter("rdma_bytes") > 0, rank && step > 1);
    }
    barrier();
    finish();
}

CASE(memory_that_was_not_pinned_is_served_while_messages_pile_up, 2, "rdma") {
    static char memory[100 * KIB], local[100 * KIB];
    open_engine("receive_queues=P,4k,4");
    /* No peer has been added, so nothing is pinned. */
    share_window(memory, sizeof memory, FERRULE_ACCESS_ALL, windows);
    OK(add_ranks(~0u));
    if (!rank) {
        ferrule_endpoint_t to = peers[1];
        for (int step = 0; step < 4; step++) send_numbered(1, 4000);
        OK(ferrule_flush(engine, to));
        OK(put(1, &windows[1], 0, fill(local, sizeof local, 1), sizeof local));
        OK(get(1, &windows[1], 0, memset(local, 0, sizeof local), sizeof local));
        CHECK(holds(local, sizeof local, 1) && !counter("rdma_bytes"));
    }
    barrier();
    if (rank) EQUAL(counter("requests_served_in_background"), 2);
    finish();
}

CASE(a_forged_right_gets_nothing_from_the_adapter, 2, "rdma") {
    static char memory[4 * KIB];
    start(NULL);
    share_window(memory, sizeof memory, FERRULE_ACCESS_REMOTE_READ, windows);
    windows[1].handle.bytes[1] = FERRULE_ACCESS_ALL;
    /* siw breaks the connection without saying why, so there the put ends up as a message, which the target refuses. */
    int status = rank ? FERRULE_ERR_ACCESS : put(1, &windows[1], 0, "written", 8);
    CHECK(status == FERRULE_ERR_PEER_LOST || status == FERRULE_ERR_ACCESS);
    barrier();
    EQUAL(memory[0], 0);
    ferrule_finalize(engine);
}

/* The owner, a neighbour and two ranks elsewhere. Only addition is something that adapters have. */
static void share_a_word(const char *settings, bool through_the_adapter) {
    enum { EACH = 60 };
    static uint64_t word;
    start(settings);
    share_window(&word, 8, FERRULE_ACCESS_ALL, windows);
    for (int step = 0; step < EACH; step++) {
        uint64_t bit = 1ull << (32 + step % 7 + 8 * rank);
        OK(ferrule_atomic_op(engine, peers[0], windows[0].base, &windows[0].handle, FERRULE_ATOMIC_OR, bit, 0,
                             FERRULE_ORDER_ANY, NULL, NULL));
        fetch_add(0, &windows[0], 0, 1);
    }
    barrier();
    if (!rank) EQUAL(word, 0x7f7f7f7f00000000 + 4 * EACH);
    EQUAL(counter("adapter_atomics") >= EACH, through_the_adapter && rank != 2);
    finish();
}

CASE(with_two_rails_atomics_are_the_cpus, 4, "rdma") { share_a_word(NULL, false); }

CASE(with_one_rail_atomics_are_the_adapters_if_it_has_them, 4, "rdma") {
    share_a_word("if_include=rxe1,siw1", !strcmp(getenv("RIG_DEVICE"), "rxe"));
}

CASE(a_killed_peer_is_noticed_on_an_idle_connection, 2, "rdma") {
    start(NULL);
    ping_pong(1);
    barrier();
    if (rank) die();
    UNTIL(errors.count);
    CHECK(errors.status == FERRULE_ERR_PEER_LOST && strstr(errors.text, " on b: ") && strstr(errors.text, "see grace_ms"));
    UNTIL(!counter("connections"));
    errors.count--;
    finish();
}

CASE(a_killed_peer_ends_a_receive_that_is_seldom_tested, 2, "rdma") {
    ferrule_request_t request;
    int status;
    start(NULL);
    ping_pong(1);
    barrier();
    if (rank) die();
    OK(ferrule_tagged_irecv(engine, peers[1], (ferrule_tag_t){0}, (ferrule_tag_t){0}, NULL, 0, &request));
    while (!(status = ferrule_tagged_test(engine, request, NULL))) sleep(1);
    EQUAL(status, FERRULE_ERR_PEER_LOST);
    OK(ferrule_finalize(engine));
}

CASE(a_stopped_peer_is_not_dead, 2, "rdma") {
    start("ib_timeout=15");
    ping_pong(1);
    UNTIL(counter("connections_made"));
    barrier();
    /* For longer than the adapter's retries last. */
    pid_t own = getpid();
    if (rank && !fork()) _exit(kill(own, SIGSTOP) || sleep(4) || kill(own, SIGCONT));
    if (rank) usleep(500000);
    ping_pong(20);
    finish();
}

/* With no traffic, traffic one way, and traffic both ways; leaving together, and one before the other. */
CASE(many_short_lives_end_cleanly, 2, "rdma") {
    int files = 0;
    for (int life = 0; life < 18; life++) {
        start(NULL);
        barrier();
        unsigned expected = received.total + (life % 3 == 2 || (life % 3 == 1 && rank));
        if (life % 3 == 2 || (life % 3 == 1 && !rank)) send_numbered(!rank, 3000);
        if (life % 2 && rank) usleep(30000);
        UNTIL(received.total == expected);
        OK(ferrule_finalize(engine));
        if (!life) files = entries_in("/proc/self/fd");
    }
    CHECK(!errors.count && entries_in("/proc/self/fd") == files);
}

CASE(a_host_may_report_releases_itself, 2, "rdma") {
    static char memory[64 * KIB];
    char *local = mmap(NULL, sizeof memory, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start("registration_cache=hooks max_rails=1");
    share_window(memory, sizeof memory, FERRULE_ACCESS_ALL, windows);
    for (unsigned step = 0; step < 4; step++) {
        if (step == 2) ferrule_memory_released(local + 4 * KIB, 1), madvise(local + 4 * KIB, 1, MADV_DONTNEED);
        if (!rank) OK(put(1, &windows[1], 0, fill(local, sizeof memory, step), sizeof memory));
        barrier();
        CHECK(!rank || holds(memory, sizeof memory, step));
        barrier();
    }
    CHECK(rank || counter("pins_reused") == 2);
    finish();
}
