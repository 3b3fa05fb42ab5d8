"""Device memory with a stand-in libcuda, and under Open MPI. The C harness has the cases with a plain stand-in."""

import pytest
from support import SERIES, harness, harness_cases, run, stand_in_cuda, total

MIB = 1 << 20


@pytest.mark.parametrize("driver", [{}, {"STAND_IN_CUDA_IS_OLD": 1}], ids=["new", "old"])
@pytest.mark.parametrize("case", harness_cases("cuda"))
def test_cuda(case, driver):
    assert run(harness(), case, LD_LIBRARY_PATH=stand_in_cuda().parent, **driver).stderr == ""


def test_the_btl_leaves_device_buffers_to_the_convertor(mpi):
    assert total(mpi.counted(2, mpi.program("device_buffer", "-rdynamic"), "sizes"), "bytes_sent") > 2 * MIB


def test_the_mtl_stages_cuda_buffers(mpi):
    job = ["-x", f"LD_PRELOAD={stand_in_cuda()}", mpi.program("device_buffer", "-rdynamic"), "sizes"]
    found = mpi.tagged("cm").counted(2, *job)
    assert all(each["staged_bytes"] > 2 * MIB and each["staging_overlaps"] for each in found)
    assert not total(found, "staging_buffers")


def test_the_mtl_leaves_other_devices_to_the_convertor():
    mpi = SERIES[1].tagged("cm")
    found = mpi.counted(2, mpi.program("device_buffer", "-rdynamic"), "sizes")
    assert total(found, "rendezvous_bytes") > 2 * MIB and not total(found, "staged_bytes")
