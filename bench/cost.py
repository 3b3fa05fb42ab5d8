"""Counts what RDMA costs, on Soft-RoCE between two guests, where times mean nothing."""

import re
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build/cost"
LIBRARY = ROOT / "build/lib/libferrule.so.1"
CALLGRIND = "valgrind -q --tool=callgrind --collect-atstart=no --combine-dumps=yes --compress-strings=no"
CALLGRIND += " --compress-pos=no --dump-instr=yes --dump-line=no"
SCRIPT = f"""
cd /run/rig
rsh b "cd /run/rig; ${{0@Q}} traffic 1 >/dev/null; ${{0@Q}} instructions 1" &
"$0" traffic 0 && {CALLGRIND} --callgrind-out-file=/run/tmp/profile "$0" instructions 0 &&
    wait $! && cat /run/tmp/profile
"""


def executed(dump: str) -> Counter[str]:
    """How often each address in ferrule ran."""
    counts, program, is_call = Counter[str](), "", False
    for line in dump.splitlines():
        key, _, value = line.partition("=")
        if key == "ob":
            program = value
        elif line.startswith("0x") and not is_call and "libferrule" in program:
            counts[line.split()[0]] += int(line.split()[1])
        is_call = key == "calls"
    return counts


def within(source: str, addresses: set[str]) -> set[str]:
    """Those in a file or function of this name, or in code that was inlined there."""
    stacks = subprocess.check_output(["addr2line", "-afie", LIBRARY], input="\n".join(addresses), text=True)
    parts = re.split(r"^(0x\w+)$", stacks, flags=re.MULTILINE)
    return {hex(int(at, 16)) for at, stack in zip(parts[1::2], parts[2::2], strict=True) if source in stack}


def main() -> None:
    libraries = LIBRARY.parent
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["cc", *flags, ROOT / "bench/cost.c", "-o", PROGRAM, "-lferrule"], check=True)
    rig = [sys.executable, "-B", str(ROOT / "c_tests/two_hosts.py"), "rxe"]
    done = subprocess.run([*rig, "bash", "-c", SCRIPT, PROGRAM], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    figures, *dumps = re.split(r"^desc: Trigger: (?:Client Request: )?", done.stdout, flags=re.MULTILINE)
    (ROOT / "build/cost.callgrind").write_text(done.stdout)
    runs = [(dump.split()[0], executed(dump)) for dump in dumps]
    addresses = {address for _, run in runs for address in run}
    device, ring_check = within("src/device/", addresses), within("sum_of_bytes", addresses)
    counts = defaultdict(list)
    for step, run in runs:
        # Without the check, the service thread's tick had taken the message in and done part of the work.
        if not ring_check.isdisjoint(run):
            counts[step].append(sum(count for address, count in run.items() if address not in device))
    rows = re.findall(r"^(\w+) ([\d.]+)$", figures, re.MULTILINE)
    rows += [(f"instructions_to_{step}", f"{statistics.mean(counts[step]):.0f}") for step in ("send", "deliver")]
    print("\n8-byte messages between two hosts with two rails")
    for name, value in rows:
        print(f"{name.replace('_', ' '):36}{value:>8}")


if __name__ == "__main__":
    main()
