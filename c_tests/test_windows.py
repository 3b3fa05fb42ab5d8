"""ferrule's own osc component: on one host, over TCP, and between the guests."""

import re
from pathlib import Path

import pytest
from between_hosts import carried, on_both, only_rxe
from support import ROOT, SERIES, WINDOW_CASES, counters, libraries, total
from test_tcp import CONTROL, between_hosts

OLD, NEW = (series.tagged() for series in SERIES)
both_series = pytest.mark.parametrize("mpi", [OLD, NEW], ids=["4.1", "5.0"])
RESULTS = [
    "fetching_with_derived_types",
    "every_operation_on_every_type",
    "errors",
    "hints",
    "a_pair_waits_for_its_lock",
]
CONTENTION = ["atomicity", "exclusion", "locks_are_taken_in_the_order_of_their_calls", "computing_targets"]
CONTENTION += ["a_late_reader_passes_a_waiting_writer", "polling_makes_progress"]
COARRAYS = Path("/usr/lib")


def by_ours(found):
    assert total(found, "window_requests")
    return found


@pytest.mark.parametrize("ranks", range(2, 10))
@both_series
@pytest.mark.quick("4.1-2", "5.0-3", "4.1-9")
def test_random_programs(mpi, ranks):
    found = by_ours(mpi.counted(ranks, mpi.program("window_model"), "some_epochs"))
    assert total(found, "mapped_bytes") and total(found, "layouts_sent")


@pytest.mark.soak
@pytest.mark.parametrize("settings", [{}, {"btl_ferrule_single_copy": "off"}, {"btl_ferrule_links": "tcp"}], ids=str)
@both_series
def test_long_random_programs(mpi, settings):
    by_ours(mpi.counted(3, mpi.program("window_model"), "many_epochs", limit=280, **settings))


@both_series
def test_the_rules(mpi):
    by_ours(mpi.counted(3, mpi.program("window_rules"), *RESULTS, *CONTENTION))
    by_ours(mpi.counted(2, mpi.program("window_rules"), "threads_share_a_window", "atomicity"))


def test_a_rank_alone():
    found = NEW.counted(1, NEW.program("window_rules"), *RESULTS[:2], "atomicity", "exclusion")
    assert total(found, "mapped_bytes") and not total(found, "window_requests")


def test_what_operations_cost_in_requests():
    def of_the_origin(case):
        return max(OLD.counted(2, OLD.program("window_costs"), case), key=lambda each: each["window_requests"])

    # The service thread's tick may send a lock before its unlock has come.
    assert 1000 <= of_the_origin("locked_puts")["window_requests"] < 1100
    assert of_the_origin("repeated_layouts")["layouts_sent"] == 2
    assert of_the_origin("a_million_operations")["window_requests"] < 500_000


@both_series
@pytest.mark.quick("5.0")
def test_many_regions_and_many_windows(mpi):
    by_ours(mpi.counted(2, mpi.program("window_costs"), "many_attached", "many_windows"))


@pytest.mark.parametrize("flavor", ["a_created", "an_allocated"])
@both_series
@pytest.mark.quick("4.1-a_created", "5.0-an_allocated")
def test_a_death_inside_a_lock_ends_the_job(mpi, flavor):
    done = mpi.run(3, mpi.program("window_costs"), f"death_in_{flavor}_window", check=False, limit=60)
    assert done.returncode and "never released" not in done.stderr
    assert re.search(r"lost .*\(it is rank 2\)|process rank 2 .* exited on\s+signal 9", done.stderr + done.stdout), (
        done.stderr
    )


@pytest.mark.parametrize("switch", [{"mtl_ferrule_windows": " Off"}, {"osc": "^ferrule,ucx"}], ids=["setting", "list"])
def test_the_switch_leaves_windows_to_open_mpi(switch):
    found = NEW.counted(2, NEW.program("windows"), *WINDOW_CASES[:4], **{"osc": "^ucx"} | switch)
    assert total(found, "puts") and not total(found, "window_requests") + total(found, "mapped_bytes")


@both_series
@pytest.mark.quick("5.0")
def test_shared_memory_and_tcp_together(mpi):
    for program, cases in [("window_rules", CONTENTION), ("window_model", ["few_epochs"])]:
        done = between_hosts(mpi, CONTROL, 4, mpi.program(program), *cases, btl_ferrule_sleep_when_idle="on")
        found = by_ours(counters(done.stderr))
        assert total(found, "mapped_bytes") and total(found, "tcp_bytes_sent")


@on_both
@both_series
@pytest.mark.quick("4.1-rxe")
def test_random_programs_with_two_ranks_a_guest(rig, mpi):
    found = by_ours(carried(rig, mpi, 4, "window_model", "few_epochs", osc="ferrule", limit=280).counters)
    assert total(found, "mapped_bytes") and total(found, "rdma_bytes")


@pytest.mark.soak
@on_both
@pytest.mark.parametrize(
    "job", [["window_rules", *CONTENTION, "errors"], ["windows", *WINDOW_CASES]], ids=["rules", "plain"]
)
def test_the_rules_with_two_ranks_a_guest(rig, job):
    found = by_ours(carried(rig, NEW, 4, *job, osc="ferrule", limit=280).counters)
    assert total(found, "rdma_bytes") and not total(found, "adapter_atomics")


def coarray_program(name):
    return next(COARRAYS.glob(f"*/open-coarrays/openmpi/bin/OpenCoarrays-*-tests/{name}"))


@pytest.mark.soak
@only_rxe
@pytest.mark.parametrize("name", ["increment_my_neighbor", "atomics", "strided_get", "strided_sendget"])
def test_opencoarrays_with_two_ranks_a_guest(rig, name):
    done = rig.mpirun(OLD, 4, coarray_program(name), osc="ferrule", limit=280)
    assert "Test passed" in done.stdout and by_ours(done.counters), done.stdout


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [2, 5, 9])
@pytest.mark.parametrize("allocates", [0, 1], ids=["created", "allocated"])
@both_series
def test_nwchem_finds_the_energy_of_one_rank(mpi, allocates, ranks, tmp_path):
    def energy(done):
        return float(re.search(r"Total CCSD energy: +(\S+)", done.stdout)[1])

    job = [
        *libraries(mpi),
        "-x",
        f"ARMCI_USE_WIN_ALLOCATE={allocates}",
        "-x",
        "OMP_NUM_THREADS=1",
        "nwchem.openmpi",
        ROOT / "bench/water.nw",
    ]
    done = mpi.run(ranks, *job, cwd=tmp_path, limit=200, btl_ferrule_verbose=2)
    alone = SERIES[0].run(1, *job[-4:], cwd=tmp_path, btl="self", osc="pt2pt")
    assert energy(done) == pytest.approx(energy(alone), abs=1e-7)
    assert total(counters(done.stderr), "mapped_bytes" if allocates else "window_requests") > 1000
