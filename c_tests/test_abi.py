"""The C harness on one host.

A case's traits: `root` needs root, `valgrind` also runs under it, `any_link` also runs between the two guests,
`rdma` runs only there, `cuda` needs the stand-in libcuda, and `proxy` a daemon.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import harness, harness_cases, run

NEED_ROOT, RUN_ELSEWHERE = harness_cases("root"), harness_cases("rdma") + harness_cases("cuda") + harness_cases("proxy")


@pytest.mark.parametrize("case", [case for case in harness_cases() if case not in RUN_ELSEWHERE])
def test_case(case):
    if case in NEED_ROOT and os.geteuid():
        pytest.skip("needs root")
    assert run(harness(), case, limit=60).stderr == ""


@pytest.mark.parametrize("choice", ["on", "short", "off"])
def test_lines_taken_or_not_whatever_the_processor(choice):
    for case in [
        "every_size_between_all_ranks_and_to_self",
        "a_callback_may_send_and_poll_but_not_block",
        "a_flood_waits_in_order_for_a_receiver_that_is_away",
        "each_protocol_carries_its_sizes",
        "put_and_get_every_size",
    ]:
        assert run(harness(), case, FERRULE_TAKE_LINES=choice, FERRULE_SINGLE_COPY="off").stderr == ""


def under_valgrind(case):
    options = ["-q", "--trace-children=yes", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]
    return run("valgrind", *options, "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite", harness(), case)


@pytest.mark.slow
@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_cases_under_valgrind(half):
    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(under_valgrind, harness_cases("valgrind")[half::2]))) > 10
