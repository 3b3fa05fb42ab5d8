"""The proxy over real verbs, with the device files hidden from its ranks."""

import json

import pytest
from between_hosts import complaints, on_both, only_rxe, paths, unit_tests
from support import CONTRACT_CASES, FERRULE, SERIES, harness, total

OLD, NEW = SERIES
START = f"setsid {FERRULE} proxy --socket /run/proxy.sock </dev/null &>/run/proxy.log & echo $! >/run/proxy.pid"
START += "; until grep -q listens /run/proxy.log; do sleep 0.1; done"
STOP = "kill $(</run/proxy.pid) 2>/dev/null; cat /run/proxy.log; rm /run/proxy.log"


def on_each(rig, script):
    return rig.run("bash", "-c", 'rsh b "$0" & other=$!; eval "$0"; wait $other', script).stdout


@pytest.fixture
def proxies(rig):
    on_each(rig, START)
    yield rig
    assert on_each(rig, STOP).count("ferrule: ") == 2, "each says only that it listens"


def through(rig, modes, mpi, ranks, program, *cases):
    done = rig.mpirun(mpi, ranks, "sandbox.sh", *modes.split(), mpi.program(program), *cases)
    assert len(done.counters) == ranks and not complaints(done), done.stderr
    return done


@on_both
@pytest.mark.quick("rxe")
def test_conformance_and_malformed_requests(rig):
    assert "2 passed" in rig.run(unit_tests(), "the_proxy_conforms", "malformed_requests_cost").stdout


@on_both
@pytest.mark.quick("rxe")
def test_both_ends_with_two_clients_each(proxies):
    mpi = OLD if proxies.device == "rxe" else NEW.tagged()
    done = through(proxies, "whole whole", mpi, 4, "messages", "datatypes", "collectives")
    assert all(("through the proxy" in path) != path.startswith("shared memory") for path in paths(done))
    assert total(done.counters, "work_requests") and not total(done.counters, "pins")


@on_both
@pytest.mark.quick("siw")
def test_windows_with_one_end(proxies):
    found = through(proxies, "whole direct", NEW, 2, "windows", "created", "counters", "sleeping_targets").counters
    direct, proxied = sorted(found, key=lambda each: not each["pins"])
    assert proxied["rdma_bytes"] and proxied["requests_served_in_background"] and not direct["rdma_bytes"]


@on_both
@pytest.mark.quick("siw")
def test_bulk_mode(proxies):
    modes, senders = ("bulk bulk", 2) if proxies.device == "siw" else ("bulk whole", 1)
    found = through(proxies, modes, NEW.tagged(), 2, "contract", *CONTRACT_CASES[:2], "probes").counters
    assert sum(each["bulk_bytes"] > 1 << 20 for each in found) >= 1
    assert sum(bool(each["bulk_bytes"]) for each in found) <= senders


@only_rxe
def test_kills_of_either_side(proxies):
    def queue_pairs():
        return [json.loads(line) for line in on_each(proxies, "rdma -j resource show qp").splitlines()]

    def run_case(case):
        sandbox = ["env", "FERRULE_GRACE_MS=2000", "sandbox.sh", "whole", "whole"]
        daemon = proxies.run("cat", "/run/proxy.pid").stdout.strip()
        proxies.run("env", f"DAEMON={daemon}", *sandbox, harness(), case, "rsh", "b", *sandbox)

    before = sorted(map(len, queue_pairs()))
    run_case("a_death_ends_the_tagged_requests_that_need_the_peer")
    assert any(sorted(map(len, queue_pairs())) == before for _ in range(20))
    run_case("a_dead_proxy_fails_what_waits_and_what_follows")


@only_rxe
@pytest.mark.soak
def test_doctor_in_the_sandbox(proxies):
    text = proxies.run("sandbox.sh", "whole", "-", FERRULE, "doctor", "--no-job").stdout
    assert "in whole mode; other clients: 0" in text and "GID 1 (192.0.2.1)" in text
    done = proxies.run(
        "sandbox.sh", "whole", "-", "env", "-u", "FERRULE_PROXY", FERRULE, "doctor", "--no-job", check=False
    )
    assert done.returncode and "/dev/infiniband is not here" in done.stdout and "`ferrule proxy`" in done.stdout
