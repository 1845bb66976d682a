"""A tuning kit's round trip, with TVM and convsmith unimportable on the measuring side."""

import json
import shutil
import sys

import pytest
from test_c_library import run

import convsmith as cs
from convsmith.cli import main

DESCRIPTORS = ['g8mb1ic8ih9oc8kh3n"first"', "--dir=BWD_W mb2ic8ih6oc8kh3"]


def made(tmp_path, target, trials=3, descriptors=DESCRIPTORS):
    (tmp_path / "batch").write_text("\n".join(descriptors))
    command = ["tune", str(tmp_path / "batch"), "--target", target, "--trials", str(trials)]
    assert main([*command, "--kit", str(tmp_path / "built")]) == 0
    return shutil.move(tmp_path / "built", tmp_path / "moved kit")


def measure(kit, out, *flags, **options):
    banned = out.parent / "banned"
    banned.mkdir(exist_ok=True)
    for name in ("tvm", "tvm_ffi", "convsmith", "xgboost", "tqdm", "psutil", "jinja2", "ml_dtypes"):
        (banned / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name} here', name='{name}')")
    (banned / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    command = [sys.executable, kit / "measure.py", "--out", out, *flags]
    return run(*command, PYTHONPATH=str(banned), CC="absent", **options)


def trials_in(path):
    return [line for line in map(json.loads, path.read_text().splitlines()) if not line["final"]]


@pytest.mark.parametrize(
    "target",
    [
        "host",
        pytest.param("opencl", marks=pytest.mark.long),
        pytest.param("cuda:sm_80", marks=pytest.mark.long),
    ],
)
def test_round_trip(request, tmp_path, target):
    if target != "host":
        request.getfixturevalue("opencl" if target == "opencl" else "double")
    kit, out = made(tmp_path, target), tmp_path / "measured.jsonl"
    assert "first: " in measure(kit, out).stdout
    assert len(trials_in(out)) == 6 and not any(line["error"] for line in trials_in(out))
    assert main(["records", "merge", str(out), "--out", str(tmp_path / "own")]) == 0
    winner = next(line for line in map(json.loads, out.read_text().splitlines()) if line["final"])
    kernel = cs.compile(cs.Problem.parse(winner["problem"]), target=target, records=tmp_path / "own")
    assert (kernel.algorithm, kernel.config) == (winner["algorithm"], winner["config"])


@pytest.mark.long
def test_it_outlives_a_fault_and_resumes(double, tmp_path):
    kit, out = made(tmp_path, "cuda:sm_80", 4, DESCRIPTORS[:1]), tmp_path / "measured.jsonl"
    candidates = json.loads((kit / "kit.json").read_text())["problems"][0]["candidates"]
    faulty = candidates[1]["entries"]["run"]["launches"][0]["symbol"]
    measure(kit, out, "--seconds", "0.001")
    assert len(trials_in(out)) == 1
    assert "ILLEGAL_ADDRESS" in measure(kit, out, DOUBLE_FAULTY=faulty).stderr
    assert [bool(line["error"]) for line in trials_in(out)] == [False, True, False, False]


@pytest.mark.long
def test_a_damaged_kit_is_named_and_a_used_folder_is_kept(tmp_path, capsys):
    kit = made(tmp_path, "host", 1, DESCRIPTORS[:1])
    next(kit.glob("candidates/*/*")).write_bytes(b"cut")
    done = measure(kit, tmp_path / "out", check=False)
    assert done.returncode == 1 and "is damaged; copy the kit again" in done.stderr
    assert main(["tune", DESCRIPTORS[0], "--kit", str(kit)]) != 0
    assert "holds a kit" in capsys.readouterr().err
