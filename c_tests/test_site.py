"""`ferrule site`: plain mpirun and srun use ferrule, and the parameter file comes back byte for byte."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from support import FERRULE, PLUGINS, SERIES, TESTS, counters, run, total
from test_command import LOOPBACK, TWO, carrier, ferrule

OLD, NEW = SERIES
NAME = "openmpi-mca-params.conf"


def installation(mpi, folder):
    """A copy of this Open MPI's folder of configuration, and the original."""
    answer = run(mpi.folder / "ompi_info", "--path", "sysconfdir", "--parsable").stdout
    original = Path(answer.strip().split(":")[2])
    return shutil.copytree(original, folder / "etc", symlinks=True), original


def plain(mpi, etc, *arguments):
    job = [*arguments, *TWO, mpi.program("windows"), "created"]
    return run(mpi.tool("mpirun"), *job, OPAL_SYSCONFDIR=etc, FERRULE_VERBOSE=2, **LOOPBACK).stderr


@pytest.mark.quick("4.1")
def test_a_plain_mpirun_uses_ferrule_while_it_is_on(mpi, tmp_path):
    etc, _ = installation(mpi, tmp_path)
    before = {file: file.read_bytes() for file in etc.iterdir() if file.is_file()}

    def site(*words):
        return json.loads(ferrule("site", mpi, "--json", *words, OPAL_SYSCONFDIR=etc).stdout)

    assert site("on") == {"on": True, "changed": True, "file": str(etc / NAME)}
    assert site()["on"] and not site("ON")["changed"]
    errors = plain(mpi, etc)
    assert carrier(errors) == "mtl" and total(counters(errors), "puts")
    # osc/ucx complains on any host without an adapter.
    assert not re.search(r"^(?!ferrule: |.*osc_ucx)\S", errors, re.MULTILINE), errors
    assert carrier(plain(mpi, etc, "--mca", "pml", "ob1")) == "btl"
    assert carrier(plain(mpi, etc, "--mca", "opal_mca_base_component_path", "SYSTEM_DEFAULT")) is None
    # This is how the file looks to a host from which ferrule has been removed.
    (etc / NAME).write_text((etc / NAME).read_text().replace(str(PLUGINS), str(tmp_path / "gone")))
    assert carrier(plain(mpi, etc)) is None
    assert not site("off")["on"] and not site("off")["changed"]
    assert before == {file: file.read_bytes() for file in etc.iterdir() if file.is_file()}


@pytest.mark.quick("5.0")
def test_it_gets_past_lists_and_keeps_the_sites_own_path(mpi, tmp_path):
    etc, _ = installation(mpi, tmp_path)
    (theirs := tmp_path / "theirs").mkdir()
    path = f"mca_base_component_path = {theirs}:SYSTEM_DEFAULT"
    (etc / NAME).write_text(f"pml = ob1\nmtl=^ferrule\nbtl = self,{mpi.stock}\n{path}")
    ferrule("site", mpi, "on", OPAL_SYSCONFDIR=etc)
    assert carrier(plain(mpi, etc)) == "mtl" and f"{path}:{PLUGINS}\n" in (etc / NAME).read_text()
    text = ferrule("doctor", mpi, OPAL_SYSCONFDIR=etc).stdout
    assert re.search(r"ok +job +under a plain mpirun .* and their window", text), text
    (etc / "openmpi-mca-params-override.conf").write_text("pml = ob1\n")
    assert "override.conf sets pml" in ferrule("site", mpi, "on", OPAL_SYSCONFDIR=etc, check=False).stderr


def switch(word, file, check=True):
    return ferrule("site", OLD, word, "--file", file, check=check)


@pytest.mark.parametrize("text", [b"", b"a = 1", b"\xef\xbb\xbf# \xb5\r\nmtl = ^ofi\r\n", None], ids=repr)
def test_off_restores_the_bytes_behind_a_link(text, tmp_path):
    (link := tmp_path / "a link").symlink_to(file := tmp_path / "a file")
    if text is not None:
        file.write_bytes(text)
        file.chmod(0o640)
    assert ("has CRs" in switch("on", link).stderr) == (b"\r" in (text or b""))
    assert file.read_bytes().startswith(text or b"") and b"\r" not in file.read_bytes()[len(text or b"") :]
    assert file.stat().st_mode & 0o777 == (0o644 if text is None else 0o640)
    switch("off", link)
    assert link.is_symlink() and (file.read_bytes() if file.exists() else None) == text


def test_a_hard_link_elsewhere_does_not_change(tmp_path):
    (other := tmp_path / "other").write_text("a = 1\n")
    os.link(other, file := tmp_path / "file")
    switch("on", file)
    assert other.read_text() == "a = 1\n" != file.read_text() and len(os.listdir(tmp_path)) == 2


def test_a_file_that_must_not_be_changed_is_named(tmp_path):
    file = tmp_path / "file"
    for text, mode, message in [
        ("a = 1\n".encode("utf-16"), 0o644, "save it as UTF-8"),
        (b"a = 1\n# END ferrule\n", 0o644, "line 2 has lost its partner"),
        (b"a = 1\n", 0o444, "it is read-only"),
    ]:
        file.write_bytes(text)
        file.chmod(mode)
        done = switch("on", file, check=False)
        assert (
            done.returncode == 1 and message in done.stderr and str(file) in done.stderr and file.read_bytes() == text
        )
    assert "not a plain file" in switch("on", tmp_path, check=False).stderr


@pytest.mark.soak
@pytest.mark.skipif(os.geteuid() != 0, reason="slurmd needs root")
def test_under_a_real_srun(mpi, tmp_path):
    etc, _ = installation(mpi, tmp_path)
    ferrule("site", mpi, "on", OPAL_SYSCONFDIR=etc)
    script = """
        export FERRULE_REPORT=on
        srun --mpi=pmix --overcommit --label -n 3 "$2" collectives 2>job.err || { cat job.err; exit 1; }
        unset FERRULE_REPORT
        "$0" report --json job.err
        srun "$0" doctor --mpirun "$1"
    """
    job = ["sh", "-ec", script, FERRULE, mpi.tool("mpirun"), mpi.program("messages")]
    first, *others = run(TESTS / "with_slurm.sh", *job, cwd=tmp_path, OPAL_SYSCONFDIR=etc).stdout.splitlines()
    report = json.loads(first)
    assert (report["ranks"], report["hosts"]) == (3, ["one"]) and report["counters"]["tiny_messages"]
    assert all(line.startswith("one: ") for line in others)
    assert any(re.search("ok +job +under a plain mpirun .* and their window", line) for line in others), others
