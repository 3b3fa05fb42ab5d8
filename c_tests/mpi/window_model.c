/* Random one-sided programs. Every rank draws the whole program, and also runs it in sequence on a model of all windows,
 * with MPI_Pack, MPI_Unpack and plain loops.
 *
 * A rank's window has a slice for each origin, and then a part to which all origins add. */
#include "any_window.h"
#include "random_types.h"

enum { SLICE = 384 * KIB, COMMON = 64 * KIB, MARGIN = 64, MOST_STEPS = 6, MOST_RANKS = 9 };
enum epoch { FENCE, GROUPS, LOCK, LOCK_ALL, EPOCHS };
enum call { PUT, GET, ACCUMULATE, GET_ACCUMULATE, FETCH_AND_OP, COMPARE_AND_SWAP, CALLS };

struct side {
    MPI_Datatype type;
    int count;
    /* Its bytes lie in `span` bytes from `lower`. */
    MPI_Aint lower, span;
};

/* Only the origin keeps these, until its epoch has ended. */
static struct fetched {
    char *source, *result, *expected;
    size_t span;
    MPI_Request request;
} fetched[MOST_RANKS * (MOST_STEPS + 1)], *next_fetched;
static char *model[MOST_RANKS];

/* A layout of exactly that many ints, which fits in a slice. */
static struct side side_of(int ints, bool is_derived) {
    struct side side = {MPI_INT, ints, 0, ints * sizeof(int)};
    while (is_derived) {
        MPI_Datatype nested = random_type(1 + below(3), MPI_INT);
        MPI_Aint lower, extent;
        int each = size_of(nested) / sizeof(int);
        MPI_Type_get_extent(nested, &lower, &extent);
        if (ints % each) {
            MPI_Type_create_struct(2, (int[]){ints / each, ints % each}, (MPI_Aint[]){0, lower + ints / each * extent},
                                   (MPI_Datatype[]){nested, MPI_INT}, &side.type);
            MPI_Type_free(&nested);
            side.count = 1, side.span = ints / each * extent + ints % each * sizeof(int);
        } else {
            side.type = nested, side.count = ints / each, side.span = side.count * extent;
        }
        side.lower = lower;
        MPI_Type_commit(&side.type);
        if (side.span < SLICE - MARGIN) break;
        MPI_Type_free(&side.type);
    }
    return side;
}

static void release(struct side *side) {
    if (side->type != MPI_INT) MPI_Type_free(&side->type);
}

static unsigned *gathered(const char *memory, struct side side, int ints) {
    unsigned *values = malloc(ints * sizeof(int) + 1);
    MPI_Pack(memory - side.lower, side.count, side.type, values, ints * sizeof(int), &(int){0}, MPI_COMM_SELF);
    return values;
}

static void scatter(const unsigned *values, char *memory, struct side side, int ints) {
    MPI_Unpack(values, ints * sizeof(int), &(int){0}, memory - side.lower, side.count, side.type, MPI_COMM_SELF);
}

static unsigned combined(MPI_Op op, unsigned old, unsigned operand) {
    if (op == MPI_SUM) return old + operand;
    if (op == MPI_BXOR) return old ^ operand;
    if (op == MPI_MAX) return (int)old > (int)operand ? old : operand;
    return op == MPI_REPLACE ? operand : old;
}

static void step(struct window *window, int origin, int target, enum call call, bool is_common, bool is_passive) {
    bool is_single = call >= FETCH_AND_OP, fetches = call != PUT && call != ACCUMULATE, by_request = is_passive && below(3) == 0;
    int ints = is_single ? 1 : 1 + below((int[]){4, 100, 1500, is_common ? 3000 : 20000}[below(4)]);
    MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_BXOR, MPI_MAX, MPI_REPLACE, MPI_NO_OP}[below(fetches ? 5 : 4)];
    op = is_common ? MPI_SUM : call == PUT ? MPI_REPLACE : call == GET ? MPI_NO_OP : op;
    struct side from = side_of(ints, !is_single && below(2)), to = side_of(ints, !is_single && below(2));
    struct side there = side_of(ints, !is_single && !is_common && below(2));
    if (is_common && ints > 1 && below(2)) {
        MPI_Type_vector(ints, 1, 3, MPI_INT, &there.type), MPI_Type_commit(&there.type);
        there.count = 1, there.span *= 3;
    }
    /* Steps often begin near one another, so that their order matters. */
    size_t at = is_common ? ranks * SLICE + 4 * below(8) : origin * SLICE + 4 * below(below(4) ? 8 : (SLICE - there.span) / 4);
    struct fetched made = {.span = to.span + 2 * MARGIN, .request = MPI_REQUEST_NULL};
    made.source = fill(malloc(from.span), from.span, below(1 << 20));
    made.result = fill(malloc(made.span), made.span, 1), made.expected = fill(malloc(made.span), made.span, 1);

    unsigned *old = gathered(model[target] + at, there, ints), *new = gathered(made.source, from, ints);
    static unsigned comparands[COUNT(fetched)];
    unsigned *comparand = &comparands[next_fetched - fetched];
    *comparand = old[0] + below(2);
    for (int each = 0; each < ints; each++)
        new[each] = call != COMPARE_AND_SWAP ? combined(op, old[each], new[each]) : *comparand == *old ? *new : *old;
    scatter(new, model[target] + at, there, ints);
    if (fetches) scatter(old, made.expected + MARGIN, to, ints);
    free(old), free(new);

    char *source = made.source - from.lower, *result = made.result + MARGIN - to.lower;
    MPI_Aint place = window->start[target] + at - there.lower;
    /* A displacement may not be negative, so such a type is moved instead. */
    if (place < 0) {
        MPI_Datatype moved;
        MPI_Type_create_hindexed(1, &there.count, &place, there.type, &moved), MPI_Type_commit(&moved);
        release(&there);
        there.type = moved, there.count = 1, place = 0;
    }
#define EITHER(plain, with_request, ...) (by_request ? with_request(__VA_ARGS__, window->win, &made.request) : plain(__VA_ARGS__, window->win))
#define SOURCE source, from.count, from.type
#define RESULT result, to.count, to.type
#define TARGET target, place, there.count, there.type
    if (origin == rank) {
        if (call == PUT) EITHER(MPI_Put, MPI_Rput, SOURCE, TARGET);
        if (call == GET) EITHER(MPI_Get, MPI_Rget, RESULT, TARGET);
        if (call == ACCUMULATE) EITHER(MPI_Accumulate, MPI_Raccumulate, SOURCE, TARGET, op);
        if (call == GET_ACCUMULATE) EITHER(MPI_Get_accumulate, MPI_Rget_accumulate, SOURCE, RESULT, TARGET, op);
        if (call == FETCH_AND_OP) MPI_Fetch_and_op(source, result, MPI_INT, target, place, op, window->win);
        if (call == COMPARE_AND_SWAP) MPI_Compare_and_swap(source, comparand, result, MPI_INT, target, place, window->win);
        *next_fetched++ = made;
    } else {
        free(made.source), free(made.result), free(made.expected);
    }
    release(&from), release(&to), release(&there);
}

/* The origin's buffers from the first on are free, so their sources are spoilt. */
static void check_fetched(const struct fetched *first) {
    while (next_fetched > first) {
        struct fetched *last = --next_fetched;
        MPI_Wait(&last->request, MPI_STATUS_IGNORE);
        CHECK(!memcmp(last->result, last->expected, last->span));
        *last->source ^= 1;
        free(last->source), free(last->result), free(last->expected);
    }
}

static void visit(struct window *window, int origin, int target, enum epoch epoch) {
    bool is_own = origin == rank, is_passive = epoch >= LOCK;
    struct fetched *first = next_fetched;
    int kind = below(2) ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE;
    if (is_own && epoch == LOCK) MPI_Win_lock(kind, target, 0, window->win);
    for (int left = below(MOST_STEPS), is_first = true; left; left--, is_first = false) {
        /* Only accumulates are ordered. A put or get needs a flush on both sides, or an epoch of its own. */
        enum call call = is_passive || is_first ? below(CALLS) : ACCUMULATE + below(CALLS - ACCUMULATE);
        if (call <= GET && is_own && is_passive && !is_first) MPI_Win_flush(target, window->win);
        step(window, origin, target, call, false, is_passive);
        if (call <= GET && !is_passive) break;
        int completion = is_passive ? below(6) : -1;
        if (is_own && completion == 0) MPI_Win_flush_local(target, window->win), check_fetched(first);
        if (is_own && completion == 1) MPI_Win_flush_local_all(window->win), check_fetched(first = fetched);
        if (is_own && completion == 2 && next_fetched > first && next_fetched[-1].request != MPI_REQUEST_NULL) {
            MPI_Wait(&next_fetched[-1].request, MPI_STATUS_IGNORE);
            CHECK(!memcmp(next_fetched[-1].result, next_fetched[-1].expected, next_fetched[-1].span));
            *next_fetched[-1].source ^= 1;
        }
        if (is_own && call <= GET && left > 1) completion == 3 ? MPI_Win_flush_all(window->win) : MPI_Win_flush(target, window->win);
    }
    if (below(2)) step(window, origin, target, ACCUMULATE, true, is_passive);
    if (is_own && epoch == LOCK) MPI_Win_unlock(target, window->win), check_fetched(fetched);
}

static MPI_Group group_of(unsigned mask) {
    MPI_Group all, some;
    int members[MOST_RANKS], count = 0;
    for (int each = ranks; each--;)
        if (mask >> each & 1) members[count++] = each;
    MPI_Comm_group(WORLD, &all), MPI_Group_incl(all, count, members, &some), MPI_Group_free(&all);
    return some;
}

static void play_epoch(struct window *window, size_t size) {
    enum epoch epoch = below(EPOCHS);
    unsigned targets[MOST_RANKS], origins = 0, is_polled = below(2), promise = below(3) ? 0 : MPI_MODE_NOCHECK;
    for (int origin = 0; origin < ranks; origin++) {
        targets[origin] = 1 << below(ranks) | below(2) << below(ranks);
        origins |= (targets[origin] >> rank & 1) << origin;
    }
    MPI_Group exposed = group_of(origins), accessed = group_of(targets[rank]);
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, window->win);
    if (epoch == GROUPS) MPI_Win_post(exposed, promise, window->win);
    if (epoch >= LOCK || (epoch == GROUPS && promise)) MPI_Barrier(WORLD);
    if (epoch == GROUPS) MPI_Win_start(accessed, promise, window->win);
    if (epoch == LOCK_ALL) MPI_Win_lock_all(promise, window->win);
    for (int origin = 0; origin < ranks; origin++)
        for (int target = 0; target < ranks; target++)
            if (targets[origin] >> target & 1) visit(window, origin, target, epoch);
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, window->win);
    if (epoch == GROUPS) MPI_Win_complete(window->win);
    if (epoch == GROUPS && !is_polled) MPI_Win_wait(window->win);
    for (int has_ended = epoch != GROUPS || !is_polled; !has_ended;) MPI_Win_test(window->win, &has_ended);
    if (epoch == LOCK_ALL) MPI_Win_unlock_all(window->win);
    check_fetched(fetched);
    if (epoch >= LOCK) MPI_Barrier(WORLD);
    CHECK(!memcmp(window->own, model[rank], size));
    MPI_Group_free(&exposed), MPI_Group_free(&accessed);
}

static void play(int epochs) {
    size_t size = ranks * SLICE + COMMON;
    CHECK(ranks <= MOST_RANKS);
    seed = ranks + epochs, next_fetched = fetched;
    FOR_EACH_FLAVOR(window, size) {
        for (int each = 0; each < ranks; each++) model[each] = calloc(size, 1);
        for (int left = epochs; left--;) play_epoch(&window, size);
        for (int each = 0; each < ranks; each++) free(model[each]);
    }
}

static void few_epochs(void) { play(6); }
static void some_epochs(void) { play(240 / ranks / ranks + 8); }
static void many_epochs(void) { play(4000 / ranks / ranks); }

int main(int, char **names) {
    return run_cases(names, (struct test_case[]){NAMED(few_epochs), NAMED(some_epochs), NAMED(many_epochs)}, 3);
}
