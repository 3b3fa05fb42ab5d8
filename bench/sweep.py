"""Looks for cliffs at ferrule's protocol thresholds, and plots latency against size.  Usage: sweep.py PLOT.svg"""

import math
import sys
from pathlib import Path

from measure import FERRULE, OB1, Medians, collect

# The last size before each change of path.
THRESHOLDS = {
    "latency": {42: "slot", 50: "watched line", 256: "ob1's inline send", 498: "early claim", 2034: "late claim"}
    | {2162: "small area", 8306: "taking lines", 32816: "eager limit, 5.0", 32840: "eager limit, 4.1"},
    "put": {32: "slot", 1023: "single copy"},
}
OURS = {"ferrule, Open MPI 4.1": ("4", FERRULE), "ferrule, Open MPI 5.0": ("5", FERRULE)}
STOCK = {"vader, Open MPI 4.1": ("4", OB1 + "vader"), "sm, Open MPI 5.0": ("5", OB1 + "sm")}
COLOURS = ["#0072b2", "#009e73", "#d55e00", "#999999"]
POWERS = range(3, 23)


def report_cliffs() -> None:
    steps = [(kind, size, name) for kind, sizes in THRESHOLDS.items() for size, name in sizes.items()]
    medians = next(
        iter(collect(OURS, [f"{kind}:{size + more}" for kind, size, _ in steps for more in (0, 1)], 5).values())
    )
    print(f"\n{'time after / before':36}{'4.1':>6}{'5.0':>6}")
    for kind, size, name in steps:
        pairs = [[medians.get((each, f"{kind}:{size + more}"), math.nan) for more in (0, 1)] for each in OURS]
        print(f"{f'{kind}:{size}':16}{name:20}" + "".join(f"{after / before:6.2f}" for before, after in pairs))


def plot(medians: Medians) -> str:
    def x(power: int) -> float:
        return 70 + (power - POWERS[0]) * 620 / (len(POWERS) - 1)

    def y(nanoseconds: float) -> float:
        return 350 - (math.log10(nanoseconds) - 2) * 80

    parts = [
        '<rect width="720" height="400" fill="white"/>',
        '<text x="70" y="18">One-way latency by message size</text>',
    ]
    for exponent, label in enumerate(["100 ns", "1 µs", "10 µs", "100 µs", "1 ms"], start=2):
        parts.append(f'<path d="M70 {y(10**exponent):.0f}H690" stroke="#ddd"/>')
        parts.append(f'<text x="62" y="{y(10**exponent) + 4:.0f}" text-anchor="end">{label}</text>')
    for power in POWERS[::3]:
        label = f"{1 << power % 10} {['B', 'KiB', 'MiB'][power // 10]}"
        parts.append(f'<text x="{x(power):.0f}" y="372" text-anchor="middle">{label}</text>')
    for at, (name, colour) in enumerate(zip(OURS | STOCK, COLOURS, strict=True)):
        times = {power: medians.get((name, f"latency:{1 << power}")) for power in POWERS}
        points = " ".join(f"{x(power):.0f},{y(time):.0f}" for power, time in times.items() if time)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="90" y="{52 + 16 * at}" fill="{colour}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    report_cliffs()
    tables = collect(OURS | STOCK, [f"latency:{1 << power}" for power in POWERS], passes=3)
    Path(sys.argv[1]).write_text(plot(next(iter(tables.values()))), encoding="utf-8")
    print(f"the plot is in {sys.argv[1]}")


if __name__ == "__main__":
    main()
