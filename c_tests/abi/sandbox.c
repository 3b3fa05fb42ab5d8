/* ferrule under the restrictions of containers and batch systems, which each rank puts on itself. */
#include "harness.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../forbid.h"

enum { NOBODY = 65534 };

/* Returns how many bytes went by single copy. */
static uint64_t put_and_get_back(void) {
    static char memory[MIB], local[MIB];
    static unsigned seed;
    struct window windows[2];
    uint64_t before = counter("single_copy_bytes");
    share_window(memory, MIB, FERRULE_ACCESS_ALL, windows);
    /* Single copy starts once the peer has greeted back. */
    fetch_add(!rank, &windows[!rank], 0, 0);
    seed++;
    OK(put(!rank, &windows[!rank], 0, fill(local, MIB, seed), MIB));
    OK(get(!rank, &windows[!rank], 0, memset(local, 0, MIB), MIB));
    barrier();
    CHECK(holds(local, MIB, seed) && holds(memory, MIB, seed));
    return counter("single_copy_bytes") - before;
}

static void works_without_single_copy(void) {
    start(NULL);
    EQUAL(put_and_get_back(), 0);
    finish();
}

CASE(single_copy_refused_from_the_start, 2, "") {
    forbid(SYS_process_vm_readv, rank ? EPERM : ENOSYS);
    forbid(SYS_process_vm_writev, rank ? EPERM : ENOSYS);
    works_without_single_copy();
}

CASE(single_copy_refused_later, 2, "") {
    start(NULL);
    EQUAL(put_and_get_back(), 2 * MIB);
    if (rank) forbid(SYS_process_vm_writev, EPERM);
    EQUAL(put_and_get_back(), rank ? 0 : 2 * MIB);
    finish();
}

/* Enough puts for every way to have its trial. Returns how many bytes this rank moved by single copy. */
static uint64_t put_many_times(void) {
    static char memory[MIB], local[MIB];
    struct window windows[2];
    uint64_t before = counter("single_copy_bytes");
    share_window(memory, MIB, FERRULE_ACCESS_ALL, windows);
    fetch_add(!rank, &windows[!rank], 0, 0);
    barrier();
    for (unsigned round = 0; round < 64; round++) {
        if (!rank) OK(put(1, &windows[1], 3, fill(local, MIB - 3, round), MIB - 3));
        barrier();
        CHECK(!rank || holds(memory + 3, MIB - 3, round));
        barrier();
    }
    return counter("single_copy_bytes") - before;
}

CASE(a_target_helps_with_long_puts, 2, "") {
    start(NULL);
    CHECK(put_many_times() >= MIB);
    finish();
}

CASE(a_target_that_may_not_help_leaves_it_to_the_origin, 2, "") {
    if (rank) forbid(SYS_process_vm_readv, EPERM);
    start(NULL);
    uint64_t copied = put_many_times();
    CHECK(!rank || !copied);
    finish();
}

CASE(a_target_without_single_copy_does_not_help, 2, "") {
    start(rank ? "single_copy=off" : NULL);
    EQUAL(put_many_times(), 0);
    finish();
}

CASE(ranks_that_may_not_trace_each_other, 2, "") {
    if (!geteuid()) CHECK(!setuid(NOBODY));
    CHECK(!prctl(PR_SET_DUMPABLE, 0));
    works_without_single_copy();
}

static void enter_user_namespace(int more_namespaces) {
    char map[32];
    int length = snprintf(map, sizeof map, "%d %d 1", 1000 + rank, geteuid());
    CHECK(!unshare(CLONE_NEWUSER | more_namespaces));
    int file = open("/proc/self/uid_map", O_WRONLY);
    CHECK(write(file, map, length) == length && !close(file));
}

CASE(each_rank_in_its_own_user_namespace, 2, "") {
    enter_user_namespace(0);
    works_without_single_copy();
}

static void go_on_in_a_child(void) {
    int status;
    if (!fork()) return;
    CHECK(wait(&status) > 0);
    exit(status != 0);
}

CASE(each_rank_in_its_own_pid_namespace, 2, "") {
    enter_user_namespace(CLONE_NEWPID);
    go_on_in_a_child();
    EQUAL(getpid(), 1);
    works_without_single_copy();
}

CASE(one_rank_in_a_pid_namespace, 2, "") {
    if (rank) {
        enter_user_namespace(CLONE_NEWPID);
        go_on_in_a_child();
    }
    start(NULL);
    uint64_t copied = put_and_get_back();
    CHECK(!rank || !copied);
    finish();
}

CASE(no_membarrier, 2, "") {
    forbid(SYS_membarrier, ENOSYS);
    start(NULL);
    put_and_get_back();
    finish();
}

CASE(another_user_is_unreachable, 2, "root") {
    if (rank) CHECK(!setuid(NOBODY));
    open_engine(NULL);
    GIVES(add_ranks(1 << !rank), FERRULE_ERR_UNREACHABLE);
    CHECK(strstr(ferrule_last_error(), "another user"));
    finish();
}

CASE(another_user_cannot_attach_even_with_the_address, 2, "root") {
    start(NULL);
    if (rank) {
        CHECK(!setuid(NOBODY));
        GIVES(ferrule_sendi(engine, peers[0], "", 0, "", 0, FERRULE_ORDER_ANY, 0, DATA_TAG), FERRULE_ERR_UNREACHABLE);
    }
    barrier();
    if (!rank) GIVES(ferrule_wait(engine, 300), 0);
    OK(ferrule_finalize(engine));
}

CASE(no_shared_memory_at_the_start, 1, "") {
    forbid(SYS_memfd_create, ENOMEM);
    GIVES(ferrule_open(NULL, &engine), FERRULE_ERR_NO_MEMORY);
    CHECK(!engine && strstr(ferrule_last_error(), "shared memory"));
}

CASE(shared_memory_runs_out_later, 2, "") {
    static char data[32 * KIB];
    start(NULL);
    if (rank) {
        send_numbered(0, 100);
        /* This is how the kernel reports pages that would have given SIGBUS. */
        forbid(SYS_madvise, EFAULT);
        GIVES(ferrule_sendi(engine, peers[0], NULL, 0, data, sizeof data, FERRULE_ORDER_ANY, 0, 1), FERRULE_ERR_NO_MEMORY);
        CHECK(strstr(ferrule_last_error(), "KiB of shared memory"));
    } else {
        UNTIL(received.total == 1);
    }
    barrier();
    OK(ferrule_finalize(engine));
}

CASE(a_file_size_limit_is_named, 1, "") {
    CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * KIB, 64 * KIB}));
    GIVES(ferrule_open(NULL, &engine), FERRULE_ERR_NO_MEMORY);
    CHECK(strstr(ferrule_last_error(), "ulimit -f"));
}

CASE(peers_meet_although_the_application_has_taken_every_descriptor, 8, "") {
    start(NULL);
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
    while (dup(0) >= 0) {}
    barrier();
    for (int each = 0; each < ranks; each++) {
        send_numbered(each, 100);
        /* It takes whatever ferrule lets go of, too. */
        while (dup(0) >= 0) {}
    }
    UNTIL(received.total == 8);
    finish();
}

/* Descriptors above the limit are of no use, so the spares are gone too. */
CASE(a_limit_below_the_spare_descriptors_is_named_and_loses_nothing, 2, "") {
    struct rlimit limit;
    start(NULL);
    getrlimit(RLIMIT_NOFILE, &limit);
    if (!rank) CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}));
    barrier();
    if (rank) {
        send_numbered(0, 100);
    } else {
        UNTIL(errors.count);
        CHECK(strstr(errors.text, "ulimit -n") && !setrlimit(RLIMIT_NOFILE, &limit));
        UNTIL(received.total == 1);
        errors.count = 0;
    }
    finish();
}

CASE(a_target_that_cannot_answer_says_so, 2, "") {
    static uint64_t word;
    struct window windows[2];
    start(NULL);
    share_window(&word, 8, FERRULE_ACCESS_ALL, windows);
    if (rank) forbid(SYS_madvise, EFAULT);
    barrier();
    if (!rank) {
        GIVES(put(1, &windows[1], 0, &word, 8), FERRULE_ERR_PEER_LOST);
        CHECK(strstr(ferrule_last_error(), "given up on this process"));
    }
    barrier();
    ferrule_finalize(engine);
}
