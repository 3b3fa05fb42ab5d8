"""Counts the instructions and pinned memory of MPICH on Soft-RoCE, over ferrule and over libfabric's verbs."""

import shlex
import subprocess
import sys
from pathlib import Path

from measure import CACHE, ROOT

MPI = CACHE / "mpich5"
PROGRAM = ROOT / "build/instructions-mpich"
SIZES = {"8 B": 8, "1 KiB": 1024}
COLUMNS = [f"{way} {size}" for size in SIZES for way in ("Send", "Receive")] + ["Empty poll", "Pinned KiB"]
PROVIDERS = {
    "verbs;ofi_rxm": [f"FI_PROVIDER_PATH={MPI}/lib/mpich/libfabric", "FI_VERBS_IFACE=r0", "FI_UNIVERSE_SIZE=4"],
    "ferrule": [f"FI_PROVIDER_PATH={ROOT}/build/lib/ferrule/libfabric"],
}


def command(provider: str) -> str:
    line = ["env", "MPIR_CVAR_CH4_NETMOD=ofi", f"FI_PROVIDER={provider}", *PROVIDERS[provider], f"{MPI}/bin/mpiexec"]
    line += ["-launcher", "ssh", "-launcher-exec", "/run/rig/rsh", "-iface", "ctl", "-hosts", "a,b", "-n", "2"]
    return shlex.join([*line, str(PROGRAM), *map(str, SIZES.values())])


def count(source: Path) -> dict[str, list[int]]:
    subprocess.run([MPI / "bin/mpicc", "-O2", "-mno-red-zone", source, "-o", PROGRAM], check=True)
    rig = [sys.executable, "-B", str(ROOT / "c_tests/two_hosts.py"), "rxe", "bash", "-ec"]
    done = subprocess.run([*rig, "\n".join(map(command, PROVIDERS))], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    lines = (line.split() for line in done.stdout.splitlines() if line.startswith(("cost ", "held ")))
    figures = {}
    for name in PROVIDERS:
        small, large, held = ([int(word) for word in next(lines)[1:]] for _ in range(3))
        figures[name] = [*small[1:3], *large[1:3], small[4], held[1]]
    return figures


def main() -> int:
    figures = count(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "bench/instructions.c")
    print("\nInstructions through MPICH between two hosts, outside libibverbs")
    print(" " * 16 + "".join(f"{title:>15}" for title in COLUMNS))
    for name, row in figures.items():
        print(f"{name:16}" + "".join(f"{value:15}" for value in row))
    misses = [title for title, theirs, ours in zip(COLUMNS, *figures.values(), strict=True) if ours >= theirs]
    print(f"ferrule should be lower in: {', '.join(misses)}" if misses else "ferrule is lower in every column.")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
