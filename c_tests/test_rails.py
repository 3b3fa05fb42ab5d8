"""Striping, failover and datagrams between the two guests."""

import re

import pytest
from between_hosts import carried, on_both, only_rxe, said
from support import CONTRACT_CASES, MESSAGE_CASES, SERIES, WINDOW_CASES, harness, total

OLD, NEW = SERIES
LOSS = "for rail in r0 r1; do tc qdisc replace dev $rail root netem limit 10000 loss 5%; done"


def meddled(rig, mpi, traffic, *commands, **options):
    with rig.rewired(""), rig.cables_by_request():
        done = rig.mpirun(mpi, 2, mpi.program("failover"), traffic, *commands, limit=150, **options)
    print(done.stdout, *said(done), sep="\n")
    return done


@on_both
@pytest.mark.parametrize("wiring", ["", "rails=(r1 r0)"], ids=["alike", "swapped"])
@pytest.mark.quick("swapped-rxe")
def test_two_equal_rails_share_the_load(rig, wiring):
    mpi = NEW.tagged() if wiring else OLD
    counts = "cat /sys/class/net/r[01]/statistics/[rt]x_bytes"
    with rig.rewired("", wiring):
        # A connection gains its second rail only once there have been long transfers.
        done = carried(rig, mpi, 2, "failover", "messages", f"sleep 1; {counts}")
        before, after = done.stdout.split()[:4], rig.run("sh", "-c", counts).stdout.split()
    moved = [int(now) - int(then) for now, then in zip(after, before, strict=True)]
    first, second = sum(moved[:2]), sum(moved[2:])
    assert 0.4 < first / (first + second) < 0.6 and first > 6 << 20


@on_both
@pytest.mark.parametrize(
    ("mpi", "traffic", "how", "guests"),
    [(OLD, "messages", "set_link", "ab"), (NEW.tagged(), "messages", "ip", "ba"), (NEW, "computing", "set_link", "ba")],
    ids=str,
)
@pytest.mark.quick("5.0-direct-messages-ip-ba-siw")
def test_rails_are_cut_in_turn(rig, mpi, traffic, how, guests):
    # r1 carries only stripes, and r0 the fragments too.
    first, second = f"cable.sh {how} {guests[0]} r1", f"cable.sh {how} {guests[1]} r0"
    done = meddled(rig, mpi, traffic, f"{first} off", f"{first} on; sleep 3", f"{second} off")
    assert all(each["failovers"] >= 2 and not each["peers_lost"] for each in done.counters) and done.counters
    transfers = total(done.counters, "transfers_interrupted")
    assert transfers >= 1 and transfers + total(done.counters, "fragments_interrupted") >= 2
    assert sum(bool(re.search(r"on a: now using .* from \w+1:1", line)) for line in said(done)) >= 1


@on_both
@pytest.mark.soak
def test_both_rails_are_away_for_4_s(rig):
    both = "cable.sh set_link b r0 {0}; cable.sh set_link b r1 {0}"
    done = meddled(rig, NEW.tagged(), "messages", f"{both.format('off')}; sleep 4; {both.format('on')}")
    assert total(done.counters, "failovers") >= 2
    assert total(done.counters, "transfers_interrupted") + total(done.counters, "fragments_interrupted")


@only_rxe
@pytest.mark.soak
def test_with_no_rail_left_the_job_ends_after_the_grace_time(rig):
    cuts = "cable.sh set_link b r0 off; cable.sh set_link b r1 off"
    done = meddled(rig, OLD.tagged(), "messages", cuts, check=False, btl_ferrule_grace_ms=2000)
    assert done.returncode and "no route led there within 2000 ms" in done.stderr


@on_both
@pytest.mark.quick("siw")
def test_5_percent_loss(rig):
    with rig.rewired(LOSS):
        done = rig.mpirun(
            NEW.tagged(), 2, NEW.program("messages"), "datatypes", "collectives", btl_ferrule_ib_timeout=12
        )
    # The loss can hold a connection up for as long as the job lasts.
    assert total(done.counters, "bytes_received") + total(done.counters, "rdma_bytes") > 2 << 20
    assert len(done.counters) == 2 and not total(done.counters, "peers_lost")


@only_rxe
@pytest.mark.parametrize(
    ("mpi", "ranks", "job", "wiring", "proof"),
    [
        (OLD.tagged(), 2, ["contract", *CONTRACT_CASES], "", "rendezvous_bytes"),
        (NEW, 2, ["windows", *WINDOW_CASES], "", "atomics"),
        (NEW, 4, ["messages", *MESSAGE_CASES[2:]], LOSS, "datagrams_resent"),
    ],
    ids=["tagged", "windows", "lossy"],
)
@pytest.mark.quick("lossy-rxe")
def test_datagrams_only(rig, mpi, ranks, job, wiring, proof):
    with rig.rewired(wiring):
        found = rig.mpirun(mpi, ranks, mpi.program(job[0]), *job[1:], btl_ferrule_max_connections=0).counters
    assert all(each["datagrams_sent"] and not each["connections_made"] for each in found) and total(found, proof)


@only_rxe
@pytest.mark.soak
def test_datagrams_find_the_other_rail(rig):
    done = meddled(rig, NEW.tagged(), "messages", "cable.sh set_link b r0 off", btl_ferrule_max_connections=0)
    assert total(done.counters, "datagrams_resent")


@only_rxe
def test_a_killed_peer_that_had_only_datagrams_is_noticed(rig):
    settings = ["env", "FERRULE_GRACE_MS=3000", "FERRULE_MAX_CONNECTIONS=0"]
    assert not rig.run(
        *settings, harness(), "a_killed_peer_is_noticed_on_an_idle_connection", "rsh", "b", *settings
    ).stdout
