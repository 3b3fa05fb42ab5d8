"""What `make install` lays out, and programs built against it."""

import shlex

from support import LIBRARIES, ROOT, STRICT, WITH_FERRULE, build, run


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_install_and_uninstall(tmp_path):
    stage = tmp_path / "a stage"
    run("make", "install", f"DESTDIR={stage}", "PREFIX=/opt/ferrule", cwd=ROOT)
    prefix = stage / "opt/ferrule"
    plugins = {f"lib/ferrule/openmpi/mca_{kind}_ferrule.so" for kind in ("btl", "mtl")}
    libraries = {"lib/libferrule.so", "lib/libferrule.so.1", "lib/libferrule.a"}
    assert files_under(prefix) == libraries | plugins | {"include/ferrule.h", "lib/pkgconfig/ferrule.pc"}
    assert {str((prefix / plugin).readlink()) for plugin in plugins} == {"../../libferrule.so.1"}
    assert (prefix / "lib/pkgconfig/ferrule.pc").read_text().startswith("prefix=/opt/ferrule\n")
    run("make", "uninstall", f"DESTDIR={stage}", "PREFIX=/opt/ferrule", cwd=ROOT)
    assert not files_under(stage)


def test_the_example_builds_and_runs_shared_and_static(tmp_path):
    prefix, program = tmp_path / "my prefix", tmp_path / "example"
    run("make", "install", f"PREFIX={prefix}", cwd=ROOT)
    flags = run("pkg-config", "--cflags", "--libs", "--static", "ferrule", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    shared = shlex.split(flags.stdout)
    static = ["-l:libferrule.a" if flag == "-lferrule" else flag for flag in shared]
    for flags, variables in [(shared, {"LD_LIBRARY_PATH": prefix / "lib"}), (static, {})]:
        run("cc", *STRICT, "-std=c11", "-pedantic", ROOT / "docs/example.c", "-o", program, *flags)
        assert run(program, **variables).stdout == 'received "hello from the child"\n'


def test_the_tagged_example():
    program = build("tagged_example", "-std=c11", "-pedantic", ROOT / "docs/tagged_example.c", *WITH_FERRULE)
    assert run(program).stdout == "tag 2: third\ntag 0: first\ntag 1: second\n"


def test_the_header_is_also_c_plus_plus():
    assert run("cc", *STRICT, "-fsyntax-only", "-x", "c++", ROOT / "include/ferrule.h").stderr == ""


def test_only_public_names_are_exported_and_no_mpi_is_linked():
    library = LIBRARIES / "libferrule.so.1"
    names = run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout.split()
    assert {name for name in names if not name.startswith("ferrule_")} == {"mca_btl_ferrule_component", "mca_mtl_ferrule_component"}
    dynamic = run("readelf", "-d", library).stdout
    assert "[libferrule.so.1]" in dynamic and "NODELETE" in dynamic and "mpi" not in dynamic
