/* Put, get and atomics. A target that sits in barrier() makes no calls, so its service thread must answer. */
#include "harness.h"

#include <sys/mman.h>

static struct window windows[MOST_RANKS];

static void every_size_with(const char *settings) {
    static const size_t sizes[] = {0, 1, 32, 33, 1023, 1024, 16 * KIB, 16 * KIB + 1, 100000, 4 * MIB + 3};
    enum { ROOM = 4 * MIB + 16 };
    char *memory = calloc(1, ROOM), *local = malloc(ROOM);
    start(settings);
    share_window(memory, ROOM, FERRULE_ACCESS_ALL, windows);
    for (int target = 0; target < ranks; target++) {
        for (size_t step = 0; !rank && step < COUNT(sizes); step++) {
            size_t size = sizes[step];
            OK(put(target, &windows[target], 3, fill(local, size, step), size));
            OK(get(target, &windows[target], 2, memset(local, 1, size + 2), size + 2));
            CHECK(!local[0] && holds(local + 1, size, step) && !local[size + 1]);
        }
    }
    barrier();
    CHECK(holds(memory + 3, 4 * MIB + 3, COUNT(sizes) - 1));
    finish();
    free(memory);
    free(local);
}

CASE(put_and_get_every_size, 2, "valgrind any_link") { every_size_with(NULL); }

CASE(put_and_get_every_size_without_single_copy, 2, "valgrind") { every_size_with("single_copy=off"); }

CASE(every_atomic_in_both_widths, 2, "valgrind any_link") {
    static const struct {
        unsigned op;
        int64_t before, operand, after;
    } table[] = {
        {FERRULE_ATOMIC_ADD, -1, 3, 2}, {FERRULE_ATOMIC_AND, 12, 10, 8},  {FERRULE_ATOMIC_OR, 12, 10, 14},
        {FERRULE_ATOMIC_XOR, 12, 10, 6}, {FERRULE_ATOMIC_LAND, 4, 2, 1},  {FERRULE_ATOMIC_LOR, 0, 8, 1},
        {FERRULE_ATOMIC_LXOR, 4, 2, 0}, {FERRULE_ATOMIC_SWAP, 5, -6, -6}, {FERRULE_ATOMIC_MIN, 5, -6, -6},
        {FERRULE_ATOMIC_MAX, -5, 6, 6},
    };
    static uint64_t word;
    start(NULL);
    share_window(&word, 8, FERRULE_ACCESS_ALL, windows);
    struct window *there = &windows[1];
    for (size_t step = 0; !rank && step < 4 * COUNT(table); step++) {
        /* Modes: 64 bits, the low half, the high half, and 64 bits without fetching. */
        int mode = step % 4, shift = mode == 2 ? 32 : 0;
        uint32_t flags = mode == 1 || mode == 2 ? FERRULE_ATOMIC_32BIT : 0;
        uint64_t mask = flags ? UINT32_MAX : UINT64_MAX, others = 0x5a5a5a5a5a5a5a5a & ~(mask << shift);
        __typeof__(*table) row = table[step / 4];
        uint64_t at = there->base + shift / 8, value = others | (row.before & mask) << shift, old = 0, refused = 0;
        OK(put(1, there, 0, &value, 8));
        if (mode == 3) OK(ferrule_atomic_op(engine, peers[1], at, &there->handle, row.op, row.operand, 0, 0, NULL, NULL));
        else OK(ferrule_atomic_fop(engine, peers[1], &old, at, NULL, &there->handle, row.op, row.operand, flags, 0, NULL, NULL));
        OK(ferrule_atomic_cswap(engine, peers[1], &refused, at, NULL, &there->handle, 77, 88, flags, 0, NULL, NULL));
        OK(ferrule_atomic_cswap(engine, peers[1], &value, at, NULL, &there->handle, row.after, 99, flags, 0, NULL, NULL));
        OK(ferrule_flush(engine, peers[1]));
        if (mode != 3) EQUAL(old, row.before & mask);
        EQUAL(refused, row.after & mask);
        OK(get(1, there, 0, &value, 8));
        EQUAL(value, others | 99ull << shift);
    }
    finish();
}

CASE(a_shared_counter_hands_out_each_number_once, 4, "any_link") {
    enum { EACH = 300 };
    static uint64_t word;
    uint64_t sum = 0, sums[4], total = 4 * EACH;
    start(NULL);
    share_window(&word, 8, FERRULE_ACCESS_ALL, windows);
    for (int step = 0; step < EACH; step++) sum += fetch_add(0, &windows[0], 0, 1);
    gather(&sum, 8, sums);
    EQUAL(sums[0] + sums[1] + sums[2] + sums[3], total * (total - 1) / 2);
    if (!rank) EQUAL(word, total);
    finish();
}

CASE(a_sleeping_target_is_served_in_the_background, 2, "valgrind") {
    static uint64_t words[2] = {40};
    start(NULL);
    share_window(words, sizeof words, FERRULE_ACCESS_ALL, windows);
    if (!rank) {
        EQUAL(fetch_add(1, &windows[1], 0, 2), 40);
        OK(put(1, &windows[1], 8, &(uint64_t){7}, 8));
    }
    barrier();
    if (rank) CHECK(words[0] == 42 && words[1] == 7 && counter("requests_served_in_background") == 2);
    finish();
}

CASE(lists_are_gathered_and_scattered, 2, "valgrind any_link") {
    enum { SIZE = 90000 };
    static char memory[SIZE], local[SIZE], packed[SIZE];
    static const size_t lengths[] = {1, 0, 700, 30000, 8, 3, 3, 3, 3, 3, 3, 3, 3, 5000, 40000};
    ferrule_segment_t pieces[COUNT(lengths)];
    size_t total = 0;
    for (size_t each = 0; each < COUNT(lengths); total += lengths[each++])
        pieces[each] = (ferrule_segment_t){local + SIZE - total - lengths[each] - each, lengths[each]};
    start(NULL);
    share_window(memory, SIZE, FERRULE_ACCESS_ALL, windows);
    struct window *there = &windows[!rank];
    fill(packed, total, rank);
    for (size_t each = 0, at = 0; each < COUNT(pieces); at += lengths[each++]) memcpy(pieces[each].address, packed + at, lengths[each]);
    OK(ferrule_putv(engine, peers[!rank], pieces, COUNT(pieces), there->base + 1, &there->handle, 0, FERRULE_ORDER_ANY, NULL, NULL));
    OK(ferrule_flush(engine, peers[!rank]));
    barrier();
    CHECK(holds(memory + 1, total, !rank) && !memory[0] && !memory[total + 1]);
    memset(local, 0, SIZE);
    OK(ferrule_getv(engine, peers[!rank], pieces, COUNT(pieces), there->base + 1, &there->handle, 0, FERRULE_ORDER_ANY, NULL, NULL));
    OK(ferrule_getv(engine, peers[!rank], NULL, 0, there->base, &there->handle, 0, FERRULE_ORDER_ANY, NULL, NULL));
    OK(ferrule_flush(engine, peers[!rank]));
    for (size_t each = 0, at = 0; each < COUNT(pieces); at += lengths[each++]) CHECK(!memcmp(pieces[each].address, packed + at, lengths[each]));
    GIVES(ferrule_putv(engine, peers[!rank], pieces, COUNT(pieces), there->base + SIZE - total + 1, &there->handle, 0, 0, NULL, NULL),
          FERRULE_ERR_OUT_OF_RANGE);
    GIVES(ferrule_putv(engine, peers[!rank], NULL, 1, there->base, &there->handle, 0, 0, NULL, NULL), FERRULE_ERR_INVALID);
    CHECK(counter("puts") == 1 && counter("gets") == 2);
    finish();
}

static void count_status(void *counts, ferrule_endpoint_t endpoint, int status) {
    CHECK(endpoint == peers[1]);
    ((unsigned *)counts)[-status]++;
}

CASE(a_strict_send_follows_the_puts_before_it, 2, "valgrind any_link") {
    enum { PIECES = 400, PIECE = 500 };
    static char memory[PIECES * PIECE];
    unsigned counts[32] = {0};
    start(NULL);
    share_window(memory, sizeof memory, FERRULE_ACCESS_ALL, windows);
    if (!rank) {
        ferrule_descriptor_t *descriptor;
        fill(memory, sizeof memory, 3);
        for (size_t at = 0; at < sizeof memory; at += PIECE)
            OK(ferrule_put(engine, peers[1], memory + at, windows[1].base + at, &windows[0].handle, &windows[1].handle,
                           PIECE, 0, FERRULE_ORDER_ANY, count_status, counts));
        OK(ferrule_alloc(engine, peers[1], FERRULE_ORDER_STRICT, 8, FERRULE_SEND_OWNERSHIP, &descriptor));
        memcpy(descriptor->segments[0].address, (uint32_t[]){8 << 8, 0}, 8);
        CHECK(ferrule_send(engine, peers[1], descriptor, DATA_TAG) >= 0);
        OK(ferrule_flush(engine, peers[1]));
        EQUAL(counts[0], PIECES);
    } else {
        UNTIL(received.total == 1);
        CHECK(holds(memory, sizeof memory, 3));
    }
    finish();
}

CASE(ranges_and_rights_are_enforced, 2, "valgrind any_link") {
    char *readable = mmap(NULL, 64 * KIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), local[16];
    start(NULL);
    share_window(readable, 64 * KIB, FERRULE_ACCESS_REMOTE_READ, windows);
    struct window *there = &windows[!rank];
    GIVES(get(!rank, there, 64 * KIB - 7, local, 8), FERRULE_ERR_OUT_OF_RANGE);
    GIVES(get(!rank, there, -1, local, 1), FERRULE_ERR_OUT_OF_RANGE);
    GIVES(put(!rank, there, 0, local, 1), FERRULE_ERR_ACCESS);
    GIVES(ferrule_atomic_op(engine, peers[!rank], there->base, &there->handle, FERRULE_ATOMIC_ADD, 1, 0, 0, NULL, NULL),
          FERRULE_ERR_ACCESS);
    GIVES(ferrule_put(engine, peers[!rank], local, there->base, &windows[rank].handle, &there->handle, 8, 0, 0, NULL, NULL),
          FERRULE_ERR_OUT_OF_RANGE);
    OK(get(!rank, there, 64 * KIB - 8, memset(local, 1, 8), 8));
    EQUAL(local[7], 0);
    finish();
}

CASE(stale_and_foreign_handles_reach_nothing, 2, "valgrind") {
    static char memory[64 * KIB], local[64 * KIB];
    struct window renewed[2];
    start(NULL);
    share_window(fill(memory, sizeof memory, 1), sizeof memory, FERRULE_ACCESS_ALL, windows);
    GIVES(put(!rank, &windows[rank], 0, local, sizeof local), FERRULE_ERR_OUT_OF_RANGE);
    OK(ferrule_deregister_mem(engine, &windows[rank].handle));
    GIVES(ferrule_deregister_mem(engine, &windows[rank].handle), FERRULE_ERR_INVALID);
    share_window(memory, sizeof memory, FERRULE_ACCESS_ALL, renewed);
    GIVES(put(!rank, &windows[!rank], 0, local, sizeof local), FERRULE_ERR_OUT_OF_RANGE);
    GIVES(put(!rank, &windows[!rank], 0, local, 8), FERRULE_ERR_OUT_OF_RANGE);
    OK(get(!rank, &renewed[!rank], 0, local, sizeof local));
    CHECK(holds(local, sizeof local, 1));
    finish();
}
