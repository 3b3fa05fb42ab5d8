"""The verbs code under the limits of real adapters, which stand_in_verbs.c imposes between the two guests."""

import functools
import re
from pathlib import Path

import pytest
from between_hosts import carried, on_both, only_rxe, unit_tests
from support import MESSAGE_CASES, PROGRAMS, SERIES, TESTS, WINDOW_CASES, build, run, total

# Open MPI 5.0 brings a libibverbs of its own, which it would load in place of the stand-in.
MPI = SERIES[0]
# The device under each adapter, and the queue pairs and inline bytes that ferrule must find. siw has only 80 bytes.
ADAPTERS = {
    "mlx5-infiniband": ("rxe", 131072, 128),
    "mlx5-roce": ("rxe", 262144, 128),
    "e810-intel": ("rxe", 4092, 101),
    "e810-linux": ("rxe", 262144, 101),
    "bnxt_re": ("rxe", 65536, 96),
    "qedr": ("rxe", 8568, 128),
    "e810-iwarp": ("siw", 4092, 80),
    "cxgb4": ("siw", 32768, 80),
}


def on_each_adapter(test):
    """The rig is a parameter of its own, so that its guests are started only once."""
    pairs = [f"{name}-{device}" for name, (device, *_) in ADAPTERS.items()]
    return pytest.mark.only(*pairs)(on_both(pytest.mark.parametrize("adapter", ADAPTERS)(test)))


def real_verbs():
    return Path(run("cc", "-print-file-name=libibverbs.so.1").stdout.strip()).resolve()


@functools.cache
def stand_in():
    """Returns its folder. Providers ask it for the real library's symbol versions, so it must declare them all."""
    folder, real = PROGRAMS / "stand-in", real_verbs()
    folder.mkdir(parents=True, exist_ok=True)
    versions = sorted(set(re.findall(r"\bIBVERBS_[\w.]+", run("objdump", "-p", real).stdout)))
    (folder / "versions").write_text("STAND_IN { ibv_*; };" + "".join(f"{name} {{}};" for name in versions))
    # Both libraries have one name, so the real one is depended on by its path, which this empty one lends.
    by_path = build("stand-in/by-path.so", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{real}")
    linking = f"-Wl,-soname,libibverbs.so.1,--version-script,{folder}/versions,--no-as-needed"
    source = [TESTS / "stand_in_verbs.c", f'-DREAL_VERBS="{real}"']
    build("stand-in/libibverbs.so.1", *source, "-shared", "-fPIC", linking, by_path)
    return folder


def under(adapter, **variables):
    words = [f"STAND_IN_{name.upper()}={value}" for name, value in ({"adapter": adapter} | variables).items()]
    return ["env", f"LD_LIBRARY_PATH={stand_in()}", *words]


def recorded(done, kind):
    return re.findall(rf"stand-in: {kind} (.*)", done.stderr)


def passes(rig, prefix, count, *names, settings=""):
    flags = ["--include-ignored", "--nocapture", "--test-threads=1"]
    done = rig.run(*prefix, f"TEST_SETTINGS={settings}", unit_tests(), *flags, *names)
    assert f"ok. {count} passed" in done.stdout
    return done


@on_both
@pytest.mark.quick("siw")
def test_datagrams_on_the_bare_device(rig):
    passes(rig, ["env"], 3, "tests::on_any_port", "tests::on_ethernet")


@on_each_adapter
def test_limits_are_found_and_running_out_is_no_fault(rig, adapter):
    device, most_qps, inline = ADAPTERS[adapter]
    names = ["an_adapter_conforms", "under_the_stand_in"]
    done = passes(rig, under(adapter, qps=12), 2, *names, settings="relaxed_ordering=on")
    by_udp = str(device == "siw" or adapter == "qedr").lower()
    assert f"most_qps={most_qps} inline={inline} by_udp={by_udp}" in done.stdout
    assert recorded(done, "exhausted") == ["qps"] * 2, "each refusal is taken at its word"
    assert recorded(done, "refused").count("inline=128") <= 8, "each test asks once for RC and UD on each rail"
    assert {each.split()[1] for each in recorded(done, "qp")} == {f"wr_calls={int(adapter.startswith('mlx5'))}"}
    assert recorded(done, "region")[-3:] == [
        "len=1 atomic=0 relaxed=1",
        "len=2 atomic=0 relaxed=0",
        "len=3 atomic=1 relaxed=0",
    ]
    path = "global=0 class=0 level=0" if adapter == "mlx5-infiniband" else "global=1 class=106 level=0"
    assert set(recorded(done, "path")) == ({path} if device == "rxe" else set())


@only_rxe
def test_settings_overrule_the_traffic_class_and_the_ordering(rig):
    done = passes(rig, under("mlx5-roce"), 1, "an_adapter_conforms", settings="traffic_class=0 relaxed_ordering=off")
    assert set(recorded(done, "path")) == {"global=1 class=0 level=0"}
    assert {each.split()[-1] for each in recorded(done, "region")} == {"relaxed=0"}


@only_rxe
def test_the_completion_vector_follows_the_processor(rig):
    done = passes(rig, [*under("mlx5-roce"), f"LD_PRELOAD={stand_in()}/libibverbs.so.1"], 1, "an_adapter_conforms")
    assert {each.split()[1] for each in recorded(done, "cq")} == {"vector=5"}


@only_rxe
def test_a_port_without_ud_takes_datagrams_by_udp(rig):
    passes(rig, under("qedr"), 2, "tests::on_any_port")


@only_rxe
@pytest.mark.parametrize(("left", "runs_out"), [(135, False), (20, True)])
@pytest.mark.quick("135-False-rxe")
def test_address_handles_are_given_back(rig, left, runs_out):
    """Soft-RoCE has 32,767, of which a port's share is 127."""
    done = passes(rig, under("e810-linux", handles=left), 1, "tests::on_roce")
    assert bool(recorded(done, "exhausted")) == runs_out


@only_rxe
def test_a_new_lid_is_told(rig):
    passes(rig, under("mlx5-infiniband", new_lid=1), 1, "tests::on_infiniband")


@only_rxe
def test_a_library_without_the_newer_calls_will_do(rig):
    library, folder = real_verbs().read_bytes(), PROGRAMS / "older-verbs"
    for name in [b"ibv_reg_mr_iova2", b"ibv_reg_dmabuf_mr", b"ibv_qp_to_qp_ex"]:
        # The new name has the same hash, so the library still finds the call for itself.
        assert name + b"\0" in library
        library = library.replace(name + b"\0", name[:-2] + bytes([name[-2] + 1, name[-1] - 33, 0]))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "libibverbs.so.1").write_bytes(library)
    passes(rig, ["env", f"LD_LIBRARY_PATH={folder}"], 1, "an_adapter_conforms", settings="relaxed_ordering=on")


@on_each_adapter
@pytest.mark.quick("qedr-rxe")
def test_messages(rig, adapter):
    options = {"btl_ferrule_relaxed_ordering": "on", "prefix": under(adapter)}
    done = carried(rig, MPI.tagged(), 2, "messages", *MESSAGE_CASES, **options)
    assert total(done.counters, "rdma_bytes") and recorded(done, "qp")


@on_each_adapter
@pytest.mark.soak
def test_windows(rig, adapter):
    # Between hosts, 4.1.4's osc/rdma waits for its own lock on a dynamic window.
    cases = [case for case in WINDOW_CASES if case != "dynamic"]
    done = carried(rig, MPI, 2, "windows", *cases, btl_ferrule_max_ports=1, prefix=under(adapter))
    assert total(done.counters, "atomics") and recorded(done, "qp")
    assert bool(total(done.counters, "adapter_atomics")) == adapter.startswith(("mlx5", "bnxt_re"))


@on_each_adapter
@pytest.mark.soak
def test_a_job_goes_on_when_the_hosts_queue_pairs_run_out(rig, adapter):
    """Each rank has two peers on the other host. Beside those for UD, each adapter has one queue pair left."""
    has_ud = ADAPTERS[adapter][0] == "rxe" and adapter != "qedr"
    done = carried(rig, MPI.tagged(), 4, "messages", *MESSAGE_CASES[1:], prefix=under(adapter, qps=1 + 2 * has_ud))
    assert recorded(done, "exhausted") and total(done.counters, "datagrams_sent")
