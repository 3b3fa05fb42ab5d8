/* What MPI promises of point-to-point calls, for any even number of ranks. Even ranks send to the next. */
#include "job.h"

#include <pthread.h>

#define EACH_SIZE(size) for (int size = 0; size < 3 * MIB; size = size * 9 + 5)
#define PEER (rank ^ 1)
#define SENDS (rank % 2 == 0)
#define IGNORE MPI_STATUS_IGNORE

static char out[3 * MIB], in[3 * MIB + 1];

static int count_of(const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

static void meet(void) { MPI_Sendrecv(NULL, 0, MPI_BYTE, PEER, 999, NULL, 0, MPI_BYTE, PEER, 999, WORLD, IGNORE); }

static void synchronous(void) {
    EACH_SIZE(size) {
        MPI_Request request;
        int done = 0;
        if (SENDS) MPI_Issend(fill(out, size, size), size, MPI_BYTE, PEER, 1, WORLD, &request);
        else MPI_Probe(PEER, 1, WORLD, IGNORE);
        meet();
        if (SENDS) MPI_Test(&request, &done, IGNORE);
        CHECK(!done);
        meet();
        if (SENDS) MPI_Wait(&request, IGNORE);
        else MPI_Recv(in, size, MPI_BYTE, PEER, 1, WORLD, IGNORE);
        CHECK(SENDS || holds(in, size, size));
    }
}

/* By each of receive, posted receive and late receive. */
static void truncation(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int way = 0; way < 3; way++) EACH_SIZE(size) {
        MPI_Request request;
        MPI_Status status;
        int room = size * 2 / 3, error;
        memset(in, 0x55, size + 1);
        if (!SENDS && way == 1) MPI_Irecv(in, room, MPI_BYTE, PEER, 2, WORLD, &request);
        meet();
        if (SENDS) {
            EQUAL(MPI_Send(fill(out, size + 1, size), size + 1, MPI_BYTE, PEER, 2, WORLD), MPI_SUCCESS);
            continue;
        }
        if (way == 2) MPI_Probe(PEER, 2, WORLD, IGNORE);
        MPI_Error_class(way == 1 ? MPI_Wait(&request, &status) : MPI_Recv(in, room, MPI_BYTE, PEER, 2, WORLD, &status), &error);
        CHECK(error == MPI_ERR_TRUNCATE && status.MPI_SOURCE == PEER && holds(in, room, size));
        for (int at = room; at <= size; at++) EQUAL(in[at], 0x55);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Between hosts, MPI_Test and MPI_Wait take short messages from the eager ring themselves. */
static void polled_receives(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int round = 0; round < 240; round++) {
        MPI_Request requests[2], barrier;
        MPI_Status status = {.MPI_ERROR = 77};
        int size = round * 37 % 1500 + 1, is_short = round % 7 == 6, by_test = round % 2, order = round % 3 == 2;
        int other = -1, done = 0, error = MPI_SUCCESS;
        if (SENDS) {
            meet();
            MPI_Send(&round, 1, MPI_INT, PEER, order ? 4 : 5, WORLD);
            /* The message comes only once the receiver's polls have moved a collective along. */
            if (round % 40 == 1) MPI_Ibarrier(WORLD, &barrier), MPI_Wait(&barrier, IGNORE);
            MPI_Isend(fill(out, size, round), size, MPI_BYTE, PEER, 3, WORLD, &requests[0]);
            by_test ? MPI_Test(&requests[0], &done, IGNORE) : MPI_Wait(&requests[0], IGNORE);
            MPI_Wait(&requests[0], IGNORE);
            continue;
        }
        memset(in, 0x55, size + 1);
        MPI_Irecv(&other, 1, MPI_INT, PEER, order ? 4 : 5, WORLD, &requests[1]);
        MPI_Irecv(in, size - is_short, MPI_BYTE, order ? MPI_ANY_SOURCE : PEER, 3, WORLD, &requests[0]);
        meet();
        if (round % 40 == 1) MPI_Ibarrier(WORLD, &barrier);
        while (by_test && !done) error = MPI_Test(&requests[0], &done, &status);
        if (!by_test) error = MPI_Wait(&requests[0], &status);
        MPI_Error_class(error, &error);
        CHECK(error == (is_short ? MPI_ERR_TRUNCATE : MPI_SUCCESS) && requests[0] == MPI_REQUEST_NULL);
        CHECK(status.MPI_SOURCE == PEER && status.MPI_TAG == 3 && holds(in, size - is_short, round));
        CHECK(in[size - is_short] == 0x55 && (is_short || (count_of(&status) == size && status.MPI_ERROR == 77)));
        MPI_Wait(&requests[1], &status);
        CHECK(other == round && status.MPI_TAG == (order ? 4 : 5));
        if (round % 40 == 1) MPI_Wait(&barrier, IGNORE);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void wildcards(void) {
    enum { MANY = 40 };
    int got[MANY], *largest, found;
    MPI_Request requests[MANY];
    MPI_Status statuses[MANY];
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest, &found);
    for (int is_posted = 0; is_posted < 2; is_posted++) {
        for (int at = 0; SENDS && !is_posted && at < MANY; at++) MPI_Send(&at, 1, MPI_INT, PEER, *largest, WORLD);
        MPI_Barrier(WORLD);
        for (int at = 0; !SENDS && at < MANY; at++)
            MPI_Irecv(&got[at], 1, MPI_INT, at % 2 ? PEER : MPI_ANY_SOURCE, at % 3 ? *largest : MPI_ANY_TAG, WORLD, &requests[at]);
        /* No wildcard may take the barrier's messages. */
        MPI_Barrier(WORLD);
        for (int at = 0; SENDS && is_posted && at < MANY; at++) MPI_Send(&at, 1, MPI_INT, PEER, *largest, WORLD);
        if (!SENDS) MPI_Waitall(MANY, requests, statuses);
        for (int at = 0; !SENDS && at < MANY; at++)
            CHECK(got[at] == at && statuses[at].MPI_TAG == *largest && statuses[at].MPI_SOURCE == PEER && count_of(&statuses[at]) == 4);
    }
    MPI_Barrier(WORLD);
}

static void probes(void) {
    EACH_SIZE(size) {
        MPI_Request requests[2];
        MPI_Message message;
        MPI_Status status;
        if (SENDS) {
            MPI_Isend(fill(out, size, size), size, MPI_BYTE, PEER, 3, WORLD, &requests[0]);
            MPI_Isend("later", 6, MPI_BYTE, PEER, 3, WORLD, &requests[1]);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            continue;
        }
        for (int found = 0; !found;) MPI_Iprobe(MPI_ANY_SOURCE, 3, WORLD, &found, &status);
        CHECK(count_of(&status) == size && status.MPI_SOURCE == PEER);
        MPI_Mprobe(PEER, MPI_ANY_TAG, WORLD, &message, &status);
        CHECK(count_of(&status) == size && status.MPI_TAG == 3);
        MPI_Recv(in, 6, MPI_BYTE, PEER, 3, WORLD, IGNORE);
        CHECK(!strcmp(in, "later"));
        message = MPI_Message_f2c(MPI_Message_c2f(message));
        MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
        CHECK(message == MPI_MESSAGE_NULL && count_of(&status) == size && holds(in, size, size));
    }
}

static void cancelling(void) {
    for (int round = 0; round < 20; round++) {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        int got[2] = {-1, -1}, cancelled[2];
        for (int at = 0; at < 2; at++) MPI_Irecv(&got[at], 1, MPI_INT, PEER, 4, WORLD, &requests[at]);
        MPI_Fint handle = MPI_Request_c2f(requests[0]);
        CHECK(handle < 10 && MPI_Request_f2c(handle) == requests[0]);
        MPI_Cancel(&requests[0]);
        meet();
        MPI_Ssend(&round, 1, MPI_INT, PEER, 4, WORLD);
        meet();
        MPI_Cancel(&requests[1]);
        MPI_Waitall(2, requests, statuses);
        for (int at = 0; at < 2; at++) MPI_Test_cancelled(&statuses[at], &cancelled[at]);
        CHECK(cancelled[0] && !cancelled[1] && got[0] == -1 && got[1] == round);
    }
}

static void persistent(void) {
    static char attached[8 * MIB];
    __typeof__(MPI_Send_init) *const modes[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    MPI_Buffer_attach(attached, sizeof attached);
    for (size_t mode = 0; mode < 2 * COUNT(modes); mode++) for (int count = 1; count < 200000; count *= 50) {
        int *ints = (int *)(SENDS ? out : in), stride = 1 + mode % 2;
        MPI_Datatype type;
        MPI_Request request;
        MPI_Type_vector(count, 1, stride, MPI_INT, &type);
        MPI_Type_commit(&type);
        if (SENDS) modes[mode / 2](ints, 1, type, PEER, 5, WORLD, &request);
        else MPI_Recv_init(ints, 1, type, PEER, 5, WORLD, &request);
        MPI_Type_free(&type);
        for (int round = 0; round < 3; round++) {
            for (int at = 0; at < count * stride; at++) ints[at] = SENDS ? at + round : -1;
            if (!SENDS) MPI_Start(&request);
            meet();
            if (SENDS) MPI_Startall(1, &request);
            MPI_Wait(&request, IGNORE);
            for (int at = 0; !SENDS && at < count * stride; at++) EQUAL(ints[at], at % stride ? -1 : at + round);
        }
        MPI_Request_free(&request);
    }
    MPI_Buffer_detach(&(void *){NULL}, &(int){0});
}

/* A request outlives its own handle and its communicator's. */
static void freed_early(void) {
    EACH_SIZE(size) {
        MPI_Comm copy;
        MPI_Request request;
        MPI_Comm_dup(WORLD, &copy);
        if (SENDS) {
            meet();
            MPI_Isend(fill(out, size, size), size, MPI_BYTE, PEER, 6, copy, &request);
            MPI_Request_free(&request);
        } else {
            MPI_Irecv(in, size, MPI_BYTE, PEER, 6, copy, &request);
        }
        MPI_Comm_free(&copy);
        if (!SENDS) meet(), MPI_Wait(&request, IGNORE);
        CHECK(SENDS || holds(in, size, size));
        MPI_Barrier(WORLD);
    }
}

static void claimed_on_a_freed_communicator(void) {
    MPI_Comm copy, others[4];
    MPI_Message message;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Send(fill(out, 8, rank), 8, MPI_BYTE, PEER, 6, copy);
    MPI_Mprobe(PEER, 6, copy, &message, IGNORE);
    MPI_Comm freed = copy;
    MPI_Comm_free(&copy);
    for (size_t at = 0; at < COUNT(others); at++) MPI_Comm_dup(MPI_COMM_SELF, &others[at]);
    for (size_t at = 0; at < COUNT(others); at++) CHECK(others[at] != freed && !MPI_Comm_free(&others[at]));
    MPI_Mrecv(in, 8, MPI_BYTE, &message, IGNORE);
    CHECK(holds(in, 8, PEER));
}

/* A message that was never received must not show up on the next communicator with that id. */
static void reused_contexts(void) {
    for (int round = 0; round < 60; round++) {
        MPI_Comm copy;
        int got;
        MPI_Comm_dup(WORLD, &copy);
        MPI_Sendrecv(&round, 1, MPI_INT, PEER, 7, &got, 1, MPI_INT, PEER, 7, copy, IGNORE);
        EQUAL(got, round);
        if (round % 2 && SENDS) usleep(2000);
        MPI_Send(&(int){-1}, 1, MPI_INT, PEER, 7, copy);
        MPI_Comm_free(&copy);
    }
}

static void intercommunicators(void) {
    MPI_Comm side, between, merged;
    MPI_Status status;
    int got, own, sum;
    MPI_Comm_split(WORLD, rank % 2, -rank, &side);
    MPI_Comm_rank(side, &own);
    MPI_Intercomm_create(side, 0, WORLD, ranks - 1 - rank % 2, 8, &between);
    MPI_Sendrecv(&rank, 1, MPI_INT, own, 8, &got, 1, MPI_INT, MPI_ANY_SOURCE, 8, between, &status);
    CHECK(got == PEER && status.MPI_SOURCE == own);
    MPI_Intercomm_merge(between, rank % 2, &merged);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, merged);
    EQUAL(sum, ranks * (ranks - 1) / 2);
    MPI_Comm_free(&merged), MPI_Comm_free(&between), MPI_Comm_free(&side);
}

static long resident_mib(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1 && !fclose(file));
    return pages * getpagesize() / MIB;
}

/* 625 MiB are sent before anything is received, and the last message is received first. */
static void flood(void) {
    enum { MANY = 20000, SIZE = 32 * KIB };
    static MPI_Request requests[MANY];
    long before = resident_mib();
    fill(out, SIZE, 9);
    for (int tag = 0; SENDS && tag < MANY; tag++) MPI_Isend(out, SIZE, MPI_BYTE, PEER, 1000 + tag, WORLD, &requests[tag]);
    if (SENDS) MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE);
    for (int tag = MANY; !SENDS && tag--;) {
        MPI_Recv(memset(in, 0, 64), SIZE, MPI_BYTE, PEER, 1000 + tag, WORLD, IGNORE);
        CHECK(holds(in, 64, 9) && (tag < MANY - 1 || resident_mib() - before < 64 + 4));
    }
}

/* Programs that count on buffering get it, up to the limit. */
static void both_send_first(void) {
    for (int tag = 0; tag < 2000; tag++) MPI_Send(fill(out, 64, tag), 8 * KIB, MPI_BYTE, PEER, tag, WORLD);
    for (int tag = 0; tag < 2000; tag++) {
        MPI_Recv(in, 8 * KIB, MPI_BYTE, PEER, MPI_ANY_TAG, WORLD, IGNORE);
        CHECK(holds(in, 64, tag));
    }
}

static void *take_turns(void *sum) {
    for (int step = 0; step < 200; step++) {
        int got;
        MPI_Message message;
        if (SENDS) MPI_Send(&step, 1, MPI_INT, PEER, 10, WORLD);
        else if (step % 2) MPI_Recv(&got, 1, MPI_INT, PEER, 10, WORLD, IGNORE);
        else MPI_Mprobe(PEER, 10, WORLD, &message, IGNORE), MPI_Mrecv(&got, 1, MPI_INT, &message, IGNORE);
        if (!SENDS) __atomic_add_fetch((int *)sum, got, __ATOMIC_RELAXED);
    }
    return NULL;
}

static void threads_share_a_tag(void) {
    pthread_t all[4];
    int sum = 0;
    for (size_t each = 0; each < COUNT(all); each++) pthread_create(&all[each], NULL, take_turns, &sum);
    for (size_t each = 0; each < COUNT(all); each++) pthread_join(all[each], NULL);
    EQUAL(sum, SENDS ? 0 : 4 * 199 * 100);
}

/* Rank 0 holds one more communicator, so the ranks number the new ones differently. Each gets only its own messages. */
static void from_a_group(void) {
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Group group, own, other;
    MPI_Comm extra, made[4];
    int got;
    if (rank == 0) MPI_Comm_dup(MPI_COMM_SELF, &extra);
    MPI_Comm_group(WORLD, &group);
    MPI_Group_incl(group, 1, &rank, &own), MPI_Group_incl(group, 1, &(int){PEER}, &other);
    for (int round = 0; round < 3; round++) {
        MPI_Comm_create_from_group(group, "first", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made[0]);
        MPI_Comm_create_from_group(group, "second", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made[1]);
        MPI_Comm_dup(made[0], &made[2]);
        MPI_Intercomm_create_from_groups(own, 0, other, 0, "pair", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made[3]);
        /* The second of each stays unreceived, and must not show on a later communicator. */
        for (int at = 0; at < 8; at++) MPI_Send(&(int){8 * round + at}, 1, MPI_INT, at % 4 == 3 ? 0 : PEER, at, made[at % 4]);
        for (int at = 4; at--;) {
            MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, made[at], IGNORE);
            EQUAL(got, 8 * round + at);
        }
        meet();
        for (int at = 0; at < 4; at++) MPI_Comm_free(&made[at]);
    }
#else
    FAIL("%s", "this series has no MPI_Comm_create_from_group");
#endif
}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(synchronous), NAMED(truncation),      NAMED(wildcards),           NAMED(probes),
        NAMED(cancelling),  NAMED(persistent),      NAMED(freed_early),         NAMED(reused_contexts),
        NAMED(flood),       NAMED(both_send_first), NAMED(threads_share_a_tag), NAMED(intercommunicators),
        NAMED(from_a_group), NAMED(claimed_on_a_freed_communicator), NAMED(polled_receives),
    };
    return run_cases(names, cases, COUNT(cases));
}
