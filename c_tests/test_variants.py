"""What only `make asan` or `make aarch64` runs. They also run other suites, without the tests in left_out.py."""

import os
import re
import shutil

import pytest
from between_hosts import unit_tests
from left_out import LEFT_OUT
from support import SERIES, VARIANT, build, run

if VARIANT == "asan":

    def test_the_sanitizer_sees_what_the_library_reads():
        mpi = SERIES[0].tagged()
        done = mpi.run(1, mpi.program("freed_buffer"), "send_from_freed_memory", check=False)
        assert done.returncode and "heap-use-after-free" in done.stderr
        assert re.search(r"#0 .*(\.rs:\d+|libferrule)", done.stderr.split("freed by thread")[0])


if VARIANT == "aarch64":

    def test_pages_have_64_kib(tmp_path):
        (source := tmp_path / "page.c").write_text("#include <unistd.h>\nint main() { return getpagesize() >> 10; }")
        assert run(build("page", source), check=False).returncode == 64

    @pytest.mark.timeout(3600)
    def test_unit_tests(tmp_path):
        skips = [f"--skip={name}" for name in LEFT_OUT]
        # Some tests compare Rust's layouts with those of the C compiler.
        (tmp_path / "cc").symlink_to(shutil.which("aarch64-linux-gnu-gcc"))
        variables = {"FERRULE_SEEDS": 16, "PROPTEST_CASES": 8, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = run("qemu-aarch64", unit_tests(), *skips, limit=3000, **variables)
        assert re.search(r"ok\. \d{3,} passed", done.stdout)
