/* A libibverbs.so.1 that gives Soft-RoCE or software iWARP the limits and error codes of a real adapter.
 * docs/adapters.md has their sources. It aborts at a request that the adapter could not carry out.
 *
 * STAND_IN_ADAPTER names the adapter. STAND_IN_QPS and STAND_IN_HANDLES say how many queue pairs and address handles
 * other programs have left, for all of the host's processes together. With STAND_IN_NEW_LID, the LID changes after the
 * first address handle is made. What it is asked for goes to standard error, in lines that begin with "stand-in:".
 *
 * The real library is at REAL_VERBS. It is a dependency, and so supplies every call that is not defined here. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <string.h>
#include <sys/sem.h>

#include "check.h"

#undef ibv_query_port

#define REAL(name) ((__typeof__(&name))dlsym(real, #name))
#define RECORD(format, ...) dprintf(2, "stand-in: " format "\n", __VA_ARGS__)

enum { UD = 1, ATOMICS = 2, WR_CALLS = 4, INFINIBAND = 8, SILENT_ABOUT_INLINE = 16, NO_SOLICITING = 32 };
enum { QPS, HANDLES, KINDS };
enum { MOST_ADAPTERS = 8, VECTORS = 8, IPV4_GID = 1 };

static const struct adapter {
    const char *name;
    int vendor, most_qps, exhausted;
    unsigned largest_inline, sges, read_sges, reads, traits;
} adapters[] = {
    {"mlx5-infiniband", 0x02c9, 131072, ENOMEM, 512, 30, 30, 16, UD | ATOMICS | WR_CALLS | INFINIBAND},
    {"mlx5-roce", 0x02c9, 262144, EAGAIN, 512, 30, 30, 16, UD | ATOMICS | WR_CALLS},
    {"e810-intel", 0x8086, 4092, EOVERFLOW, 101, 6, 6, 8, UD},
    {"e810-linux", 0x8086, 262144, EOVERFLOW, 101, 13, 13, 127, UD},
    {"e810-iwarp", 0x8086, 4092, EOVERFLOW, 101, 6, 6, 8, 0},
    {"bnxt_re", 0x14e4, 65536, ENOMEM, 96, 6, 6, 126, UD | ATOMICS | SILENT_ABOUT_INLINE},
    {"cxgb4", 0x1425, 32768, ENOMEM, 280, 17, 1, 8, NO_SOLICITING},
    {"qedr", 0x1077, 8568, ENOMEM, 256, 4, 4, 32, 0},
}, *adapter;

static void *real;
static int in_use, lid_changes;
static bool has_handles;
/* Every adapter of a guest has the same provider. */
static __typeof__(((struct ibv_context_ops *)0)->post_send) real_post_send;
static __typeof__(((struct verbs_context *)0)->create_qp_ex) real_create_qp_ex;

__attribute__((constructor)) static void start(void) {
    for (size_t at = 0; at < sizeof adapters / sizeof *adapters; at++) {
        if (!strcmp(adapters[at].name, getenv("STAND_IN_ADAPTER") ?: "")) adapter = &adapters[at];
    }
    CHECK(adapter && (real = dlopen(REAL_VERBS, RTLD_NOW)));
    /* The kernel undoes what a process has added to a semaphore when that process ends. */
    CHECK((in_use = semget(0x46525654, MOST_ADAPTERS * KINDS, IPC_CREAT | 0666)) >= 0);
}

static int lesser(int one, int other) { return one < other ? one : other; }

static void *fail(int code) {
    errno = code;
    return NULL;
}

/* Returns how many are in use afterwards. */
static int count(struct ibv_context *context, int kind, int change) {
    int semaphore = ibv_get_device_index(context->device) % MOST_ADAPTERS * KINDS + kind;
    CHECK(!semop(in_use, &(struct sembuf){semaphore, change, SEM_UNDO}, 1));
    return semctl(in_use, semaphore, GETVAL);
}

static bool take(struct ibv_context *context, int kind) {
    const char *left = getenv(kind == QPS ? "STAND_IN_QPS" : "STAND_IN_HANDLES");
    if (count(context, kind, 1) <= (left ? atoi(left) : adapter->most_qps)) return true;
    count(context, kind, -1);
    RECORD("exhausted %s", kind == QPS ? "qps" : "handles");
    errno = adapter->exhausted;
    return false;
}

static void *kept(struct ibv_context *context, int kind, void *object) {
    int code = errno;
    if (!object) count(context, kind, -1);
    errno = code;
    return object;
}

static bool admit_qp(struct ibv_context *context, enum ibv_qp_type type, struct ibv_qp_cap *cap) {
    if (type == IBV_QPT_UD && !(adapter->traits & UD)) return fail(EOPNOTSUPP);
    CHECK(cap->max_send_sge <= adapter->sges && cap->max_recv_sge <= adapter->sges);
    if (cap->max_inline_data <= adapter->largest_inline) return take(context, QPS);
    int before = errno;
    RECORD("refused inline=%u", cap->max_inline_data);
    return fail(adapter->traits & SILENT_ABOUT_INLINE ? before : EINVAL);
}

static struct ibv_qp *made_qp(struct ibv_context *context, struct ibv_qp *qp, struct ibv_qp_cap *cap, bool has_wr_calls) {
    cap->max_inline_data = lesser(cap->max_inline_data, adapter->largest_inline);
    if (qp) RECORD("qp inline=%u wr_calls=%d", cap->max_inline_data, has_wr_calls);
    return kept(context, QPS, qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *spec) {
    if (!admit_qp(pd->context, spec->qp_type, &spec->cap)) return NULL;
    return made_qp(pd->context, REAL(ibv_create_qp)(pd, spec), &spec->cap, false);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *spec) {
    if (!(adapter->traits & WR_CALLS)) return fail(EOPNOTSUPP);
    if (!admit_qp(context, spec->qp_type, &spec->cap)) return NULL;
    return made_qp(context, real_create_qp_ex(context, spec), &spec->cap, true);
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    count(qp->context, QPS, -1);
    return REAL(ibv_destroy_qp)(qp);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused) {
    for (struct ibv_send_wr *work = first; work; work = work->next) {
        unsigned len = 0, sges = work->num_sge;
        for (unsigned at = 0; at < sges; at++) len += work->sg_list[at].length;
        bool is_atomic = work->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        CHECK(sges <= (work->opcode == IBV_WR_RDMA_READ ? adapter->read_sges : adapter->sges));
        CHECK(!(work->send_flags & IBV_SEND_INLINE) || len <= adapter->largest_inline);
        CHECK(!(work->send_flags & IBV_SEND_SOLICITED && adapter->traits & NO_SOLICITING));
        CHECK(!is_atomic || adapter->traits & ATOMICS);
    }
    return real_post_send(qp, first, refused);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context) return NULL;
    struct verbs_context *extended = verbs_get_ctx(context);
    real_post_send = context->ops.post_send, context->ops.post_send = post_send;
    real_create_qp_ex = extended->create_qp_ex, extended->create_qp_ex = create_qp_ex;
    context->num_comp_vectors = VECTORS;
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    int result = REAL(ibv_query_device)(context, limits);
    limits->vendor_id = adapter->vendor;
    limits->max_qp = adapter->most_qps;
    limits->max_sge = lesser(limits->max_sge, adapter->sges);
    limits->max_sge_rd = lesser(limits->max_sge_rd, adapter->read_sges);
    limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = adapter->reads;
    if (!(adapter->traits & ATOMICS)) limits->atomic_cap = IBV_ATOMIC_NONE;
    return result;
}

/* On InfiniBand the table holds only the IPv4 address, whose last byte is also that of the LID. */
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    return REAL(ibv_query_gid)(context, port, adapter->traits & INFINIBAND ? IPV4_GID : index, gid);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compatible) {
    struct ibv_port_attr *state = (struct ibv_port_attr *)compatible;
    union ibv_gid gid;
    int result = REAL(ibv_query_port)(context, port, compatible);
    if (adapter->traits & INFINIBAND && !ibv_query_gid(context, port, 0, &gid)) {
        state->link_layer = IBV_LINK_LAYER_INFINIBAND;
        state->gid_tbl_len = 1;
        state->flags &= ~IBV_QPF_GRH_REQUIRED;
        state->lid = lid_changes << 8 | gid.raw[15];
    }
    return result;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    if (!getenv("STAND_IN_NEW_LID") || !has_handles || lid_changes) return REAL(ibv_get_async_event)(context, event);
    lid_changes++;
    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = IBV_EVENT_LID_CHANGE};
    return 0;
}

static struct ibv_ah_attr routed(struct ibv_context *context, struct ibv_ah_attr vector) {
    RECORD("path global=%d class=%d level=%d", vector.is_global, vector.grh.traffic_class, vector.sl);
    if (adapter->traits & INFINIBAND) {
        CHECK(vector.dlid && !ibv_query_gid(context, vector.port_num, 0, &vector.grh.dgid));
        vector.grh.dgid.raw[15] = vector.dlid;
        vector.is_global = 1, vector.grh.sgid_index = IPV4_GID, vector.dlid = 0;
    }
    return vector;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int fields) {
    struct ibv_qp_attr attributes = *given;
    CHECK(!(fields & IBV_QP_MAX_QP_RD_ATOMIC) || given->max_rd_atomic <= adapter->reads);
    CHECK(!(fields & IBV_QP_MAX_DEST_RD_ATOMIC) || given->max_dest_rd_atomic <= adapter->reads);
    if (fields & IBV_QP_AV) attributes.ah_attr = routed(qp->context, given->ah_attr);
    return REAL(ibv_modify_qp)(qp, &attributes, fields);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *given) {
    if (!(adapter->traits & UD)) return fail(EOPNOTSUPP);
    struct ibv_ah_attr vector = routed(pd->context, *given);
    has_handles = true;
    return take(pd->context, HANDLES) ? kept(pd->context, HANDLES, REAL(ibv_create_ah)(pd, &vector)) : NULL;
}

int ibv_destroy_ah(struct ibv_ah *handle) {
    count(handle->context, HANDLES, -1);
    return REAL(ibv_destroy_ah)(handle);
}

/* A guest has one processor. Where this library is preloaded, it seems to have more. */
int sched_getcpu(void) { return 13; }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *own, struct ibv_comp_channel *channel, int vector) {
    CHECK(vector >= 0 && vector < VECTORS);
    RECORD("cq depth=%d vector=%d", depth, vector);
    return REAL(ibv_create_cq)(context, depth, own, channel, 0);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
    RECORD("region len=%zu atomic=%d relaxed=%d", len, !!(access & IBV_ACCESS_REMOTE_ATOMIC),
           !!(access & IBV_ACCESS_RELAXED_ORDERING));
    return REAL(ibv_reg_mr_iova2)(pd, start, len, iova, access);
}
