"""What the tests on the two-guest rig share."""

import functools
import json
import re

import pytest
from support import ROOT, run, total

RAIL_CHANGE = "process .*: (stopped|now) using "
only_rxe = pytest.mark.parametrize("rig", ["rxe"], indirect=True)
on_both = pytest.mark.parametrize("rig", ["rxe", "siw"], indirect=True)


def said(done):
    """ferrule's lines, apart from what verbose adds."""
    verbose = r"counters of|the MTL is entered|rank \d+ to rank|the collectives of"
    return re.findall(rf"^ferrule: (?!{verbose})(.*)", done.stderr, re.MULTILINE)


def complaints(done):
    """A guest that gets no processor for a while looks like a cut, which is survived."""
    return [line for line in said(done) if not re.match(RAIL_CHANGE, line)]


def paths(done):
    return sorted(re.findall(r"rank \d+ to rank \d+: (?:process .*?: )?(.*)", done.stderr))


def carried(rig, mpi, ranks, program, *cases, **options):
    """Runs a job that must go over RDMA without a complaint, and returns it."""
    done = rig.mpirun(mpi, ranks, mpi.program(program), *cases, **options)
    assert len(done.counters) == ranks and total(done.counters, "work_requests") and not complaints(done), done.stderr
    return done


@functools.cache
def unit_tests():
    built = run("cargo", "test", "--locked", "--lib", "--no-run", "--message-format=json", cwd=ROOT, limit=280).stdout
    return [path for line in built.splitlines() if (path := json.loads(line).get("executable"))][-1]
