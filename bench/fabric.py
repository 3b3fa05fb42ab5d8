"""Times the libfabric provider on one host, beside libfabric's shm and beside each MPI's own shared memory.

Figures are median nanoseconds, and a ratio is ferrule's time over the other's under the same MPI.
"""

import argparse
import statistics
import sys
from collections import defaultdict

from compare import COLLECTIVES, TWO_SIDED
from measure import ROOT, collect

THROUGH_LIBFABRIC = {
    "mpich5": "-genv MPIR_CVAR_CH4_NETMOD ofi -genv MPIR_CVAR_NOLOCAL 1 -genv FI_PROVIDER ",
    "intel": "-genv I_MPI_FABRICS ofi -genv MPIR_CVAR_CH4_OFI_ENABLE_DATA 1 -genv FI_PROVIDER ",
}
OWN = {"mpich5": "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER shm", "intel": "-genv I_MPI_FABRICS shm"}
FERRULE = f"ferrule -genv FI_PROVIDER_PATH {ROOT}/build/lib/ferrule/libfabric"
# What an MPI loses when it takes each rank for a host. This decides the default of `ferrule run --on-host`.
NEIGHBOURLY = [*COLLECTIVES, "allocated_put:8", "allocated_accumulate_patch:16384"]


def compare(host: str, others: list[str], rows: list[str], passes: int) -> None:
    flags = {"shm": THROUGH_LIBFABRIC[host] + "shm", "own": OWN[host], "ferrule": THROUGH_LIBFABRIC[host] + FERRULE}
    flags = {name: flags[name] for name in [*others, "ferrule"]}
    ratios: dict[str, dict[str, list[float]]] = {other: defaultdict(list) for other in others}
    for cost, medians in collect({name: (host, each) for name, each in flags.items()}, rows, passes).items():
        print(f"\n{f'{host}, cache line {cost:.0f} ns':34}" + "".join(f"{name:>10}" for name in flags))
        for row in [row for row in rows if all((name, row) in medians for name in flags)]:
            print(f"{row:34}" + "".join(f"{medians[name, row]:10.0f}" for name in flags))
            for other in others:
                ratios[other][row].append(medians["ferrule", row] / medians[other, row])
    for other, seen in ratios.items():
        if len(seen) < len(rows):
            sys.exit("too few comparable rounds: run again with more --passes")
        means = {row: statistics.geometric_mean(each) for row, each in seen.items()}
        mean, worst = statistics.geometric_mean(means.values()), max(means, key=means.__getitem__)
        print(f"{host}: geometric mean {mean:.2f} of {other}; worst {means[worst]:.2f} at {worst}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="KIND:BYTES")
    parser.add_argument("--passes", type=int, default=3)
    args = parser.parse_args()
    for host in THROUGH_LIBFABRIC:
        compare(host, ["shm", "own"], args.rows or TWO_SIDED, args.passes)
        if not args.rows:
            compare(host, ["own"], NEIGHBOURLY, args.passes)


if __name__ == "__main__":
    main()
