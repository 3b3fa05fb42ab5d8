"""Times NWChem on two ranks under Open MPI 4.1, over ferrule and over Open MPI's own components."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from measure import ENV, OB1, TAGGED, tools

CONTENDERS = {
    "ferrule": TAGGED,
    "osc/rdma": OB1 + "vader",
    "osc/pt2pt": "--mca pml ob1 --mca osc pt2pt --mca btl self,vader",
}
RUNS = 3


def seconds(flags: str, allocates: bool) -> float | None:
    """The wall time of the whole job, unless it fails."""
    job = ["-n", "2", *flags.split(), "nwchem.openmpi", str(Path(__file__).resolve().with_name("water.nw"))]
    variables = ENV | {"ARMCI_USE_WIN_ALLOCATE": str(int(allocates)), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        start = time.monotonic()
        line = ["timeout", "60", *tools("4")[1], *job]
        done = subprocess.run(line, env=variables, cwd=scratch, capture_output=True, text=True)
        return time.monotonic() - start if "Total CCSD energy" in done.stdout else None


def main() -> None:
    print(f"\n{'NWChem, seconds':20}" + "".join(f"{name:>12}" for name in CONTENDERS))
    for allocates in (False, True):
        runs = [[seconds(flags, allocates) for flags in CONTENDERS.values()] for _ in range(RUNS)]
        finished = [[each for each in times if each] for times in zip(*runs, strict=True)]
        cells = [f"{statistics.median(times):.2f}" if len(times) == RUNS else "fails" for times in finished]
        print(f"{'allocated' if allocates else 'created':20}" + "".join(f"{cell:>12}" for cell in cells))


if __name__ == "__main__":
    main()
