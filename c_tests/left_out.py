"""The tests that cannot run in a variant, by a part of their name, under the reason why."""

from support import VARIANT

REASONS = {
    "aarch64": {
        "qemu-user ignores MADV_REMOVE": ["a_client_keeps_within_its_quota_and_its_memory"],
        "qemu-user has no robust futexes": ["the_kernel_tells_of_a_peers_end"],
        "qemu-user has no process_vm_readv": ["nothing_is_fetched_from_an_engine"],
    },
    "asan": {},
}
LEFT_OUT = [name for names in REASONS.get(VARIANT, {}).values() for name in names]
