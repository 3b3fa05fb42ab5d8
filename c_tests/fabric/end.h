/* What the tests of the provider share: an endpoint with its objects, and ways to wait for its completions. */
#pragma once
#define _GNU_SOURCE
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <string.h>

#include "../check.h"

#define OK(call) EQUAL(call, 0)
/* A call that may be told to try again, as the first for a peer on another host is. */
#define RETRIED(call)                                \
    ({                                               \
        ssize_t code_;                               \
        while ((code_ = (call)) == -FI_EAGAIN) {}    \
        code_;                                       \
    })
#define ANY FI_ADDR_UNSPEC
#define PINNED (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define TEST(name)                                                                      \
    static void name(void);                                                             \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

enum { KIB = 1024, MIB = 1024 * KIB, NAME_BYTES = 64 };
typedef struct fi_cq_err_entry entry;

/* Zero gives every capability, serial calls, a tagged queue and keys that the application chooses. */
struct wishes {
    uint64_t caps, mode, bind_flags, op_flags;
    int mr_mode;
    bool has_threads, counts_nothing;
    enum fi_cq_format format;
    /* The end whose domain it shares, if any. */
    const struct end *beside;
};

struct end {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *counter;
    struct fid_ep *ep;
    char name[NAME_BYTES];
    bool owns_domain;
};

void add_case(const char *name, void (*run)(void));
struct fi_info *new_hints(void);
int get_info(const struct fi_info *hints, struct fi_info **info);
/* The counter counts sends, receives, reads and writes, unless it is to count nothing. */
struct end open_end(struct wishes wishes);
void close_end(struct end *end);
fi_addr_t insert(const struct end *end, const char *name);

/* Two ends in one domain. Each has the other at address 0. */
void open_pair(struct wishes wishes, struct end *one, struct end *other);
/* Forks, and gives each process an end that has the other's at address 0. Returns whether this is the child. */
bool open_apart(struct wishes wishes, struct end *end);
/* The two processes swap so many bytes, while this one makes progress if `end` is not NULL. */
void swap(const struct end *end, void *bytes, size_t size);
/* Ends the child, or waits for it. */
void rejoin(void);

/* The next entry, which may be an error. */
entry next(const struct end *end);
/* The next entry, which must have this context and this error, or 0. */
entry expect(const struct end *end, void *context, int error);
void expect_nothing(const struct end *end);
