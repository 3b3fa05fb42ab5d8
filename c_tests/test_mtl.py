"""MPI programs over the MTL on one host, under both series, entered directly and through pml/cm."""

import pytest
from support import CONTRACT_CASES, MESSAGE_CASES, SERIES, TESTS, WINDOW_CASES, WITH_FERRULE, build, counters, total

MIB = 1 << 20
PROTOCOLS = ["tiny", "short", "eager", "rendezvous"]


def carried(found):
    return [total(found, f"{protocol}_bytes") for protocol in PROTOCOLS]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_messages(mtl, ranks):
    cases = MESSAGE_CASES if ranks > 1 else MESSAGE_CASES[:3]
    found = mtl.counted(ranks, mtl.program("messages"), *cases, btl="self", mpi_add_procs_cutoff=0)
    assert all(carried(found)) and not total(found, "unexpected_bytes")


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {}), (4, {"btl_ferrule_single_copy_sends": 1}), (2, {"mtl_ferrule_unexpected_limit": 0})],
    ids=["defaults", "pulled", "starved"],
)
def test_the_contract(mtl, ranks, settings):
    found = mtl.counted(ranks, mtl.program("contract"), *CONTRACT_CASES, btl="self", **settings)
    assert bool(total(found, "gets")) == (ranks == 4)
    assert bool(total(found, "starved_messages")) == ("mtl_ferrule_unexpected_limit" in settings)


def test_floods(mtl):
    found = mtl.counted(2, mtl.program("contract"), "flood", mtl_ferrule_unexpected_limit="64m")
    assert total(found, "starved_messages") > 17_000
    assert total(mtl.counted(2, mtl.program("contract"), "both_send_first"), "starved_messages") == 0
    assert total(mtl.counted(2, mtl.program("messages"), "flood"), "tiny_messages") >= 200_000


def test_threads(mtl):
    assert all(carried(mtl.counted(2, mtl.program("messages"), "threads", "sizes", mpi_yield_when_idle=1)))
    assert all(carried(mtl.counted(2, mtl.program("contract"), "threads_share_a_tag", *CONTRACT_CASES)))


def test_a_message_over_4_gib(mpi):
    assert carried(mpi.tagged().counted(2, mpi.program("messages"), "over_4_gib", mpi_yield_when_idle=1))[3] > 4 << 30


def test_windows_share_the_engine(mtl):
    found = mtl.counted(4, mtl.program("windows"), *WINDOW_CASES, osc="rdma", btl_ferrule_linger_ms=5000)
    assert len(found) == 4 and all(each["puts"] and each["tiny_messages"] for each in found)


def test_spawn(mtl):
    found = mtl.counted(1, mtl.program("spawn"))
    assert len(found) == 6 and all(each["rendezvous_bytes"] and each["peers_lost"] == 0 for each in found)


@pytest.mark.parametrize("entry", ["direct", "cm"])
def test_sessions_and_communicators_from_a_group(entry):
    mpi = SERIES[1].tagged(entry)
    assert all(each["tiny_messages"] > 24 for each in mpi.counted(2, mpi.program("contract"), "from_a_group"))
    found = mpi.counted(3, mpi.program("sessions"))
    assert len(found) == 9 and all(each["tiny_messages"] for each in found)


def test_the_c_api_shares_the_engine(mpi):
    source = TESTS / "mpi/shared_engine.c"
    program = build(f"shared_engine-{mpi.name}", source, *WITH_FERRULE, compiler=mpi.tool("mpicc"))
    assert mpi.tagged().run(2, program).stderr == ""


def test_it_says_how_it_is_entered_and_is_otherwise_silent(mtl):
    assert mtl.run(2, mtl.program("messages"), "collectives").stderr == ""
    errors = mtl.run(2, mtl.program("messages"), "collectives", btl="self", mtl_ferrule_verbose=1).stderr
    assert ("entered directly" if mtl.entry == "direct" else "through pml/cm: direct is off") in errors
    assert "rank 1 to rank 0: process" in errors


def test_monitoring_keeps_the_table():
    mpi = SERIES[0].tagged()
    options = {"pml": "cm,monitoring", "pml_monitoring_enable": 1, "btl_ferrule_verbose": 1}
    assert "through pml/cm: monitoring" in mpi.run(2, mpi.program("messages"), "sizes", **options).stderr


def test_it_leaves_a_list_of_btls_to_ob1(mpi):
    found = mpi.counted(2, mpi.program("messages"), "collectives", pml="ob1,cm", mtl="^ofi,psm,psm2")
    assert total(found, "fragments_sent") and not any(carried(found))


def test_a_killed_rank_ends_the_job(mtl):
    done = mtl.run(2, mtl.program("messages"), "killed_peer", check=False, limit=30, btl_ferrule_verbose=2)
    assert done.returncode and not counters(done.stderr)


def test_a_rank_that_only_receives_notices_a_death_that_the_launcher_misses(mtl):
    outlive_rank_1 = ["sh", "-c", '"$0" killed_sender; exec sleep $((OMPI_COMM_WORLD_RANK * 100))']
    done = mtl.run(2, *outlive_rank_1, mtl.program("messages"), check=False, limit=30, btl="self")
    assert done.returncode and "rank 0: lost " in done.stderr


def test_a_bad_parameter_stops_the_job_and_is_named(mtl):
    # With a second rank, the PMIx server in 5.0's mpirun now and then deadlocks when both fail in MPI_Init.
    done = mtl.run(1, mtl.program("messages"), "nothing", check=False, btl="self", mtl_ferrule_tiny_limit="1k")
    assert done.returncode and 'mtl_ferrule_tiny_limit is "1k", but must be a size from 0 to 40' in done.stderr
