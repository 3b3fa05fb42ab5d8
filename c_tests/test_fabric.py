"""The libfabric provider on one host: through libfabric's own API and tools, and under MPICH and Intel MPI."""

import functools
import re
import sys
from importlib.metadata import version

import pytest
from stacks import CHOSEN, CONTRACT_CASES, INTEL, MPICH, STACKS, WINDOW_CASES
from support import CACHE, MESSAGE_CASES, TESTS, build, counters, run, total

LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
# Debian's libfabric is 1.17, and the others are 2.x.
LIBFABRICS = {"debian": "", "mpich": MPICH.prefix / "lib/mpich", "intel": INTEL.prefix / "lib"}
on_both = pytest.mark.parametrize("stack", STACKS, ids=str)


@functools.cache
def provider_tests():
    program = build("provider", *sorted(TESTS.glob("fabric/*.c")), "-lfabric")
    return program, run(program, "--list").stdout.split()


@pytest.mark.parametrize("libfabric", LIBFABRICS)
@pytest.mark.quick("debian", "mpich")
def test_what_the_manual_pages_promise(libfabric):
    program, cases = provider_tests()
    together = [case for case in cases if not case.endswith("_apart")]
    assert len(together) > 15
    for words in [together, *([case] for case in cases if case not in together)]:
        run(program, *words, LD_LIBRARY_PATH=LIBFABRICS[libfabric], **CHOSEN)


def test_peers_on_other_hosts_are_found_by_their_short_addresses():
    program, cases = provider_tests()
    for case in [case for case in cases if case.endswith("_apart")]:
        errors = run(*LOOPBACK_ONLY, program, case, FI_FERRULE_LINKS="tcp", FERRULE_VERBOSE=2, **CHOSEN).stderr
        assert total(counters(errors), "tcp_bytes_sent") and ": TCP" in errors


def test_fi_info_lists_the_provider_and_its_settings():
    assert "type: FI_EP_RDM" in run("fi_info", "-p", "ferrule", "-c", "FI_TAGGED|FI_RMA", **CHOSEN).stdout
    assert run("fi_info", "-p", "ferrule", "-c", "FI_ATOMIC", check=False, **CHOSEN).returncode
    assert "FI_REMOTE_COMM" not in run("fi_info", "-v", FI_FERRULE_LINKS="shm", **CHOSEN).stdout
    assert "FI_FERRULE_MEMORY_BUDGET" in run("fi_info", "-g", "FERRULE", **CHOSEN).stdout
    offers = run("fi_info", FI_PROVIDER_PATH=CHOSEN["FI_PROVIDER_PATH"]).stdout
    assert re.findall("provider: (ferrule.*)", offers) == ["ferrule"]


@pytest.mark.parametrize("mode", ["msg", "tagged"])
@pytest.mark.quick("tagged")
def test_fi_pingpong(mode):
    pingpong = f"fi_pingpong -p ferrule -e rdm -m {mode} -c -I 3"
    script = f"{pingpong} & until ss -Hlt 'sport = 47592' | grep -q .; do sleep 0.05; done"
    done = run(*LOOPBACK_ONLY, "sh", "-ec", f"{script}; {pingpong} 127.0.0.1; wait $!", **CHOSEN)
    assert len(re.findall(r"^1m +3 +=3 ", done.stdout, re.MULTILINE)) == 2


@on_both
@pytest.mark.parametrize("ranks", [2, 6])
@pytest.mark.quick("2-intel", "6-mpich5")
def test_messages(stack, ranks):
    found = stack.counted(ranks, stack.program("messages"), *MESSAGE_CASES, "threads")
    assert all(total(found, f"{protocol}_bytes") for protocol in ["tiny", "short", "eager", "rendezvous"])


@on_both
@pytest.mark.parametrize("limit", ["64m", "0"])
@pytest.mark.quick("64m-mpich5", "64m-intel")
def test_the_contract(stack, limit):
    found = stack.counted(2, stack.program("contract"), *CONTRACT_CASES, unexpected_limit=limit)
    assert bool(total(found, "starved_messages")) == (limit == "0")


@on_both
def test_windows(stack):
    assert total(stack.counted(4, stack.program("windows"), *WINDOW_CASES), "requests_served")


def test_a_window_that_is_never_freed_does_not_look_like_a_death():
    assert not total(MPICH.counted(2, MPICH.program("unfreed_window")), "peers_lost")


@on_both
@pytest.mark.soak
def test_floods_and_a_message_over_4_gib(stack):
    assert total(stack.counted(2, stack.program("messages"), "flood"), "tiny_messages") >= 200_000
    assert total(stack.counted(2, stack.program("contract"), "both_send_first", "threads_share_a_tag"), "short_bytes")
    found = stack.counted(2, stack.program("messages"), "over_4_gib")
    # Intel MPI cuts it up, and its last part is too short for a rendezvous.
    assert total(found, "rendezvous_bytes") > (4 << 30) - (8 << 10 if stack == INTEL else 0)
    assert total(found, "shm_bytes_sent") > 4 << 30


def test_settings_have_two_spellings_and_mistakes_are_named():
    job = MPICH.command(1, MPICH.program("messages"), "nothing")
    assert counters(run(*job, FERRULE_VERBOSE=0, FI_FERRULE_VERBOSE=" 2\r").stderr)
    assert run(*job).stderr == ""
    assert "did you mean FI_FERRULE_VERBOSE?" in run(*job, FI_FERRULE_VERBOS=2).stderr
    done = run(*job, check=False, FI_FERRULE_TINY_LIMIT="1k")
    assert done.returncode and 'FI_FERRULE_TINY_LIMIT is "1k", but must be a size from 0 to 40' in done.stderr


@pytest.mark.soak
def test_open_mpis_own_ofi_component_can_use_it(mpi):
    options = {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "ferrule", "btl": "self"}
    command = mpi.command(2, mpi.program("messages"), *MESSAGE_CASES, **options)
    assert total(counters(run(*command, FI_FERRULE_VERBOSE=2, **CHOSEN).stderr), "rendezvous_bytes")


@on_both
@pytest.mark.parametrize("suite", ["MPI1", "RMA", "NBC"])
@pytest.mark.soak
def test_intels_benchmarks(stack, suite):
    # Both have the same soname and ABI, so Intel's programs run under either.
    program = ["-genv", "LD_LIBRARY_PATH", stack.prefix / "lib", INTEL.prefix / f"bin/IMB-{suite}"]
    done = stack.run(2, *program, "-msglog", "15:18", "-iter", "3", "-iter_policy", "off", limit=280, verbose=2)
    assert done.stdout.count("# Benchmarking") > 10 and "All processes entering MPI_Finalize" in done.stdout
    assert total(counters(done.stderr), "shm_bytes_sent") > 1 << 20


def mpi4py_failures(stack, folder, provider):
    """The names of the tests that failed, and all that was printed."""
    suite = CACHE / f"mpi4py-{version('mpi4py')}/test/main.py"
    choice = ["-genv", "FI_PROVIDER", provider, "-genv", "MPI4PY_LIBMPI", stack.prefix / "lib/libmpi.so.12"]
    choice += ["-genv", "FI_PROVIDER_PATH", LIBFABRICS["intel"]] * (provider == "tcp" and stack == INTEL)
    arguments = [*choice, "-genv", "LD_LIBRARY_PATH", stack.prefix / "lib", sys.executable, "-B", suite]
    # These send nothing.
    arguments += [f"-e{name}" for name in ("test_doc", "test_datatype", "test_util_dtlib")]
    errors = stack.run(2, *arguments, check=False, limit=800, cwd=folder, verbose=2).stderr
    ran = [int(count) for count in re.findall(r"Ran (\d+) tests", errors)]
    assert len(ran) == 2 and min(ran) > 1000, errors[-4000:]
    return set(re.findall(r"(?:FAIL|ERROR): (\w+ \(.*\))", errors)), errors


@on_both
@pytest.mark.soak
@pytest.mark.timeout(1700)
def test_mpi4py_has_no_failure_that_libfabrics_tcp_lacks(stack, tmp_path):
    failed, errors = mpi4py_failures(stack, tmp_path, "ferrule")
    assert total(counters(errors), "tiny_messages") > 10_000
    # MPICH probes for any source and then receives from any, which can meet two messages, over any provider.
    if failed := {name for name in failed if "testDistgraphcomm " not in name}:
        assert failed <= mpi4py_failures(stack, tmp_path, "tcp")[0]
