"""The tests that cannot run in a variant, by a part of their name, under the reason why."""

from support import VARIANT

REASONS = {
    "aarch64": {
        "qemu-user ignores MADV_REMOVE": ["a_client_keeps_within_its_quota_and_its_memory"],
        "qemu-user answers mincore in the host's pages, which overruns the buffer": [
            "a_span_that_outlives_its_owner",
            "a_burst_gives_its_pages_back",
        ],
        "stories with a thousand ranks would take too long": ["simulation::clusters"],
        "qemu-user with these pages refuses one of its fixed mappings": ["the_query_and_the_text"],
        "qemu-user has no robust futexes": ["the_kernel_tells_of_a_peers_end"],
        "qemu-user has no process_vm_readv": [
            "nothing_is_fetched_from_an_engine",
            "a_target_helps_with_long_puts",
            "a_damaged_header_ends_the_fetches",
        ],
        "qemu-user refuses seccomp filters": [
            "single_copy_refused_",
            "a_target_that_may_not_help",
            "no_membarrier",
            "no_shared_memory_at_the_start",
            "shared_memory_runs_out_later",
            "a_target_that_cannot_answer",
        ],
        "qemu-user has a thread of its own, and a process with two cannot enter a user namespace": [
            "its_own_user_namespace",
            "pid_namespace",
        ],
        "QEMU 7.2 aborts when the child of a process with threads starts one": ["a_forked_child_opens_its_own_engine"],
        "valgrind cannot run an emulated program": ["under_valgrind"],
    },
    "asan": {
        "valgrind and the sanitizer exclude each other": ["valgrind"],
        "ompi_info is not built with the sanitizer, and cannot load the library": ["test_ompi_info"],
        "they bound resident memory, and the sanitizer holds freed blocks back": ["test_floods", "floods_take_no_mem"],
    },
}
LEFT_OUT = [name for names in REASONS.get(VARIANT, {}).values() for name in names]
