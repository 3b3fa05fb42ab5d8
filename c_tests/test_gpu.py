"""A real NVIDIA GPU, under the C API and under conda-forge's Open MPI 5.0, which is built for CUDA."""

import re

import pytest
from support import SERIES, TESTS, WITH_FERRULE, build, cuda_headers, run, total

pytestmark = pytest.mark.gpu
CASES = re.findall(r"^CASE\((\w+)", (TESTS / "gpu/tagged.c").read_text(), re.MULTILINE)


def with_cuda():
    return "-isystem", cuda_headers(), "-lcuda"


@pytest.mark.parametrize("links", ["shm", "tcp"])
@pytest.mark.parametrize("case", CASES)
def test_the_c_api(case, links):
    sources = [TESTS / name for name in ["gpu/tagged.c", "abi/launcher.c", "abi/session.c"]]
    assert run(build("gpu", *sources, *WITH_FERRULE, *with_cuda()), case, FERRULE_LINKS=links).stderr == ""


@pytest.mark.parametrize("case", ["messages", "strided", "collectives"])
@pytest.mark.parametrize("mpi", [SERIES[1], SERIES[1].tagged()], ids=str)
def test_open_mpi(mpi, case):
    program = build("gpu-5.0", TESTS / "gpu/mpi.c", *with_cuda(), compiler=mpi.tool("mpicc"))
    found = mpi.counted(4, program, case, opal_cuda_support=1)
    if mpi.entry and case == "messages":
        assert total(found, "staged_bytes") > 1 << 20
