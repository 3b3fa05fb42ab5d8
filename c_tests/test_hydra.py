"""The command under the launchers of MPICH and Intel MPI."""

import json
import os

import pytest
from stacks import INTEL, MPICH, PROVIDERS, STACKS
from support import FERRULE, counters, run

on_both = pytest.mark.parametrize("stack", STACKS, ids=str)


def ferrule(stack, task, *arguments, **options):
    """The launcher is the one on PATH."""
    path = f"PATH={stack.prefix}/bin:{os.environ['PATH']}"
    return run("env", path, *stack.variables, FERRULE, task, *arguments, **options)


@on_both
def test_run_reports_who_carried_the_traffic_within_a_host(stack):
    job = ["-ppn", 2, "-genv", "A", "b", "--report", "-n", 2, "--json", stack.program("messages"), "collectives"]
    ours, theirs = (json.loads(ferrule(stack, "run", *who, *job).stdout) for who in (["--on-host", "Ferrule"], []))
    assert ours["ranks"] == 2 and ours["links"]["shm"] > 1000 and not ours["bypassed"]
    assert not theirs["links"].get("shm") and "own shared memory" in theirs["bypassed"][0]


@on_both
def test_env_prints_what_run_would_set(stack):
    variables = json.loads(ferrule(stack, "env", "--json", "--on-host", "ferrule", FI_PROVIDER_PATH="/site").stdout)
    assert variables["FI_PROVIDER_PATH"] == f"{PROVIDERS}:/site"
    job = ["env", *stack.variables, stack.launcher, "-n", 2, stack.program("messages"), "collectives"]
    found = counters(run(*job, FERRULE_VERBOSE=2, **variables).stderr)
    assert len(found) == 2 and all(each["tiny_messages"] for each in found)


def test_the_users_own_variables_win():
    words = ["-genv", "FI_PROVIDER=tcp", "-genv", "FI_PROVIDER_PATH", "/site", "app", "--report"]
    line = json.loads(ferrule(MPICH, "run", "--dry-run", "--json", *words).stdout)["command"]
    assert line[-7:] == [*words[:4], f"{PROVIDERS}:/site", *words[5:]]
    assert "FI_PROVIDER" not in line and "MPIR_CVAR_CH4_NETMOD" in line and "FI_FERRULE_REPORT" not in line
    assert "--btl is for Open MPI" in ferrule(INTEL, "run", "--btl", "app", check=False).stderr


@on_both
def test_doctor_runs_a_job(stack):
    findings = json.loads(ferrule(stack, "doctor", "--json", check=False).stdout)["findings"]
    [job] = [each for each in findings if each["topic"] == "job"]
    assert job["level"] == "ok" and "carries their messages and their window" in job["text"]


@on_both
@pytest.mark.quick("mpich5")
def test_check(stack):
    checked = json.loads(ferrule(stack, "check", "--json").stdout)
    assert checked["ok"] and len(checked["links"]) == 1


@pytest.mark.parametrize("task", [["run", "-n", 2, "true"], ["env"]], ids=["run", "env"])
def test_an_mpich_without_libfabric_gets_one_line(task):
    done = run(FERRULE, task[0], "--mpirun", "mpirun.mpich", *task[1:], check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode and "built without libfabric (its device is ch4:ucx)" in line and "pip install mpich" in line
