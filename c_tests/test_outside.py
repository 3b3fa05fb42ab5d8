"""Other people's programs: NetPIPE, hpcc, LAMMPS and mpi4py's own suite."""

import re
import shlex
import sys
from importlib.metadata import version

import pytest
from support import CACHE, FERRULE, counters, libraries, run, total
from test_site import installation
from test_tcp import CONTROL, on_the_first_host, placing, said


@pytest.mark.parametrize("mode", [[], ["-a", "-S"]], ids=["plain", "preposted-synchronous"])
def test_netpipe_integrity(either, mode, tmp_path):
    mpi = either
    arguments = [*libraries(mpi), "NPopenmpi", "-i", "-n", 5, "-u", 8 << 20, *mode]
    done = mpi.run(2, *arguments, cwd=tmp_path, btl_ferrule_verbose=2)
    assert done.stderr.count("Integrity check passed") > 35 and "failed" not in done.stderr
    assert all(each["bytes_received"] > 32 << 20 for each in counters(done.stderr)[0:2]) and counters(done.stderr)


@pytest.mark.parametrize("grid", [(1, 2), (2, 2), (1, 5), (3, 3)], ids=lambda grid: str(grid[0] * grid[1]))
@pytest.mark.quick("5.0-btl-4", "4.1-direct-4")
def test_hpcc(either, grid, tmp_path):
    mpi, ranks = either, grid[0] * grid[1]
    sizes = ["", "", "out", "8", "1", "1000", "1", "80", "0", "1", *map(str, grid), "16.0"]
    algorithms = ["1", "2", "1", "4", "1", "2", "1", "1", "1", "1", "1", "1", "2", "64", "0", "0", "1", "8"]
    (tmp_path / "hpccinf.txt").write_text("\n".join([*sizes, *algorithms, "#", "0", "1200", "0", "40", ""]))
    found = mpi.counted(ranks, *libraries(mpi), "-x", "OMP_NUM_THREADS=1", "hpcc", cwd=tmp_path, limit=240)
    report = (tmp_path / "hpccoutf.txt").read_text()
    assert "Success=1" in report and "FAILED" not in report
    # With more ranks it keeps several receives posted, and at its end discards some updates, over any transport.
    assert ranks > 4 or "MPIRandomAccess_Errors=0\n" in report
    assert all(each["bytes_sent"] > 1 << 20 and each["collectives"] for each in found)


MELTING_CRYSTAL = """
units lj
lattice fcc 0.8442
region box block 0 10 0 10 0 10
create_box 1 box
create_atoms 1 box
mass 1 1
velocity all create 3 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1 1
fix 1 all nve
run 100
print "energy $(pe:%.17g) of $(atoms) atoms"
"""


def test_lammps_gives_the_stock_transports_bits(mpi, tmp_path):
    (tmp_path / "in.melt").write_text(MELTING_CRYSTAL)
    job = [*libraries(mpi), "-x", "OMP_NUM_THREADS=1", "lmp", "-in", "in.melt", "-log", "none"]
    launch = [FERRULE, "run", "--mpirun", mpi.tool("mpirun"), "-n", 4, "--oversubscribe"]
    ours = run(*launch, *job, cwd=tmp_path, FERRULE_VERBOSE=2, FERRULE_COLLECTIVES="off")
    # ferrule's reductions group their operands otherwise than Open MPI's, which rounds differently.
    summed = run(*launch, *job, cwd=tmp_path, FERRULE_VERBOSE=2)
    stock = mpi.run(4, *job, cwd=tmp_path, btl=f"self,{mpi.stock}")
    [energy], [rounded], [expected] = (
        re.findall(r"^energy (\S+) of 4000 atoms", done.stdout, re.M) for done in (ours, summed, stock)
    )
    assert energy == expected and total(counters(ours.stderr), "eager_bytes") > 1 << 20
    assert float(rounded) == pytest.approx(float(expected), rel=1e-12) and total(counters(summed.stderr), "collectives")


@pytest.mark.quick("4.1")
def test_lammps_is_right_under_a_plain_mpirun_between_hosts_without_adapters(mpi, tmp_path):
    (tmp_path / "in.melt").write_text(MELTING_CRYSTAL)
    job = [*libraries(mpi), "-x", "OMP_NUM_THREADS=1", "lmp", "-in", "in.melt", "-log", "none"]
    # The hosts see a copy of Open MPI's configuration in its usual place, so that the real one stays as it is.
    copy, original = installation(mpi, tmp_path)
    switch_on = shlex.join(map(str, [FERRULE, "site", "on", "--mpirun", mpi.tool("mpirun")]))
    wiring = f"{CONTROL}; mount --bind {shlex.quote(str(copy))} {shlex.quote(str(original))}; {switch_on}"
    sharing_cores = ["--bind-to", "none", "-x", "FERRULE_SLEEP_WHEN_IDLE=on"]
    plain = [mpi.tool("mpirun"), "-n", 4, *placing(mpi, 4), *sharing_cores, "-x", "FERRULE_VERBOSE=2"]
    ours = on_the_first_host(wiring, [*plain, *job], cwd=tmp_path)
    stock = mpi.run(4, *job, cwd=tmp_path, btl=f"self,{mpi.stock}")
    [energy], [expected] = (re.findall(r"^energy (\S+) of 4000 atoms", done.stdout, re.M) for done in (ours, stock))
    found = counters(ours.stderr)
    assert float(energy) == pytest.approx(float(expected), rel=1e-12) and len(found) == 4
    assert all(min(each[name] for name in ("eager_bytes", "tcp_bytes_sent", "shm_bytes_sent")) > 1e5 for each in found)
    assert sum(line.startswith("falling back on TCP between one and two") for line in said(ours)) == 1


def mpi4py_failures(mpi, ranks, btl, folder):
    """The names of the tests that failed, how many ran, and all that was printed."""
    suite = CACHE / f"mpi4py-{version('mpi4py')}/test/main.py"
    arguments = [*libraries(mpi), sys.executable, "-B", suite]
    # The first three send nothing. Repeated spawns hang the launchers, over any transport.
    arguments += [f"-e{name}" for name in ("test_doc", "test_datatype", "test_util_dtlib", "test_spawn")]
    # The suite's own work grows fast with the ranks, so many ranks run only the windows and the plain collectives.
    arguments += [f"-i{name}" for name in ("test_rma", "test_win", "test_cco_buf") if ranks > 3]
    command = mpi.command(ranks, *arguments, btl=btl, osc="ferrule,rdma,sm", btl_ferrule_verbose=2)
    errors = run(*command, check=False, limit=100 + 90 * ranks, cwd=folder).stderr
    ran = [int(count) for count in re.findall(r"Ran (\d+) tests", errors)]
    assert len(ran) == ranks, errors[-4000:]
    return set(re.findall(r"(?:FAIL|ERROR): (\w+ \(.*\))", errors)), ran[0], errors


@pytest.mark.timeout(1900)
@pytest.mark.parametrize("ranks", [2, 3, 9])
@pytest.mark.quick("5.0-direct-2")
def test_mpi4py_has_no_failure_that_the_stock_transport_lacks(either, ranks, tmp_path):
    mpi = either
    failed, ran, errors = mpi4py_failures(mpi, ranks, "self,ferrule", tmp_path)
    assert ran > (200 if ranks > 3 else 1000) and sum(each["atomics"] for each in counters(errors)) > 0
    assert total(counters(errors), "collectives") > 1000
    if mpi.entry:
        assert total(counters(errors), "window_requests") and total(counters(errors), "mapped_bytes")
        # Open MPI has this only with ob1.
        failed = {name for name in failed if "testRevoke" not in name}
    if failed:
        assert failed <= mpi4py_failures(mpi.tagged(""), ranks, f"self,{mpi.stock},tcp", tmp_path)[0]
