"""Counts the packets, work requests and completions of a message, on Soft-RoCE between two guests."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = ROOT / "build/traffic"
SCRIPT = 'cd /run/rig; rsh b "cd /run/rig; ${0@Q} 1 >/dev/null" & "$0" 0 && wait $!'


def main() -> None:
    libraries = ROOT / "build/lib"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    subprocess.run(["cc", *flags, ROOT / "bench/traffic.c", "-o", PROGRAM, "-lferrule"], check=True)
    rig = [sys.executable, "-B", str(ROOT / "c_tests/two_hosts.py"), "rxe"]
    done = subprocess.run([*rig, "bash", "-c", SCRIPT, PROGRAM], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    print("\n8-byte messages between two hosts with two rails")
    for name, value in re.findall(r"^(\w+) ([\d.]+)$", done.stdout, re.MULTILINE):
        print(f"{name.replace('_', ' '):36}{value:>8}")


if __name__ == "__main__":
    main()
