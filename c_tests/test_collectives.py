"""ferrule's collectives under both series, on one host and in two levels."""

import re

import pytest
from between_hosts import only_rxe
from support import SERIES, TESTS, counters, run, stand_in_cuda, total

OLD, NEW = SERIES
MIB = 1 << 20
SOAK = pytest.mark.soak
# Ranks that spin take long to meet on a busy machine.
SLEEPING = {"btl_ferrule_sleep_when_idle": "on"}
COUNTED = {"btl_ferrule_verbose": 2} | SLEEPING


def assert_served(found, least=1):
    assert all(each["collectives"] >= least for each in found) and not total(found, "collectives_passed_down")


def random_cases():
    """Each number of ranks runs under one pairing, and in the soak under all. Beyond 16 ranks there is a tree."""
    stacks = [OLD.tagged(), NEW.tagged(), OLD, NEW]
    for turn, ranks in enumerate([2, 3, 5, 9, 19, 4, 6, 7, 8, 40]):
        for place, stack in enumerate(stacks):
            marks = [] if turn < 5 and place == turn % 4 else [SOAK]
            yield pytest.param(stack, ranks, id=f"{stack}-{ranks}", marks=marks)


@pytest.mark.parametrize(("stack", "ranks"), list(random_cases()))
def test_random_programs(stack, ranks):
    job = ["-x", f"CALLS={1500 // ranks + 50}", stack.program("collectives"), "random_programs"]
    assert_served(stack.counted(ranks, *job), 30)


@SOAK
def test_the_model_holds_for_open_mpis_own_collectives(mpi):
    job = [mpi.program("collectives"), "random_programs"]
    assert not total(mpi.tagged().counted(3, *job, coll="basic,libnbc,self"), "collectives")


def across_hosts(mpi, hosts, *job, **parameters):
    """Host names stand for hosts, and the MTL takes shared memory between them as it would a network."""
    agent = ["--mca", "plm_rsh_agent"] if mpi.name == "4.1" else ["--prtemca", "plm_ssh_agent"]
    names = ",".join(f"host{number}:{ranks}" for number, ranks in enumerate(hosts))
    line = mpi.command(sum(hosts), "--host", names, *agent, TESTS / "fake_host.sh", *job, **parameters)
    network = "ip link set lo up && ip link add v0 up type veth peer v1 && ip link set v1 up"
    script = f'{network} && ip addr add 192.0.2.1/24 dev v0 && exec "$@"'
    return run("unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *line)


@pytest.mark.quick("3+1+2-4.1", "2+2-5.0")
@pytest.mark.parametrize("mpi", SERIES, ids=lambda series: series.name)
@pytest.mark.parametrize("hosts", [(3, 1, 2), (2, 2), (1, 2, 1, 2, 3)], ids=lambda hosts: "+".join(map(str, hosts)))
def test_two_levels(mpi, hosts):
    job = ["-x", "CALLS=300", mpi.program("collectives"), "random_programs", "same_bits"]
    # What is passed down must not reach han, whose allgather is wrong if the ranks' datatypes differ.
    found = counters(across_hosts(mpi.tagged(), hosts, *job, coll="^han", **COUNTED).stderr)
    assert len(found) == sum(hosts)
    assert all(each["collectives"] > 100 and each["collectives_passed_down"] for each in found)


@only_rxe
@pytest.mark.soak
def test_two_levels_between_guests(rig, mpi):
    job = ["-x", "CALLS=120", "-x", "CLOCKS_DIFFER=1", mpi.program("collectives"), "random_programs", "same_bits"]
    found = rig.mpirun(mpi.tagged(), 6, *job, coll="^han", limit=280).counters
    assert len(found) == 6 and all(each["collectives"] > 50 for each in found) and total(found, "work_requests")


def test_sums_have_the_same_bits_on_every_rank_and_in_every_run():
    done = [mpi.tagged().run(5, mpi.program("collectives"), "same_bits").stdout for mpi in SERIES]
    assert done[0].startswith("digest") and done[0] == done[1]


@pytest.mark.quick("4.1-direct", "5.0-btl")
def test_threads(either):
    assert_served(either.counted(3, either.program("collectives"), "threads"), 300)


@pytest.mark.quick("4.1")
def test_ten_thousand_communicators(mpi):
    def grown(**parameters):
        done = mpi.tagged().run(3, mpi.program("collectives"), "many_communicators", limit=280, **parameters)
        return int(re.findall(r"grown by (\d+) KiB", done.stdout)[0]) << 10, counters(done.stderr)

    (ours, found), (without, _) = grown(btl_ferrule_verbose=2), grown(btl_ferrule_collectives="off")
    assert ours - without < 16 * MIB
    assert all(each["collectives"] > 500 and each["collectives_passed_down"] > 10_000 for each in found)
    assert 7 * MIB < max(each["collective_memory"] for each in found) < 7.3 * MIB


@pytest.mark.quick("5.0")
def test_a_freed_communicator_gives_its_memory_back(mpi):
    found = mpi.tagged().counted(2, mpi.program("collectives"), "short_lived_communicators", **SLEEPING)
    assert_served(found, 700)
    assert total(found, "collective_memory") < MIB


@pytest.mark.quick("5.0-btl-on", "4.1-direct-off")
@pytest.mark.parametrize("sleeps", ["on", "off"])
def test_waiting_makes_progress(either, sleeps):
    assert_served(either.counted(2, either.program("collectives"), "progress", btl_ferrule_sleep_when_idle=sleeps))


@pytest.mark.quick("4.1-btl", "5.0-direct")
def test_waiting_sleeps_when_oversubscribed(either):
    command = either.command(3, either.program("collectives"), "sleeping", btl_ferrule_verbose=2)
    found = counters(run("taskset", "-c", "0", *command).stderr)
    assert_served(found)
    assert total(found, "sleeps")


@pytest.mark.quick("4.1-direct", "5.0-btl")
def test_a_rank_that_is_killed_inside_a_collective_is_named(either):
    # The shell hides the death from the launcher, so only ferrule can end the job.
    outlive_rank_1 = ["sh", "-c", '"$0" killed_rank; exec sleep $((OMPI_COMM_WORLD_RANK % 2 * 100))']
    done = either.run(3, *outlive_rank_1, either.program("collectives"), check=False, limit=30)
    assert done.returncode and re.search(r"ferrule: rank \d: lost .*\(it is rank 1\)", done.stderr), done.stderr


def test_ranks_that_disagree_are_told_so():
    done = OLD.tagged().run(2, OLD.program("collectives"), "unlike_lengths", check=False, limit=30)
    assert done.returncode and "the ranks disagree" in done.stderr and "a broadcast of 8 bytes" in done.stderr


@pytest.mark.quick("setting-4.1", "component-5.0")
@pytest.mark.parametrize("mpi", SERIES, ids=lambda series: series.name)
@pytest.mark.parametrize(
    "off", [{"mtl_ferrule_collectives": " Off"}, {"coll": "^ferrule"}], ids=["setting", "component"]
)
def test_the_switch(mpi, off):
    found = mpi.tagged().counted(2, mpi.program("collectives"), "same_bits", **off)
    assert total(found, "collectives") + total(found, "collectives_passed_down") == 0


@pytest.mark.quick("5.0")
def test_they_stay_out_of_a_job_that_ferrule_does_not_serve(mpi):
    errors = mpi.run(2, mpi.program("collectives"), "same_bits", btl=f"self,{mpi.stock}", coll_base_verbose=10).stderr
    assert "component not available: ferrule" in errors and "component available: ferrule" not in errors


@pytest.mark.quick("4.1-direct")
def test_all_ranks_fall_back_if_one_has_them_off(either):
    script = '[ $OMPI_COMM_WORLD_RANK != 1 ] || export FERRULE_COLLECTIVES=off; exec "$0" same_bits'
    done = either.run(3, "sh", "-c", script, either.program("collectives"), btl_ferrule_verbose=2, limit=60)
    assert "are left to Open MPI" in done.stderr and not total(counters(done.stderr), "collectives")


def test_device_memory_on_some_ranks(mpi):
    job = ["-x", f"LD_PRELOAD={stand_in_cuda()}", mpi.program("device_buffer", "-rdynamic"), "collectives"]
    assert_served(mpi.tagged("cm").counted(3, *job), 20)
