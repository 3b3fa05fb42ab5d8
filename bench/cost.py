"""Counts what RDMA costs, on Soft-RoCE between two guests, where times mean nothing."""

import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build/cost"
CALLGRIND = (
    "valgrind -q --tool=callgrind --collect-atstart=no --combine-dumps=yes --compress-strings=no --compress-pos=no"
)
SCRIPT = f"""
cd /run/rig
rsh b "cd /run/rig; ${{0@Q}} traffic 1 >/dev/null; ${{0@Q}} instructions 1" &
"$0" traffic 0 && {CALLGRIND} --callgrind-out-file=/run/tmp/profile "$0" instructions 0 &&
    wait $! && cat /run/tmp/profile
"""


def instructions(dump: str) -> int:
    """Those in ferrule, less the lines of its device layer. Code inlined there from Rust's library still counts."""
    total, program, source, is_call = 0, "", "", False
    for line in dump.splitlines():
        key, _, value = line.partition("=")
        if key == "ob":
            program = value
        elif key in ("fl", "fi", "fe"):
            source = value
        elif line[:1].isdigit() and not is_call and "libferrule" in program and "src/device/" not in source:
            total += int(line.split()[1])
        is_call = key == "calls"
    return total


def main() -> None:
    libraries = ROOT / "build/lib"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["cc", *flags, ROOT / "bench/cost.c", "-o", PROGRAM, "-lferrule"], check=True)
    rig = [sys.executable, "-B", str(ROOT / "c_tests/two_hosts.py"), "rxe"]
    done = subprocess.run([*rig, "bash", "-c", SCRIPT, PROGRAM], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    figures, *dumps = re.split(r"^desc: Trigger: (?:Client Request: )?", done.stdout, flags=re.MULTILINE)
    (ROOT / "build/cost.callgrind").write_text(done.stdout)
    counts = defaultdict(list)
    for dump in dumps:
        counts[dump.split()[0]].append(instructions(dump))
    rows = re.findall(r"^(\w+) ([\d.]+)$", figures, re.MULTILINE)
    for step in ("send", "deliver"):
        # Smaller counts are of messages that the service thread's tick had taken in.
        whole = [count for count in counts[step] if count >= statistics.median(counts[step])]
        rows.append((f"instructions_to_{step}", f"{statistics.mean(whole):.0f}"))
    print("\n8-byte messages between two hosts with two rails")
    for name, value in rows:
        print(f"{name.replace('_', ' '):36}{value:>8}")


if __name__ == "__main__":
    main()
