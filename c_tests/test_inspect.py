"""`ferrule inspect`, on a job that hangs."""

import contextlib
import json
import os
import re
import subprocess
import time

import pytest
from support import ENVIRONMENT, FERRULE, SERIES, run

OLD, NEW = SERIES


@contextlib.contextmanager
def hanging(mpi, *arguments, **parameters):
    """Gives the PIDs of the two ranks."""
    command = [str(word) for word in mpi.command(2, mpi.program("hang"), *arguments, **parameters)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            yield [int(pid) for _, pid in sorted(job.stdout.readline().split() for _ in range(2))]
        finally:
            job.terminate()


def inspect(*arguments, **options):
    return run(FERRULE, "inspect", *arguments, **options)


@pytest.mark.parametrize("mpi", [OLD.tagged(), NEW.tagged()], ids=str)
def test_each_rank_shows_what_it_waits_for(mpi):
    with hanging(mpi) as (waiting, away):
        deadline = time.monotonic() + 60
        while "1 of MPI_COMM_WORLD, source 1, tag 9: 4 B" not in (text := inspect(waiting).stdout):
            assert time.monotonic() < deadline, text
        assert re.search(r"Receives that no message.*1 of communicator \d+, any source, any tag: 8 B", text, re.DOTALL)
        assert re.search(
            r"no receive has matched\n  3 of MPI_COMM_WORLD, source 1, tag 7, from .*: 24 B\n.*1 MiB", text
        )
        assert re.search(rf"Busy peers\n  0x\w+: process {away} on .*: shared memory.*; credit for", text)
        found = json.loads(inspect("--json", away).stdout)
    (send,), (peer,) = [each for each in found["entries"] if each["queue"] == "sending"], found["peers"]
    assert (send["communicator"], send["tag"], send["bytes"], send["endpoint"]) == (0, 8, 1 << 20, peer["endpoint"])
    assert len(found["entries"]) == 1 + 64 and found["unlisted"] == {"posted": 36}


@pytest.mark.parametrize("sleeps", ["on", "off"])
def test_a_rank_in_a_collective_names_the_rank_that_is_late(sleeps):
    with hanging(OLD.tagged(), "barrier", btl_ferrule_sleep_when_idle=sleeps) as (waiting, away):
        deadline = time.monotonic() + 60
        while "A collective of MPI_COMM_WORLD waits for rank 1" not in (text := inspect(waiting).stdout):
            assert time.monotonic() < deadline, text
        while json.loads(inspect("--json", away).stdout)["collectives"]:
            assert time.monotonic() < deadline


def test_the_btl_says_that_open_mpi_has_the_queues_and_other_users_are_refused():
    with hanging(OLD) as (pid, _):
        assert "Open MPI matches messages itself" in inspect(pid).stdout
        done = run("unshare", "--map-root-user", FERRULE, "inspect", pid, check=False)
        assert done.returncode == 1 and "belongs to another user" in done.stderr


def test_a_process_that_is_no_rank_is_named():
    assert "does not use ferrule" in inspect(os.getpid(), check=False).stderr
    assert "there is no such process" in inspect(2**22 + 1, check=False).stderr
