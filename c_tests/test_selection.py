"""The parameters by which Open MPI chooses between ferrule and its own components."""

from support import total


def test_exclusivity_decides_between_ferrule_and_the_stock_btl(mpi):
    job, both = [2, mpi.program("hello")], {"btl": f"self,{mpi.stock},ferrule", "btl_ferrule_priority": 100}
    assert total(mpi.counted(*job, **both, btl_ferrule_exclusivity=100000), "fragments_sent")
    assert not total(mpi.counted(*job, **both, btl_ferrule_exclusivity=" 65535 "), "fragments_sent")
    alone = mpi.counted(2, mpi.program("windows"), "created", btl_ferrule_exclusivity=0)
    assert total(alone, "fragments_sent") and total(alone, "puts")


def test_priority_decides_between_the_mtl_and_ob1(mpi):
    job, open_choice = [2, mpi.program("hello")], {"pml": "^ucx", "mtl": "^ofi,psm,psm2"}
    assert total(mpi.counted(*job, **open_choice, mtl_ferrule_priority=21), "tiny_messages")
    beaten = mpi.counted(*job, **open_choice, mtl_ferrule_priority=19)
    assert total(beaten, "fragments_sent") and not total(beaten, "tiny_messages")
    assert total(mpi.tagged().counted(*job, mtl_ferrule_priority=0), "tiny_messages")


def test_a_loaded_mtl_stands_unless_the_btls_are_listed(mpi):
    job, open_choice = [2, mpi.program("hello")], {"pml": "^ucx", "mtl": "^ofi,psm,psm2"}
    assert total(mpi.counted(*job, **open_choice, btl="^uct,openib,ofi,tcp"), "tiny_messages")
    assert not total(mpi.counted(*job, **open_choice, btl="self,ferrule"), "tiny_messages")
