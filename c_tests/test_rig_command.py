"""The `ferrule` command, and openib's parameters, between the two guests."""

import json
import shlex

import pytest
from between_hosts import on_both, only_rxe
from support import FERRULE, SERIES

OLD, NEW = SERIES


def ferrule(rig, task, mpi, *arguments, check=True):
    options = [word for word in arguments if str(word).startswith(("--json", "--report"))]
    theirs = [*rig.hosts(mpi, 2), "--bind-to", "none", *(word for word in arguments if word not in options)]
    return rig.run(FERRULE, task, "--mpirun", mpi.tool("mpirun"), *options, *theirs, check=check)


def verdicts(report):
    names = {each["name"] for each in report["assumptions"]}
    return {name: [each["verdict"] for each in report["assumptions"] if each["name"] == name] for name in names}


@on_both
@pytest.mark.quick("siw")
def test_doctor_shows_the_ports_and_mends_one_that_is_down(rig):
    with rig.rewired("ip link set r1 down", ""):
        report = json.loads(rig.run(FERRULE, "doctor", "--no-job", "--json").stdout)
        (port,), (down,) = report["ports"], (each for each in report["findings"] if each["level"] == "warning")
        assert (port["name"], port["link_layer"], port["gid"]) == (f"{rig.device}0:1", "Ethernet", "192.0.2.1")
        assert (
            port["protocol"] == {"rxe": "RoCE v2", "siw": "iWARP"}[rig.device] and down["topic"] == f"{rig.device}1:1"
        )
        rig.run("sh", "-c", down["fix"].removeprefix("sudo "))
        assert any(
            len(json.loads(rig.run(FERRULE, "doctor", "--no-job", "--json").stdout)["ports"]) == 2 for _ in range(5)
        )


@only_rxe
def test_doctor_finds_a_small_memlock_limit(rig):
    done = rig.run("prlimit", "--memlock=65536:unlimited", FERRULE, "doctor", "--no-job", check=False)
    assert done.returncode and "`ulimit -l` is 64 KiB: RDMA needs 2 MiB\n" in done.stdout
    assert "fix: ulimit -l unlimited\n" in done.stdout


@on_both
@pytest.mark.quick("rxe")
def test_check_finds_the_broken_rail(rig):
    mpi = NEW if rig.device == "rxe" else OLD
    with rig.rewired("", "tc qdisc replace dev r1 root netem loss 100%"):
        done = ferrule(rig, "check", mpi, "--json", "--mca", "btl_ferrule_probe_ms", 1500, check=False)
    links = {(link["from"], link["port"][-3]): link for link in json.loads(done.stdout)["links"]}
    broken = {name for name, link in links.items() if link["verdict"] == "broken"}
    assert done.returncode == 1 and len(links) == 4 and broken == {("a", "1"), ("b", "1")}, done.stdout
    assert "to 192.0.2.2" in links["a", "0"]["route"] and "no probe" in links["a", "1"]["error"]
    found = verdicts(json.loads(done.stdout))
    assert found["ring_order"] == found["put_visibility"] == ["held"] and found["path_mtu"] == ["untried", "held"], (
        found
    )


@only_rxe
@pytest.mark.soak
def test_check_times_a_failover_sees_losses_and_saves_it_all(rig):
    check = shlex.join([str(FERRULE), "check", "--mpirun", str(OLD.tool("mpirun")), *rig.hosts(OLD, 2)])
    script = f"""{check} --pull-cable 60 --save /run/rig/saved.json 2>/run/rig/told &
        until rail=$(grep -Po 'pull the cable at a .* from rxe\\K.' /run/rig/told); do kill -0 $! || exit; sleep 1; done
        cable.sh ip a r$rail off; wait $!"""
    with rig.rewired("", "tc qdisc replace dev r1 root netem limit 10000 loss 1%"):
        done = rig.run("bash", "-c", script, limit=400)
    saved = json.loads((rig.folder / "saved.json").read_text())
    found = verdicts(saved["check"])
    assert found["lossless_class"] == ["warning"] and found["connection_rate"] == ["measured"], done.stdout
    assert "traffic stood still for" in done.stdout and "striped over rails" in done.stdout, done.stdout
    assert [doctor["host"] for doctor in saved["doctor"]] == ["a", "b"] and saved["bench"]["rows"]


@only_rxe
@pytest.mark.soak
def test_bench(rig):
    report = json.loads(ferrule(rig, "bench", OLD, "--json", "--sizes", "8").stdout)
    assert (report["from"], report["to"]) == ("a", "b") and report["route"].startswith("RoCE v2")


@only_rxe
def test_the_report_shows_the_path_that_openibs_parameters_chose(rig):
    openib = ["--mca", "btl_openib_if_include", "rxe1:1", "--mca", "btl_openib_receive_queues", "P,65536,2"]
    openib += ["--mca", "btl_openib_cpc_include", "rdmacm"]
    job = ["--mca", "mpi_yield_when_idle", 1, *openib, OLD.program("messages"), "datatypes"]
    report = json.loads(ferrule(rig, "run", OLD, "--btl", "--report", "--json", *job).stdout)
    assert [path["route"] for path in report["paths"]] == [
        f"RoCE v2 from rxe1:1 GID 1 (198.51.100.{here}) to 198.51.100.{3 - here}" for here in (1, 2)
    ]
    assert report["counters"]["credit_stalls"] and 0 < report["most_pinned_bytes"] <= report["counters"]["pinned_bytes"]
