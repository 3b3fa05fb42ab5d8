/* fi_msg(3), fi_tagged(3), fi_cq(3) and fi_cntr(3), between endpoints of one process. */
#include "end.h"

static struct end a, b;
static struct fi_context contexts[8];
static char out[MIB], in[MIB];

#define C(index) ((void *)&contexts[index])

static void close_pair(void) { close_end(&b), close_end(&a); }

static ssize_t receive_with(uint64_t flags, uint64_t tag, size_t size, void *context) {
    struct fi_msg_tagged message = {&(struct iovec){in, size}, NULL, 1, ANY, tag, 0, context, 0};
    return fi_trecvmsg(b.ep, &message, flags);
}

static ssize_t send_with(uint64_t flags, uint64_t tag, size_t size, void *context) {
    struct fi_msg_tagged message = {&(struct iovec){out, size}, NULL, 1, 0, tag, 0, context, 0};
    return fi_tsendmsg(a.ep, &message, flags);
}

static void post_shared(char *start, size_t size, void *context) {
    OK(fi_recvmsg(b.ep, &(struct fi_msg){&(struct iovec){start, size}, NULL, 1, ANY, context, 0}, FI_MULTI_RECV));
}

TEST(an_entry_has_the_flags_length_tag_and_data) {
    open_pair((struct wishes){.counts_nothing = true}, &a, &b);
    uint64_t tag = 0xfedcba9876543210;
    OK(fi_recv(b.ep, in, 100, NULL, ANY, C(0)));
    OK(fi_trecv(b.ep, in, 100, NULL, ANY, tag | 0xf0f, 0xf0f, C(1)));
    OK(fi_tinject(a.ep, out, 1, 0, tag ^ 1ull << 63));
    OK(fi_tsenddata(a.ep, out, 7, NULL, 0xffffffff, 0, tag, C(2)));
    EQUAL(expect(&a, C(2), 0).flags, FI_TAGGED | FI_SEND);
    entry found = expect(&b, C(1), 0);
    CHECK(found.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA) && found.len == 7);
    CHECK(found.tag == tag && found.data == 0xffffffff);
    OK(fi_send(a.ep, NULL, 0, NULL, 0, C(3)));
    EQUAL(expect(&a, C(3), 0).flags, FI_MSG | FI_SEND);
    found = expect(&b, C(0), 0);
    CHECK(found.flags == (FI_MSG | FI_RECV) && found.len == 0);
    OK(fi_injectdata(a.ep, out, 3, 0, 0));
    OK(fi_recv(b.ep, in, 100, NULL, ANY, C(0)));
    EQUAL(expect(&b, C(0), 0).flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
    expect_nothing(&a);
    EQUAL(fi_inject(a.ep, out, a.info->tx_attr->inject_size + 1, 0), -FI_EMSGSIZE);
    EQUAL(fi_send(a.ep, NULL, 1, NULL, 0, NULL), -FI_EINVAL);
    EQUAL(send_with(FI_FENCE, 0, 0, NULL), -FI_EBADFLAGS);
    close_pair();
}

TEST(each_format_of_entry_has_its_own_size) {
    size_t words[] = {[FI_CQ_FORMAT_CONTEXT] = 1, [FI_CQ_FORMAT_MSG] = 3, [FI_CQ_FORMAT_DATA] = 5, [FI_CQ_FORMAT_TAGGED] = 6};
    for (enum fi_cq_format format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        open_pair((struct wishes){.format = format}, &a, &b);
        void *room[20];
        fi_addr_t sources[2] = {0};
        for (size_t at = 0; at < COUNT(room); at++) room[at] = room;
        for (int at = 0; at < 3; at++) OK(fi_send(a.ep, out, 1, NULL, 0, C(at)));
        EQUAL(fi_cq_readfrom(a.cq, room, 2, sources), 2);
        CHECK(room[0] == C(0) && room[words[format]] == C(1) && room[2 * words[format]] == room);
        CHECK(sources[1] == FI_ADDR_NOTAVAIL);
        close_pair();
    }
}

TEST(a_message_that_is_too_long_is_an_error_with_its_overflow) {
    open_pair((struct wishes){0}, &a, &b);
    for (size_t size = 10; size <= MIB; size *= 10) {
        OK(fi_trecv(b.ep, memset(in, 0, size), size - 3, NULL, ANY, 5, 0, C(0)));
        OK(fi_tsenddata(a.ep, fill(out, size, 1), size, NULL, 9, 0, 5, C(1)));
        entry found = expect(&b, C(0), FI_ETRUNC);
        CHECK(found.len == size - 3 && found.olen == 3 && found.tag == 5 && found.data == 9);
        CHECK(holds(in, size - 3, 1) && !in[size - 3]);
        CHECK(strstr(fi_cq_strerror(b.cq, found.prov_errno, found.err_data, NULL, 0), "longer than the buffer"));
        expect(&a, C(1), 0);
    }
    CHECK(fi_cntr_readerr(b.counter) == 6 && fi_cntr_read(b.counter) == 0 && fi_cntr_read(a.counter) == 6);
    close_pair();
}

TEST(vectors_of_unlike_shapes_meet) {
    open_pair((struct wishes){0}, &a, &b);
    for (size_t unit = 1; unit <= 100000; unit *= 10) {
        struct iovec from[] = {{out, 3 * unit}, {NULL, 0}, {out + 3 * unit, 4 * unit}};
        struct iovec into[] = {{in + 8 * unit, unit}, {in, 0}, {in, 7 * unit}};
        fill(out, 7 * unit, unit), memset(in, 0, 9 * unit);
        OK(fi_tsendv(a.ep, from, NULL, 3, 0, 1, C(0)));
        OK(fi_trecvv(b.ep, into, NULL, 3, ANY, 1, 0, C(1)));
        // The lists are the application's again at once.
        memset(from, 0xff, sizeof from), memset(into, 0xff, sizeof into);
        EQUAL(expect(&b, C(1), 0).len, 7 * unit);
        CHECK(!memcmp(in + 8 * unit, out, unit) && !memcmp(in, out + unit, 6 * unit) && !in[6 * unit]);
        expect(&a, C(0), 0);
    }
    EQUAL(fi_sendv(a.ep, (struct iovec[99]){0}, NULL, a.info->tx_attr->iov_limit + 1, 0, NULL), -FI_EINVAL);
    close_pair();
}

TEST(a_directed_receive_names_one_endpoint_of_a_process) {
    for (int is_directed = 0; is_directed < 2; is_directed++) {
        open_pair((struct wishes){.caps = FI_TAGGED | (is_directed ? FI_DIRECTED_RECV : 0)}, &a, &b);
        struct end c = open_end((struct wishes){0});
        insert(&c, b.name), insert(&c, a.name);
        OK(fi_trecv(b.ep, in, 8, NULL, insert(&b, c.name), 0, 0, C(0)));
        OK(fi_tinject(c.ep, "for a", 6, 1, 0));
        OK(fi_tinject(a.ep, "from a", 7, 0, 0));
        OK(fi_tinject(c.ep, "from c", 7, 0, 0));
        expect(&b, C(0), 0);
        CHECK(!strcmp(in, is_directed ? "from c" : "from a"));
        close_end(&c), close_pair();
    }
}

TEST(a_peek_may_claim_or_discard) {
    open_pair((struct wishes){.mode = FI_CONTEXT}, &a, &b);
    OK(receive_with(FI_PEEK, 1, 0, C(0)));
    expect(&b, C(0), FI_ENOMSG);
    size_t sizes[] = {8, MIB};
    for (size_t at = 0; at < COUNT(sizes); at++) {
        size_t size = sizes[at];
        fill(out, size, 2), memset(in, 0, size);
        for (size_t less = 0; less < 4; less++) OK(fi_tsenddata(a.ep, out, size - less, NULL, less, 0, 1, C(7)));
        OK(fi_tinject(a.ep, NULL, 0, 0, 2));
        OK(receive_with(0, 2, 0, C(0)));
        expect(&b, C(0), 0);
        uint64_t ways[] = {FI_PEEK, FI_PEEK | FI_CLAIM, FI_PEEK | FI_DISCARD, FI_PEEK | FI_CLAIM};
        for (size_t way = 0; way < COUNT(ways); way++) {
            OK(receive_with(ways[way], 1, size, C(way)));
            entry found = expect(&b, C(way), 0);
            size_t less = way ? way - 1 : 0;
            CHECK(found.len == size - less && found.data == less && found.tag == 1 && !found.buf && !in[1]);
        }
        OK(receive_with(0, 1, size, C(4)));
        EQUAL(expect(&b, C(4), 0).len, size - 3);
        OK(receive_with(FI_CLAIM | FI_DISCARD, 1, 0, C(3)));
        expect(&b, C(3), 0);
        OK(receive_with(FI_CLAIM, 1, size, C(1)));
        CHECK(expect(&b, C(1), 0).len == size && holds(in, size, 2));
        OK(receive_with(FI_CLAIM, 1, size, C(1)));
        expect(&b, C(1), FI_EINVAL);
        for (int sends = 0; sends < 4; sends++) expect(&a, C(7), 0);
    }
    EQUAL(receive_with(FI_DISCARD, 1, 0, C(0)), -FI_EBADFLAGS);
    EQUAL(receive_with(FI_PEEK | FI_CLAIM, 1, 0, NULL), -FI_EINVAL);
    close_pair();
}

TEST(a_cancel_ends_one_unmatched_receive) {
    for (int owns_contexts = 0; owns_contexts < 2; owns_contexts++) {
        open_pair((struct wishes){.mode = owns_contexts ? FI_CONTEXT : 0}, &a, &b);
        for (int at = 0; at < 3; at++) OK(fi_trecv(b.ep, in, 8, NULL, ANY, 0, 0, C(at)));
        post_shared(in, 1000, C(3));
        OK(fi_recv(b.ep, in, 8, NULL, ANY, C(4)));
        OK(fi_cancel(&a.ep->fid, C(0)) | fi_cancel(&b.ep->fid, C(5)));
        expect_nothing(&a), expect_nothing(&b);
        OK(fi_cancel(&b.ep->fid, C(0)));
        EQUAL(expect(&b, C(0), FI_ECANCELED).flags, FI_TAGGED | FI_RECV);
        OK(fi_cancel(&b.ep->fid, C(3)));
        CHECK(expect(&b, C(3), FI_ECANCELED).flags & FI_MULTI_RECV);
        OK(fi_tinject(a.ep, out, 8, 0, 0) | fi_inject(a.ep, out, 8, 0));
        expect(&b, C(1), 0), expect(&b, C(4), 0);
        OK(fi_cancel(&b.ep->fid, C(1)));
        expect_nothing(&b);
        close_pair();
    }
}

TEST(a_multi_receive_buffer_is_packed_and_released_in_order) {
    open_pair((struct wishes){0}, &a, &b);
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){100}, sizeof(size_t)));
    OK(fi_inject(a.ep, fill(out, MIB, 3), 401, 0));
    expect_nothing(&b);
    post_shared(in, 1000, C(0));
    OK(fi_recv(b.ep, in + 1000, 1000, NULL, ANY, C(1)));
    post_shared(in + 2000, 1000, C(2)), post_shared(in + 3000, 300 * KIB, C(3)), post_shared(in + 500 * KIB, 200, C(4));
    struct {
        size_t size, place;
        int context;
        uint64_t released;
    } steps[] = {{401, 0, 0, 0}, {499, 401, 0, 0}, {1, 900, 0, FI_MULTI_RECV}, {5, 1000, 1, 0}, {600, 2000, 2, 0}};
    for (size_t at = 0; at < COUNT(steps); at++) {
        if (at) OK(fi_inject(a.ep, out, steps[at].size, 0));
        entry found = expect(&b, C(steps[at].context), 0);
        CHECK(found.flags == (FI_MSG | FI_RECV | steps[at].released) && found.len == steps[at].size);
        CHECK((steps[at].context == 1 || found.buf == in + steps[at].place) && holds(in + steps[at].place, found.len, 3));
    }
    // It does not fit the rest of one buffer. In the next, a short message may overtake it, but not the release.
    OK(fi_send(a.ep, out, 300 * KIB - 150, NULL, 0, C(5)) | fi_inject(a.ep, out, 60, 0));
    EQUAL(expect(&b, C(2), 0).flags, FI_MULTI_RECV);
    CHECK(!(expect(&b, C(3), 0).flags & FI_MULTI_RECV) && expect(&b, C(3), 0).flags & FI_MULTI_RECV);
    CHECK(holds(in + 3000, 300 * KIB - 150, 3) && holds(in + 3000 + 300 * KIB - 150, 60, 3));
    OK(fi_inject(a.ep, out, 201, 0));
    entry found = expect(&b, C(4), FI_ETRUNC);
    CHECK(found.olen == 1 && found.flags & FI_MULTI_RECV);
    close_pair();
}

TEST(selective_completion_hides_successes_but_counts_them) {
    open_pair((struct wishes){.bind_flags = FI_SELECTIVE_COMPLETION}, &a, &b);
    OK(fi_trecv(b.ep, in, 8, NULL, ANY, 0, 0, C(0)) | fi_tsend(a.ep, out, 8, NULL, 0, 0, C(0)));
    OK(receive_with(0, 0, MIB, C(1)) | send_with(0, 0, MIB, C(1)));
    OK(fi_cntr_wait(b.counter, 2, -1) | fi_cntr_wait(a.counter, 2, -1));
    expect_nothing(&a), expect_nothing(&b);
    OK(receive_with(FI_COMPLETION, 0, 8, C(2)) | send_with(FI_COMPLETION | FI_INJECT, 0, 8, C(3)));
    expect(&b, C(2), 0), expect(&a, C(3), 0);
    OK(receive_with(0, 0, 1, C(4)) | fi_tinject(a.ep, out, 8, 0, 0));
    EQUAL(fi_cntr_wait(b.counter, 4, -1), -FI_EAVAIL);
    expect(&b, C(4), FI_ETRUNC);
    EQUAL(fi_cntr_wait(b.counter, 4, 1), -FI_ETIMEDOUT);
    EQUAL(fi_cntr_read(a.counter), 4);
    post_shared(in, 70, C(5));
    OK(fi_inject(a.ep, out, 1, 0) | fi_inject(a.ep, out, 60, 0));
    CHECK(expect(&b, C(5), 0).flags & FI_MULTI_RECV);
    OK(fi_cntr_set(b.counter, 10) | fi_cntr_add(b.counter, 5) | fi_cntr_seterr(b.counter, 2) | fi_cntr_adderr(b.counter, 1));
    CHECK(fi_cntr_read(b.counter) == 15 && fi_cntr_readerr(b.counter) == 3);
    close_pair();
}

TEST(a_send_can_wait_for_its_match) {
    open_pair((struct wishes){0}, &a, &b);
    OK(send_with(FI_MATCH_COMPLETE | FI_INJECT, 0, 8, (fill(out, 8, 4), C(0))));
    memset(out, 0, 8);
    OK(send_with(FI_DELIVERY_COMPLETE, 1, 8, C(1)));
    expect(&a, C(1), 0), expect_nothing(&a);
    OK(receive_with(0, 0, 8, C(2)));
    expect(&a, C(0), 0), expect(&b, C(2), 0);
    CHECK(holds(in, 8, 4));
    close_pair();
}

TEST(a_closed_endpoint_leaves_its_buffers_alone_and_the_others_working) {
    open_pair((struct wishes){0}, &a, &b);
    OK(fi_trecv(b.ep, memset(in, 0, 1000), 8, NULL, ANY, 0, 0, C(0)));
    post_shared(in + 8, 900, C(1));
    OK(fi_tsend(a.ep, fill(out, MIB, 5), MIB, NULL, 0, 1, C(2)));
    expect_nothing(&a);
    OK(fi_close(&b.ep->fid));
    b.ep = NULL;
    expect(&a, C(2), FI_ECONNRESET);
    struct end c = open_end((struct wishes){.beside = &a});
    OK(fi_trecv(c.ep, in + 1000, 8, NULL, ANY, 0, 0, C(3)));
    OK(fi_tinject(a.ep, out, 8, 0, 0) | fi_inject(a.ep, out, 8, 0) | fi_tinject(a.ep, out, 3, insert(&a, c.name), 0));
    EQUAL(expect(&c, C(3), 0).len, 3);
    expect_nothing(&b);
    CHECK(!memcmp(in, (char[1000]){0}, 1000));
    close_end(&c), close_pair();
}
