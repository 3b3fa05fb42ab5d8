/* fi_rma(3), fi_mr(3), completion levels and failures, between two processes. The names of these cases end in "apart". */
#define _GNU_SOURCE
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "end.h"

static struct end end;
static char out[3 * MIB], in[3 * MIB];
static struct fi_context contexts[2];
static void *const first = &contexts[0], *const second = &contexts[1];

struct window {
    uint64_t base, key;
};

static void meet(void) { swap(&end, &(char){0}, 1); }

static void part(void) { meet(), close_end(&end), rejoin(); }

/* Registers the memory, and gives the peer's. */
static struct window share(void *start, size_t size, uint64_t access, uint64_t key, struct fid_mr **region) {
    OK(fi_mr_reg(end.domain, start, size, access, 0, key, 0, region, NULL));
    struct window window = {end.info->domain_attr->mr_mode ? (uintptr_t)start : 0, fi_mr_key(*region)};
    swap(&end, &window, sizeof window);
    return window;
}

static void transfer_with_keys(int mr_mode) {
    bool is_target = open_apart((struct wishes){.mr_mode = mr_mode}, &end);
    struct fid_mr *region, *read_only;
    struct window far = share(in, sizeof in, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, &region);
    struct window locked = share(out, 8, FI_REMOTE_READ, 1ull << 63, &read_only);
    if (!mr_mode) EQUAL(fi_mr_reg(end.domain, in, 8, FI_REMOTE_READ, 0, 0, 0, &(struct fid_mr *){0}, NULL), -FI_ENOKEY);
    for (size_t size = 2; size < sizeof in; size *= 11) {
        if (is_target) {
            entry found = expect(&end, NULL, 0);
            CHECK(found.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && found.data == size);
            CHECK(holds(in + 5, size, size));
        } else {
            OK(RETRIED(fi_writedata(end.ep, fill(out, size, size), size, NULL, size, 0, far.base + 5, far.key, first)));
            EQUAL(expect(&end, first, 0).flags, FI_RMA | FI_WRITE);
            struct iovec halves[] = {{in + size, size / 2}, {in, size / 2}};
            OK(fi_readv(end.ep, halves, NULL, 2, 0, far.base + 5, far.key, second));
            EQUAL(expect(&end, second, 0).flags, FI_RMA | FI_READ);
            CHECK(!memcmp(in + size, out, size / 2) && !memcmp(in, out + size / 2, size / 2));
        }
        meet();
    }
    if (!is_target) {
        uint64_t before = fi_cntr_read(end.counter);
        for (uint64_t at = 0; at < 10000; at++)
            OK(RETRIED(fi_inject_write(end.ep, &at, 8, 0, far.base + 8 * at, far.key)));
        OK(fi_cntr_wait(end.counter, before + 10000, -1));
        OK(fi_write(end.ep, out, 8, NULL, 0, far.base + sizeof in - 7, far.key, first));
        expect(&end, first, FI_EKEYREJECTED);
        OK(fi_read(end.ep, in, 8, NULL, 0, far.base, far.key + 99, first));
        expect(&end, first, FI_EKEYREJECTED);
        OK(fi_inject_write(end.ep, out, 8, 0, locked.base, locked.key));
        expect(&end, NULL, FI_EACCES);
        EQUAL(fi_cntr_readerr(end.counter), 3);
    }
    meet();
    for (uint64_t at = 0; is_target && at < 10000; at++) CHECK(!memcmp(in + 8 * at, &at, 8));
    OK(fi_close(&region->fid) | fi_close(&read_only->fid));
    meet();
    OK(RETRIED(fi_read(end.ep, in, 64 * KIB, NULL, 0, far.base, far.key, first)));
    expect(&end, first, FI_EKEYREJECTED), meet();

    // This is how an MPI makes a dynamic window.
    far = share(NULL, SIZE_MAX, FI_REMOTE_READ, 0, &region);
    fill(out, MIB, is_target), meet();
    OK(fi_read(end.ep, in, MIB, NULL, 0, (uintptr_t)out, far.key, first));
    expect(&end, first, 0), meet();
    CHECK(holds(in, MIB, !is_target));
    OK(fi_close(&region->fid));
    part();
}

TEST(chosen_keys_apart) { transfer_with_keys(0); }

TEST(provider_keys_apart) { transfer_with_keys(PINNED); }

TEST(injected_messages_keep_their_order_and_outlive_their_sender_apart) {
    enum { MESSAGES = 4000 };
    bool is_sender = open_apart((struct wishes){.counts_nothing = true}, &end);
    size_t largest = end.info->tx_attr->inject_size;
    for (unsigned at = 0; at < MESSAGES; at++) {
        size_t size = at % 3 ? at % 41 : largest - at % 7;
        if (is_sender) {
            OK(RETRIED(fi_tinject(end.ep, fill(out, size, at), size, 0, at)));
        } else {
            OK(fi_trecv(end.ep, in, largest, NULL, 0, 0, -1, first));
            entry found = expect(&end, first, 0);
            CHECK(found.tag == at && found.len == size && holds(in, size, at));
        }
    }
    if (is_sender) close_end(&end);
    rejoin();
    // A peer that has closed in good order fails no receive.
    OK(fi_trecv(end.ep, in, 8, NULL, 0, 0, 0, first));
    for (int look = 0; look < 30; look++) expect_nothing(&end);
    OK(fi_cancel(&end.ep->fid, first));
    expect(&end, first, FI_ECANCELED);
    close_end(&end);
}

TEST(delivery_waits_for_a_stopped_peer_apart) {
    bool is_child = open_apart((struct wishes){.op_flags = FI_DELIVERY_COMPLETE}, &end);
    pid_t other = getpid();
    swap(&end, &other, sizeof other);
    if (!is_child) {
        OK(RETRIED(fi_send(end.ep, out, 8, NULL, 0, first)));
        expect(&end, first, 0);
        OK(kill(other, SIGSTOP) | waitid(P_PID, other, &(siginfo_t){0}, WSTOPPED));
        OK(fi_send(end.ep, out, 8, NULL, 0, first));
        OK(fi_sendmsg(end.ep, &(struct fi_msg){.context = second}, FI_INJECT_COMPLETE));
        expect(&end, second, 0), expect_nothing(&end);
        OK(kill(other, SIGCONT));
        expect(&end, first, 0);
    }
    part();
}

TEST(a_death_fails_what_waits_for_the_peer_apart) {
    bool is_child = open_apart((struct wishes){0}, &end);
    OK(RETRIED(fi_inject(end.ep, out, 8, 0)) | fi_recv(end.ep, in, 8, NULL, 0, first));
    expect(&end, first, 0);
    if (!is_child) OK(fi_recv(end.ep, in, 8, NULL, 0, first) | fi_send(end.ep, out, sizeof out, NULL, 0, first));
    meet();
    if (is_child) _exit(0);
    expect(&end, first, FI_ECONNRESET), expect(&end, first, FI_ECONNRESET);
    EQUAL(fi_inject(end.ep, out, 8, 0), -FI_ECONNRESET);
    close_end(&end), rejoin();
}

TEST(sends_to_a_closed_endpoint_fail_apart) {
    bool is_receiver = open_apart((struct wishes){.op_flags = FI_DELIVERY_COMPLETE}, &end);
    if (is_receiver) {
        struct fi_msg_tagged any = {.addr = ANY, .ignore = -1, .context = first};
        do OK(fi_trecvmsg(end.ep, &any, FI_PEEK | FI_CLAIM));
        while (next(&end).err == FI_ENOMSG);
        OK(fi_close(&end.ep->fid));
        // From here on, only the engine's own thread is there to answer.
        end.ep = NULL, swap(NULL, &(char){0}, 1), swap(NULL, &(char){0}, 1);
    } else {
        OK(RETRIED(fi_tsend(end.ep, out, sizeof out, NULL, 0, 0, first)));
        expect(&end, first, FI_ECONNRESET), meet();
        for (size_t size = 8; size < sizeof out; size *= 60) {
            OK(fi_send(end.ep, out, size, NULL, 0, first));
            expect(&end, first, FI_ECONNRESET);
        }
        meet();
    }
    close_end(&end), rejoin();
}

TEST(a_send_is_delivered_only_if_it_comes_before_its_peers_close_apart) {
    bool is_child = open_apart((struct wishes){.op_flags = FI_DELIVERY_COMPLETE}, &end);
    if (is_child) {
        OK(fi_recv(end.ep, in, sizeof in, NULL, 0, first));
        expect(&end, first, 0), close_end(&end);
    } else {
        OK(RETRIED(fi_send(end.ep, out, sizeof out, NULL, 0, first)));
        expect(&end, first, 0);
    }
    rejoin();
    ssize_t code = fi_send(end.ep, out, 8, NULL, 0, first);
    CHECK(code == -FI_ECONNRESET || (!code && next(&end).err == FI_ECONNRESET));
    close_end(&end);
}

TEST(a_stopped_peer_holds_up_no_other_traffic_apart) {
    bool is_child = open_apart((struct wishes){0}, &end);
    pid_t other = getpid();
    swap(&end, &other, sizeof other);
    OK(fi_recv(end.ep, in, 8, NULL, ANY, first));
    if (!is_child) {
        OK(kill(other, SIGSTOP) | waitid(P_PID, other, &(siginfo_t){0}, WSTOPPED));
        // Only a peer on another host must be asked for its address.
        ssize_t code = fi_inject(end.ep, out, 8, 0);
        EQUAL(code, getenv("FI_FERRULE_LINKS") ? -FI_EAGAIN : 0);
        fi_addr_t own = insert(&end, end.name);
        OK(RETRIED(fi_inject(end.ep, out, 8, own)));
        expect(&end, first, 0);
        OK(kill(other, SIGCONT));
        if (code) OK(RETRIED(fi_inject(end.ep, out, 8, 0)));
    }
    if (is_child) expect(&end, first, 0);
    part();
}

TEST(a_shortage_of_descriptors_condemns_no_peer_apart) {
    bool is_child = open_apart((struct wishes){0}, &end);
    if (is_child) {
        OK(fi_recv(end.ep, in, 8, NULL, ANY, first));
        expect(&end, first, 0);
    } else {
        struct rlimit files;
        OK(getrlimit(RLIMIT_NOFILE, &files));
        if (getenv("FI_FERRULE_LINKS")) {
            OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}));
            EQUAL(RETRIED(fi_inject(end.ep, out, 8, 0)), -FI_EOTHER);
            OK(setrlimit(RLIMIT_NOFILE, &files));
        }
        OK(RETRIED(fi_inject(end.ep, out, 8, 0)));
    }
    part();
}

static void leave(int signal) { exit(signal != SIGALRM); }

TEST(a_signal_handler_can_exit_from_a_wait_apart) {
    bool is_child = open_apart((struct wishes){0}, &end);
    OK(RETRIED(fi_inject(end.ep, out, 8, 0)) | fi_recv(end.ep, in, 8, NULL, 0, first));
    expect(&end, first, 0);
    if (is_child) {
        meet();
        OK(fi_close(&end.ep->fid));
        signal(SIGALRM, leave), ualarm(200000, 0);
        for (;;) fi_cq_sread(end.cq, &(entry){0}, 1, NULL, -1);
    }
    part();
}
