"""Times the libfabric provider on one host, beside libfabric's shm and beside each MPI's own shared memory.

Figures are median nanoseconds, and a ratio is ferrule's time over the other's under the same MPI.
"""

import argparse
import statistics
import sys
from collections import defaultdict

from compare import TWO_SIDED
from measure import ROOT, collect

THROUGH_LIBFABRIC = {
    "mpich5": "-genv MPIR_CVAR_CH4_NETMOD ofi -genv MPIR_CVAR_NOLOCAL 1 -genv FI_PROVIDER ",
    "intel": "-genv I_MPI_FABRICS ofi -genv MPIR_CVAR_CH4_OFI_ENABLE_DATA 1 -genv FI_PROVIDER ",
}
OWN = {"mpich5": "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER shm", "intel": "-genv I_MPI_FABRICS shm"}
FERRULE = f"ferrule -genv FI_PROVIDER_PATH {ROOT}/build/lib/ferrule/libfabric"
OTHERS = ["shm", "own"]


def compare(host: str, rows: list[str], passes: int) -> None:
    flags = {"shm": THROUGH_LIBFABRIC[host] + "shm", "own": OWN[host], "ferrule": THROUGH_LIBFABRIC[host] + FERRULE}
    ratios: dict[str, dict[str, list[float]]] = {other: defaultdict(list) for other in OTHERS}
    for cost, medians in collect({name: (host, each) for name, each in flags.items()}, rows, passes).items():
        print(f"\n{f'{host}, cache line {cost:.0f} ns':28}" + "".join(f"{name:>10}" for name in flags))
        for row in [row for row in rows if all((name, row) in medians for name in flags)]:
            print(f"{row:28}" + "".join(f"{medians[name, row]:10.0f}" for name in flags))
            for other in OTHERS:
                ratios[other][row].append(medians["ferrule", row] / medians[other, row])
    for other, seen in ratios.items():
        if len(seen) < len(rows):
            sys.exit("too few comparable rounds: run again with more --passes")
        means = {row: statistics.geometric_mean(each) for row, each in seen.items()}
        mean, worst = statistics.geometric_mean(means.values()), max(means, key=means.__getitem__)
        print(f"{host}: geometric mean {mean:.2f} of {other}; worst {means[worst]:.2f} at {worst}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="KIND:BYTES", default=TWO_SIDED)
    parser.add_argument("--passes", type=int, default=3)
    args = parser.parse_args()
    for host in THROUGH_LIBFABRIC:
        compare(host, args.rows, args.passes)


if __name__ == "__main__":
    main()
