"""Building and running test programs."""

import functools
import os
import re
import shlex
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
# `make asan` and `make aarch64` set this, to test another build of the library.
VARIANT = os.environ.get("FERRULE_VARIANT", "")
LIBRARIES = ROOT / "build" / VARIANT / "lib"
PROGRAMS = ROOT / "build" / VARIANT / "tests"
FERRULE = ROOT / "build/bin/ferrule"
PLUGINS = LIBRARIES / "ferrule/openmpi"
CACHE = Path(os.environ.get("FERRULE_CACHE", Path.home() / ".cache/ferrule"))
STRICT = ["-O2", "-g", "-Wall", "-Wextra", "-Werror"]
WITH_FERRULE = [f"-I{ROOT}/include", f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lferrule"]
MESSAGE_CASES = ["sizes", "datatypes", "collectives", "many_to_one", "buffered_send_at_the_end"]
CONTRACT_CASES = ["synchronous", "truncation", "wildcards", "probes", "cancelling", "persistent", "freed_early"]
CONTRACT_CASES += ["reused_contexts", "intercommunicators", "claimed_on_a_freed_communicator"]
WINDOW_CASES = ["created", "allocated", "dynamic", "counters", "sleeping_targets"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("FERRULE_", "OMPI_MCA_"))}
ENVIRONMENT |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_CC": "gcc"}
if VARIANT == "asan":
    STRICT += ["-fsanitize=address"]
    # Open MPI leaks, and valgrind looks for leaks in the C harness. Some tests preload a library ahead of the runtime.
    ENVIRONMENT |= {"ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0"}
    # PMIx would map its store at a fixed address, which lies in the sanitizer's shadow memory.
    ENVIRONMENT |= {"PMIX_MCA_gds": "hash"}
if VARIANT == "aarch64":
    # With these pages, QEMU 7.2 leaves a part of the loader unmapped that printing a backtrace reads.
    ENVIRONMENT |= {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu", "QEMU_PAGESIZE": "65536", "RUST_BACKTRACE": "0"}


def run(*command, limit=120, check=True, cwd=None, **variables):
    """Returns the finished process. Past the limit, it and its children are ended."""
    command = [str(word) for word in command]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, env=environment, cwd=cwd, text=True, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            try:
                output, errors = process.communicate(timeout=20)
            finally:
                process.kill()
            raise AssertionError(f"{command} ran for {limit} s\n{output[-4000:]}{errors[-4000:]}") from None
    assert not (check and process.returncode), f"{command}: {process.returncode}\n{output[-4000:]}{errors[-4000:]}"
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


@functools.cache
def build(name, *arguments, compiler="cc"):
    PROGRAMS.mkdir(exist_ok=True)
    if VARIANT == "aarch64":
        run("aarch64-linux-gnu-gcc", *STRICT, "-o", PROGRAMS / f"{name}.aarch64", *arguments, "-pthread")
        # The script is the program's argv[0], so the program can start copies of itself without binfmt_misc.
        (PROGRAMS / name).write_text('#!/bin/sh\nexec qemu-aarch64 -0 "$0" "$0.aarch64" "$@"\n')
        (PROGRAMS / name).chmod(0o755)
    else:
        run(
            *(compiler if isinstance(compiler, tuple) else [compiler]),
            *STRICT,
            "-o",
            PROGRAMS / name,
            *arguments,
            "-pthread",
        )
    return PROGRAMS / name


@functools.cache
def harness():
    return build("harness", *sorted(TESTS.glob("abi/*.c")), *WITH_FERRULE)


def cuda_headers():
    return next(CACHE.glob("cuda/targets/*/include"))


@functools.cache
def stand_in_cuda():
    flags = ["-isystem", cuda_headers(), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    return build("libcuda.so.1", TESTS / "stand_in_cuda.c", *flags)


def harness_cases(trait=None):
    lines = (line.split() for line in run(harness(), "--list").stdout.splitlines())
    return [name for name, *traits in lines if trait is None or trait in traits]


def counters(text):
    """For each process, what it printed at verbose=2."""
    lines = re.findall(r"ferrule: counters of .*?: (.*)", text)
    return [{name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)} for line in lines]


def total(found, name):
    return sum(each[name] for each in found)


def libraries(mpi):
    """Both series have the same soname, so Debian's programs run under either."""
    return ["-x", f"LD_LIBRARY_PATH={mpi.folder.parent / 'lib'}"] if mpi.name == "5.0" else []


def in_two_fake_hosts(mpi, command, **options):
    """`command` is given mpirun's flags for two ranks on each of two host names, in a new network namespace."""
    agent = ["--mca", "plm_rsh_agent"] if mpi.name == "4.1" else ["--prtemca", "plm_ssh_agent"]
    line = shlex.join(map(str, command(["--host", "one:2,two:2", *agent, TESTS / "fake_host.sh"])))
    network = "ip link set lo up && ip link add v0 up type veth peer v1 && ip link set v1 up"
    script = f"{network} && ip addr add 192.0.2.1/24 dev v0 && exec {line}"
    return run("unshare", "--map-root-user", "--net", "sh", "-c", script, **options)


@dataclass(frozen=True)
class Series:
    name: str
    folder: Path
    suffix: str
    stock: str
    # How the MTL is entered, or "" for the BTL.
    entry: str = ""

    def __str__(self):
        return f"{self.name}-{self.entry or 'btl'}"

    def tagged(self, entry="direct"):
        return replace(self, entry=entry)

    def tool(self, name):
        return self.folder / (name + self.suffix)

    def program(self, name, *flags):
        return build(f"{name}-{self.name}", TESTS / f"mpi/{name}.c", *flags, compiler=self.tool("mpicc"))

    def command(self, ranks, *arguments, btl="self,ferrule", **parameters):
        line = [self.tool("mpirun"), "-n", ranks, "--oversubscribe", "--bind-to", "none"]
        line += ["-x", f"OMPI_MCA_mca_base_component_path={PLUGINS}:SYSTEM_DEFAULT"]
        mtl = {"pml": "cm", "mtl": "ferrule", "mtl_ferrule_direct": self.entry == "direct"} if self.entry else {}
        for name, value in ({"pml": "ob1", "btl": btl} | mtl | parameters).items():
            line += ["--mca", name, value]
        return [*line, *arguments]

    def run(self, ranks, *arguments, limit=120, check=True, cwd=None, **parameters):
        return run(*self.command(ranks, *arguments, **parameters), limit=limit, check=check, cwd=cwd)

    def counted(self, ranks, *arguments, **parameters):
        """Runs a job, and returns its processes' counters."""
        found = counters(self.run(ranks, *arguments, btl_ferrule_verbose=2, **parameters).stderr)
        assert len(found) >= ranks
        return found


SERIES = [
    Series("4.1", Path("/usr/bin"), ".openmpi", "vader"),
    Series("5.0", Path(os.environ.get("OMPI5_PREFIX", CACHE / "ompi5")) / "bin", "", "sm"),
]
