"""The C harness on one host.

A case's traits: `root` needs root, `valgrind` also runs under it, `any_link` also runs between the two guests, and
`rdma` runs only there.
"""

import os

import pytest
from support import harness, harness_cases, run

NEED_ROOT, NEED_RDMA = harness_cases("root"), harness_cases("rdma")


@pytest.mark.parametrize("case", [case for case in harness_cases() if case not in NEED_RDMA])
def test_case(case):
    if case in NEED_ROOT and os.geteuid():
        pytest.skip("needs root")
    assert run(harness(), case, limit=60).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("case", harness_cases("valgrind"))
def test_case_under_valgrind(case):
    options = ["-q", "--trace-children=yes", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]
    assert run("valgrind", *options, "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite", harness(), case)
