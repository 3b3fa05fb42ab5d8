/* Tests of the C ABI. A case is one function that several processes, its ranks, run together. */
#pragma once
#define _GNU_SOURCE
#include <ferrule.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../check.h"

enum { MOST_RANKS = 16, DATA_TAG = 7, KIB = 1024, MIB = 1024 * KIB };

struct test_case {
    const char *name;
    void (*run)(void);
    int ranks;
    /* Words by which the runner picks cases; see test_abi.py. */
    const char *traits;
    struct test_case *next;
};

void add_case(struct test_case *);

#define CASE(name, ranks, traits)                                    \
    static void name(void);                                          \
    __attribute__((constructor)) static void add_##name(void) {      \
        static struct test_case entry = {#name, name, ranks, traits, NULL}; \
        add_case(&entry);                                            \
    }                                                                \
    static void name(void)

#define GIVES(call, status)                                                                             \
    do {                                                                                                \
        int got_ = (call);                                                                              \
        if (got_ != (status)) FAIL("%s gave %d, not %s: %s", #call, got_, #status, ferrule_last_error()); \
    } while (0)
#define OK(call) GIVES(call, FERRULE_OK)
#define UNTIL(condition) \
    while (!(condition)) CHECK(ferrule_wait(engine, 100) >= 0)

/* launcher.c. These do not use ferrule, so a rank in them makes no progress, as if it were computing. */
extern int rank, ranks;
/* Gives every rank's bytes. A rank that has ended contributes zeros. */
void gather(const void *mine, size_t size, void *all);
void barrier(void);
/* Ends this rank by SIGKILL, which the launcher then accepts. */
_Noreturn void die(void);

/* session.c */
extern ferrule_t *engine;
extern ferrule_endpoint_t peers[MOST_RANKS];
extern struct inbox {
    unsigned total, from[MOST_RANKS];
} received;
extern struct errors {
    unsigned count;
    ferrule_endpoint_t endpoint;
    int status;
    char text[1024];
} errors;
struct window {
    ferrule_handle_t handle;
    uint64_t base;
};

/* Opens the engine, with callbacks that check numbered fragments and record errors. */
void open_engine(const char *settings);
/* Exchanges addresses, and adds the ranks whose bit is set. Returns the status of ferrule_add_procs. */
int add_ranks(unsigned mask);
/* Both of the above, for all ranks. */
void start(const char *settings);
/* Flushes, waits for all ranks, and finalizes. No error may be outstanding. */
void finish(void);
/* Sends this rank's next numbered fragment for a peer: of at least 8 bytes, by each way of sending in turn. */
void send_numbered(int to, size_t size);
/* Registers memory, and gives every rank's window. */
void share_window(void *base, size_t size, uint32_t access, struct window *all);
int put(int to, const struct window *, size_t offset, const void *data, size_t size);
int get(int from, const struct window *, size_t offset, void *data, size_t size);
uint64_t fetch_add(int to, const struct window *, size_t offset, uint64_t operand);
uint64_t counter(const char *name);
double seconds(void);
int entries_in(const char *folder);
