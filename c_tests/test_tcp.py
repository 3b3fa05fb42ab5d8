"""The TCP link: over loopback, and between hosts that are network namespaces."""

import re
import shlex

import pytest
from support import (
    CONTRACT_CASES,
    MESSAGE_CASES,
    SERIES,
    TESTS,
    WINDOW_CASES,
    counters,
    harness,
    harness_cases,
    run,
    total,
)
from test_proxy import started

OLD, NEW = SERIES
MIB = 1 << 20
LOOPBACK = {"btl_ferrule_links": "TCP", "btl_tcp_if_include": "lo"}
# mpirun runs on the host "one", and reaches its daemon on "two" over ctl. `cable NAME ONE TWO` joins the two hosts with
# these addresses, and `bridge NAME ADDRESS` gives each the same address on an interface that leads nowhere.
PRELUDE = """
set -e; mount -t tmpfs none /run; hostname one; ip netns add two
two() { nsenter --net=/run/netns/two "$@"; }
cable() {
    ip link add name $1 up type veth peer name $1 netns two; two ip link set $1 up
    ip address add $2 dev $1 $4; two ip address add $3 dev $1 $4
}
bridge() {
    for on in env two; do
        $on ip link add name $1 up type veth peer name $1p; $on ip link set $1p up; $on ip address add $2 dev $1
    done
}
ip link set lo up; two ip link set lo up
"""
CONTROL = "cable ctl 203.0.113.1/24 203.0.113.2/24"
DATA = "cable data 192.0.2.1/24 192.0.2.2/24"


def placing(mpi, ranks):
    """mpirun's flags by which the ranks alternate between the two hosts."""
    option, agent = ("--mca", "plm_rsh_agent") if mpi.name == "4.1" else ("--prtemca", "plm_ssh_agent")
    flags = ["--host", f"one:{ranks // 2},two:{ranks // 2}", "--map-by", "node"]
    return [*flags, option, agent, TESTS / "own_network.sh", option, "oob_tcp_if_include", "ctl"]


def on_the_first_host(wiring, command, **options):
    unshare = ["unshare", "--map-root-user", "--net", "--mount", "--uts"]
    return run(*unshare, "sh", "-c", f"{PRELUDE}{wiring}; exec {shlex.join(map(str, command))}", **options)


def between_hosts(mpi, wiring, ranks, *arguments, check=True, **parameters):
    command = mpi.command(ranks, *placing(mpi, ranks), *arguments, **{"btl_ferrule_verbose": 2} | parameters)
    return on_the_first_host(wiring, command, check=check)


def said(done):
    return re.findall(r"^ferrule: (?!counters of|the MTL is entered|rank \d+ to rank)(.*)", done.stderr, re.MULTILINE)


def test_messages_and_the_contract(mpi):
    mtl = mpi.tagged()
    found = mtl.counted(2, mtl.program("messages"), *MESSAGE_CASES, btl="self", **LOOPBACK)
    assert total(found, "tcp_bytes_in_place") > total(found, "tcp_bytes_sent") / 2 > 20 * MIB
    found = mtl.counted(4, mtl.program("contract"), *CONTRACT_CASES, btl="self", **LOOPBACK)
    assert all(each["tcp_bytes_sent"] for each in found)


def test_datatypes_threads_and_floods():
    mtl = NEW.tagged("cm")
    assert total(mtl.counted(2, mtl.program("messages"), "threads", "flood", btl="self", **LOOPBACK), "tcp_writes")
    starved = mtl.counted(2, mtl.program("contract"), *CONTRACT_CASES, btl_ferrule_unexpected_limit=0, **LOOPBACK)
    assert total(starved, "starved_messages")


def test_the_btl_uses_it_where_open_mpi_has_no_tcp():
    found = OLD.counted(2, OLD.program("messages"), *MESSAGE_CASES, **LOOPBACK)
    assert total(found, "tcp_bytes_sent") > 20 * MIB


def test_the_c_api():
    # The first only sit out time-outs, and the second expects a backlog, but its flood fits the kernel's buffers.
    unfit = ("finalize_", "a_flood_waits")
    cases = [case for case in harness_cases("any_link") if not case.startswith(unfit)]
    for case in cases:
        run(harness(), case, FERRULE_LINKS="tcp", FERRULE_TCP_IF_INCLUDE="lo", FERRULE_CONNECT_TIMEOUT_MS=3000)


def test_a_death_that_the_launcher_misses_is_noticed():
    mtl, outlive_rank_1 = OLD.tagged(), ["sh", "-c", '"$0" killed_sender; exec sleep $((OMPI_COMM_WORLD_RANK * 100))']
    done = mtl.run(2, *outlive_rank_1, mtl.program("messages"), check=False, limit=30, btl="self", **LOOPBACK)
    assert done.returncode and re.search("rank 0: lost .*: it ended without finalizing", done.stderr)


def test_a_job_falls_back_with_one_line_and_its_windows_work(mpi):
    mtl = mpi.tagged()
    # 4.1.4 hangs in a dynamic window between hosts, over any BTL that gives it puts and gets.
    cases = [case for case in WINDOW_CASES if case != "dynamic" or mpi == NEW]
    options = {"osc": "rdma,sm", "btl": "self,ferrule,tcp", "btl_ferrule_sleep_when_idle": "on"}
    done = between_hosts(mtl, CONTROL, 4, mtl.program("windows"), *cases, **options)
    (line,) = said(done)
    assert line.startswith("falling back on TCP between one and two: on one, there is no RDMA adapter")
    found = counters(done.stderr)
    assert len(found) == 4 and all(each["tcp_bytes_sent"] for each in found) and total(found, "atomics")
    assert total(found, "requests_served_in_background")


def test_ob1_leaves_other_hosts_to_open_mpi(mpi):
    done = between_hosts(mpi, CONTROL, 2, mpi.program("messages"), "collectives", btl="self,ferrule,tcp")
    assert done.stderr.count("left to other BTLs") == 2 and not said(done)
    assert not total(counters(done.stderr), "tcp_connections_made")


DEAD = "cable dead 198.51.100.1/24 198.51.100.2/24; ip neighbour add 198.51.100.2 lladdr 2:0:0:0:0:1 dev dead"
DEAD += "; two ip neighbour add 198.51.100.1 lladdr 2:0:0:0:0:1 dev dead"
BRIDGES = "bridge docker0 172.17.0.1/16; bridge virbr0 192.168.122.1/24"
ONLY_IPV6 = "cable data 2001:db8::1/64 2001:db8::2/64 nodad"
# Each has its wiring, its parameters, and the address at which rank 0 must reach rank 1.
WIRINGS = {
    "equal bridges and a dead interface": (f"{BRIDGES}; {DEAD}; {CONTROL}", {}, "203.0.113.2"),
    "only IPv6": (f"{CONTROL}; {ONLY_IPV6}", {"btl_tcp_if_exclude": "lo,ctl"}, "2001:db8::2"),
    "a chosen network": (f"{CONTROL}; {DATA}", {"btl_tcp_if_include": "192.0.2.0/24"}, "192.0.2.2"),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_a_working_interface_is_found(name):
    mtl, (wiring, parameters, address) = OLD.tagged(), WIRINGS[name]
    ports = {"btl_tcp_port_min_v4": 5000, "btl_tcp_port_range_v4": 1, "btl_ferrule_links": "shm, tcp"}
    done = between_hosts(mtl, wiring, 2, mtl.program("sockets"), btl="self", **ports, **parameters)
    assert done.stdout.count("listens on 5000\n") == 2 and f"rank 0 talks to {address}\n" in done.stdout, done.stdout
    assert not said(done)


def test_a_job_on_one_host_does_not_listen(mpi):
    mtl = mpi.tagged()
    done = mtl.run(2, mtl.program("sockets"), btl_ferrule_tcp_ports="45000-45099")
    assert done.stdout.count("has the port 450") == 2 and "listens on 450" not in done.stdout


def test_a_spawned_job_and_a_session_are_reached():
    mtl = NEW.tagged()
    assert all(each["tcp_bytes_sent"] for each in mtl.counted(1, mtl.program("spawn"), **LOOPBACK))
    assert all(each["tcp_bytes_sent"] for each in mtl.counted(3, mtl.program("sessions"), **LOOPBACK))


def test_a_job_mixes_ranks_with_and_without_rdma(tmp_path):
    mtl, options = OLD.tagged(), LOOPBACK | {"btl_ferrule_links": "rdma,tcp", "btl_ferrule_verbose": 2}
    all_but_the_last = [
        "sh",
        "-c",
        f'[ $OMPI_COMM_WORLD_RANK = 3 ] || export FERRULE_PROXY={tmp_path}/s; exec "$@"',
        "-",
    ]
    with started(tmp_path / "s"):
        done = mtl.run(4, *all_but_the_last, mtl.program("messages"), "collectives", "many_to_one", **options)
    found = counters(done.stderr)
    assert all(each["tcp_bytes_sent"] for each in found) and sum(each["datagrams_sent"] > 0 for each in found) == 3
    (line,) = said(done)
    assert line.startswith("falling back on TCP") and "has no usable RDMA port" in line


def test_a_site_can_forbid_it():
    mtl = OLD.tagged()
    done = between_hosts(mtl, CONTROL, 2, mtl.program("sockets"), check=False, btl_ferrule_links="shm,rdma")
    assert done.returncode and "there is no RDMA adapter; links leaves out tcp" in done.stderr
    done = mtl.run(1, mtl.program("sockets"), check=False, btl_ferrule_links="shm,udp")
    assert done.returncode and 'links is "shm,udp", but must be a list of shm, rdma and tcp' in done.stderr


@pytest.mark.parametrize("traffic", ["messages", pytest.param("windows", marks=pytest.mark.soak)])
def test_a_host_that_falls_silent_is_lost_after_the_grace_time(traffic):
    mtl, cut = OLD.tagged(), "nsenter --net=/run/netns/two ip address flush dev data"
    options = {"btl_tcp_if_include": "data", "btl_ferrule_grace_ms": 1500, "osc": "rdma"}
    done = between_hosts(mtl, f"{CONTROL}; {DATA}", 2, mtl.program("failover"), traffic, cut, check=False, **options)
    assert done.returncode and "has not answered over TCP for 1500 ms" in done.stderr, done.stderr
