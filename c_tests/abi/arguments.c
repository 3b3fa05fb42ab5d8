/* Bad arguments give an error code and a cause, and leave the engine working. */
#include "harness.h"

#define INVALID(call) GIVES(call, FERRULE_ERR_INVALID)
#define ANY FERRULE_ORDER_ANY

static void still_works(void) {
    send_numbered(rank, 100);
    UNTIL(received.total == 1);
    finish();
}

CASE(a_null_handle, 1, "valgrind") {
    ferrule_handle_t handle = {0};
    ferrule_descriptor_t *descriptor;
    ferrule_endpoint_t peer = 1;
    uint64_t word;
    size_t size = 8;
    INVALID(ferrule_open(NULL, NULL));
    INVALID(ferrule_finalize(NULL));
    INVALID(ferrule_limits(NULL, &(ferrule_limits_t){.size = sizeof(ferrule_limits_t)}));
    INVALID(ferrule_counter(NULL, "puts", &word));
    INVALID(ferrule_dump(NULL, peer, 2));
    INVALID(ferrule_address(NULL, &(ferrule_address_t){0}));
    INVALID(ferrule_add_procs(NULL, 0, NULL, NULL));
    INVALID(ferrule_del_procs(NULL, 1, &peer));
    INVALID(ferrule_register(NULL, 0, NULL, NULL));
    INVALID(ferrule_register_error(NULL, NULL, NULL));
    INVALID(ferrule_progress(NULL));
    INVALID(ferrule_wait(NULL, 0));
    INVALID(ferrule_wake(NULL));
    INVALID(ferrule_flush(NULL, peer));
    INVALID(ferrule_alloc(NULL, peer, ANY, 8, 0, &descriptor));
    INVALID(ferrule_prepare_src(NULL, peer, &word, ANY, 0, &size, 0, &descriptor));
    INVALID(ferrule_free(NULL, NULL));
    INVALID(ferrule_send(NULL, peer, NULL, 0));
    INVALID(ferrule_sendi(NULL, peer, NULL, 0, NULL, 0, ANY, 0, 0));
    INVALID(ferrule_register_mem(NULL, &word, 8, 0, &handle));
    INVALID(ferrule_deregister_mem(NULL, &handle));
    INVALID(ferrule_put(NULL, peer, &word, 0, NULL, &handle, 8, 0, ANY, NULL, NULL));
    INVALID(ferrule_get(NULL, peer, &word, 0, NULL, &handle, 8, 0, ANY, NULL, NULL));
    INVALID(ferrule_atomic_op(NULL, peer, 0, &handle, FERRULE_ATOMIC_ADD, 1, 0, ANY, NULL, NULL));
    INVALID(ferrule_atomic_fop(NULL, peer, &word, 0, NULL, &handle, FERRULE_ATOMIC_ADD, 1, 0, ANY, NULL, NULL));
    INVALID(ferrule_atomic_cswap(NULL, peer, &word, 0, NULL, &handle, 0, 1, 0, ANY, NULL, NULL));
    CHECK(!strcmp(ferrule_last_error(), "`ferrule` is NULL"));
    CHECK(!strcmp(ferrule_strerror(12345), "unknown status code"));
}

CASE(other_null_pointers, 1, "valgrind") {
    ferrule_descriptor_t *descriptor;
    ferrule_handle_t handle;
    uint64_t word = 0;
    start(NULL);
    ferrule_endpoint_t self = peers[0];
    INVALID(ferrule_limits(engine, NULL));
    INVALID(ferrule_counter(engine, NULL, &word));
    INVALID(ferrule_counter(engine, "puts", NULL));
    INVALID(ferrule_address(engine, NULL));
    INVALID(ferrule_add_procs(engine, 1, NULL, &word));
    INVALID(ferrule_add_procs(engine, 1, &(ferrule_address_t){NULL, 80}, &word));
    INVALID(ferrule_del_procs(engine, 1, NULL));
    INVALID(ferrule_alloc(engine, self, ANY, 8, 0, NULL));
    INVALID(ferrule_prepare_src(engine, self, NULL, ANY, 0, &(size_t){8}, 0, &descriptor));
    INVALID(ferrule_prepare_src(engine, self, &word, ANY, 0, NULL, 0, &descriptor));
    INVALID(ferrule_free(engine, NULL));
    INVALID(ferrule_send(engine, self, NULL, 0));
    INVALID(ferrule_sendi(engine, self, NULL, 1, NULL, 0, ANY, 0, 0));
    INVALID(ferrule_sendi(engine, self, NULL, 0, NULL, 1, ANY, 0, 0));
    INVALID(ferrule_register_mem(engine, NULL, 8, 0, &handle));
    INVALID(ferrule_register_mem(engine, &word, 8, 0, NULL));
    INVALID(ferrule_deregister_mem(engine, NULL));
    OK(ferrule_register_mem(engine, &word, 8, FERRULE_ACCESS_ALL, &handle));
    uint64_t at = (uintptr_t)&word;
    INVALID(ferrule_put(engine, self, NULL, at, NULL, &handle, 8, 0, ANY, NULL, NULL));
    INVALID(ferrule_get(engine, self, &word, at, NULL, NULL, 8, 0, ANY, NULL, NULL));
    INVALID(ferrule_atomic_fop(engine, self, NULL, at, NULL, &handle, FERRULE_ATOMIC_ADD, 1, 0, ANY, NULL, NULL));
    INVALID(ferrule_atomic_op(engine, self, at, &handle, 99, 1, 0, ANY, NULL, NULL));
    INVALID(ferrule_atomic_op(engine, self, at + 2, &handle, FERRULE_ATOMIC_ADD, 1, FERRULE_ATOMIC_32BIT, ANY, NULL, NULL));
    still_works();
}

CASE(bad_tags_sizes_flags_and_endpoints, 1, "valgrind") {
    static char data[2 * KIB];
    ferrule_descriptor_t *descriptor;
    start("Max_Send_Size = 1K");
    ferrule_endpoint_t self = peers[0];
    INVALID(ferrule_register(engine, FERRULE_TAG_COUNT, NULL, NULL));
    INVALID(ferrule_sendi(engine, self, NULL, 0, NULL, 0, ANY, 0, FERRULE_TAG_COUNT));
    INVALID(ferrule_sendi(engine, self, NULL, 0, NULL, 0, ANY, 1u << 31, 0));
    INVALID(ferrule_sendi(engine, self + 1, NULL, 0, NULL, 0, ANY, 0, 0));
    INVALID(ferrule_flush(engine, FERRULE_NO_ENDPOINT));
    INVALID(ferrule_counter(engine, "nonsense", &(uint64_t){0}));
    GIVES(ferrule_sendi(engine, self, data, 1, data, KIB, ANY, 0, 0), FERRULE_ERR_TOO_LARGE);
    CHECK(strstr(ferrule_last_error(), "1025 bytes is larger than max_send_size (1024)"));
    GIVES(ferrule_sendi(engine, self, data, 2, data, SIZE_MAX, ANY, 0, 0), FERRULE_ERR_TOO_LARGE);
    GIVES(ferrule_alloc(engine, self, ANY, KIB + 1, 0, &descriptor), FERRULE_ERR_TOO_LARGE);
    size_t size = sizeof data;
    GIVES(ferrule_prepare_src(engine, self, data, ANY, KIB, &size, 0, &descriptor), FERRULE_ERR_TOO_LARGE);
    OK(ferrule_prepare_src(engine, self, data, ANY, 24, &size, 0, &descriptor));
    EQUAL(size, 1000);
    INVALID(ferrule_send(engine, self, descriptor, 1000));
    descriptor->segments[1].length++;
    GIVES(ferrule_send(engine, self, descriptor, 0), FERRULE_ERR_TOO_LARGE);
    descriptor->segment_count = 1;
    descriptor->segments[0].length = 1000;
    INVALID(ferrule_send(engine, self, descriptor, 0));
    OK(ferrule_free(engine, descriptor));
    EQUAL(counter("descriptors"), 0);
    still_works();
}

CASE(truncated_and_foreign_addresses, 1, "valgrind") {
    ferrule_address_t own;
    ferrule_endpoint_t found[2];
    start(NULL);
    OK(ferrule_address(engine, &own));
    for (size_t length = 0; length < own.length; length++) {
        void *cut = memcpy(malloc(length ? length : 1), own.bytes, length);
        GIVES(ferrule_add_procs(engine, 2, (ferrule_address_t[]){{cut, length}, own}, found), FERRULE_ERR_BAD_ADDRESS);
        CHECK(found[0] == FERRULE_NO_ENDPOINT && found[1] == peers[0]);
        free(cut);
    }
    GIVES(ferrule_add_procs(engine, 1, &(ferrule_address_t){"tcp://node1:80", 14}, found), FERRULE_ERR_BAD_ADDRESS);
    CHECK(strstr(ferrule_last_error(), "not a ferrule address"));
    still_works();
}

CASE(settings_and_limits, 1, "valgrind") {
    GIVES(ferrule_open("eager_limit=lots", &engine), FERRULE_ERR_SETTING);
    CHECK(!engine && strstr(ferrule_last_error(), "eager_limit is \"lots\""));
    setenv("FERRULE_EAGER_LIMIT", " 2 k", 1);
    start("max_send_size=0x1000");
    struct {
        ferrule_limits_t limits;
        char later_field;
    } newer = {{.size = sizeof newer}, 1};
    OK(ferrule_limits(engine, &newer.limits));
    CHECK(newer.limits.size == sizeof newer.limits && newer.later_field == 1 && newer.limits.max_send_size == 4096);
    ferrule_limits_t older = {.size = offsetof(ferrule_limits_t, max_send_size)};
    OK(ferrule_limits(engine, &older));
    CHECK(older.eager_limit == 2048 && older.max_send_size == 0);
    for (size_t index = 0; ferrule_counter_name(index); index++) counter(ferrule_counter_name(index));
    int ends[2];
    char text[4096] = "";
    CHECK(!pipe(ends));
    OK(ferrule_dump(engine, FERRULE_ALL_ENDPOINTS, ends[1]));
    CHECK(read(ends[0], text, sizeof text - 1) > 0 && strstr(text, "shared memory") && strstr(text, "peers=1"));
    still_works();
}

CASE(the_header_has_the_version_and_a_bound_on_addresses, 1, "") {
#if FERRULE_VERSION < 1000
#error the version must be a number that the preprocessor can compare
#endif
    ferrule_address_t address;
    EQUAL(ferrule_version(), FERRULE_VERSION);
    start(NULL);
    OK(ferrule_address(engine, &address));
    CHECK(address.length && address.length <= FERRULE_MAX_ADDRESS_LENGTH);
    finish();
}
