"""Two QEMU guests with two RDMA rails between them.  Usage: two_hosts.py rxe|siw COMMAND...

The guests see this machine's files read-only, and have no network but each other.
"""

import contextlib
import itertools
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from support import CACHE, TESTS, build, counters, run

KERNEL = CACHE / "rig"
EMULATOR = CACHE / "qemu"
LINKS = ["ctl", "r0", "r1"]
BOOT_LIMIT = 120


def qemu(folder, name, device):
    number = " ab".index(name)
    words = [EMULATOR / "usr/bin/qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "2048"]
    words += ["-L", EMULATOR / "usr/share/qemu", "-L", EMULATOR / "usr/share/seabios"]
    words += [
        "-nodefaults",
        "-display",
        "none",
        "-no-reboot",
        "-kernel",
        KERNEL / "vmlinuz",
        "-initrd",
        KERNEL / "initrd",
    ]
    identity = f"RIG_NAME={name} RIG_NUMBER={number} RIG_DEVICE={device}"
    words += ["-append", f"console=ttyS0 quiet panic=-1 mitigations=off {identity}"]
    words += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
    words += [
        "-virtfs",
        f"local,path={folder},mount_tag=rig,security_model=none",
        "-serial",
        f"file:{folder}/{name}.console",
    ]
    words += ["-monitor", f"unix:{folder}/{name}.monitor,server=on,wait=off"]
    for index, link in enumerate(LINKS):
        role = f"server={'on' if name == 'b' else 'off'}"
        words += ["-netdev", f"stream,id={link},{role},addr.type=unix,addr.path={folder}/{link}.socket"]
        words += ["-device", f"virtio-net-pci,netdev={link},mac=52:54:00:00:0{index}:0{number},romfile="]
    # A guest outlives neither its test run nor an hour.
    orders = ["-serial", f"unix:{folder}/orders.socket"] if name == "a" else []
    return ["setpriv", "--pdeathsig", "TERM", "timeout", "3600", *words, *orders]


class TwoHosts:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        run(TESTS / "rig/emulator.sh", EMULATOR, limit=600)
        run(TESTS / "rig/prepare.sh", KERNEL, limit=600)
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ferrule-rig-")))
            self.folder.chmod(0o755)
            scripts = [TESTS / f"rig/{name}.sh" for name in ("guest", "rails", "cable", "sandbox")]
            for file in [*scripts, build("rsh", TESTS / "rig/rsh.c")]:
                shutil.copy(file, self.folder)
            listener = stack.enter_context(socket.create_server(f"{self.folder}/orders.socket", family=socket.AF_UNIX))
            listener.settimeout(BOOT_LIMIT)
            for name in "ba":
                guest = stack.enter_context(
                    subprocess.Popen(qemu(self.folder, name, self.device), stderr=subprocess.PIPE)
                )
                stack.callback(guest.terminate)
                while not (self.folder / f"{LINKS[-1]}.socket").exists():
                    assert guest.poll() is None, guest.stderr.read()
                    time.sleep(0.05)
            self.orders = stack.enter_context(listener.accept()[0])
            self.answers = stack.enter_context(self.orders.makefile())
            assert self.answer(BOOT_LIMIT) == "ready", self.consoles()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def consoles(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.console")))

    def answer(self, limit):
        self.orders.settimeout(limit)
        try:
            line = self.answers.readline()
        except OSError:
            line = ""
        assert line, f"the guests do not answer\n{self.consoles()[-8000:]}"
        return line.strip()

    def run(self, *command, limit=120, check=True):
        """Runs a command on guest a, where `rsh b` reaches the other."""
        line = shlex.join(map(str, command))
        (self.folder / "job.sh").write_text(f"timeout -k 10 {limit} {line}\n")
        self.orders.sendall(b"job\n")
        status = int(self.answer(limit + 30))
        output, errors = ((self.folder / name).read_text(errors="replace") for name in ("out", "err"))
        assert not re.search("BUG|Oops|panic", self.consoles()), self.consoles()[-4000:]
        assert status != 124 and not (check and status), f"{line}: {status}\n{output[-4000:]}{errors[-4000:]}"
        return subprocess.CompletedProcess(command, status, output, errors)

    def set_link(self, name, link, state):
        """Pulls or plugs a cable at one guest."""
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.settimeout(20)
            monitor.connect(f"{self.folder}/{name}.monitor")
            monitor.sendall(f"set_link {link} {state}\n".encode())
            answer = b""
            while answer.count(b"(qemu)") < 2:
                answer += monitor.recv(4096)

    @contextlib.contextmanager
    def cables_by_request(self):
        """Lets a job call set_link, by writing its arguments to /run/rig/cable and waiting for that file to go."""
        request, stop = self.folder / "cable", threading.Event()

        def serve():
            while not stop.wait(0.01):
                if request.exists() and (text := request.read_text()).endswith("\n"):
                    self.set_link(*text.split())
                    request.unlink()

        server = threading.Thread(target=serve)
        server.start()
        try:
            yield
        finally:
            stop.set()
            server.join()
            for name, link in itertools.product("ab", LINKS[1:]):
                self.set_link(name, link, "on")

    @contextlib.contextmanager
    def rewired(self, on_a, on_b=None):
        """With commands for rails.sh, the same on both guests unless there are two."""
        both = 'rsh b rails.sh "${2@Q}" & rails.sh "$1" && wait $!'
        self.run("bash", "-c", both, "-", on_a, on_a if on_b is None else on_b)
        try:
            yield
        finally:
            self.run("bash", "-c", both, "-", "", "")

    def hosts(self, mpi, ranks, agent="/run/rig/rsh"):
        """mpirun's flags for putting even ranks on a, and odd ones on b."""
        option, name = ("--mca", "plm_rsh_agent") if mpi.name == "4.1" else ("--prtemca", "plm_ssh_agent")
        placing = ["--host", f"a:{ranks // 2},b:{ranks // 2}", "--map-by", "node"]
        return [*placing, option, name, agent, option, "oob_tcp_if_include", "ctl"]

    def mpirun(self, mpi, ranks, *arguments, limit=120, check=True, prefix=(), **parameters):
        """Each rank prints its counters. The prefix starts the launcher on both."""
        script = self.folder / "agent"
        script.write_text(f'#!/bin/bash\ncommand=${{*:2}}\nexec rsh "$1" {shlex.join(prefix)} sh -c "${{command@Q}}"\n')
        script.chmod(0o755)
        hosts = self.hosts(mpi, ranks, "/run/rig/agent" if prefix else "/run/rig/rsh")
        parameters = {"mpi_yield_when_idle": 1, "btl_ferrule_verbose": 2, "osc": "rdma,sm"} | parameters
        done = self.run(*prefix, *mpi.command(ranks, *hosts, *arguments, **parameters), limit=limit, check=check)
        done.counters = counters(done.stderr)
        return done


if __name__ == "__main__":
    with TwoHosts(sys.argv[1]) as hosts:
        finished = hosts.run(*sys.argv[2:], limit=3000, check=False)
    print(finished.stdout + finished.stderr, end="")
    sys.exit(finished.returncode)
