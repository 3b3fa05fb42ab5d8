"""Real verbs, on Soft-RoCE (rxe) and software iWARP (siw) between two guests."""

import json
import re

import pytest
from between_hosts import RAIL_CHANGE, carried, complaints, on_both, only_rxe, paths, said, unit_tests
from support import (
    CONTRACT_CASES,
    FERRULE,
    MESSAGE_CASES,
    SERIES,
    TESTS,
    WINDOW_CASES,
    WITH_FERRULE,
    build,
    harness,
    harness_cases,
    libraries,
    total,
)

MIB = 1 << 20
OLD, NEW = SERIES
CACHE_CASES = ["reused", "trimmed", "released", "released_while_a_part_is_in_flight", "read_only", "forked", "threads"]
NOWHERE = "tc qdisc replace dev {} root netem loss 100%"
# Someone else's files are readable, as the checkout may be in root's home.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--securebits=+no_setuid_fixup"]
AS_NOBODY += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


CASES = harness_cases("any_link") + harness_cases("rdma")


def is_spared(case, device):
    """Each case runs on one device in `make test`. The slow ones have theirs, and the others take turns."""
    slow = {"siw": "finalize_|a_death_|a_stopped", "rxe": "a_killed|a_shared|a_flood|what_was"}
    chosen = [name for name, pattern in slow.items() if re.match(pattern, case)]
    return device != (chosen or [("rxe", "siw")[CASES.index(case) % 2]])[0]


@only_rxe
def test_the_emulator_leaves_no_stray_flags(rig):
    zero_parity_and_interrupts = "0x246\n"
    assert rig.run(build("flags", TESTS / "rig/flags.c")).stdout == zero_parity_and_interrupts


@on_both
def test_the_device_and_the_kernels_watcher(rig):
    assert "3 passed" in rig.run(unit_tests(), "an_adapter_conforms", "the_kernel_reports", "the_query_and").stdout


@on_both
@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick(*(f"{case}-{device}" for device in ("rxe", "siw") for case in CASES if not is_spared(case, device)))
def test_harness(rig, case):
    settings = ["env", "FERRULE_GRACE_MS=3000"]
    lines = rig.run(*settings, harness(), case, "rsh", "b", *settings).stderr.splitlines()
    assert all(re.match(f"ferrule: {RAIL_CHANGE}", line) for line in lines), lines


@on_both
@pytest.mark.quick("5.0-rxe")
def test_messages_with_two_ranks_a_host(rig, mpi):
    done = carried(rig, mpi, 4, "messages", *MESSAGE_CASES)
    assert total(done.counters, "rdma_bytes") > 100 * MIB and total(done.counters, "ring_fragments")
    protocol = {"rxe": "RoCE v2 from rxe", "siw": "iWARP from siw"}[rig.device]
    assert [sum(path.startswith(way) for path in paths(done)) for way in (protocol, "shared memory")] == [8, 4]


@on_both
@pytest.mark.quick("4.1-siw")
def test_windows_with_two_ranks_a_host(rig, mpi):
    # Between hosts, 4.1.4's osc/rdma waits for its own lock on a dynamic window.
    cases = [case for case in WINDOW_CASES if mpi == NEW or case != "dynamic"]
    found = carried(rig, mpi, 4, "windows", *cases).counters
    assert all(each["rdma_bytes"] for each in found) and total(found, "atomics") and not total(found, "adapter_atomics")


@only_rxe
@pytest.mark.parametrize(
    ("mpi", "ranks", "single"), [(OLD, 4, 1), (NEW, 2, 1), (NEW, 4, 0)], ids=["4.1", "5.0", "locked"]
)
@pytest.mark.quick("5.0-rxe")
def test_windows_with_the_adapters_atomics(rig, mpi, ranks, single):
    options = {"btl_ferrule_if_include": "rxe0", "osc_rdma_acc_single_intrinsic": single}
    assert total(carried(rig, mpi, ranks, "windows", *WINDOW_CASES[3:], **options).counters, "adapter_atomics") > 40


@on_both
@pytest.mark.quick("5.0-rxe", "4.1-siw")
def test_the_mtl(rig, mpi):
    mtl = mpi.tagged("direct" if (rig.device == "rxe") == (mpi == NEW) else "cm")
    found = carried(rig, mtl, 2, "contract", *CONTRACT_CASES, "threads_share_a_tag", btl="self").counters
    assert all(total(found, name) for name in ["tiny_bytes", "short_bytes", "eager_bytes", "rdma_bytes"])


@only_rxe
@pytest.mark.quick("5.0-rxe")
def test_receives_that_are_tested_and_waited_for(rig, mpi):
    """With threads, or with ranks that sleep, Open MPI's own MPI_Test and MPI_Wait would serve."""
    cases = ["polled_receives", "cancelling", "freed_early"]
    done = carried(rig, mpi.tagged(), 2, "contract", *cases, btl="self", btl_ferrule_sleep_when_idle="off")
    assert total(done.counters, "ring_fragments") > 500


@on_both
@pytest.mark.quick("5.0-siw")
def test_datatypes(rig, mpi):
    cases = ["a_few_random_types", "short_lived_types"]
    assert total(carried(rig, mpi.tagged(), 2, "datatypes", *cases, btl="self").counters, "rendezvous_bytes") > MIB


@only_rxe
@pytest.mark.parametrize("leave_pinned", [0, 1])
@pytest.mark.quick("4.1-1-rxe", "5.0-0-rxe")
def test_a_truncated_receive_stays_inside_its_buffer(rig, mpi, leave_pinned):
    assert total(carried(rig, mpi, 2, "contract", "truncation", mpi_leave_pinned=leave_pinned).counters, "gets")


@on_both
@pytest.mark.soak
def test_the_mtl_with_two_ranks_a_host(rig):
    mtl = (NEW if rig.device == "rxe" else OLD).tagged()
    assert total(carried(rig, mtl, 4, "messages", *MESSAGE_CASES, btl="self").counters, "rdma_bytes") > 100 * MIB
    assert total(carried(rig, mtl, 2, "windows", "created", "counters").counters, "atomics")


@on_both
@pytest.mark.quick("4.1-rxe")
def test_netpipe_integrity(rig, mpi):
    done = rig.mpirun(mpi, 2, *libraries(mpi), "NPopenmpi", "-i", "-n", 2, "-u", 1 << 20)
    assert done.stderr.count("Integrity check passed") > 30 and "failed" not in done.stderr
    assert all(each["rdma_bytes"] > MIB and each["pins_reused"] for each in done.counters) and done.counters


@on_both
@pytest.mark.quick("rxe")
def test_eight_threads_make_first_contact_and_100_000_sends_stay_in_order(rig):
    mpi = NEW if rig.device == "rxe" else OLD
    found = carried(rig, mpi, 2, "messages", "threads", "flood", mpi_add_procs_cutoff=0).counters
    assert total(found, "fragments_received") > 200_000 and total(found, "fragments_coalesced")


@on_both
@pytest.mark.parametrize("queues", ["P,128,1:P,4k,2", "S,128,2:S,4k,1"], ids=["own", "shared"])
@pytest.mark.quick("own-siw")
def test_8_ranks_with_tiny_queues_flood_a_sleeper_and_each_other(rig, queues):
    mpi = NEW if (rig.device == "rxe") == queues.startswith("P") else OLD
    options = {"btl_ferrule_receive_queues": queues, "btl_ferrule_memory_budget": "256k", "mpi_add_procs_cutoff": 0}
    carried(rig, mpi, 8, "messages", "many_to_one", "collectives", **options)


@only_rxe
@pytest.mark.soak
def test_only_the_peers_in_use_are_connected(rig):
    found = carried(rig, OLD, 8, "messages", "datatypes", btl_ferrule_registration_budget=0).counters
    assert {each["connections"] + each["datagram_peers"] for each in found} <= {0, 1, 2}
    # A connection is made a second time to gain a rail.
    assert all(1 <= each["connections_made"] <= 4 and each["pinned_bytes"] < 4 * MIB for each in found), found


@on_both
@pytest.mark.quick("rxe")
def test_the_cache_never_goes_stale(rig):
    mpi = NEW if rig.device == "rxe" else OLD
    cases = ["asks_the_kernel_where_threads_are_allowed", *CACHE_CASES, "released_by_raw_calls", "replaced_by_a_move"]
    found = carried(rig, mpi, 2, "memory", *cases).counters
    assert all(each["pins_reused"] >= 9 for each in found)


@only_rxe
@pytest.mark.quick("4.1-rxe")
def test_the_cache_of_a_rank_with_one_thread(rig, mpi):
    reserve = "echo {0} >/proc/sys/vm/nr_hugepages; rsh b 'echo {0} >/proc/sys/vm/nr_hugepages'"
    cases = ["released", "released_by_raw_calls", "huge_pages", "shared_until_a_fork", "truncated_file"]
    rig.run("bash", "-ec", reserve.format(4))
    carried(rig, mpi, 2, "memory", *cases, "unpinned_while_computing", "asks_the_kernel_only_beside_a_thread")
    rig.run("bash", "-ec", reserve.format(0))


@only_rxe
@pytest.mark.quick("5.0-rxe")
def test_the_cache_with_open_mpis_hooks(rig, mpi):
    """UCX, which 5.0 is linked with, hides the trimming of the heap from the hooks."""
    found = carried(rig, mpi, 2, "memory", "--without-userfaultfd", *CACHE_CASES).counters
    assert all(each["pins_reused"] >= 9 for each in found)


@only_rxe
def test_hooks_serve_the_heap_until_another_library_patches_over_them(rig):
    cases = ["reused_on_the_heap", "trimmed", "patched_over"]
    found = carried(rig, OLD, 2, "memory", *cases, btl_ferrule_registration_cache="hooks").counters
    assert all(each["pins_reused"] >= 9 for each in found)


@only_rxe
@pytest.mark.quick("4.1-rxe")
def test_an_engine_that_outlives_the_hooks_stops_caching(rig, mpi):
    source = TESTS / "mpi/shared_engine.c"
    program = build(f"shared_engine-{mpi.name}", source, *WITH_FERRULE, compiler=mpi.tool("mpicc"))
    assert total(rig.mpirun(mpi, 2, program, btl_ferrule_registration_cache="hooks").counters, "pins")


@only_rxe
@pytest.mark.soak
def test_without_hooks_or_userfaultfd_nothing_is_cached(rig):
    done = carried(rig, OLD, 2, "memory", "--without-userfaultfd", "reused", "released", memory="^patcher")
    assert not total(done.counters, "pins_reused")


@only_rxe
@pytest.mark.soak
def test_the_cache_with_another_allocator(rig):
    done = rig.mpirun(NEW, 2, "-x", "LD_PRELOAD=libjemalloc.so.2", NEW.program("memory"), "threads", "released")
    assert total(done.counters, "rdma_bytes") and "LD_PRELOAD" not in done.stderr


def with_memlock(rig, mpi, kib, *arguments, **options):
    return rig.mpirun(mpi, 2, *arguments, prefix=["prlimit", f"--memlock={kib << 10}", *AS_NOBODY], **options)


@only_rxe
@pytest.mark.parametrize(("mpi", "kib"), [(NEW, 8192), (OLD, 65536)], ids=["8192", "65536"])
@pytest.mark.soak
def test_256_mib_under_a_small_memlock_limit(rig, mpi, kib):
    done = with_memlock(rig, mpi, kib, mpi.program("memory"), "reused", "larger_than_may_be_pinned", limit=240)
    assert not complaints(done) and total(done.counters, "requests_served") and total(done.counters, "pins_reused")


@only_rxe
def test_a_memlock_limit_too_small_to_start_is_named(rig):
    done = with_memlock(
        rig, OLD, 64, OLD.program("messages"), "collectives", btl="self,tcp,ferrule", btl_tcp_if_include="ctl"
    )
    assert len(said(done)) == 2, "each host speaks for itself"
    assert all("only 64 KiB of memory may be locked; raise `ulimit -l`" in line for line in said(done))


@on_both
@pytest.mark.quick("rxe")
def test_ports_that_lead_nowhere_leave_the_job_to_tcp_with_one_warning(rig):
    mpi, options = NEW if rig.device == "rxe" else OLD, {"btl": "self,tcp,ferrule", "btl_tcp_if_include": "ctl"}
    with rig.rewired(f"{NOWHERE.format('r0')}; {NOWHERE.format('r1')}", ""):
        done = rig.mpirun(mpi, 4, mpi.program("messages"), "collectives", btl_ferrule_probe_ms=1500, **options)
    (warning,) = said(done)
    assert all(word in warning for word in ["a has", "b has", f"{rig.device}1:1", "(198.51.100.2)", "Check the cables"])
    assert warning.endswith("TCP is used instead") and not total(done.counters, "work_requests")


@only_rxe
@pytest.mark.parametrize(
    ("on_b", "reason"),
    [
        ("ip link set r0 down; ip link set r1 down", "b has no usable RDMA port"),
        pytest.param(f"{NOWHERE.format('r0')}; {NOWHERE.format('r1')}", "no probe between", marks=pytest.mark.soak),
    ],
    ids=["down", "nowhere"],
)
def test_the_mtl_falls_back_on_tcp_with_one_line(rig, on_b, reason):
    with rig.rewired("", on_b):
        done = rig.mpirun(OLD.tagged(), 4, OLD.program("messages"), "collectives", btl_ferrule_probe_ms=1500)
    (line,) = said(done)
    assert line.startswith("falling back on TCP between a and b: ") and reason in line
    assert all(each["tcp_bytes_sent"] and not each["work_requests"] for each in done.counters)


EITHER = "(192.0.2.2|198.51.100.2)"
# What each guest does to its rails, and the address on b that must be chosen.
WIRINGS = {
    "an unconnected port": (NOWHERE.format("r0"), "", "198.51.100.2"),
    "a port that is down": ("", "ip link set r0 down", "198.51.100.2"),
    "swapped names and different MTUs": ("", "rails=(r1 r0); ip link set r0 mtu 1500", EITHER),
    "tables in another order": (
        "ip address flush dev r0 scope global; ip address add 203.0.113.1/30 dev r0;ip address add 192.0.2.1/25 dev r0",
        "ip address add 203.0.113.129/30 dev r0",
        EITHER,
    ),
    "routed subnets": (
        *2
        * [
            "rails=(r0); ip address flush dev r0 scope global; ip address add 203.0.113.$((N * 64 + 1))/26 dev r0;"
            "ip route add 203.0.113.0/24 via 203.0.113.$((193 - N * 64)) dev r0 onlink"
        ],
        "203.0.113.129",
    ),
    "two ports in one subnet": (
        *2 * ["ip address flush dev r1 scope global; ip address add 192.0.2.$((N + 10))/25 dev r1"],
        "192.0.2.",
    ),
}


@on_both
@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.quick("an unconnected port-siw", "swapped names and different MTUs-rxe", "routed subnets-rxe")
def test_the_route_is_found_with_no_settings(rig, wiring):
    on_a, on_b, address = WIRINGS[wiring]
    with rig.rewired(on_a, on_b):
        done = rig.run("env", "FERRULE_VERBOSE=1", harness(), "every_size_between_all_ranks_and_to_self", "rsh", "b")
    assert re.search(rf"on a reaches process \d+ on b: .* to {address}", done.stderr), done.stderr


@pytest.mark.parametrize("rig", ["siw"], indirect=True)
def test_iwarp_listens_though_tcp_has_most_of_the_ports(rig):
    script = """if True:
        import socket, subprocess, sys
        choices = "/proc/sys/net/ipv4/ip_local_port_range"
        before, taken = open(choices).read(), [socket.create_server(("", port)) for port in range(61000, 61024)]
        print(61000, 61031, file=open(choices, "w"), flush=True)
        subprocess.run(sys.argv[1:])
        print(before.strip(), file=open(choices, "w"), flush=True)"""
    assert (
        len(json.loads(rig.run("python3", "-Ic", script, FERRULE, "doctor", "--no-job", "--json").stdout)["ports"]) == 2
    )


@only_rxe
def test_set_up_and_traffic_survive_loss(rig):
    with rig.rewired("rails=(r0); tc qdisc replace dev r0 root netem loss 3%"):
        settings = ["env", "FERRULE_IB_TIMEOUT=14", "FERRULE_MTU=4k"]
        rig.run(*settings, harness(), "a_callback_may_send_and_poll_but_not_block", "rsh", "b", *settings)


# siw ignores the type of service.
@only_rxe
def test_packet_settings_reach_the_wire(rig):
    settings = ["env", "FERRULE_TRAFFIC_CLASS=96", "FERRULE_SERVICE_LEVEL=3", "FERRULE_PKEY=0xffff"]
    # Only packets with that type of service land in the first band.
    bands = "tc qdisc replace dev r0 root handle 1: prio bands 3 priomap" + " 2" * 16
    with rig.rewired(
        f"rails=(r0); {bands}; tc filter add dev r0 parent 1: protocol ip u32 match ip tos 96 0xfc flowid 1:1"
    ):
        rig.run(*settings, harness(), "a_callback_may_send_and_poll_but_not_block", "rsh", "b", *settings)
        counts = rig.run("tc", "-s", "class", "show", "dev", "r0").stdout
    assert int(re.search(r"class prio 1:1 .*?(\d+) pkt", counts, re.DOTALL)[1]) > 100


@only_rxe
@pytest.mark.soak
def test_a_partition_that_no_port_is_in_is_named(rig):
    options = {"btl_ferrule_pkey": 5, "btl_ferrule_links": "shm,rdma"}
    done = rig.mpirun(NEW, 2, NEW.program("messages"), "collectives", check=False, **options)
    assert done.returncode and "rxe0:1: it is not in the partition that pkey names" in said(done)[0]
