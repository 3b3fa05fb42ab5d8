/* Buffers that change under the registration cache. Rank 0 sends, and rank 1 checks every byte. */
#include "job.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../forbid.h"

enum { SIZE = 256 * KIB, WRITABLE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static char *map(void *at, size_t size, int flags) { return mmap(at, size, WRITABLE, PRIVATE | flags, -1, 0); }

/* Both ranks do the same to their buffers, so a stale source and a stale destination both show. */
static void pass_with_tag(char *buffer, size_t size, unsigned seed, int tag) {
    if (!rank) MPI_Send(fill(buffer, size, seed), size, MPI_BYTE, 1, tag, WORLD);
    else MPI_Recv(buffer, size, MPI_BYTE, 0, tag, WORLD, MPI_STATUS_IGNORE);
    if (holds(buffer, size, seed)) return;
    char *right = fill(malloc(size), size, seed);
    size_t first = 0, last = size - 1;
    while (first < last && buffer[first] == right[first]) first++;
    while (first < last && buffer[last] == right[last]) last--;
    FAIL("rank %d, tag %d, seed %u: bytes %zu to %zu of %zu at %p are wrong", rank, tag, seed, first, last, size, buffer);
}

static void pass(char *buffer, size_t size) {
    static unsigned serial;
    pass_with_tag(buffer, size, ++serial, 0);
}

static void reused(void) {
    char *buffer = map(NULL, SIZE, 0);
    for (int step = 0; step < 10; step++) pass(buffer, SIZE);
}

static void released(void) {
    char *buffer = map(NULL, 2 * SIZE, 0), *other = buffer + SIZE;
    pass(buffer, SIZE);
    CHECK(!madvise(buffer + 8 * KIB, 4 * KIB, MADV_DONTNEED));
    pass(buffer, SIZE);
    CHECK(!munmap(buffer, SIZE) && map(buffer, SIZE, MAP_FIXED) == buffer);
    pass(buffer, SIZE);
    CHECK(map(buffer, SIZE, MAP_FIXED) == buffer);
    pass(buffer, SIZE);
    CHECK(mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, other) == other && map(buffer, SIZE, MAP_FIXED) == buffer);
    pass(buffer, SIZE);
    pass(other, SIZE);
    CHECK(!munmap(buffer, SIZE));
    for (int step = 0; step < 2; step++) {
        int segment = shmget(IPC_PRIVATE, SIZE, 0600);
        CHECK(shmat(segment, buffer, SHM_REMAP) == buffer && !shmctl(segment, IPC_RMID, NULL));
        pass(buffer, SIZE);
        CHECK(!shmdt(buffer));
    }
    char *heap = NULL;
    for (size_t size = SIZE; size <= 4 * SIZE; size *= 2) pass(heap = realloc(heap, size), size);
    free(heap);
    pass(malloc(SIZE), SIZE);
}

/* Extends the heap, and leaves malloc so much room below that the extension stays at the top. */
static char *top_of_the_heap(size_t size) {
    void *volatile room[40];
    for (size_t at = 0; at < COUNT(room); at++) room[at] = malloc(100 * KIB);
    char *top = sbrk(size);
    for (size_t at = 0; at < COUNT(room); at++) free(room[at]);
    return top;
}

/* As when malloc gives the top of its heap back, and takes the same addresses again. */
static void trimmed(void) {
    char *top = top_of_the_heap(SIZE);
    pass(top, SIZE);
    CHECK(sbrk(-SIZE) == top + SIZE && sbrk(SIZE) == top);
    pass(top, SIZE);
}

static void reused_on_the_heap(void) {
    char *buffer = malloc(100 * KIB);
    for (int step = 0; step < 10; step++) pass(buffer, 100 * KIB);
}

/* As when a library with patches of its own is loaded: munmap now goes straight to the kernel. */
static void patched_over(void) {
    static const unsigned char straight[] = {0xb8, SYS_munmap, 0, 0, 0, 0x0f, 0x05, 0xc3};
    char *buffer = map(NULL, SIZE, 0), *code = dlsym(RTLD_NEXT, "munmap"), *page = code - (uintptr_t)code % 4096;
    pass(buffer, SIZE);
    CHECK(!mprotect(page, 2 * 4096, WRITABLE | PROT_EXEC));
    memcpy(code, straight, sizeof straight);
    for (int step = 0; step < 2; step++) {
        CHECK(!munmap(buffer, SIZE) && map(buffer, SIZE, MAP_FIXED_NOREPLACE) == buffer);
        pass(buffer, SIZE);
    }
}

/* No library's hook sees these. */
static long raw(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

static void released_by_raw_calls(void) {
    char *buffer = map(NULL, SIZE, 0);
    long at = (long)buffer;
    pass(buffer, SIZE);
    CHECK(!raw(SYS_madvise, at, SIZE, MADV_DONTNEED, 0, 0, 0));
    pass(buffer, SIZE);
    CHECK(!raw(SYS_munmap, at, SIZE, 0, 0, 0, 0) && raw(SYS_mmap, at, SIZE, WRITABLE, PRIVATE | MAP_FIXED, -1, 0) == at);
    pass(buffer, SIZE);
    /* The top of the heap goes and comes back, behind malloc's back. */
    char *top = top_of_the_heap(SIZE + 8 * KIB);
    long end = (long)sbrk(0);
    pass(top + 4 * KIB, SIZE);
    CHECK(sbrk(0) == (void *)end && raw(SYS_brk, (long)top, 0, 0, 0, 0, 0) == (long)top && raw(SYS_brk, end, 0, 0, 0, 0, 0) == end);
    pass(top + 4 * KIB, SIZE);
}

static void replaced_by_a_move(void) {
    char *buffer = map(NULL, SIZE, 0), *unwatched = map(NULL, SIZE, 0);
    pass(buffer, SIZE);
    CHECK(mremap(unwatched, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) == buffer);
    pass(buffer, SIZE);
}

static void released_while_a_part_is_in_flight(void) {
    char *buffer = map(NULL, 2 * SIZE, 0);
    MPI_Request request;
    pass(buffer, 2 * SIZE);
    if (!rank) MPI_Isend(fill(buffer, SIZE, 5), SIZE, MPI_BYTE, 1, 1, WORLD, &request);
    CHECK(!munmap(buffer + SIZE, SIZE) && map(buffer + SIZE, SIZE, MAP_FIXED));
    MPI_Barrier(WORLD);
    if (rank) MPI_Irecv(buffer, SIZE, MPI_BYTE, 0, 1, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(buffer, SIZE, 5));
    pass(buffer, 2 * SIZE);
}

static void read_only(void) {
    char *buffer = map(NULL, SIZE, 0);
    for (unsigned step = 0; step < 2; step++) {
        /* At first these are the kernel's shared page of zeros. */
        CHECK(!mprotect(buffer, SIZE, PROT_READ));
        char *in = memset(malloc(SIZE), 1, SIZE);
        MPI_Sendrecv(buffer, SIZE, MPI_BYTE, !rank, 2, in, SIZE, MPI_BYTE, !rank, 2, WORLD, MPI_STATUS_IGNORE);
        CHECK(!memcmp(in, buffer, SIZE) && !mprotect(buffer, SIZE, WRITABLE));
        fill(buffer, SIZE, 3);
    }
}

static void forked(void) {
    char *block = fill(malloc(SIZE / 4 + 200), SIZE / 4 + 200, 1), *buffer = block + 100;
    int status, gate[2];
    pass(buffer, SIZE / 4);
    CHECK(!pipe(gate));
    pid_t child = fork();
    if (!child) _exit(read(gate[0], &status, 1) != 1 || !holds(block, 100, 1));
    pass(buffer, SIZE / 4);
    CHECK(write(gate[1], "", 1) == 1 && waitpid(child, &status, 0) == child && !status);
    CHECK(!system("true") && !pclose(popen("true", "r")));
    pass(buffer, SIZE / 4);
}

/* One thread's munmap frees the very addresses that another's mmap gets and sends. */
static void *map_pass_and_unmap(void *tag) {
    for (unsigned step = 0; step < 30; step++) {
        char *buffer = map(NULL, 32 * KIB, 0);
        pass_with_tag(buffer, 32 * KIB, step * 8 + (uintptr_t)tag, (uintptr_t)tag);
        CHECK(!munmap(buffer, 32 * KIB));
        free(memset(malloc(MIB + step), 0, 8 * KIB));
    }
    return NULL;
}

static void threads(void) {
    pthread_t all[4];
    for (uintptr_t each = 0; each < COUNT(all); each++) pthread_create(&all[each], NULL, map_pass_and_unmap, (void *)each + 1);
    for (size_t each = 0; each < COUNT(all); each++) pthread_join(all[each], NULL);
}

/* The cache asks about a mapping at each miss, and may ask userfaultfd at each lookup whether a report is on its way. */
static atomic_int misses, questions;

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    misses += _IOC_TYPE(request) == 'f' && _IOC_NR(request) == 17;
    questions += _IOC_TYPE(request) == 0xaa && _IOC_NR(request) == 6;
    return syscall(SYS_ioctl, file, request, argument);
}

/* The first passes may miss, while further rails come up or the watcher reads an event. */
static bool comes_to_hit(char *buffer) {
    for (int step = 0; step < 4; step++) pass(buffer, SIZE);
    misses = questions = 0;
    pass(buffer, SIZE);
    return !misses;
}

static void *sleep_for_good(void *unused) {
    while (pause()) {}
    return unused;
}

static void asks_the_kernel_only_beside_a_thread(void) {
    char *buffer = map(NULL, SIZE, 0);
    CHECK(comes_to_hit(buffer) && !questions);
    CHECK(!pthread_create(&(pthread_t){0}, NULL, sleep_for_good, NULL));
    CHECK(comes_to_hit(buffer) && questions);
}

/* Here Open MPI's own threads cannot be told from ones that the application started before them. */
static void asks_the_kernel_where_threads_are_allowed(void) { CHECK(comes_to_hit(map(NULL, SIZE, 0)) && questions); }

/* Each rank needs two free huge pages. */
static void huge_pages(void) {
    for (int is_shared = 0; is_shared < 2; is_shared++) {
        int flags = MAP_ANONYMOUS | MAP_HUGETLB | (is_shared ? MAP_SHARED : MAP_PRIVATE);
        char *buffer = mmap(NULL, 2 * MIB, WRITABLE, flags, -1, 0);
        CHECK(buffer != MAP_FAILED && comes_to_hit(buffer) && !madvise(buffer, 2 * MIB, is_shared ? MADV_REMOVE : MADV_DONTNEED));
        pass(buffer, SIZE);
        CHECK(!munmap(buffer, 2 * MIB) && mmap(buffer, 2 * MIB, WRITABLE, flags | MAP_FIXED, -1, 0) == buffer);
        pass(buffer, SIZE);
        CHECK(!munmap(buffer, 2 * MIB));
    }
}

/* It must come before any other fork. */
static void shared_until_a_fork(void) {
    char *buffer = mmap(NULL, SIZE, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(comes_to_hit(buffer) && !madvise(buffer, SIZE, MADV_REMOVE) && comes_to_hit(buffer));
    for (int step = 0, status; step < 2; step++) {
        pid_t child = fork();
        if (!child) _exit(madvise(buffer, SIZE, MADV_REMOVE));
        CHECK(waitpid(child, &status, 0) == child && !status);
        pass(buffer, SIZE);
    }
}

static void truncated_file(void) {
    int file = memfd_create("buffer", 0);
    char *buffer = mmap(NULL, SIZE, WRITABLE, MAP_SHARED, file, 0);
    for (int step = 0; step < 2; step++) {
        CHECK(!ftruncate(file, 0) && !ftruncate(file, SIZE));
        pass(buffer, SIZE);
    }
}

static long pinned_mib(void) {
    char text[4096] = "";
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(fread(text, 1, sizeof text - 1, status) && !fclose(status));
    return atol(strstr(text, "VmPin:") + 6) / KIB;
}

static void unpinned_while_computing(void) {
    char *memory = map(NULL, 16 * MIB, 0);
    MPI_Win window;
    MPI_Win_create(memory, 16 * MIB, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_free(&window);
    /* The service thread's timer stops. */
    usleep(1500000);
    long pinned = pinned_mib();
    CHECK(!munmap(memory, 16 * MIB));
    for (int looks = 0; pinned_mib() > pinned - 16; usleep(50000)) CHECK(++looks < 200);
}

/* Checks a word in each page, as the guests are slow. */
static void mark(uint64_t *words, size_t size, uint64_t seed, bool check) {
    for (size_t at = 0; at < size / 8; at += 511) {
        if (check) EQUAL(words[at], at + seed);
        words[at] = at + seed;
    }
}

static void larger_than_may_be_pinned(void) {
    enum { HUGE = 256 * MIB, PART = 16 * MIB };
    uint64_t *words = (uint64_t *)map(NULL, HUGE, 0), *end = words + (HUGE - PART) / 8, old;
    MPI_Win window;
    if (!rank) mark(words, HUGE, 1, false), MPI_Send(words, HUGE, MPI_BYTE, 1, 0, WORLD);
    else MPI_Recv(words, HUGE, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE), mark(words, HUGE, 1, true);
    MPI_Win_create(words, HUGE, 1, MPI_INFO_NULL, WORLD, &window);
    if (!rank) {
        mark(words, PART, 2, false);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Put(words, PART, MPI_BYTE, 1, HUGE - PART, PART, MPI_BYTE, window);
        MPI_Win_flush(1, window);
        MPI_Get(end, PART, MPI_BYTE, 1, HUGE - PART, PART, MPI_BYTE, window);
        MPI_Fetch_and_op(&(uint64_t){0}, &old, MPI_UINT64_T, 1, 511 * 8, MPI_SUM, window);
        MPI_Win_unlock(1, window);
        EQUAL(old, 512);
    }
    MPI_Win_free(&window);
    mark(end, PART, 2, true);
}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(reused),    NAMED(released), NAMED(released_by_raw_calls), NAMED(released_while_a_part_is_in_flight),
        NAMED(read_only), NAMED(forked),   NAMED(threads),               NAMED(larger_than_may_be_pinned),
        NAMED(replaced_by_a_move), NAMED(trimmed), NAMED(reused_on_the_heap), NAMED(patched_over),
        NAMED(asks_the_kernel_only_beside_a_thread), NAMED(huge_pages), NAMED(shared_until_a_fork), NAMED(truncated_file),
        NAMED(unpinned_while_computing), NAMED(asks_the_kernel_where_threads_are_allowed),
    };
    if (names[1] && !strcmp(names[1], "--without-userfaultfd")) forbid(SYS_userfaultfd, EPERM), names++;
    return run_cases(names, cases, COUNT(cases));
}
