/* What MPI promises of windows: the results of operations, atomicity, locks and errors. */
#include "any_window.h"

#include <complex.h>
#include <pthread.h>

#define NEXT ((rank + 1) % ranks)
#define REFUSED(call, expected)             \
    do {                                    \
        int class_;                         \
        MPI_Error_class(call, &class_);     \
        EQUAL(class_, expected);            \
    } while (0)

/* Open MPI 4.1.4's own osc/rdma fetches garbage if any of the three types is derived. */
static void fetching_with_derived_types(void) {
    MPI_Datatype sparse;
    MPI_Type_vector(4, 1, 2, MPI_INT, &sparse), MPI_Type_commit(&sparse);
    FOR_EACH_FLAVOR(window, 8 * sizeof(int))
    for (int derived = 1; derived < 8; derived++) {
        int *own = (int *)window.own, ones[8] = {1, 1, 1, 1, 1, 1, 1, 1}, old[8] = {0};
        int at_result = 1 + !!(derived & 2), at_target = 1 + !!(derived & 4);
        for (int at = 0; at < 8; at++) own[at] = 100 + at;
#define FOUR(bit) derived & bit ? 1 : 4, derived & bit ? sparse : MPI_INT
        MPI_Win_fence(0, window.win);
        MPI_Get_accumulate(ones, FOUR(1), old, FOUR(2), NEXT, window.start[NEXT], FOUR(4), MPI_SUM, window.win);
        MPI_Win_fence(0, window.win);
        for (int at = 0; at < 4; at++) EQUAL(old[at * at_result], 100 + at * at_target);
        for (int at = 0; at < 8; at++) EQUAL(own[at], 100 + at + (at % at_target == 0 && at / at_target < 4));
    }
    MPI_Type_free(&sparse);
}

/* Small numbers, so that every sum and product is exact. Each pair's second field is the `place`. */
#define SCALAR(name, kind) \
    static void set_##name(void *at, int value, int) { *(kind *)at = (kind)value; }
#define COMPLEX(name, kind) \
    static void set_##name(void *at, int value, int place) { *(kind *)at = value + place * I; }
#define PAIR(name, kind, second) \
    static void set_##name(void *at, int value, int place) { struct { kind value; second place; } *pair = at; pair->value = value, pair->place = place; }
SCALAR(i8, int8_t) SCALAR(i16, int16_t) SCALAR(i32, int32_t) SCALAR(i64, int64_t) SCALAR(truth, bool)
SCALAR(f32, float) SCALAR(f64, double) SCALAR(wide, long double)
COMPLEX(c32, float complex) COMPLEX(c64, double complex) COMPLEX(wide_complex, long double complex)
PAIR(short_int, short, int) PAIR(int_int, int, int) PAIR(long_int, long, int) PAIR(float_int, float, int)
PAIR(double_int, double, int) PAIR(wide_int, long double, int) PAIR(two_doubles, double, double)

/* MPI_Reduce_local on one element at a time is the oracle, as some of Open MPI's vector code saturates. */
static void check_pairing(struct window *window, MPI_Datatype type, void (*set)(void *, int, int), MPI_Op op, int count) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    char *operands = calloc(count, extent), *before = calloc(count, extent), *after = calloc(count, extent), *old = calloc(count, extent);
    for (int at = 0; at < count; at++) {
        set(operands + at * extent, (at + count) % 7 - 3, at % 5);
        set(before + at * extent, (at + 1) % 11 - 2, at % 3), set(after + at * extent, (at + 1) % 11 - 2, at % 3);
        MPI_Reduce_local(operands + at * extent, after + at * extent, 1, type, op);
    }
    memcpy(window->own, before, count * extent);
    MPI_Win_fence(0, window->win);
    if (count == 1) MPI_Fetch_and_op(operands, old, type, NEXT, window->start[NEXT], op, window->win);
    else MPI_Get_accumulate(operands, count, type, old, count, type, NEXT, window->start[NEXT], count, type, op, window->win);
    MPI_Win_fence(0, window->win);
    /* x86's long double has ten bytes, and then padding. */
    bool is_wide = __LDBL_MANT_DIG__ == 64 && (set == set_wide || set == set_wide_complex || set == set_wide_int);
    for (int at = 0; at < count * extent; at++)
        if ((!is_wide || at % 16 < 10) && (old[at] != before[at] || window->own[at] != after[at])) {
            char name[MPI_MAX_OBJECT_NAME];
            MPI_Type_get_name(type, name, &(int){0});
            FAIL("byte %d of %d of %s is wrong after operation %d", at, count, name, MPI_Op_c2f(op));
        }
    free(operands), free(before), free(after), free(old);
}

static void every_operation_on_every_type(void) {
    enum { ARITHMETIC = 0x3, ORDER = 0xc, BITS = 0x70, LOGIC = 0x380, PLACES = 0xc00, REAL = ARITHMETIC | ORDER, WHOLE = REAL | BITS | LOGIC };
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MINLOC, MPI_MAXLOC};
    struct {
        MPI_Datatype type;
        void (*set)(void *, int, int);
        int ops;
    } types[] = {
        {MPI_INT8_T, set_i8, WHOLE}, {MPI_UINT8_T, set_i8, WHOLE}, {MPI_SIGNED_CHAR, set_i8, WHOLE}, {MPI_BYTE, set_i8, BITS},
        {MPI_SHORT, set_i16, WHOLE}, {MPI_UNSIGNED_SHORT, set_i16, WHOLE}, {MPI_INT, set_i32, WHOLE}, {MPI_UNSIGNED, set_i32, WHOLE},
        {MPI_LONG, set_i64, WHOLE}, {MPI_UINT64_T, set_i64, WHOLE}, {MPI_LONG_LONG, set_i64, WHOLE}, {MPI_AINT, set_i64, REAL | BITS},
        {MPI_COUNT, set_i64, REAL | BITS}, {MPI_INTEGER, set_i32, REAL | BITS}, {MPI_LOGICAL, set_i32, LOGIC}, {MPI_C_BOOL, set_truth, LOGIC},
        {MPI_FLOAT, set_f32, REAL}, {MPI_DOUBLE, set_f64, REAL}, {MPI_DOUBLE_PRECISION, set_f64, REAL}, {MPI_LONG_DOUBLE, set_wide, REAL},
        {MPI_C_FLOAT_COMPLEX, set_c32, ARITHMETIC}, {MPI_C_DOUBLE_COMPLEX, set_c64, ARITHMETIC}, {MPI_DOUBLE_COMPLEX, set_c64, ARITHMETIC},
        {MPI_C_LONG_DOUBLE_COMPLEX, set_wide_complex, ARITHMETIC}, {MPI_SHORT_INT, set_short_int, PLACES}, {MPI_2INT, set_int_int, PLACES},
        {MPI_LONG_INT, set_long_int, PLACES}, {MPI_FLOAT_INT, set_float_int, PLACES}, {MPI_DOUBLE_INT, set_double_int, PLACES},
        {MPI_LONG_DOUBLE_INT, set_wide_int, PLACES}, {MPI_2DOUBLE_PRECISION, set_two_doubles, PLACES},
    };
    for (enum flavor flavor = CREATED; flavor <= ALLOCATED; flavor++)
        for (size_t type = 0; type < COUNT(types); type++) {
            /* A new window for each type, as single words take the processor's atomics only until the first vector. */
            struct window window = open_window(flavor, 3001 * 32);
            for (int count = 1; count <= 3001; count += 3000)
                for (size_t op = 0; op < COUNT(ops); op++)
                    if (types[type].ops >> op & 1) check_pairing(&window, types[type].type, types[type].set, ops[op], count);
            close_window(&window);
        }
}

/* The first operation under a lock leaves only after its call has returned, and this pair has a gap. */
static void a_pair_waits_for_its_lock(void) {
    FOR_EACH_FLAVOR(window, 16) {
        struct {
            short value;
            int place;
        } pairs[2] = {{7, 70000}, {9, 90000}}, old[2], *own = (void *)window.own;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, NEXT, 0, window.win);
        for (int at = 0; at < 2; at++)
            MPI_Fetch_and_op(&pairs[at], &old[at], MPI_SHORT_INT, NEXT, window.start[NEXT] + 8 * at, MPI_MAXLOC, window.win);
        MPI_Win_unlock(NEXT, window.win);
        MPI_Barrier(WORLD);
        for (int at = 0; at < 2; at++) CHECK(own[at].value == pairs[at].value && own[at].place == pairs[at].place && !old[at].value);
    }
}

/* Rank 2 sets the flag only after a barrier, whose second round rank 0 can start only from within its polling. */
static void polling_makes_progress(void) {
    struct window window = open_window(ALLOCATED, sizeof(int));
    MPI_Request request;
    if (rank) usleep(50000);
    MPI_Ibarrier(WORLD, &request);
    for (int flag = rank; !flag; MPI_Win_unlock(2, window.win))
        MPI_Win_lock(MPI_LOCK_SHARED, 2, 0, window.win), MPI_Get(&flag, 1, MPI_INT, 2, 0, 1, MPI_INT, window.win);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 2, 0, window.win), *(int *)window.own = 1, MPI_Win_unlock(2, window.win);
    close_window(&window);
}

/* Rank 0's words get single atomics, and from halfway on whole vectors too, from all ranks at once. */
static void atomicity(void) {
    enum { WORDS = 700, STEPS = 400 };
    static int64_t ones[WORDS];
    for (int at = 0; at < WORDS; at++) ones[at] = 1;
    FOR_EACH_FLAVOR(window, (WORDS + 1) * sizeof(int64_t)) {
        int64_t *own = (int64_t *)window.own, old, last = -1, swapped = 0;
        MPI_Aint start = window.start[0];
        MPI_Win_lock_all(0, window.win);
        for (int step = 0; step < STEPS; step++) {
            int64_t expected = swapped;
            MPI_Fetch_and_op(ones, &old, MPI_INT64_T, 0, start, MPI_SUM, window.win);
            if (step >= STEPS / 2) MPI_Accumulate(ones, WORDS, MPI_INT64_T, 0, start, WORDS, MPI_INT64_T, MPI_SUM, window.win);
            for (bool has_won = step % 8; !has_won; expected = swapped) {
                MPI_Compare_and_swap(&(int64_t){expected + 1}, &expected, &swapped, MPI_INT64_T, 0, start + 8 * WORDS, window.win);
                MPI_Win_flush(0, window.win);
                has_won = swapped == expected;
            }
            MPI_Win_flush(0, window.win);
            CHECK(old > last);
            last = old;
        }
        MPI_Win_unlock_all(window.win);
        MPI_Barrier(WORLD);
        for (int at = 0; !rank && at <= WORDS; at++) EQUAL(own[at], ranks * (at == WORDS ? STEPS / 8 : at ? STEPS / 2 : STEPS * 3 / 2));
    }
}

/* Writers change a short and a long array by a get and puts, and readers must find all of it equal. */
static void exclusion(void) {
    enum { WORDS = 9000, STEPS = 24 };
    static int words[WORDS];
    FOR_EACH_FLAVOR(window, sizeof words)
    for (int count = 2, total = 0; count <= WORDS; count += WORDS - 2) {
        for (int step = 0; step < 2 * STEPS; step++) {
            bool writes = (step + rank) % 2;
            if (writes || step % 4 < 2) MPI_Win_lock(writes ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, window.win);
            else MPI_Win_lock_all(0, window.win);
            if (rank) MPI_Get(words, count, MPI_INT, 0, window.start[0], count, MPI_INT, window.win);
            else memcpy(words, window.own, count * sizeof *words);
            MPI_Win_flush(0, window.win);
            for (int at = 0, first = words[0]; at < count; at++) EQUAL(words[at]++, first);
            if (writes) MPI_Put(words, 1, MPI_INT, 0, window.start[0], 1, MPI_INT, window.win);
            if (step % 6 == 0) usleep(300);
            if (writes) MPI_Put(words + 1, count - 1, MPI_INT, 0, window.start[0] + 4, count - 1, MPI_INT, window.win);
            writes || step % 4 < 2 ? MPI_Win_unlock(0, window.win) : MPI_Win_unlock_all(window.win);
        }
        MPI_Barrier(WORLD);
        total += ranks * STEPS;
        if (!rank) EQUAL(*(int *)window.own, total);
        for (int at = 0; at < WORDS; at++) ((int *)window.own)[at] = total;
        MPI_Barrier(WORLD);
    }
}

/* Rank 0 holds a shared lock until rank 1 has used its own. That is asked for only when rank 2 already waits to write. */
static void a_late_reader_passes_a_waiting_writer(void) {
    CHECK(ranks >= 3);
    FOR_EACH_FLAVOR(window, sizeof(int))
    for (int target = 0; target < 3; target++) {
        int word = 0;
        if (rank == 0) MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window.win), MPI_Win_flush(target, window.win);
        MPI_Barrier(WORLD);
        if (rank == 1) usleep(30000);
        if (rank == 1 || rank == 2) {
            MPI_Win_lock(rank == 1 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, target, 0, window.win);
            MPI_Get(&word, 1, MPI_INT, target, window.start[target], 1, MPI_INT, window.win);
            MPI_Win_unlock(target, window.win);
        }
        if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE), MPI_Win_unlock(target, window.win);
        MPI_Barrier(WORLD);
    }
}

/* All ranks lock 0 before 1, but half of them use 1 first. */
static void locks_are_taken_in_the_order_of_their_calls(void) {
    FOR_EACH_FLAVOR(window, sizeof(int)) {
        for (int step = 0; step < 50; step++) {
            for (int target = 0; target < 2; target++) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.win);
            for (int turn = 0, target = rank % 2; turn < 2; turn++, target ^= 1) {
                MPI_Accumulate(&(int){1}, 1, MPI_INT, target, window.start[target], 1, MPI_INT, MPI_SUM, window.win);
                MPI_Win_flush(target, window.win);
            }
            for (int target = 0; target < 2; target++) MPI_Win_unlock(target, window.win);
        }
        MPI_Barrier(WORLD);
        EQUAL(*(int *)window.own, rank < 2 ? 50 * ranks : 0);
    }
}

/* A dynamic window's target finds the fault, so there it is the flush that reports it. */
static int or_flush(int code, MPI_Win win) { return code ? code : MPI_Win_flush(NEXT, win); }

static void errors(void) {
    enum { SIZE = 200 * KIB };
    static char data[SIZE + 8];
    MPI_Datatype sparse, backwards;
    MPI_Type_vector(SIZE / 8 + 1, 1, 2, MPI_INT, &sparse), MPI_Type_commit(&sparse);
    MPI_Type_indexed(3, (int[]){1, 2, 1}, (int[]){0, 5, -1}, MPI_INT, &backwards), MPI_Type_commit(&backwards);
    fill(data, sizeof data, 1);
    FOR_EACH_FLAVOR(window, SIZE) {
        MPI_Win win = window.win;
        MPI_Aint start = window.start[NEXT];
        MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
#define ONE_BYTE data, 1, MPI_BYTE, NEXT, start, 1, MPI_BYTE, win
        REFUSED(MPI_Put(ONE_BYTE), MPI_ERR_RMA_SYNC);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
        REFUSED(MPI_Get(ONE_BYTE), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_unlock(NEXT, win), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_unlock_all(win), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_flush(NEXT, win), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_complete(win), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_wait(win), MPI_ERR_RMA_SYNC);
        MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
        REFUSED(MPI_Put(ONE_BYTE), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_lock_all(0, win), MPI_ERR_RMA_SYNC);
        REFUSED(MPI_Win_fence(0, win), MPI_ERR_RMA_SYNC);
        MPI_Win_unlock(rank, win);
        MPI_Win_lock_all(0, win);
        for (int size = 4; size <= SIZE + 4; size = size * 50 + 4) {
            MPI_Aint last = start + SIZE - size + 4;
            REFUSED(or_flush(MPI_Put(data, size, MPI_BYTE, NEXT, last, size, MPI_BYTE, win), win), MPI_ERR_RMA_RANGE);
            REFUSED(or_flush(MPI_Get(data, size, MPI_BYTE, NEXT, last, size, MPI_BYTE, win), win), MPI_ERR_RMA_RANGE);
            REFUSED(or_flush(MPI_Accumulate(data, size / 4, MPI_INT, NEXT, last, size / 4, MPI_INT, MPI_SUM, win), win), MPI_ERR_RMA_RANGE);
        }
        REFUSED(or_flush(MPI_Put(data, SIZE + 1, MPI_BYTE, NEXT, start, SIZE + 1, MPI_BYTE, win), win), MPI_ERR_RMA_RANGE);
        REFUSED(or_flush(MPI_Put(data, SIZE / 8 + 1, MPI_INT, NEXT, start, 1, sparse, win), win), MPI_ERR_RMA_RANGE);
        REFUSED(or_flush(MPI_Put(data, 4, MPI_INT, NEXT, start, 1, backwards, win), win), MPI_ERR_RMA_RANGE);
        REFUSED(or_flush(MPI_Fetch_and_op(data, data + 8, MPI_INT, NEXT, INTPTR_MAX, MPI_SUM, win), win), MPI_ERR_RMA_RANGE);
        REFUSED(MPI_Put(data, 2, MPI_BYTE, NEXT, start, 1, MPI_BYTE, win), MPI_ERR_TRUNCATE);
        REFUSED(MPI_Get(data, 1, MPI_BYTE, NEXT, start, 2, MPI_BYTE, win), MPI_ERR_TRUNCATE);
        REFUSED(MPI_Fetch_and_op(data, data + 16, MPI_LONG_DOUBLE, NEXT, start, MPI_BAND, win), MPI_ERR_OP);
        REFUSED(MPI_Fetch_and_op(data, data + 16, MPI_DOUBLE, NEXT, start, MPI_MAXLOC, win), MPI_ERR_OP);
        REFUSED(MPI_Win_flush(ranks, win), MPI_ERR_RANK);
        REFUSED(MPI_Win_attach(win, window.own + 8, 8), window.flavor == DYNAMIC ? MPI_ERR_RMA_ATTACH : MPI_ERR_RMA_FLAVOR);
        REFUSED(MPI_Win_detach(win, window.own + 8), MPI_ERR_BASE);
        if (window.flavor == DYNAMIC) CHECK(!MPI_Win_attach(win, window.own, 0) && !MPI_Win_detach(win, window.own));
        /* The window still works. */
        EQUAL(MPI_Put(data, 1, MPI_BYTE, NEXT, start + SIZE - 1, 2, MPI_BYTE, win) != MPI_SUCCESS, window.flavor != DYNAMIC);
        EQUAL(MPI_Put(data, 1, MPI_BYTE, NEXT, start + SIZE - 1, 1, MPI_BYTE, win), MPI_SUCCESS);
        EQUAL(MPI_Win_unlock_all(win), MPI_SUCCESS);
        MPI_Barrier(WORLD);
        CHECK(holds(data, sizeof data, 1));
        for (int at = 0; at < SIZE; at++) EQUAL(window.own[at], at == SIZE - 1 ? *data : 0);
    }
    MPI_Type_free(&sparse), MPI_Type_free(&backwards);
    char *memory;
    MPI_Win none;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    /* Open MPI gives this class for every window that cannot be made. */
    REFUSED(MPI_Win_allocate(rank ? 8 : 1l << 60, 1, MPI_INFO_NULL, WORLD, &memory, &none), MPI_ERR_WIN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static int has_hint(MPI_Win win, const char *name, const char *expected) {
    MPI_Info info;
    char value[64];
    int is_there;
    MPI_Win_get_info(win, &info), MPI_Info_get(info, name, sizeof value - 1, value, &is_there), MPI_Info_free(&info);
    return is_there && !strcmp(value, expected);
}

static void hints(void) {
    static const char *given[][3] = {{"no_locks", "true", "false"}, {"same_size", "true", "false"}, {"same_disp_unit", "true", "false"},
                                     {"accumulate_ordering", "none", "rar,raw,war,waw"}, {"accumulate_ops", "same_op", "same_op_no_op"}};
    struct window plain = open_window(CREATED, 8);
    MPI_Info info;
    MPI_Win win;
    int *own;
    MPI_Info_create(&info);
    for (size_t at = 0; at < COUNT(given); at++) {
        CHECK(has_hint(plain.win, given[at][0], given[at][2]));
        MPI_Info_set(info, given[at][0], given[at][1]);
    }
    close_window(&plain);
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "1048576");
    MPI_Win_allocate(sizeof *own, sizeof *own, info, WORLD, &own, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    CHECK(OMPI_MAJOR_VERSION < 5 || (uintptr_t)own % MIB == 0);
    for (size_t at = 0; at < COUNT(given); at++) CHECK(has_hint(win, given[at][0], given[at][1]));
    REFUSED(MPI_Win_lock(MPI_LOCK_SHARED, NEXT, 0, win), MPI_ERR_RMA_SYNC);
    REFUSED(MPI_Win_lock_all(0, win), MPI_ERR_RMA_SYNC);
    *own = 0;
    /* Each rank comes to this fence only once the one before has passed it. */
    if (rank) MPI_Recv(NULL, 0, MPI_INT, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_fence(MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED, win);
    if (NEXT) MPI_Send(NULL, 0, MPI_INT, NEXT, 0, WORLD);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    EQUAL(MPI_Accumulate(&ranks, 1, MPI_INT, NEXT, 0, 1, MPI_INT, MPI_SUM, win), MPI_SUCCESS);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    EQUAL(*own, ranks);
    MPI_Info_set(info, "no_locks", " False "), MPI_Win_set_info(win, info), MPI_Info_free(&info);
    CHECK(!MPI_Win_lock_all(0, win) && !MPI_Win_unlock_all(win));
    MPI_Win_free(&win);
}

static void *work_on(void *shared) {
    enum { LONG = 2000 };
    struct window *window = shared;
    int ones[LONG], old[LONG];
    for (int at = 0; at < LONG; at++) ones[at] = 1;
    for (int step = 0; step < 60; step++) {
        int target = step % ranks, count = step % 3 ? 1 : LONG;
        MPI_Request request;
        MPI_Rget_accumulate(ones, count, MPI_INT, old, count, MPI_INT, target, window->start[target], count, MPI_INT, MPI_SUM, window->win, &request);
        if (step % 4 == 0) MPI_Win_flush_all(window->win);
        if (step % 4 == 1) MPI_Win_flush_local(target, window->win);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return NULL;
}

static void threads_share_a_window(void) {
    pthread_t all[4];
    FOR_EACH_FLAVOR(window, 8 * KIB) {
        int sums[2];
        MPI_Win_lock_all(0, window.win);
        for (size_t each = 0; each < COUNT(all); each++) pthread_create(&all[each], NULL, work_on, &window);
        for (size_t each = 0; each < COUNT(all); each++) pthread_join(all[each], NULL);
        MPI_Win_unlock_all(window.win);
        MPI_Barrier(WORLD);
        MPI_Allreduce(window.own, sums, 2, MPI_INT, MPI_SUM, WORLD);
        CHECK(sums[0] == 60 * 4 * ranks && sums[1] == 20 * 4 * ranks);
    }
}

/* The last rank is the origin. The others stay outside MPI until it has been and gone. */
static void computing_targets(void) {
    enum { INTS = 30000 };
    static int ones[INTS], old[INTS];
    MPI_Datatype scattered;
    MPI_Type_indexed(3, (int[]){1, INTS - 3, 2}, (int[]){1, 3, INTS + 9}, MPI_INT, &scattered), MPI_Type_commit(&scattered);
    for (int at = 0; at < INTS; at++) ones[at] = 1;
    FOR_EACH_FLAVOR(window, 8 * INTS) {
        for (int target = 0; rank == ranks - 1 && target < rank; target++) {
            MPI_Aint start = window.start[target];
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.win);
            MPI_Accumulate(ones, INTS, MPI_INT, target, start, 1, scattered, MPI_SUM, window.win);
            MPI_Get_accumulate(ones, INTS, MPI_INT, old, INTS, MPI_INT, target, start, 1, scattered, MPI_SUM, window.win);
            MPI_Win_flush(target, window.win);
            MPI_Put(ones, 1, MPI_INT, target, start, 1, MPI_INT, window.win);
            MPI_Win_unlock(target, window.win);
            CHECK(!memcmp(old, ones, sizeof old));
        }
        while (rank != ranks - 1 && !*(volatile int *)window.own) usleep(1000);
        CHECK(rank == ranks - 1 || ((int *)window.own)[INTS + 10] == 2);
    }
    MPI_Type_free(&scattered);
}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(fetching_with_derived_types), NAMED(every_operation_on_every_type), NAMED(atomicity), NAMED(exclusion),
        NAMED(a_late_reader_passes_a_waiting_writer), NAMED(locks_are_taken_in_the_order_of_their_calls), NAMED(errors),
        NAMED(threads_share_a_window), NAMED(computing_targets), NAMED(a_pair_waits_for_its_lock), NAMED(polling_makes_progress),
        NAMED(hints),
    };
    return run_cases(names, cases, COUNT(cases));
}
