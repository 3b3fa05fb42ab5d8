"""Many ranks on one host, and more ranks than cores."""

import os

import pytest
from support import run, total


@pytest.mark.parametrize("ranks", [32, 128, 256])
@pytest.mark.quick("4.1-btl-32", "5.0-direct-32")
def test_memory_mappings_and_descriptors(either, ranks):
    # Without single copy, puts and gets go through the buffers too.
    found = either.counted(ranks, either.program("full_node"), "memory", btl_ferrule_single_copy=0, limit=900)
    assert total(found, "puts") >= 3 * ranks * (ranks - 1)


@pytest.mark.quick("5.0-btl", "4.1-direct")
def test_idle_ranks_wake_no_thread(either):
    assert total(either.counted(20, either.program("full_node"), "quiet"), "bytes_received")


def test_an_application_may_take_every_descriptor(either):
    assert either.run(3, either.program("full_node"), "descriptors_full").stderr == ""


def test_ranks_that_outnumber_their_cores_sleep_while_they_wait(either):
    core = min(os.sched_getaffinity(0))
    assert run("taskset", "-c", core, *either.command(4, either.program("full_node"), "waiting")).stderr == ""
