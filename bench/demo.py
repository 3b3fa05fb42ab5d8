"""A checked ping-pong over ferrule and over the installed Open MPI's own shared memory."""

from measure import TAGGED, collect

SIZES = {"8 B": 8, "1 KiB": 1 << 10, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20}


def main() -> None:
    # 5.0 knows its sm by the name of vader too.
    contenders = {"stock": ("default", "--mca pml ob1 --mca btl self,vader"), "ferrule": ("default", TAGGED)}
    medians = next(iter(collect(contenders, [f"latency:{size}" for size in SIZES.values()], passes=2).values()))
    print(f"\nMPI ping-pong, one way, in microseconds. Every message was checked.\n{'':8}{'stock':>10}{'ferrule':>10}")
    for label, size in SIZES.items():
        times = [medians.get((name, f"latency:{size}")) for name in contenders]
        print(f"{label:>8}" + "".join(f"{time / 1000:10.2f}" if time else f"{'too noisy':>10}" for time in times))


if __name__ == "__main__":
    main()
