"""The proxy on one host, over its loopback device. A network namespace makes odd ranks count as far away."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ENVIRONMENT, FERRULE, ROOT, harness, harness_cases, run, stand_in_cuda

APART = ["unshare", "--map-root-user", "--net"]


@contextlib.contextmanager
def started(path, *options):
    command = [FERRULE, "proxy", "--loopback", "--socket", path, *options]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert "the proxy listens at" in daemon.stderr.readline()
            yield daemon
        finally:
            daemon.terminate()


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("p") / "a socket"


def holdings(daemon):
    folder = Path(f"/proc/{daemon.pid}")
    return (
        len(os.listdir(folder / "fd")),
        len(os.listdir(folder / "task")),
        (folder / "maps").read_text().count("memfd"),
    )


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_harness_with_its_deaths_and_nothing_is_left_behind(path):
    with started(path) as daemon:
        until(lambda: holdings(daemon)[1] == 2)
        before = holdings(daemon)
        for case in harness_cases("any_link") + harness_cases("cuda"):
            if case.startswith("finalize_"):
                continue  # They only sit out time-outs.
            run(
                harness(),
                case,
                *APART,
                FERRULE_PROXY=path,
                FERRULE_GRACE_MS=1500,
                LD_LIBRARY_PATH=stand_in_cuda().parent,
            )
        until(lambda: holdings(daemon) == before)


def test_a_dead_daemon_is_an_error_in_its_ranks(path):
    with started(path) as daemon:
        run(harness(), *harness_cases("proxy"), *APART, FERRULE_PROXY=path, DAEMON=daemon.pid, limit=25)
        assert daemon.wait(10) == -signal.SIGKILL and path.exists()
    with started(path):
        assert run(FERRULE, "doctor", "--no-job", "--proxy", path).stdout.count("other clients: 0; quota: 256 MiB") == 1
    assert not path.exists()


def test_a_dead_client_is_freed_though_its_child_has_the_socket(path):
    client = """if True:
        import os, socket, sys
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line.connect(sys.argv[1]), line.send(b'{"version": 3}'), line.recv(30000)
        if not os.fork():
            print("it was closed" if line.recv(1) == b"" else "it was not")"""
    with started(path):
        assert run(sys.executable, "-c", client, path, limit=20).stdout == "it was closed\n"


def test_an_idle_daemon_does_not_run(path):
    def switches():
        lines = (line for task in Path(f"/proc/{daemon.pid}/task").iterdir() for line in (task / "status").open())
        return [line for line in lines if "ctxt_switches" in line or line.startswith("State")]

    def is_still():
        before = switches()
        time.sleep(0.6)
        return switches() == before and not any("running" in line for line in before)

    with started(path) as daemon, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(str(path))
        for message in [{"version": 3}, {"CreateCq": {"adapter": 0, "depth": 4}}]:
            client.send(json.dumps(message).encode())
            assert next(iter(json.loads(client.recv(30000)))) in ("Welcome", "Number")
        until(is_still)


def test_only_the_owner_or_the_group_is_admitted(path):
    with started(path):
        assert path.stat().st_mode & 0o777 == 0o600
    with started(path, "--group", str(os.getgid())):
        assert (path.stat().st_mode & 0o777, path.stat().st_gid) == (0o660, os.getgid())


def test_what_is_in_the_way_is_named_and_left_alone(path):
    def refusal(*options):
        return run(FERRULE, "proxy", "--loopback", "--socket", path, *options, check=False, limit=10).stderr

    with started(path):
        assert "something listens there already" in refusal() and path.exists()
    assert 'there is no group "no such"' in refusal("--group", "no such") and "from 4m to 64g" in refusal(
        "--quota", "1K"
    )
    path.write_text("precious")
    assert "another kind of file is there" in refusal() and path.read_text() == "precious"


def test_doctor_says_how_to_start_it(path):
    done = run(FERRULE, "doctor", "--no-job", "--json", check=False, FERRULE_PROXY=path)
    (problem,) = (each for each in json.loads(done.stdout)["findings"] if each["level"] == "problem")
    assert done.returncode and "it is not running" in problem["text"] and f"proxy --socket '{path}'" in problem["fix"]


def test_the_systemd_unit_names_the_installed_command():
    unit = (ROOT / "build/lib/systemd/system/ferrule-proxy.service").read_text()
    assert 'build/bin/ferrule" proxy --socket /run/ferrule/proxy.sock $OPTIONS\n' in unit
