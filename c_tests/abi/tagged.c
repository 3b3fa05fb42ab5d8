/* Tagged messages. */
#include "harness.h"

static const ferrule_tag_t EXACT = {0, 0}, EVERY_BIT = {UINT64_MAX, UINT32_MAX};
static char out[2 * MIB], in[2 * MIB + 1];
static ferrule_tagged_status_t found = {.size = sizeof found};

static ferrule_tag_t tag(uint64_t low) { return (ferrule_tag_t){low, UINT32_MAX}; }

static ferrule_request_t isend(int to, uint64_t low, size_t size, uint32_t flags) {
    ferrule_request_t request;
    OK(ferrule_tagged_isend(engine, peers[to], tag(low), out, size, flags, &request));
    return request;
}

static ferrule_request_t irecv(ferrule_endpoint_t from, uint64_t low, size_t capacity) {
    ferrule_request_t request;
    OK(ferrule_tagged_irecv(engine, from, tag(low), EXACT, in, capacity, &request));
    return request;
}

static int wait_for(ferrule_request_t request) { return ferrule_tagged_wait(engine, request, -1, &found); }

static void send_across_each_limit(const char *settings) {
    ferrule_tagged_limits_t limits = {.size = sizeof limits};
    const char *protocols[] = {"tiny_bytes", "short_bytes", "eager_bytes", "rendezvous_bytes"};
    start(settings);
    OK(ferrule_tagged_limits(engine, peers[!rank], &limits));
    CHECK(!settings || (limits.tiny_limit == 8 && limits.short_limit == 100 && limits.send_eager_limit == 70 * KIB));
    size_t edges[] = {limits.tiny_limit, limits.short_limit, limits.send_eager_limit, sizeof out - 1};
    for (size_t step = 0; step < 8; step++) {
        size_t size = edges[step / 2] + step % 2;
        const char *protocol = protocols[step < 7 ? (step + 1) / 2 : 3];
        uint64_t before = counter(protocol);
        ferrule_request_t request = irecv(peers[!rank], step, size);
        OK(ferrule_tagged_send(engine, peers[!rank], tag(step), fill(out, size, step), size, 0));
        GIVES(wait_for(request), 1);
        CHECK(found.peer == peers[!rank] && found.tag.low == step && found.tag.high == UINT32_MAX);
        CHECK(found.length == size && found.delivered == size && holds(in, size, step));
        EQUAL(counter(protocol) - before, size);
    }
    EQUAL(counter("registrations"), 0);
    finish();
}

CASE(each_protocol_carries_its_sizes, 2, "any_link valgrind") { send_across_each_limit(NULL); }

CASE(the_limits_can_be_set, 2, "") { send_across_each_limit("tiny_limit=8 short_limit=100 send_eager_limit=70K"); }

CASE(a_rendezvous_may_pull_on_one_host, 2, "") {
    send_across_each_limit("tiny_limit=8 short_limit=100 send_eager_limit=70K single_copy_sends=on");
}

CASE(a_claimed_message_is_truncated_and_only_then_its_sender_completes, 2, "any_link valgrind") {
    start(NULL);
    for (size_t size = 2; size < sizeof out; size *= 30) {
        ferrule_request_t request = 0;
        ferrule_message_t message = 0;
        fill(out, size, size);
        memset(in, 0, size);
        if (!rank) {
            request = isend(1, size, size, FERRULE_TAGGED_SYNCHRONOUS);
            GIVES(ferrule_tagged_wait(engine, request, 20, NULL), 0);
            UNTIL(received.total);
            GIVES(ferrule_tagged_test(engine, request, NULL), 0);
            GIVES(ferrule_tagged_cancel(engine, request), 0);
            received.total = 0;
            barrier();
            GIVES(wait_for(request), 1);
            continue;
        }
        UNTIL(ferrule_tagged_probe(engine, FERRULE_ANY_SOURCE, EXACT, EVERY_BIT, &found, &message));
        CHECK(found.length == size && found.peer == peers[0]);
        GIVES(ferrule_tagged_probe(engine, peers[0], tag(size), EXACT, NULL, NULL), 0);
        send_numbered(0, 8);
        OK(ferrule_flush(engine, peers[0]));
        barrier();
        OK(ferrule_tagged_imrecv(engine, message, in, size / 2, &request));
        GIVES(wait_for(request), FERRULE_ERR_TRUNCATED);
        CHECK(found.length == size && found.delivered == size / 2 && holds(in, size / 2, size) && !in[size / 2]);
        GIVES(ferrule_tagged_imrecv(engine, message, in, size, &request), FERRULE_ERR_INVALID);
    }
    finish();
}

CASE(bad_tagged_arguments_are_refused_and_lose_nothing, 1, "valgrind") {
    ferrule_request_t request;
    start(NULL);
    GIVES(ferrule_tagged_isend(engine, peers[0], EXACT, NULL, 1, 0, &request), FERRULE_ERR_INVALID);
    GIVES(ferrule_tagged_isend(engine, peers[0], EXACT, out, 1, 2, &request), FERRULE_ERR_INVALID);
    GIVES(ferrule_tagged_isend(engine, peers[0], EXACT, out, 1, 0, NULL), FERRULE_ERR_INVALID);
    GIVES(ferrule_tagged_send(engine, FERRULE_ANY_SOURCE, EXACT, out, 1, 0), FERRULE_ERR_INVALID);
    GIVES(ferrule_tagged_irecv(engine, 77, EXACT, EXACT, in, 1, &request), FERRULE_ERR_INVALID);
    GIVES(ferrule_tagged_irecv(engine, FERRULE_NO_ENDPOINT, EXACT, EXACT, in, 1, &request), FERRULE_ERR_INVALID);
    request = irecv(peers[0], 1, 1);
    GIVES(ferrule_tagged_cancel(engine, request), 1);
    GIVES(ferrule_tagged_test(engine, request, &(ferrule_tagged_status_t){0}), FERRULE_ERR_INVALID);
    GIVES(wait_for(request), FERRULE_ERR_CANCELLED);
    GIVES(wait_for(request), FERRULE_ERR_INVALID);
    GIVES(ferrule_tagged_cancel(engine, 0), FERRULE_ERR_INVALID);
    irecv(FERRULE_ANY_SOURCE, 1, 1);
    finish();
}

CASE(a_death_ends_the_tagged_requests_that_need_the_peer, 2, "any_link") {
    start(NULL);
    if (rank) {
        OK(ferrule_tagged_send(engine, peers[0], tag(1), "last words", 11, 0));
        isend(0, 2, sizeof out, 0);
        barrier();
        die();
    }
    UNTIL(ferrule_tagged_probe(engine, peers[1], tag(1), EXACT, NULL, NULL));
    ferrule_request_t send = isend(1, 3, sizeof out, 0), never = irecv(peers[1], 4, 1);
    barrier();
    GIVES(wait_for(send), FERRULE_ERR_PEER_LOST);
    CHECK(strstr(ferrule_last_error(), "lost process"));
    GIVES(wait_for(never), FERRULE_ERR_PEER_LOST);
    GIVES(wait_for(irecv(peers[1], 2, sizeof out)), FERRULE_ERR_PEER_LOST);
    CHECK(wait_for(irecv(peers[1], 1, 11)) == 1 && !strcmp(in, "last words"));
    OK(ferrule_finalize(engine));
}

static int receive_any(uint64_t low, size_t capacity) {
    return ferrule_tagged_recv(engine, FERRULE_ANY_SOURCE, tag(low), EXACT, in, capacity, &found);
}

CASE(a_blocking_receive_waits_for_its_message, 2, "valgrind") {
    start(NULL);
    if (rank) {
        OK(ferrule_tagged_send(engine, peers[0], tag(1), "early", 6, 0));
        OK(ferrule_tagged_send(engine, peers[0], tag(2), fill(out, MIB, 2), MIB, FERRULE_TAGGED_SYNCHRONOUS));
    } else {
        OK(receive_any(2, sizeof in));
        CHECK(found.peer == peers[1] && found.length == MIB && holds(in, MIB, 2));
        GIVES(ferrule_tagged_recv(engine, peers[1], tag(1), EXACT, NULL, 6, NULL), FERRULE_ERR_INVALID);
        GIVES(ferrule_tagged_recv(engine, peers[1], tag(1), EXACT, in, 6, &(ferrule_tagged_status_t){0}),
              FERRULE_ERR_INVALID);
        GIVES(receive_any(1, 3), FERRULE_ERR_TRUNCATED);
        CHECK(found.length == 6 && found.delivered == 3 && !memcmp(in, "ear", 3));
    }
    finish();
}

CASE(a_receive_from_any_source_ends_once_a_death_leaves_no_peer, 3, "") {
    start(NULL);
    if (rank) OK(ferrule_tagged_send(engine, peers[0], tag(1), "last words", 11, 0));
    if (rank == 1) die();
    if (rank == 2) {
        OK(receive_any(2, 0));
        OK(ferrule_tagged_send(engine, peers[0], tag(3), "", 1, 0));
        die();
    }
    UNTIL(errors.count);
    ferrule_request_t request = irecv(FERRULE_ANY_SOURCE, 3, 1);
    GIVES(ferrule_tagged_wait(engine, request, 20, NULL), 0);
    OK(ferrule_tagged_send(engine, peers[2], tag(2), "", 0, 0));
    GIVES(wait_for(request), 1);
    GIVES(receive_any(4, 1), FERRULE_ERR_PEER_LOST);
    CHECK(strstr(ferrule_last_error(), "lost process"));
    GIVES(ferrule_tagged_test(engine, irecv(FERRULE_ANY_SOURCE, 4, 1), NULL), FERRULE_ERR_PEER_LOST);
    for (int each = 0; each < 2; each++) OK(receive_any(1, 11));
    OK(ferrule_del_procs(engine, 2, &peers[1]));
    GIVES(ferrule_tagged_wait(engine, irecv(FERRULE_ANY_SOURCE, 4, 1), 20, NULL), 0);
    OK(ferrule_finalize(engine));
}

CASE(a_receive_from_any_source_ends_when_its_only_caller_dies, 2, "") {
    open_engine(NULL);
    OK(add_ranks(rank ? 1 : 0));
    if (rank) {
        OK(ferrule_tagged_send(engine, peers[0], tag(1), "", 0, FERRULE_TAGGED_SYNCHRONOUS));
        die();
    }
    OK(receive_any(1, 0));
    GIVES(receive_any(2, 0), FERRULE_ERR_PEER_LOST);
    GIVES(ferrule_tagged_wait(engine, irecv(FERRULE_ANY_SOURCE, 2, 0), 20, NULL), 0);
    OK(ferrule_finalize(engine));
}

CASE(finalize_finishes_tagged_sends_or_gives_up, 2, "any_link") {
    start("linger_ms=3000");
    if (!rank) {
        fill(out, sizeof out, 1);
        isend(1, 1, sizeof out, 0), isend(1, 2, sizeof out, 0);
        GIVES(ferrule_finalize(engine), FERRULE_ERR_TIMED_OUT);
        return;
    }
    CHECK(wait_for(irecv(peers[0], 1, sizeof out)) == 1 && holds(in, sizeof out, 1));
    GIVES(wait_for(irecv(peers[0], 3, 1)), FERRULE_ERR_PEER_LOST);
    OK(ferrule_finalize(engine));
}

CASE(tagged_messages_move_while_their_receiver_computes, 2, "any_link") {
    start(NULL);
    ferrule_request_t request = rank ? irecv(peers[0], 2, sizeof out) : 0;
    fill(out, sizeof out, 3);
    if (!rank) OK(ferrule_tagged_send(engine, peers[1], tag(1), out, 40 * KIB, 0));
    if (!rank) OK(ferrule_tagged_send(engine, peers[1], tag(2), out, sizeof out, 0));
    barrier();
    CHECK(!rank || (wait_for(request) == 1 && holds(in, sizeof out, 3) && wait_for(irecv(peers[0], 1, MIB)) == 1));
    finish();
}

CASE(tiny_messages_do_not_pile_up_without_end_while_their_receiver_computes, 2, "") {
    enum { COUNT = 100000, HELD = MIB / 128 };
    static ferrule_request_t sends[COUNT];
    start("unexpected_limit=1m");
    for (int step = 0; !rank && step < COUNT; step++) sends[step] = isend(1, step, 8, 0);
    barrier();
    for (int naps = 0; rank && naps < 10;) {
        usleep(50000);
        naps += counter("unexpected_messages") >= HELD;
    }
    EQUAL(counter("unexpected_messages"), rank ? HELD : 0);
    for (int step = 0; step < COUNT; step++) GIVES(wait_for(rank ? irecv(peers[0], step, 8) : sends[step]), 1);
    finish();
}

CASE(a_sender_that_has_finalized_is_not_lost_for_want_of_credit, 2, "") {
    start(NULL);
    if (!rank) OK(ferrule_tagged_send(engine, peers[1], tag(1), out, 8 * KIB, 0));
    if (!rank) OK(ferrule_finalize(engine));
    barrier();
    if (!rank) return;
    GIVES(wait_for(irecv(FERRULE_ANY_SOURCE, 1, MIB)), 1);
    CHECK(ferrule_progress(engine) >= 0 && !errors.count);
    OK(ferrule_finalize(engine));
}
