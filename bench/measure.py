"""Running speed.c under several MPI stacks, and reducing its rounds to medians."""

import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("FERRULE_CACHE", Path.home() / ".cache/ferrule"))
OMPI5 = os.environ.get("OMPI5_PREFIX", CACHE / "ompi5")
ENV = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_CC": "gcc"}
OB1 = "--mca pml ob1 --mca osc rdma --mca btl self,"
FERRULE = OB1 + "ferrule"
TAGGED = "--mca pml cm --mca mtl ferrule --mca btl self,ferrule --mca osc ^ucx"
PLUGINS = ["-x", f"OMPI_MCA_mca_base_component_path={ROOT}/build/lib/ferrule/openmpi:SYSTEM_DEFAULT"]
FEWEST_ROUNDS = 8
SAME_REGIME = 1.35
EXTRA_PASSES = 8


class Round(NamedTuple):
    contender: str
    row: str
    time: float
    cache_line: float


Medians = dict[tuple[str, str], float]  # (contender, row) -> nanoseconds


def tools(host: str) -> tuple[list[str], list[str]]:
    """The compiler and launcher of Open MPI "4" or "5", "mpich", "mpich5", "intel", or the "default" Open MPI."""
    if host == "5":
        return [f"{OMPI5}/bin/mpicc"], [f"{OMPI5}/bin/mpirun", *PLUGINS]
    if host == "mpich":
        return ["mpicc.mpich"], ["mpirun.mpich", "-bind-to", "core"]
    if host == "mpich5":
        return [f"{CACHE}/mpich5/bin/mpicc"], [f"{CACHE}/mpich5/bin/mpiexec", "-bind-to", "core"]
    if host == "intel":
        home = CACHE / "intel"
        env = ["env", f"I_MPI_ROOT={home}", f"LD_LIBRARY_PATH={home}/lib"]
        return [*env, f"{home}/bin/mpicc"], [*env, f"{home}/bin/mpiexec"]
    suffix = ".openmpi" if host == "4" or shutil.which("mpirun.openmpi") else ""
    return [f"mpicc{suffix}"], [f"mpirun{suffix}", *PLUGINS]


def build(host: str, source: str, program: str) -> None:
    flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*tools(host)[0], *flags, Path(__file__).with_name(source), "-o", program], env=ENV, check=True)


def alike(a: float, b: float) -> bool:
    return max(a, b) < SAME_REGIME * min(a, b)


def run(name: str, command: list[str], rows: list[str]) -> list[Round]:
    """One job's rounds, less those during which the cache-line cost jumped."""
    done = subprocess.run(["timeout", "120", *command, *rows], env=ENV, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{name} failed with status {done.returncode}")
    lines = (line.split() for line in done.stdout.splitlines())
    figures = ((line[0], [float(word) for word in line[1:]]) for line in lines if line and line[0] in rows)
    return [Round(name, row, time, before) for row, (time, before, after) in figures if alike(before, after)]


def regimes(rounds: list[Round]) -> dict[float, Medians]:
    """Rounds grouped by cache-line cost, the commonest cost first."""
    found: dict[float, Medians] = {}
    while len(rounds) >= 10 * FEWEST_ROUNDS or (rounds and not found):
        cost = 1.1 ** statistics.mode(round(math.log(each.cache_line, 1.1)) for each in rounds)
        times = defaultdict(list)
        for each in rounds:
            if alike(each.cache_line, cost):
                times[each.contender, each.row].append(each.time)
        found[cost] = {key: statistics.median(seen) for key, seen in times.items() if len(seen) >= FEWEST_ROUNDS}
        rounds = [each for each in rounds if not alike(each.cache_line, cost)]
    return found


def collect(contenders: dict[str, tuple[str, str]], rows: list[str], passes: int) -> dict[float, Medians]:
    """Times each contender, a host and its flags, in turns."""
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("timing needs two cores")
    with tempfile.TemporaryDirectory() as scratch:
        for host in {host for host, _ in contenders.values()}:
            build(host, "speed.c", f"{scratch}/{host}")
        commands = {
            name: [*tools(host)[1], "-n", "2", *flags.split(), f"{scratch}/{host}"]
            for name, (host, flags) in contenders.items()
        }
        rounds = [each for _ in range(passes) for name in commands for each in run(name, commands[name], rows)]
        for _ in range(EXTRA_PASSES):
            commonest = next(iter(regimes(rounds).values()))
            for name, command in commands.items():
                if missing := [row for row in rows if (name, row) not in commonest]:
                    rounds += run(name, command, missing)
    return regimes(rounds)
