"""`ferrule run --report` and `ferrule report`: which link carried a job's bytes, and what went past ferrule."""

import json
import re

import pytest
from support import FERRULE, SERIES, run
from test_command import TWO, ferrule
from test_proxy import started
from test_tcp import CONTROL, MIB, on_the_first_host, placing

OLD, NEW = SERIES


def report(mpi, *arguments, **variables):
    return json.loads(ferrule("run", mpi, "--report", "--json", *arguments, **variables).stdout.splitlines()[-1])


def used(found):
    return {link for link, count in found["links"].items() if count}


def test_on_one_host(mpi):
    found = report(mpi, *TWO, mpi.program("windows"), "created", "counters")
    assert (found["ranks"], used(found), found["bypassed"]) == (2, {"shm"}, [])
    assert found["counters"]["puts"] and found["counters"]["atomics"]
    text = ferrule("run", mpi, "--report", "--tag-output", *TWO, mpi.program("messages"), "sizes").stderr
    assert text.startswith("ferrule: report of 2 ranks on 1 host\n  Path           shared memory\n  Links "), text
    assert re.search(r"MiB rendezvous in \d+ messages.*Credit stalls.*Cache hits.*Failovers.*Pinned", text, re.DOTALL)
    assert "TCP" not in text and "Not counted" not in text


@pytest.mark.parametrize("link", ["shm", "rdma", "tcp"])
def test_the_bytes_are_those_of_the_link_that_carried_them(link, tmp_path):
    with started(tmp_path / "s"):
        proxy = {"FERRULE_PROXY": tmp_path / "s"} if link == "rdma" else {}
        found = report(OLD, *TWO, OLD.program("messages"), "sizes", FERRULE_LINKS=link, **proxy)
    counters = found["counters"]
    assert sum(counters[f"{each}_bytes_sent"] for each in {link, "shm"}) >= counters["bytes_sent"] > 0
    assert found["links"][link] >= counters["rendezvous_bytes"] / 2 > MIB and used(found) == {link}
    assert len(found["hosts"]) == 1


def test_between_hosts_by_our_tcp_and_by_open_mpis():
    def text(*flags):
        job = [*placing(OLD, 2), "--bind-to", "none", OLD.program("hello")]
        command = [FERRULE, "run", "--mpirun", OLD.tool("mpirun"), "--report", *flags, *job]
        return on_the_first_host(CONTROL, command).stderr

    assert re.search(r"2 ranks on 2 hosts\n +Path +TCP from one, two\n +Links +\d+ B by TCP\n +Bytes", text())
    assert re.search(r"Path +none: .*\n +Not counted +messages for some ranks .* own BTLs", text("--btl"))


def test_a_host_name_for_each_container_is_still_one_host():
    named = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname box$OMPI_COMM_WORLD_RANK; exec "$0"']
    found = report(OLD, *TWO, *named, OLD.program("hello"))
    assert (found["hosts"], found["hosts_without_rdma"], used(found)) == (["box0"], [], {"shm"})


def test_messages_that_went_by_ucx():
    ucx = ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"]
    found = report(NEW, *ucx, "--mca", "osc", "rdma", *TWO, NEW.program("hello"), UCX_TLS="self,sm")
    assert (found["ranks"], used(found), found["bypassed"]) == (2, set(), ["messages went by Open MPI's pml/ucx"])


def test_windows_that_bypassed_ferrule(mpi):
    found = report(mpi, "--mca", "osc", "sm", *TWO, mpi.program("windows"), "allocated")
    (line,) = found["bypassed"]
    assert line.startswith("windows bypassed ferrule")


def test_raw_lines_are_summed(tmp_path):
    done = OLD.tagged().run(3, "--tag-output", OLD.program("messages"), "collectives", btl_ferrule_report="on")
    first, *others = sorted(done.stderr.splitlines())
    assert max(map(len, others)) < 1024, "srun cuts longer lines"
    (tmp_path / "a log").write_text(f"noise\n{first[:-9]}\n 0: {first}")
    (tmp_path / "b").write_bytes(b"\xff\r\n" + "\r\n".join(others).encode())
    done = run(FERRULE, "report", tmp_path / "a log", tmp_path / "b")
    assert done.stdout.startswith("report of 3 ranks on 1 host\n") and done.stderr.endswith("another version: 1\n")
    assert json.loads(run("sh", "-c", '"$0" report --json <"$1"', FERRULE, tmp_path / "b").stdout)["ranks"] == 3
    for files, message in [([], "found no report"), ([tmp_path / "c"], "cannot read"), ([tmp_path], "cannot read")]:
        done = run(FERRULE, "report", *files, check=False)
        assert done.returncode == 1 and message in done.stderr
