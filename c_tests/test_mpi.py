"""MPI programs on one host, under both series. The counters prove that ferrule carried the traffic."""

import pytest
from support import (
    MESSAGE_CASES,
    PLUGINS,
    SERIES,
    TESTS,
    WINDOW_CASES,
    WITH_FERRULE,
    build,
    counters,
    in_two_fake_hosts,
    run,
    total,
)

MIB = 1 << 20


@pytest.mark.parametrize("ranks", [2, 5])
def test_messages(mpi, ranks):
    found = mpi.counted(ranks, mpi.program("messages"), *MESSAGE_CASES)
    assert all(each["bytes_sent"] > 32 * MIB and each["descriptors"] == 0 for each in found)
    assert total(found, "bytes_sent") == total(found, "bytes_received")


def test_it_is_silent_and_outranks_the_stock_transport(mpi):
    done = mpi.run(2, mpi.program("messages"), "sizes", btl=f"self,{mpi.stock},ferrule")
    assert done.stdout + done.stderr == ""
    found = mpi.counted(2, mpi.program("messages"), "sizes", btl=f"self,{mpi.stock},tcp,ferrule")
    assert total(found, "bytes_received") > 64 * MIB


def test_the_smallest_limits(mpi):
    found = mpi.counted(2, mpi.program("messages"), "datatypes", "collectives", btl_ferrule_max_send_size=" 256 ")
    assert total(found, "bytes_sent") <= 256 * total(found, "fragments_sent")


def test_without_the_self_btl(mpi):
    assert mpi.counted(1, mpi.program("messages"), "sizes", "datatypes", btl="ferrule")[0]["fragments_received"] > 100


def test_single_copy_sends(mpi):
    found = mpi.counted(2, mpi.program("messages"), "sizes", "datatypes", btl_ferrule_single_copy_sends="True")
    assert total(found, "single_copy_bytes") > 32 * MIB


def test_100_000_outstanding_sends_stay_in_order(mpi):
    assert total(mpi.counted(2, mpi.program("messages"), "flood"), "fragments_received") >= 200_000


@pytest.mark.parametrize("single_copy", ["off", "on"])
def test_a_message_over_4_gib(mpi, single_copy):
    found = mpi.counted(
        2, mpi.program("messages"), "over_4_gib", btl_ferrule_single_copy_sends=single_copy, mpi_yield_when_idle=1
    )
    assert total(found, "bytes_received") + total(found, "single_copy_bytes") > 4 << 30


def test_threads(mpi):
    assert total(mpi.counted(2, mpi.program("messages"), "threads", mpi_yield_when_idle=1), "fragments_sent") >= 960
    assert total(mpi.counted(2, mpi.program("windows"), "threads", osc="rdma", mpi_yield_when_idle=1), "atomics") > 0


@pytest.mark.parametrize("yields", [0, 1])
@pytest.mark.quick("4.1-1", "5.0-0")
def test_16_ranks_added_late(mpi, yields):
    options = {"mpi_add_procs_cutoff": 0, "mpi_yield_when_idle": yields}
    found = mpi.counted(16, mpi.program("messages"), "many_to_one", **options)
    assert max(each["bytes_received"] for each in found) > 150 * 80_000


@pytest.mark.parametrize(("ranks", "single_copy"), [(1, "on"), (2, "on"), (4, "on"), (3, "off")])
def test_windows_take_the_native_path(mpi, ranks, single_copy):
    found = mpi.counted(ranks, mpi.program("windows"), *WINDOW_CASES, osc="rdma", btl_ferrule_single_copy=single_copy)
    if ranks > 1:
        assert all(each["puts"] and each["gets"] and each["registrations"] == 0 for each in found)
        assert total(found, "atomics") and total(found, "requests_served_in_background")
        assert (total(found, "single_copy_bytes") > 0) == (single_copy == "on")


# ferrule must win, or lose, on every rank alike. The last list is what a link in ~/.openmpi/components gives.
@pytest.mark.parametrize("btl", ["self,{},ferrule", "ferrule,{}", "ferrule,tcp,{},self", "self,tcp,ferrule", "^openib"])
@pytest.mark.quick(*(f"{who}-{btl}" for who in ("4.1-btl", "5.0-direct") for btl in ("self,{},ferrule", "^openib")))
def test_windows_beside_the_stock_btls(either, btl):
    options = {"btl": btl.format(either.stock), "osc": "rdma", "btl_ferrule_verbose": 2}
    line = either.command(3, either.program("windows"), *WINDOW_CASES[:4], **options)
    found = counters(in_two_fake_hosts(either, lambda _: line).stderr)
    assert len(found) == 3 and all(each["puts"] and each["gets"] for each in found)


@pytest.mark.parametrize("single_copy", ["off", "on"])
def test_a_truncated_receive_stays_inside_its_buffer(mpi, single_copy):
    found = mpi.counted(2, mpi.program("contract"), "truncation", btl_ferrule_single_copy_sends=single_copy)
    assert bool(total(found, "gets")) == (single_copy == "on")


def test_valgrind_sees_what_a_put_has_written():
    mpi = SERIES[0]
    only_rank_1 = 'test "$OMPI_COMM_WORLD_RANK" = 0 || set -- valgrind -q "$@"; exec "$@"'
    errors = mpi.run(2, "sh", "-c", only_rank_1, "-", mpi.program("uninitialised"), "put_into_fresh_memory").stderr
    assert "Conditional jump" not in errors


def test_spawn(mpi):
    found = mpi.counted(1, mpi.program("spawn"))
    assert len(found) == 6 and all(each["bytes_received"] > 200_000 and each["peers_lost"] == 0 for each in found)


def test_sessions_start_it_again():
    mpi = SERIES[1]
    found = mpi.counted(2, mpi.program("sessions"))
    assert len(found) == 6 and all(each["fragments_received"] for each in found)


def test_a_library_opened_with_rtld_local(mpi):
    library = "libmpi.so.40" if mpi.name == "4.1" else mpi.folder.parent / "lib/libmpi.so.40"
    program = build("local_library", TESTS / "mpi/local_library.c", "-ldl")
    assert total(mpi.counted(2, program, library), "fragments_received") > 0


def test_an_unknown_host_is_declined_in_one_line(mpi):
    errors = mpi.run(1, mpi.program("unknown_host", "-rdynamic"), btl="^openib,ofi,uct").stderr
    assert errors.startswith("ferrule: not used: this is Open MPI v6.0.0;") and errors.count("\n") == 1


def test_the_c_api_shares_the_engine(mpi):
    source = TESTS / "mpi/shared_engine.c"
    assert (
        mpi.run(2, build(f"shared_engine-{mpi.name}", source, *WITH_FERRULE, compiler=mpi.tool("mpicc"))).stderr == ""
    )


def test_verbose_gives_a_line_for_each_peer(mpi):
    lines = sorted(mpi.run(3, mpi.program("messages"), "collectives", btl_ferrule_verbose=1).stderr.splitlines())
    pairs = [(a, b) for a in range(3) for b in range(3) if a != b]
    assert [line.split(": ")[1] for line in lines] == [f"rank {a} to rank {b}" for a, b in pairs]
    assert all("shared memory" in line for line in lines)


def test_a_bad_parameter_stops_the_job_and_is_named(mpi):
    # With a second rank, the PMIx server in 5.0's mpirun now and then deadlocks when both fail in MPI_Init.
    done = mpi.run(1, mpi.program("messages"), "nothing", check=False, btl_ferrule_eager_limit="4 parsecs")
    assert done.returncode and 'btl_ferrule_eager_limit is "4 parsecs", but must be a size' in done.stderr


def test_a_killed_rank_ends_the_job(mpi):
    assert mpi.run(2, mpi.program("messages"), "killed_peer", check=False, limit=30).returncode


def test_ompi_info_shows_the_parameters(mpi):
    path = {"OMPI_MCA_mca_base_component_path": f"{PLUGINS}:SYSTEM_DEFAULT"}
    text = run(mpi.folder / "ompi_info", "--param", "btl", "ferrule", "--parsable", **path).stdout
    assert "btl_ferrule_eager_limit:value:32896" in text and "btl_ferrule_verbose:help:1 prints the path" in text


def on_two_fake_hosts(mpi, *arguments, **parameters):
    parameters |= {"btl": "self,tcp,ferrule", "btl_ferrule_verbose": 2}
    return in_two_fake_hosts(mpi, lambda hosts: mpi.command(4, *hosts, *arguments, **parameters)).stderr


def test_other_hosts_are_left_to_tcp(mpi):
    errors = on_two_fake_hosts(mpi, mpi.program("messages"), "collectives", "datatypes")
    assert errors.count("left to other BTLs") == 8 and all(each["bytes_sent"] for each in counters(errors))


def test_ranks_that_sleep_when_idle_still_serve_tcp(mpi):
    cases = ["collectives", "many_to_one"]
    errors = on_two_fake_hosts(mpi, mpi.program("messages"), *cases, btl_ferrule_sleep_when_idle="on")
    assert errors.count("left to other BTLs") == 8 and total(counters(errors), "bytes_received")


def test_windows_that_span_other_hosts_still_work(mpi):
    # Debian turns 4.1's only component for TCP off.
    options = {"osc": "rdma,pt2pt"} if mpi.name == "4.1" else {"osc": "rdma"}
    assert len(counters(on_two_fake_hosts(mpi, mpi.program("windows"), *WINDOW_CASES[:4], **options))) == 4
