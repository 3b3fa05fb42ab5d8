"""Installing and packaging, programs built against the result, and the ABI."""

import os
import re
import shlex

import pytest
from support import LIBRARIES, ROOT, SERIES, STRICT, TESTS, WITH_FERRULE, build, counters, run, total


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def make(*arguments, cwd=ROOT, **variables):
    return run("make", "-s", *arguments, cwd=cwd, limit=280, **variables).stdout


def runs_a_job(prefix, mpi):
    command = [prefix / "bin/ferrule", "run", "--mpirun", mpi.tool("mpirun")]
    job = ["--oversubscribe", "-n", 2, mpi.program("messages"), "collectives"]
    assert f"={prefix}/lib/ferrule/openmpi:" in run(*command, "--dry-run", *job).stdout
    assert total(counters(run(*command, *job, cwd="/", FERRULE_VERBOSE=2).stderr), "fragments_received")


def builds_the_example(prefix, program):
    flags = run("pkg-config", "--cflags", "--libs", "--static", "ferrule", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    shared = shlex.split(flags.stdout)
    static = ["-l:libferrule.a" if flag == "-lferrule" else flag for flag in shared]
    for flags in (shared, static):
        run("cc", *STRICT, "-std=c11", "-pedantic", ROOT / "docs/example.c", "-o", program, *flags)
        assert run(program).stdout == 'received "hello from the child"\n'


def test_install_and_uninstall(tmp_path):
    stage = tmp_path / "a stage"
    make("install", f"DESTDIR={stage}", "PREFIX=/opt/ferrule")
    prefix = stage / "opt/ferrule"
    plugins = {f"lib/ferrule/openmpi/mca_{kind}_ferrule.so" for kind in ("btl", "mtl", "osc", "coll")}
    plugins |= {"lib/ferrule/libfabric/libferrule-fi.so"}
    libraries = {"lib/libferrule.so", "lib/libferrule.so.1", "lib/libferrule.a", "lib/pkgconfig/ferrule.pc"}
    others = {"bin/ferrule", "include/ferrule.h", "share/man/man1/ferrule.1", "share/doc/ferrule/docs/settings.md"}
    assert files_under(prefix) > libraries | plugins | others
    assert {str((prefix / plugin).readlink()) for plugin in plugins} == {"../../libferrule.so.1"}
    assert (prefix / "lib/pkgconfig/ferrule.pc").read_text().startswith("prefix=/opt/ferrule\n")
    make("uninstall", f"DESTDIR={stage}", "PREFIX=/opt/ferrule")
    assert not files_under(stage)


def test_the_tarball_works_wherever_it_is_unpacked(tmp_path):
    prefix = tmp_path / "my prefix"
    prefix.mkdir()
    run("tar", "-xf", ROOT / make("dist").split()[-1], "-C", prefix, "--strip-components=1")
    for mpi in SERIES:
        runs_a_job(prefix, mpi)
    builds_the_example(prefix, tmp_path / "example")
    assert "==== libc v" in (prefix / "share/doc/ferrule/THIRD-PARTY").read_text()


def test_the_debian_package(tmp_path):
    package = ROOT / make("deb").split()[-1]
    assert re.fullmatch(r"libc6 \(>= 2\.\d+\), libgcc-s1\n", run("dpkg-deb", "--field", package, "Depends").stdout)
    run("dpkg-deb", "--extract", package, tmp_path / "a root")
    runs_a_job(tmp_path / "a root/usr", SERIES[0])
    assert "rpath" not in (tmp_path / "a root/usr/lib/pkgconfig/ferrule.pc").read_text()
    notes = (tmp_path / "a root/usr/share/doc/ferrule/README.Debian").read_text()
    assert all("ferrule site on" in text for text in (notes, run("dpkg-deb", "--field", package, "Description").stdout))


@pytest.mark.soak
def test_the_rpm(tmp_path):
    assert " 0 errors" in run("rpmlint", ROOT / "packaging/ferrule.spec").stdout
    package = ROOT / run("scripts/package.sh", "rpm", cwd=ROOT).stdout.strip()
    needs = run("rpm", "-qp", "--requires", package).stdout
    assert "libc.so.6" in needs and "mpi" not in needs and "verbs" not in needs
    run("sh", "-c", 'rpm2cpio "$0" | cpio -id', package, cwd=tmp_path)
    (library,) = tmp_path.glob("usr/lib*/libferrule.so.1")
    assert f"libdir=${{prefix}}/{library.parent.name}\n" in (library.parent / "pkgconfig/ferrule.pc").read_text()
    job = ["run", "--mpirun", SERIES[0].tool("mpirun"), "--oversubscribe", "-n", 2, SERIES[0].program("hello")]
    done = run(tmp_path / "usr/bin/ferrule", *job, LD_LIBRARY_PATH=library.parent, FERRULE_VERBOSE=2)
    assert total(counters(done.stderr), "tiny_messages")


@pytest.mark.soak
def test_a_clone_builds_and_installs(tmp_path):
    origin, clone, prefix = tmp_path / "origin.git", tmp_path / "a clone", tmp_path / "my prefix"
    git = [
        "git",
        f"--git-dir={origin}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    run("git", "init", "-q", "--bare", origin)
    run(*git, "add", "-A", cwd=ROOT)
    run(*git, "commit", "-q", "--no-gpg-sign", "-m", "All that is not ignored", cwd=ROOT)
    run("git", "clone", "-q", origin.as_uri(), clone)
    # This is about what a clone holds, so the optimizer can rest.
    quick = {f"CARGO_PROFILE_RELEASE_{name}": value for name, value in [("OPT_LEVEL", 0), ("LTO", "off"), ("DEBUG", 0)]}
    make("install", f"PREFIX={prefix}", "CARGO_TARGET_DIR=target", cwd=clone, **quick)
    run("rm", "-rf", clone)
    runs_a_job(prefix, SERIES[1])
    builds_the_example(prefix, tmp_path / "example")


def test_the_readmes_commands(tmp_path):
    lines = [line.strip() for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("    ")]
    app = build("app", TESTS / "mpi/hello.c", compiler=SERIES[0].tool("mpicc"))
    (tmp_path / "app").symlink_to(app)
    user = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PREFIX": tmp_path, "OMPI_MCA_rmaps_base_oversubscribe": 1}
    assert sum(line.startswith("ferrule ") for line in lines) >= 3
    for line in lines:
        # The tests are running already, and timing has no place in them.
        line = re.sub(r"^make (test|demo|bench)", r"make -n \1", line)
        run("bash", "-c", line, cwd=ROOT if line.startswith("make") else tmp_path, MAKEFLAGS="", **user)


def test_the_tagged_example():
    program = build("tagged_example", "-std=c11", "-pedantic", ROOT / "docs/tagged_example.c", *WITH_FERRULE)
    assert run(program).stdout == "tag 2: third\ntag 0: first\ntag 1: second\n"


def test_the_header_is_also_c_plus_plus():
    assert run("cc", *STRICT, "-fsyntax-only", "-x", "c++", ROOT / "include/ferrule.h").stderr == ""


def test_the_exports_are_the_baselines_and_no_mpi_is_linked():
    library = LIBRARIES / "libferrule.so.1"
    names = run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout.split()
    assert sorted(names) == (TESTS / "baseline/exports.txt").read_text().split(), "after an addition, run `make abi`"
    assert all(re.fullmatch(r"ferrule_\w+|mca_\w+_ferrule_component|fi_prov_ini", name) for name in names)
    dynamic = run("readelf", "-d", library).stdout
    assert "[libferrule.so.1]" in dynamic and "NODELETE" in dynamic and not re.search("mpi|libfabric", dynamic)


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("uint32_t tag_count;", "uint64_t tag_count;"), ("FERRULE_ERR_BUSY -2", "FERRULE_ERR_BUSY -99")],
    ids=["as it is", "with a wider field", "with another constant"],
)
def test_the_abi_is_the_baselines(tmp_path, old, new):
    (tmp_path / "ferrule.h").write_text((ROOT / "include/ferrule.h").read_text().replace(old, new))
    run(ROOT / "scripts/abi_model.sh", tmp_path / "ferrule.h", tmp_path / "model.so")
    done = run("abidiff", "--no-architecture", TESTS / "baseline/ferrule.abi", tmp_path / "model.so", check=False)
    assert done.returncode & 7 == (4 if old else 0), done.stdout + done.stderr
