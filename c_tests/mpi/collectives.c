/* The six collectives that ferrule provides, against a model that each rank computes alone. */
#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>

enum { GAP = -7, MARGIN = 16 };

static unsigned draw(uint64_t *state, unsigned below) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % below;
}

static int from_environment(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

/* A datatype of `ints` integers at these offsets, whose elements lie `extent` integers apart. */
static struct layout {
    int ints, extent, offsets[6];
    MPI_Datatype type;
} layouts[] = {
    {2, 2, {0, 1}, 0}, {2, 2, {3, 4}, 0},    {2, 5, {-2, 1}, 0},       {2, 2, {1, 0}, 0},
    {1, 1, {0}, 0},    {1, 3, {0}, 0},       {3, 3, {0, 1, 2}, 0},     {6, 9, {7, 0, 1, 2, 4, 5}, 0},
};
/* The first layouts hold pairs, and the one after them is MPI_INT. */
enum { PAIR_LAYOUTS = 4 };

static void commit_layouts(void) {
    for (struct layout *each = layouts; each < layouts + COUNT(layouts); each++) {
        MPI_Datatype blocks;
        MPI_Type_create_indexed_block(each->ints, 1, each->offsets, MPI_INT, &blocks);
        MPI_Type_create_resized(blocks, each->offsets[0] * sizeof(int), each->extent * sizeof(int), &each->type);
        MPI_Type_commit(&each->type), MPI_Type_free(&blocks);
    }
    MPI_Type_free(&layouts[PAIR_LAYOUTS].type);
    layouts[PAIR_LAYOUTS].type = MPI_INT;
}

static int *at(const struct layout *layout, int *origin, int index) {
    return origin + index / layout->ints * layout->extent + layout->offsets[index % layout->ints];
}

struct buffer {
    const struct layout *layout;
    int ints, span, *origin;
};

static struct buffer allocate(const struct layout *layout, int ints) {
    int span = ints / layout->ints * layout->extent + 2 * MARGIN, *memory = malloc(span * sizeof(int));
    for (int index = 0; index < span; index++) memory[index] = GAP;
    return (struct buffer){layout, ints, span, memory + MARGIN};
}

static int *item(struct buffer buffer, int index) { return at(buffer.layout, buffer.origin, index); }

/* Checks that nothing but the buffer's items has been written. */
static void release(struct buffer buffer) {
    for (int index = 0; index < buffer.ints; index++) *item(buffer, index) = GAP;
    for (int index = 0; index < buffer.span; index++) EQUAL(buffer.origin[index - MARGIN], GAP);
    free(buffer.origin - MARGIN);
}

/* A pair (a, b) is the function a x + b, and composing two does not commute. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    const struct layout *layout = layouts;
    while (layout->type != *type) layout++;
    for (int index = 0; index < 2 * *count; index += 2) {
        unsigned a = *at(layout, left, index), b = *at(layout, left, index + 1);
        *at(layout, right, index + 1) = b * *at(layout, right, index) + *at(layout, right, index + 1);
        *at(layout, right, index) *= a;
    }
}

static MPI_Op composition;

/* One call of a random program. All ranks draw `common` alike. */
struct call {
    MPI_Comm comm;
    int rank, ranks, root, ints, salt, is_in_place;
    uint64_t *common, *own;
};

static int value(const struct call *call, int of, int index) { return (call->salt + of * 7919 + index * 31) % 100003 | 1; }

static const struct layout *any_layout(const struct call *call) { return &layouts[draw(call->own, COUNT(layouts))]; }

static struct buffer filled(const struct call *call, const struct layout *layout, int ints) {
    struct buffer buffer = allocate(layout, ints);
    for (int index = 0; index < ints; index++) *item(buffer, index) = value(call, call->rank, index);
    return buffer;
}

static void bcast(const struct call *call) {
    struct buffer data = filled(call, any_layout(call), call->ints);
    MPI_Bcast(data.origin, call->ints / data.layout->ints, data.layout->type, call->root, call->comm);
    for (int index = 0; index < call->ints; index++) EQUAL(*item(data, index), value(call, call->root, index));
    release(data);
}

/* With a negative root it is an allreduce. The result starts as a copy of the input. */
static void reduce_to(const struct call *call, int root, void *input, void *result, int count, MPI_Datatype type, MPI_Op op) {
    if (call->is_in_place && (root < 0 || root == call->rank)) input = MPI_IN_PLACE;
    if (root < 0) MPI_Allreduce(input, result, count, type, op, call->comm);
    else MPI_Reduce(input, root == call->rank ? result : NULL, count, type, op, root, call->comm);
}

static void reduce(const struct call *call) {
    int root = draw(call->common, 2) ? call->root : -1, composes = draw(call->common, 2);
    const struct layout *layout = &layouts[composes ? draw(call->common, PAIR_LAYOUTS) : PAIR_LAYOUTS];
    struct buffer input = filled(call, layout, call->ints), result = filled(call, layout, call->ints);
    if (!call->is_in_place && call->ints) *item(result, call->ints - 1) = 0;
    reduce_to(call, root, input.origin, result.origin, call->ints / layout->ints, layout->type, composes ? composition : MPI_SUM);
    for (int index = 0; index < call->ints && (root < 0 || root == call->rank); index += 2) {
        unsigned a = composes, b = 0;
        for (int of = 0; of < call->ranks; of++) {
            unsigned c = value(call, of, index), d = value(call, of, index + 1);
            a = composes ? a * c : a + c, b = composes ? b * c + d : b + d;
        }
        EQUAL((unsigned)*item(result, index), a);
        EQUAL((unsigned)*item(result, index + 1), b);
    }
    for (int index = 0; index < call->ints; index++) EQUAL(*item(input, index), value(call, call->rank, index));
    release(input), release(result);
}

/* A built-in operation on a predefined type with a gap. */
static void minimum(const struct call *call) {
    int root = draw(call->common, 2) ? call->root : -1, count = call->ints / 6;
    struct {
        double value;
        int rank;
    } *input = calloc(2 * count + 1, sizeof *input), *result = input + count;
    for (int index = 0; index < 2 * count; index++)
        input[index].value = value(call, call->rank, index % count) % 7, input[index].rank = call->rank;
    reduce_to(call, root, input, result, count, MPI_DOUBLE_INT, MPI_MINLOC);
    for (int index = 0; index < count && (root < 0 || root == call->rank); index++) {
        int least = 0;
        for (int of = 0; of < call->ranks; of++)
            if (value(call, of, index) % 7 < value(call, least, index) % 7) least = of;
        CHECK(result[index].rank == least && result[index].value == value(call, least, index) % 7);
    }
    free(input);
}

static void exchange(const struct call *call) {
    int is_alltoall = draw(call->common, 2), ints = call->ints / call->ranks / 6 * 6, all = ints * call->ranks;
    struct buffer input = filled(call, any_layout(call), is_alltoall ? all : ints), output = allocate(any_layout(call), all);
    for (int index = 0; call->is_in_place && index < input.ints; index++)
        *item(output, (is_alltoall ? 0 : call->rank * ints) + index) = *item(input, index);
    (is_alltoall ? MPI_Alltoall : MPI_Allgather)(call->is_in_place ? MPI_IN_PLACE : input.origin, ints / input.layout->ints,
        call->is_in_place ? MPI_DATATYPE_NULL : input.layout->type, output.origin, ints / output.layout->ints, output.layout->type,
        call->comm);
    for (int index = 0; index < all; index++)
        EQUAL(*item(output, index), value(call, index / ints, is_alltoall * call->rank * ints + index % ints));
    release(input), release(output);
}

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The root comes late, and nobody may leave before it has come. Only ranks with one kernel have one clock. */
static void barrier(const struct call *call) {
    if (call->rank == call->root) usleep(300);
    double came = now(CLOCK_MONOTONIC);
    MPI_Barrier(call->comm);
    double left = now(CLOCK_MONOTONIC);
    MPI_Bcast(&came, 1, MPI_DOUBLE, call->root, call->comm);
    CHECK(came <= left || getenv("CLOCKS_DIFFER"));
}

static void run_program(const MPI_Comm *comms, int comm_count, uint64_t seed, int calls) {
    static void (*const kinds[])(const struct call *) = {bcast, bcast, reduce, reduce, reduce, minimum, exchange, exchange, barrier};
    uint64_t common = seed, own = seed * 1000 + rank + 1;
    for (int number = 0; number < calls; number++) {
        /* Each call has its own sequence, as how much it draws depends on the communicator. */
        uint64_t of_call = draw(&common, 1 << 30);
        struct call call = {.comm = comms[draw(&common, comm_count)], .salt = number, .common = &of_call, .own = &own};
        MPI_Comm_rank(call.comm, &call.rank), MPI_Comm_size(call.comm, &call.ranks);
        call.root = draw(&common, call.ranks), call.is_in_place = draw(&common, 2);
        call.ints = 6 * draw(&common, 2 << draw(&common, draw(&common, 4) ? 11 : 16));
        kinds[draw(&common, COUNT(kinds))](&call);
    }
}

static void prepare(void) {
    if (composition) return;
    commit_layouts();
    MPI_Op_create(compose, 0, &composition);
}

static void random_programs(void) {
    MPI_Comm comms[4] = {WORLD};
    prepare();
    MPI_Comm_split(WORLD, 0, -rank, &comms[1]);
    MPI_Comm_split(WORLD, 0, rank % 2, &comms[2]);
    MPI_Comm_split(WORLD, rank % 3 == 1, rank, &comms[3]);
    run_program(comms, COUNT(comms), from_environment("SEED", ranks), from_environment("CALLS", 400));
    for (size_t index = 1; index < COUNT(comms); index++) MPI_Comm_free(&comms[index]);
}

static MPI_Comm of_thread[3];

static void *program_of_thread(void *comm) {
    run_program(comm, 1, (MPI_Comm *)comm - of_thread, 150);
    return NULL;
}

static void threads(void) {
    pthread_t running[COUNT(of_thread)];
    prepare();
    for (size_t index = 0; index < COUNT(running); index++) MPI_Comm_dup(WORLD, &of_thread[index]);
    for (size_t index = 0; index < COUNT(running); index++) pthread_create(&running[index], NULL, program_of_thread, &of_thread[index]);
    for (size_t index = 0; index < COUNT(running); index++) pthread_join(running[index], NULL), MPI_Comm_free(&of_thread[index]);
}

/* Sums whose rounding depends on their order. It prints a digest of them, which must be the same in every run. */
static void same_bits(void) {
    enum { MOST = 200000 };
    static double input[MOST], sum[MOST], of_first[MOST];
    uint64_t own = rank, digest = 0;
    for (int count = 1; count <= MOST; count = count * 7 + 1) {
        for (int index = 0; index < count; index++) input[index] = (draw(&own, 1 << 30) - 5e8) / (1 + draw(&own, 1 << draw(&own, 30)));
        usleep(getpid() % 7 * 100);
        MPI_Allreduce(input, sum, count, MPI_DOUBLE, MPI_SUM, WORLD);
        MPI_Bcast(memcpy(of_first, sum, count * sizeof *sum), count, MPI_DOUBLE, 0, WORLD);
        CHECK(!memcmp(sum, of_first, count * sizeof *sum));
        for (size_t index = 0; index < count * sizeof *sum; index++) digest = digest * 1099511628211u + ((unsigned char *)sum)[index];
    }
    if (!rank) printf("digest %llx\n", (unsigned long long)digest);
}

static long proportional_kib(void) {
    long kib = 0;
    char line[128];
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, file)) sscanf(line, "Pss: %ld", &kib);
    fclose(file);
    return kib;
}

static void sum_on(MPI_Comm comm, int count) {
    static int values[20000];
    int size;
    MPI_Comm_size(comm, &size);
    for (int index = 0; index < count; index++) values[index] = index;
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, comm);
    EQUAL(values[count - 1], (count - 1) * size);
}

/* The first two ranks spend their budgets sooner than the others, which must fall back with them. It prints the memory
 * that the communicators take. */
static void many_communicators(void) {
    enum { MANY = 10000 };
    static MPI_Comm comms[MANY];
    MPI_Comm two;
    MPI_Comm_split(WORLD, rank < 2 ? 0 : rank, rank, &two);
    long before = proportional_kib();
    for (int index = 0; index < MANY; index++) {
        MPI_Comm_dup(index % 3 ? WORLD : two, &comms[index]);
        sum_on(comms[index], index % 20 ? 2 : 20000);
    }
    if (!rank) printf("grown by %ld KiB\n", proportional_kib() - before);
    /* The counters show that this gets a bank, although the budget has none left. */
    sum_on(WORLD, 20000);
    for (int index = 0; index < MANY; index++) sum_on(comms[index], 3), MPI_Comm_free(&comms[index]);
    MPI_Comm_free(&two);
}

/* Together these would need several times the budgets. */
static void short_lived_communicators(void) {
    for (int index = 0; index < 700; index++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        sum_on(comm, index % 10 ? 2 : 20000);
        MPI_Comm_free(&comm);
    }
}

/* Rank 1 reaches the barrier only if rank 0 moves messages and serves a window while it waits there. */
static void progress(void) {
    static char data[4 * MIB];
    long counter = 0, one = 1, old;
    MPI_Win window;
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Isend(fill(data, MIB, 1), MIB, MPI_BYTE, 1, 0, WORLD, &requests[0]);
        MPI_Irecv(data + MIB, 3 * MIB, MPI_BYTE, 1, 0, WORLD, &requests[1]);
    } else if (rank == 1) {
        usleep(50000);
        MPI_Recv(data, MIB, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Ssend(data, 3 * MIB, MPI_BYTE, 0, 0, WORLD);
        for (int turn = 0; turn < 100; turn++) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
            MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, 0, MPI_SUM, window);
            MPI_Win_unlock(0, window);
            EQUAL(old, turn);
        }
    }
    MPI_Barrier(WORLD);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(rank || holds(data + MIB, MIB, 1));
    MPI_Win_free(&window);
}

/* While the last rank is away, the others must leave their cores. */
static void sleeping(void) {
    sum_on(WORLD, 20000);
    double before = now(CLOCK_PROCESS_CPUTIME_ID);
    for (int count = 1; count <= 20000; count *= 100) {
        if (rank == ranks - 1) usleep(300000);
        sum_on(WORLD, count);
    }
    CHECK(now(CLOCK_PROCESS_CPUTIME_ID) - before < 0.1);
}

static void kill_this_rank(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)left, (void)right, (void)count, (void)type;
    if (rank == 1) raise(SIGKILL);
}

static void killed_rank(void) {
    static int values[20000];
    MPI_Op op;
    MPI_Op_create(kill_this_rank, 1, &op);
    MPI_Allreduce(MPI_IN_PLACE, values, COUNT(values), MPI_INT, op, WORLD);
    FAIL("rank %d has ended the reduction without rank 1", rank);
}

static void unlike_lengths(void) {
    static char data[1000];
    MPI_Barrier(WORLD);
    MPI_Bcast(data, rank ? sizeof data : 8, MPI_BYTE, 0, WORLD);
    MPI_Barrier(WORLD);
}

int main(int, char **names) {
    struct test_case cases[] = {NAMED(random_programs), NAMED(threads), NAMED(same_bits), NAMED(many_communicators),
        NAMED(short_lived_communicators), NAMED(progress), NAMED(sleeping), NAMED(killed_rank), NAMED(unlike_lengths)};
    return run_cases(names, cases, COUNT(cases));
}
