import json
import shutil
import subprocess

import numpy as np
import pytest
from helpers import python, random

import convsmith as cs
from convsmith.compiler.checking import random_case
from convsmith.core import hardware

NAME = 'a"b*/\\\x1b[31m../<i>'
PROBLEMS = [
    cs.Problem((1, 8, 9, 9), (8, 1, 3, 3), groups=8, padding=1, activation="relu", name=NAME),
    cs.Problem.parse('--dt=u8:s8:u8 ic8ih9oc16kh3n"int8"'),
    cs.Problem.parse('--dir=BWD_D ic8ih9oc16kh3sh2n"gradient"'),
    cs.Problem.parse('--dir=BWD_W ic8ih9oc16kh3n"gradient"'),
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    cs.set_num_threads(2)
    return cs.export(PROBLEMS, tmp_path_factory.mktemp("export") / "nested" / "kernels")


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "moved")


def test_library_gives_what_compile_gives(folder):
    library = cs.load(folder)
    assert list(library) == PROBLEMS
    for problem in PROBLEMS:
        case = random_case(problem)
        results = [
            k(case.first, case.second, **case.options) for k in (library[problem], cs.compile(problem))
        ]
        assert np.array_equal(*results)
        assert case.error(results[0]) <= 1e-4


def test_exporting_again_keeps_the_users_files_and_drops_stale_ones(folder, monkeypatch):
    (folder / "notes").mkdir()
    (folder / "notes" / "mine").write_text("kept")
    for name in ("swapped", "in_place"):
        cs.export(PROBLEMS[:1], folder, name=name)
        assert [path.name for path in folder.glob("*.so")] == [f"lib{name}.so"]
        assert ((folder / "notes" / "mine").read_text(), len(cs.load(folder))) == ("kept", 1)
        assert not [*folder.glob(".*"), *folder.parent.glob(".*")]
        monkeypatch.chdir(folder)


def test_lookup(folder):
    library = cs.load(folder)
    assert library[NAME] is library[PROBLEMS[0]] is library[str(PROBLEMS[0])]
    assert "absent" not in library
    with pytest.raises(KeyError, match="no kernel for 'absent'"):
        library["absent"]
    with pytest.raises(cs.Error, match="2 kernels are named 'gradient'"):
        library["gradient"]


def test_load_needs_no_tvm_compiler_or_cache(folder, tmp_path):
    program = """
    import sys, numpy as np, convsmith as cs
    kernel = next(iter(cs.load(sys.argv[1]).values()))
    assert kernel(np.ones((1, 8, 9, 9), "float32"), np.ones((8, 1, 3, 3), "float32")).max() == 9
    assert not {"tvm", "tvm_ffi", "torch"} & set(sys.modules)
    """
    python(program, folder, CC="absent", CONVSMITH_CACHE=str(tmp_path / "unused"))
    assert not (tmp_path / "unused").exists()


def test_library_links_only_the_system(folder, tool):
    listing = subprocess.run(
        [tool("objdump"), "-p", folder / "libkernels.so"], capture_output=True, text=True, check=True
    )
    needed = {line.split()[1].split(".")[0] for line in listing.stdout.splitlines() if "NEEDED" in line}
    assert needed <= {"libc", "libm", "libpthread"}


def test_exporting_again_keeps_other_files_and_open_libraries(folder):
    old, other = cs.load(folder), cs.Problem((1, 2, 7), (2, 2, 3))
    (folder / "notes.txt").write_text("mine")
    cs.export([other], folder)
    assert (folder / "notes.txt").read_text() == "mine"
    assert cs.load(folder)[other](random(1, 2, 7), random(2, 2, 3)).shape == (1, 2, 5)
    assert random_case(PROBLEMS[0]).check(old[NAME]) < 1e-4
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]


def test_export_never_replaces_a_folder_that_is_not_one(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    for place in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(ValueError, match="is not a convsmith export"):
            cs.export(PROBLEMS[:1], place)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"name": "an app"}']


def test_failed_export_leaves_the_old_one(folder, monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(cs.Error, match="C compiler failed"):
        cs.export(PROBLEMS[:1], folder)
    assert len(cs.load(folder)) == len(PROBLEMS)


def test_damaged_or_newer_export(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "libkernels.so").write_bytes(b"cut")
    for stored, message in [
        (manifest, "not the library"),
        (manifest | {"format": 99}, "format 99"),
        (manifest | {"kernels": [{}]}, "damaged"),
        ([], "not a convsmith export"),
    ]:
        (folder / "manifest.json").write_text(json.dumps(stored))
        with pytest.raises(cs.Error, match=message):
            cs.load(folder)


def test_export_for_another_cpu_is_marked_unchecked_and_refuses_to_run(tmp_path, monkeypatch):
    if hardware.host_target().architecture != "x86_64":
        pytest.skip("the linker here doesn't link x86 objects")
    monkeypatch.setattr(hardware, "_cpu_flags", frozenset)
    folder = cs.export(PROBLEMS[:1], tmp_path, target="avx2")
    assert json.loads((folder / "manifest.json").read_text())["kernels"][0]["checked"] is False
    with pytest.raises(cs.Error, match="lacks avx2"):
        cs.load(folder)[NAME].bind(random(8, 1, 3, 3))
