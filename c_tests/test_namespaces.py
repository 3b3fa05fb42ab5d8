"""Ranks on one host, each with its own network namespace, PID namespace and host name."""

import shlex

import pytest
from support import MESSAGE_CASES, SERIES, TESTS, counters, run, total

OLD, NEW = SERIES
# A bridge without an address of its own would change it as cables are added, and strand the earlier ranks.
PRELUDE = """
set -e; mount -t tmpfs none /run; mount -t tmpfs none /dev/shm; mkdir /run/netns /run/tmp; mount --make-shared /run
ip link set lo up; ip link add br0 address 02:00:00:00:00:01 up type bridge; ip address add 192.0.2.1/24 dev br0
ip netns add launcher
"""
# The ranks reach the launcher over the bridge, and need none of its files.
PMIX = {f"PMIX_MCA_ptl_{part}_if_include": "br0" for part in ("tcp", "base")} | {"PMIX_MCA_gds": "hash"}


def in_containers(mpi, shared, ranks, *arguments, script="exec JOB", check=True, around=()):
    job = mpi.command(ranks, *around, TESTS / "container.sh", shared, *arguments, btl_ferrule_verbose=2)
    script = PRELUDE + script.replace("JOB", shlex.join(map(str, job)))
    unshare = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    return run(*unshare, "sh", "-c", script, check=check, limit=60, TMPDIR="/run/tmp", **PMIX)


@pytest.mark.parametrize(("mpi", "shared"), [(OLD.tagged(), "shm"), (NEW.tagged(), "session")], ids=str)
def test_ranks_with_a_common_directory_share_memory(mpi, shared):
    done = in_containers(mpi, shared, 3, mpi.program("messages"), *MESSAGE_CASES)
    found = counters(done.stderr)
    assert len(found) == 3 and total(found, "tcp_connections_made") == 0
    assert ": shared memory" in done.stderr and "falling back" not in done.stderr


def test_windows_under_the_btl_do_without_single_copy():
    found = counters(in_containers(OLD, "shm", 2, OLD.program("windows"), "created", "sleeping_targets").stderr)
    assert total(found, "requests_served_in_background") and total(found, "single_copy_bytes") == 0
    assert total(found, "tcp_connections_made") == 0


def test_ranks_with_nothing_in_common_use_tcp():
    mpi = NEW.tagged()
    found = counters(in_containers(mpi, "nothing", 3, mpi.program("messages"), "collectives").stderr)
    assert len(found) == 3 and all(each["tcp_bytes_sent"] for each in found)


def test_a_death_that_the_launcher_misses_is_noticed():
    mpi = NEW.tagged()
    outlive = ["sh", "-c", '"$@"; exec sleep $((OMPI_COMM_WORLD_RANK * 100))', "-"]
    done = in_containers(mpi, "shm", 2, mpi.program("messages"), "killed_sender", check=False, around=outlive)
    assert done.returncode and "rank 0: lost " in done.stderr and ": shared memory" in done.stderr


def test_killing_the_whole_job_leaves_nothing():
    mpi = OLD.tagged()
    # mpirun's children are the containers, whose ranks are killed with them.
    script = """JOB > /run/out & until [ "$(wc -l < /run/out)" = 2 ]; do sleep 0.1; done
        kill -KILL $! $(cat /proc/$!/task/*/children); wait; find /dev/shm /run/tmp -name '*ferrule*'; echo searched"""
    done = in_containers(mpi, "shm", 2, mpi.program("hang"), script=script)
    assert done.stdout == "searched\n" and ": shared memory" in done.stderr
