/* Derived datatypes, for an even number of ranks. Even ranks send to the next. MPI_Pack and MPI_Unpack are the oracle. */
#include "random_types.h"

#define PEER (rank ^ 1)
#define SENDS (rank % 2 == 0)
#define IGNORE MPI_STATUS_IGNORE

struct array {
    MPI_Datatype type;
    int count, bytes;
    size_t span;
    char *memory, *origin;
};

/* Takes the type over. The memory has a margin on both sides. */
static struct array array_of(MPI_Datatype type, int count, unsigned pattern) {
    enum { MARGIN = 64 };
    MPI_Aint lower, extent;
    MPI_Type_commit(&type);
    MPI_Type_get_extent(type, &lower, &extent);
    size_t span = count * extent + 2 * MARGIN;
    char *memory = fill(malloc(span), span, pattern);
    return (struct array){type, count, count * size_of(type), span, memory, memory + MARGIN - lower};
}

static char *packed(const struct array *array) {
    char *bytes = malloc(array->bytes + 1);
    MPI_Pack(array->origin, array->count, array->type, bytes, array->bytes, &(int){0}, MPI_COMM_SELF);
    return bytes;
}

enum { SEND_WAYS = 6, RECEIVE_WAYS = 5, STARTS = 2 };

/* Each way sends the message twice, and frees the type as early as it may. */
static void send_by(int way, struct array *from) {
    MPI_Request requests[STARTS];
    int room = STARTS * (from->bytes + MPI_BSEND_OVERHEAD);
    void *attached = malloc(room);
    MPI_Buffer_attach(attached, room);
    if (way >= 4) (way == 4 ? MPI_Send_init : MPI_Bsend_init)(from->origin, from->count, from->type, PEER, 1, WORLD, requests);
    for (int time = 0; time < STARTS; time++) {
        if (way < 2) (way ? MPI_Bsend : MPI_Send)(from->origin, from->count, from->type, PEER, 1, WORLD);
        else if (way < 4) (way == 2 ? MPI_Isend : MPI_Issend)(from->origin, from->count, from->type, PEER, 1, WORLD, &requests[time]);
    }
    MPI_Type_free(&from->type);
    if (way == 2 || way == 3) MPI_Waitall(STARTS, requests, MPI_STATUSES_IGNORE);
    for (int time = 0; way >= 4 && time < STARTS; time++) MPI_Start(requests), MPI_Wait(requests, IGNORE);
    if (way >= 4) MPI_Request_free(requests);
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

static int receive_by(int way, struct array *into, MPI_Request *persistent, MPI_Status *status) {
    MPI_Request request;
    MPI_Message message;
    MPI_Datatype short_lived;
    switch (way) {
    case 0: MPI_Probe(PEER, 1, WORLD, IGNORE); /* fall through */
    case 1: return MPI_Recv(into->origin, into->count, into->type, PEER, 1, WORLD, status);
    case 2:
        MPI_Type_dup(into->type, &short_lived);
        MPI_Irecv(into->origin, into->count, short_lived, MPI_ANY_SOURCE, 1, WORLD, &request);
        MPI_Type_free(&short_lived);
        return MPI_Wait(&request, status);
    case 3:
        MPI_Mprobe(PEER, 1, WORLD, &message, IGNORE);
        MPI_Imrecv(into->origin, into->count, into->type, &message, &request);
        return MPI_Wait(&request, status);
    default:
        if (*persistent == MPI_REQUEST_NULL) MPI_Recv_init(into->origin, into->count, into->type, PEER, 1, WORLD, persistent);
        MPI_Start(persistent);
        return MPI_Wait(persistent, status);
    }
}

/* The two ends have unrelated layouts, so the message may end inside an element, or be too long for the receive. */
static void exchange_one(int largest) {
    int bytes = 1 + below(largest), send_way = below(SEND_WAYS), receive_way = below(RECEIVE_WAYS);
    MPI_Datatype sent = random_type(below(4), MPI_DATATYPE_NULL), received = random_type(below(4), MPI_DATATYPE_NULL);
    struct array from = array_of(sent, 1 + bytes / size_of(sent), 1);
    int count = below(5) ? (from.bytes - 1) / size_of(received) + 1 + below(2) : below(from.bytes) / size_of(received);
    struct array into = array_of(received, count, 2);
    char *message = packed(&from), *contents = packed(&into), *expected = fill(malloc(into.span), into.span, 2);
    memcpy(contents, message, from.bytes < into.bytes ? from.bytes : into.bytes);
    MPI_Unpack(contents, into.bytes, &(int){0}, expected + (into.origin - into.memory), count, into.type, MPI_COMM_SELF);
    MPI_Request persistent = MPI_REQUEST_NULL;
    for (int time = 0; !SENDS && time < STARTS; time++) {
        MPI_Status status;
        int error, delivered;
        fill(into.memory, into.span, 2);
        MPI_Error_class(receive_by(receive_way, &into, &persistent, &status), &error);
        EQUAL(error, from.bytes > into.bytes ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
        MPI_Get_count(&status, MPI_BYTE, &delivered);
        CHECK(error || delivered == from.bytes);
        CHECK(!memcmp(into.memory, expected, into.span));
    }
    if (SENDS) send_by(send_way, &from);
    else MPI_Type_free(&from.type);
    if (persistent != MPI_REQUEST_NULL) MPI_Request_free(&persistent);
    MPI_Type_free(&into.type);
    free(from.memory), free(into.memory), free(message), free(contents), free(expected);
}

static void exchange_many(int rounds) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int round = 0; round < rounds; round++) {
        seed = round;
        exchange_one(round % 50 == 49 ? 3 * MIB : round % 5 == 4 ? 200 * KIB : round % 2 ? 20 * KIB : 100);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void random_types(void) { exchange_many(1500); }

static void a_few_random_types(void) { exchange_many(100); }

/* Its name asks for MPI_THREAD_MULTIPLE, under which pml/cm makes the requests. */
static void random_types_with_threads(void) { exchange_many(300); }

/* A quarter of a GiB needs no copy of itself. */
static void strided_message(void) {
    enum { BLOCKS = 1 << 18, BLOCK = 128, STRIDE = 129, WORDS = BLOCKS * STRIDE };
    long *words = malloc(WORDS * sizeof *words);
    for (long at = 0; at < WORDS; at++) words[at] = SENDS ? at : -1;
    MPI_Datatype strided;
    MPI_Type_vector(BLOCKS, BLOCK, STRIDE, MPI_LONG, &strided), MPI_Type_commit(&strided);
    long before = peak_mib();
    if (SENDS) MPI_Send(words, 1, strided, PEER, 0, WORLD);
    else MPI_Recv(words, 1, strided, PEER, 0, WORLD, IGNORE);
    for (long at = 0; !SENDS && at < WORDS; at++) EQUAL(words[at], at % STRIDE < BLOCK ? at : -1);
    AT_MOST(peak_mib() - before, 16);
    MPI_Type_free(&strided), free(words);
}

static int types_alive;

static int note_death(MPI_Datatype, int, void *, void *) { return types_alive--, MPI_SUCCESS; }

/* An attribute is deleted with its type, so none may be left after any way of sending. */
static void short_lived_types(void) {
    int key;
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, note_death, &key, NULL);
    for (int round = 0; round < 4 * (SEND_WAYS + 2); round++) {
        MPI_Datatype type;
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Type_vector(round % 2 ? 3 : 50000, 1, round % 4 < 2 ? 2 : 1, MPI_INT, &type);
        MPI_Type_set_attr(type, key, NULL), types_alive++;
        struct array array = array_of(type, 2, round);
        if (round / 4 == SEND_WAYS) {
            MPI_Send_init(array.origin, 1, array.type, PEER, 1, WORLD, &request), MPI_Request_free(&request);
        } else if (round / 4 > SEND_WAYS) {
            MPI_Bcast(array.origin, 2, array.type, 0, WORLD);
            MPI_Ibcast(array.origin, 2, array.type, 0, WORLD, &request), MPI_Wait(&request, IGNORE);
        } else if (SENDS) {
            send_by(round / 4, &array);
        } else {
            for (int time = 0; time < STARTS; time++) receive_by(round % RECEIVE_WAYS, &array, &request, IGNORE);
        }
        if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
        if (array.type != MPI_DATATYPE_NULL) MPI_Type_free(&array.type);
        free(array.memory);
        EQUAL(types_alive, 0);
    }
}

/* They are built like derived types, but are static, and Open MPI counts no references to them. */
static void predefined_pairs(void) {
    struct { double value; int index; } out[2], in[2];
    for (int round = 0; round < 60; round++) {
        MPI_Request request;
        MPI_Datatype type = round % 2 ? MPI_DOUBLE_INT : MPI_2INT;
        fill(out, sizeof out, round), memset(in, 0, sizeof in);
        (round % 3 ? MPI_Isend : MPI_Issend)(out, 2, type, PEER, 0, WORLD, &request);
        MPI_Recv(in, 2, type, PEER, 0, WORLD, IGNORE);
        MPI_Wait(&request, IGNORE);
        CHECK(holds(in, 12, round) && (round % 2 == 0 || in[1].index == out[1].index));
    }
}

int main(int, char **names) {
    static const struct test_case cases[] = {
        NAMED(random_types),    NAMED(a_few_random_types), NAMED(random_types_with_threads),
        NAMED(strided_message), NAMED(short_lived_types),  NAMED(predefined_pairs),
    };
    return run_cases(names, cases, COUNT(cases));
}
