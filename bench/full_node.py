"""Measures a host with many ranks, beside vader and UCX. docs/performance.md has the method."""

import argparse
import os
import statistics
import subprocess
import tempfile

from compare import UCX
from measure import ENV, FERRULE, OB1, TAGGED, build, tools

CONTENDERS = {
    "ferrule-btl": ("4", FERRULE),
    "ferrule-mtl": ("4", TAGGED),
    "vader": ("4", OB1 + "vader --mca mpi_yield_when_idle 1"),
    "ucx": ("5", UCX + "sm --mca mpi_yield_when_idle 1"),
}
UNITS = {"memory": "MiB", "first_contact": "s", "token": "us a lap", "waiting": "% of a core"}
COLLECTIVES = ["barrier", "allreduce", "long_allreduce", "bcast", "alltoall"]
UNITS |= dict.fromkeys(COLLECTIVES, "us")


def measure(program: str, name: str, ranks: int, rows: list[str], prefix: list[str]) -> dict[str, float]:
    host, flags = CONTENDERS[name]
    launcher = [*prefix, *tools(host)[1], "-n", str(ranks), "--oversubscribe", "--bind-to", "none", *flags.split()]
    done = subprocess.run([*launcher, program + host, *rows], env=ENV, stdout=subprocess.PIPE, text=True, check=True)
    return {row: float(figure) for row, figure in map(str.split, done.stdout.splitlines())}


def compare(program: str, ranks: int, rows: list[str], passes: int, prefix: list[str]) -> None:
    runs = [{name: measure(program, name, ranks, rows, prefix) for name in CONTENDERS} for _ in range(passes)]
    for row in rows:
        medians = (statistics.median(each[name][row] for each in runs) for name in CONTENDERS)
        print(f"{f'{row}, {ranks} ranks, {UNITS[row]}':36}" + "".join(f"{each:13.1f}" for each in medians), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[16, 32, 64, 128])
    args = parser.parse_args()
    limit = ["timeout", "600"]
    two_cores = [*limit, "taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]
    print(" " * 36 + "".join(f"{name:>13}" for name in CONTENDERS))
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/full_node"
        for host in "45":
            build(host, "full_node.c", program + host)
        for ranks in args.ranks:
            compare(program, ranks, ["first_contact", "memory"], 1, limit)
        compare(program, 8, ["token", *COLLECTIVES], 5, two_cores)
        compare(program, 8, ["waiting"], 1, two_cores)


if __name__ == "__main__":
    main()
