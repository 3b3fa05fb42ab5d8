"""MPICH and Intel MPI between the two guests, as `ferrule run` starts them."""

import json
import re

import pytest
from between_hosts import complaints, on_both, only_rxe, said
from stacks import CONTRACT_CASES, INTEL, MPICH, STACKS, WINDOW_CASES
from support import FERRULE, MESSAGE_CASES, counters, total

each_stack = pytest.mark.parametrize("stack", STACKS, ids=str)


def launcher(stack, ranks):
    """The flags that put even ranks on a, and odd ones on b."""
    kind = "bootstrap" if stack == INTEL else "launcher"
    flags = [f"-{kind}", "ssh", f"-{kind}-exec", "/run/rig/rsh", "-iface", "ctl", "-hosts", "a,b", "-ppn", 1]
    return ["--mpirun", stack.launcher, *flags, "-n", ranks]


def carried(rig, stack, ranks, program, *cases, **settings):
    variables = [*stack.variables, *(f"FI_FERRULE_{name.upper()}={value}" for name, value in settings.items())]
    line = [FERRULE, "run", *launcher(stack, ranks), stack.program(program), *cases]
    # A guest has one processor, which its software adapter needs too.
    done = rig.run("env", "FI_FERRULE_VERBOSE=2", "FI_FERRULE_SLEEP_WHEN_IDLE=on", *variables, *line, limit=240)
    done.stderr = re.sub(r"^ferrule: process \d+ on \w+ to process .*\n", "", done.stderr, flags=re.MULTILINE)
    done.counters = counters(done.stderr)
    assert len(done.counters) == ranks, done.stderr
    return done


@on_both
@each_stack
@pytest.mark.parametrize("program", ["messages", "contract", "windows"])
@pytest.mark.quick("windows-mpich5-rxe")
def test_jobs_go_over_rdma(rig, stack, program):
    cases = {"messages": MESSAGE_CASES, "contract": CONTRACT_CASES, "windows": WINDOW_CASES}[program]
    done = carried(rig, stack, 2, program, *cases)
    assert total(done.counters, "work_requests") and not total(done.counters, "tcp_bytes_sent")
    assert not complaints(done) and (program == "contract" or total(done.counters, "rdma_bytes"))


@on_both
@each_stack
@pytest.mark.soak
def test_a_rail_is_cut_in_the_middle_of_a_job(rig, stack):
    cut = "cable.sh set_link b r0 off"
    with rig.rewired(""), rig.cables_by_request():
        done = carried(rig, stack, 2, "failover", "messages", "sleep 1", cut)
    assert all(each["failovers"] and not each["peers_lost"] for each in done.counters), said(done)


@only_rxe
@each_stack
@pytest.mark.soak
def test_jobs_go_over_tcp(rig, stack):
    done = carried(rig, stack, 4, "messages", *MESSAGE_CASES[1:], links="shm,tcp")
    assert all(each["tcp_bytes_sent"] and not each["work_requests"] for each in done.counters) and not said(done)
    assert total(carried(rig, stack, 2, "windows", *WINDOW_CASES, links="shm,tcp").counters, "requests_served")


@only_rxe
@pytest.mark.soak
def test_a_host_is_found_though_its_first_rail_is_dead_from_the_start(rig):
    with rig.rewired(""), rig.cables_by_request():
        rig.run("cable.sh", "set_link", "b", "r0", "off")
        done = carried(rig, MPICH, 2, "messages", "collectives", links="shm,rdma", tcp_if_exclude="ctl")
    assert total(done.counters, "work_requests")


@only_rxe
@each_stack
@pytest.mark.soak
def test_check_and_the_report(rig, stack):
    command = ["env", *stack.variables, FERRULE]
    links = json.loads(rig.run(*command, "check", "--json", *launcher(stack, 2), limit=240).stdout)["links"]
    assert len(links) == 4
    done = rig.run(*command, "run", "--report", "--json", *launcher(stack, 2), stack.program("messages"), "collectives")
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["hosts"] == ["a", "b"] and report["links"]["rdma"] and not report["hosts_without_rdma"]
