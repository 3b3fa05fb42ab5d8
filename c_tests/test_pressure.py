"""What real programs do to a transport on one host: derived datatypes, and running far ahead of a peer."""

import pytest
from support import counters, total

MIB = 1 << 20
OVERDRAFT = "they are buffered, so that the job goes on"


@pytest.mark.parametrize(
    "settings",
    [{}, {"btl_ferrule_single_copy_sends": 1}, {"mtl_ferrule_unexpected_limit": 0}],
    ids=["defaults", "pulled", "starved"],
)
@pytest.mark.quick("4.1-direct-defaults", "5.0-direct-pulled", "5.0-cm-starved")
def test_random_datatypes(mtl, settings):
    found = mtl.counted(2, mtl.program("datatypes"), "random_types", **settings)
    assert total(found, "rendezvous_bytes") > 32 * MIB


def test_a_strided_message_is_not_copied_whole(mpi):
    assert total(mpi.tagged().counted(2, mpi.program("datatypes"), "strided_message"), "rendezvous_bytes") == 256 * MIB


@pytest.mark.parametrize("threads", [[], ["random_types_with_threads"]], ids=["single", "threads"])
def test_no_way_of_sending_leaks_its_datatype(mtl, threads):
    found = mtl.counted(2, mtl.program("datatypes"), "short_lived_types", "predefined_pairs", *threads)
    assert total(found, "rendezvous_messages")


@pytest.mark.parametrize(("case", "counter"), [("put_flood", "puts"), ("get_flood", "gets"), ("put_in_pieces", "puts")])
@pytest.mark.quick("4.1-btl-put_flood-puts", "5.0-direct-get_flood-gets", "5.0-btl-put_in_pieces-puts")
def test_one_sided_floods_take_no_memory(either, case, counter):
    assert total(either.counted(2, either.program("floods"), case, osc="rdma"), counter) >= 1_000_000


@pytest.mark.parametrize("case", ["isend_flood", "strided_isend_flood"])
def test_floods_of_sends_take_no_memory(either, case, tmp_path):
    assert total(either.counted(2, either.program("floods"), case, cwd=tmp_path), "bytes_received") > 450 * MIB


@pytest.mark.parametrize("case", ["send_ahead", "isend_ahead", "send_ahead_of_a_busy_rank"])
@pytest.mark.quick("4.1-direct-send_ahead", "5.0-cm-isend_ahead", "5.0-direct-send_ahead_of_a_busy_rank")
def test_a_waiting_receiver_lends_more_and_says_so_once(mtl, case):
    errors = mtl.run(2, mtl.program("floods"), case, btl_ferrule_verbose=2).stderr
    assert errors.count(OVERDRAFT) == 1 and total(counters(errors), "unexpected_bytes") == 0


def test_a_limit_that_the_user_set_stays_hard_and_a_stall_is_named(mpi):
    done = mpi.tagged().run(2, mpi.program("floods"), "send_ahead_for_a_while", mtl_ferrule_unexpected_limit="1M")
    [line] = done.stderr.splitlines()
    assert "unexpected_limit (1048576 bytes) holds its senders back" in line
