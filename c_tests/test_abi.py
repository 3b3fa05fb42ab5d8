"""The C harness. A case's traits: `root` needs root, `valgrind` also runs under it, `any_link` suits every link."""

import os

import pytest
from support import harness, harness_cases, run

NEED_ROOT = harness_cases("root")


@pytest.mark.parametrize("case", harness_cases())
def test_case(case):
    if case in NEED_ROOT and os.geteuid():
        pytest.skip("needs root")
    assert run(harness(), case, limit=60).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("case", harness_cases("valgrind"))
def test_case_under_valgrind(case):
    options = ["-q", "--trace-children=yes", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]
    assert run("valgrind", *options, "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite", harness(), case)
