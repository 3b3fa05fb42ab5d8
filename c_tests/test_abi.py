"""The C harness on one host.

A case's traits: `root` needs root, `valgrind` also runs under it, `any_link` also runs between the two guests,
`rdma` runs only there, `cuda` needs the stand-in libcuda, and `proxy` a daemon.
"""

import os

import pytest
from support import harness, harness_cases, run

NEED_ROOT, RUN_ELSEWHERE = harness_cases("root"), harness_cases("rdma") + harness_cases("cuda") + harness_cases("proxy")


@pytest.mark.parametrize("case", [case for case in harness_cases() if case not in RUN_ELSEWHERE])
def test_case(case):
    if case in NEED_ROOT and os.geteuid():
        pytest.skip("needs root")
    assert run(harness(), case, limit=60).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("case", harness_cases("valgrind"))
def test_case_under_valgrind(case):
    options = ["-q", "--trace-children=yes", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]
    assert run("valgrind", *options, "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite", harness(), case)
