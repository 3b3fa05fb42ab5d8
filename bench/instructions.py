"""Counts the instructions of a message through Open MPI 5.0 on Soft-RoCE, for ferrule and for UCX, and judges them."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MPI = Path(os.environ["OMPI5_PREFIX"]) / "bin"
PROGRAM = ROOT / "build/instructions"
COLUMNS = ["Send 8 B", "Receive 8 B", "Send 1 KiB", "Receive 1 KiB", "Empty poll"]
TARGET = 0.85
MOST_PINNED_KIB = 2048
FERRULE = ["--mca", "pml", "cm", "--mca", "mtl", "ferrule", "--mca", "btl", "self"]
FERRULE += ["-x", f"OMPI_MCA_mca_base_component_path={ROOT}/build/lib/ferrule/openmpi:SYSTEM_DEFAULT"]
UCX = ["--mca", "pml", "ucx", "--mca", "btl", "self", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"]
UCX += ["-x", "UCX_TLS=rc_verbs,ud_verbs,self", "-x", "UCX_NET_DEVICES=rxe0:1", "-x", "UCX_IB_GID_INDEX=1"]
JOBS = {"UCX, one rail": (UCX, 1), "ferrule, two rails": (FERRULE, 1), "ferrule, 16 peers": (FERRULE, 16)}


def command(flags: list[str], peers: int) -> str:
    line = [f"{MPI}/mpirun", "--allow-run-as-root", "--host", f"a:1,b:{peers}", "--bind-to", "none"]
    line += [
        "--prtemca",
        "plm_ssh_agent",
        "/run/rig/rsh",
        "--prtemca",
        "oob_tcp_if_include",
        "ctl",
        "--mca",
        "osc",
        "^ucx",
    ]
    # Sixteen ranks on one processor would make both stacks give it up in every poll.
    line += ["--mca", "mpi_yield_when_idle", "0", "--mca", "btl_ferrule_sleep_when_idle", "off"]
    return shlex.join([*line, *flags, str(PROGRAM), "8", "1024"])


def count() -> dict[str, list[int]]:
    """Gives for each job the columns, its system calls, its queue pairs and its pinned KiB."""
    source = ROOT / "bench/instructions.c"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-mno-red-zone"]
    subprocess.run([MPI / "mpicc", *flags, source, "-o", PROGRAM], check=True, env=os.environ | {"OMPI_CC": "gcc"})
    rig = [sys.executable, "-B", str(ROOT / "c_tests/two_hosts.py"), "rxe", "bash", "-ec"]
    script = "\n".join(command(*job) for job in JOBS.values())
    done = subprocess.run([*rig, script], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    lines = (line.split() for line in done.stdout.splitlines() if line.startswith(("cost ", "held ")))
    figures = {}
    for name in JOBS:
        small, large, held = ([int(word) for word in next(lines)[1:]] for _ in range(3))
        figures[name] = [*small[1:3], *large[1:3], small[4], small[3] + large[3], *held]
    return figures


def main() -> int:
    figures = count()
    print("\nInstructions through MPI between two hosts, outside libibverbs")
    print(" " * 20 + "".join(f"{title:>15}" for title in [*COLUMNS, "System calls", "Queue pairs", "Pinned KiB"]))
    for name, row in figures.items():
        print(f"{name:20}" + "".join(f"{value:15}" for value in row))
    (_, theirs), *ours = figures.items()
    misses = [
        f"{name}: {title} takes {value / other:.2f} of UCX's instructions, and should take {TARGET}"
        for name, row in ours
        for title, value, other in zip(COLUMNS, row, theirs, strict=False)
        if value > TARGET * other
    ]
    if ours[0][1][-1] >= MOST_PINNED_KIB:
        misses.append(f"one peer should pin less than {MOST_PINNED_KIB} KiB")
    print("\n".join(misses) or f"Every count is within {TARGET} of UCX's.")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
