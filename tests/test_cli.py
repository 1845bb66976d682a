import contextlib
import io
import itertools
import json
import sys

import pytest
from helpers import WORKLOADS, python

import convsmith as cs
from convsmith.bench import compare, peers
from convsmith.cli import main

SMALL = 'g8mb1ic8ih9oc8kh3ph1n"small"'
BATCH = """# a comment
--dir=FWD_I,BWD_W --mb=4 --conv --stag=axb
ic4ih8oc4kh3n"with # and space*3"   # another
--reset
ic4ih8\\
  oc4kh1n"joined" ic4ih8oc4kh1n"again"
"""


@pytest.fixture
def run(capsys):
    def command(*args, status=0):
        assert main(list(map(str, args))) == status
        printed = capsys.readouterr()
        return (json.loads(printed.out) if "--json" in args else printed.out), printed.err

    return command


def test_list(run):
    (first, *rest), _ = run("list", WORKLOADS / "depthwise.txt", "--json", "--layout", "channels_first")
    assert len(rest) == 6
    assert cs.Problem.parse(first.pop("problem")).x_shape == (1, 32, 114, 114)
    assert first == {
        "name": "mobilenetv1:dw-prepadded",
        "count": 1,
        "direction": "forward",
        "layout": "channels_first",
        "dtype": "float32",
        "x_shape": [1, 32, 114, 114],
        "w_shape": [32, 1, 3, 3],
        "y_shape": [1, 32, 112, 112],
        "groups": 32,
        "stride": [1, 1],
        "dilation": [1, 1],
        "padding": [[0, 0], [0, 0]],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n"])
def test_batch_file(run, tmp_path, encoding, newline):
    (tmp_path / "inner").write_bytes(BATCH.replace("\n", newline).encode(encoding))
    (tmp_path / "outer").write_text("--batch=inner")
    found, _ = run("list", tmp_path / "outer", "--json")
    assert [(p["name"], p["count"], p["direction"], p["x_shape"][0]) for p in found] == [
        ("with # and space", 3, "forward", 4),
        ("with # and space", 3, "backward_weight", 4),
        ("joined", 2, "forward", 2),
    ]


def test_descriptors_with_flags_and_stdin(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"ic2iw5oc2kw1\n")))
    found, _ = run("list", "--dir=BWD_D --dt=f32 ic4ih8oc4kh3", "--json", "-", "--dir=BWD_W")
    assert [p["direction"] for p in found] == ["backward_data", "backward_weight"]


def test_flag_between_descriptors_is_not_misread(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["list", "--dir=FWD_I", SMALL, "--dir=BWD_W", SMALL])
    assert "--dir is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ic4ih8oc4kh3\n\nic4ih8oc4\n", "shapes:3: 'ic4ih8oc4' lacks kh"),
        (b"--speed=11\n", "shapes:1: unknown flag"),
        (b"--batch=shapes\n", "includes itself"),
        (b"--batch=absent\n", "absent: No such file"),
        (b"# nothing\n", "no problem"),
        (b"\x7fELF\0\0\0", "not a text file"),
    ],
)
def test_bad_file(run, tmp_path, content, message):
    (tmp_path / "shapes").write_bytes(content)
    printed, errors = run("list", tmp_path / "shapes", status=2)
    assert (printed, errors.count("\n")) == ("", 1)
    assert message in errors


def test_what_cannot_run_is_listed_not_dropped(run, tmp_path):
    (tmp_path / "shapes").write_text(
        "ic4ih8oc4kh3\n--dt=f64 ic4ih8oc4kh1\n--reset --attr-post-ops=tanh ic2iw3oc2kw1"
    )
    found, errors = run("list", tmp_path / "shapes", "--json")
    assert len(found) == 1
    assert "shapes:2: ic4ih8oc4kh1: --dt holds 'f64'" in errors
    assert "shapes:3: ic2iw3oc2kw1: --attr-post-ops=tanh" in errors


def test_names_cannot_drive_the_terminal(run):
    assert "\\x1b[2J" in run("list", 'ic4ih8oc4kh3n"\x1b[2J"')[0]


def test_name_on_an_ascii_terminal(tmp_path):
    (tmp_path / "shapes").write_text('ic4ih8oc4kh3n"caf\u00e9"', "utf-8")
    program = "import sys, convsmith.cli; sys.exit(convsmith.cli.main(['list', sys.argv[1]]))"
    assert "caf\\xe9" in python(program, tmp_path / "shapes", PYTHONIOENCODING="ascii").stdout


def test_stack_trace_only_when_verbose(run):
    assert "Traceback" not in run("list", "absent.txt", status=2)[1]
    assert "Traceback" in run("list", "absent.txt", "--verbose", status=2)[1]


def test_targets(run):
    found = {target["name"]: target for target in run("targets", "--json")[0]}
    assert found["generic"]["runs"]
    assert all(target["runs"] != bool(target["missing"]) for target in found.values())
    assert "generic" in run("targets")[0]


def test_explain(run):
    (report,), _ = run("explain", SMALL, "--json")
    states = {row["name"]: row["status"] for row in report["algorithms"]}
    assert (states["depthwise"], states["general"], states["pointwise"]) == ("chosen", "usable", "refused")
    printed, _ = run("explain", SMALL, "--source", "--target", "avx2")
    assert "larger than one pixel" in printed
    assert "vfmadd" in printed


def test_verify(run, monkeypatch):
    rows, _ = run("verify", SMALL, "--json")
    assert [row["algorithm"] for row in rows] == [
        a.name for a in cs.algorithms(cs.Problem.parse(SMALL)) if not a.refusal
    ]
    monkeypatch.setattr("convsmith.compiler.checking.FAST_MATH_BOUND", 1e-12)
    assert "0 passed, 1 failed" in run("verify", SMALL, "--algorithm", "depthwise", status=1)[0]


def test_tune_then_export(run, tmp_path):
    records = tmp_path / "records.jsonl"
    (tuned,), errors = run(
        "tune", SMALL, "--trials", 3, "--records", records, "--out", tmp_path / "a", "--json"
    )
    assert "tuning" in errors
    assert tuned["gain"] >= 1
    assert "small" in run("export", SMALL, "--records", records, "--out", tmp_path / "b")[0]
    assert (
        cs.load(tmp_path / "a")["small"].config == cs.load(tmp_path / "b")["small"].config == tuned["config"]
    )


def test_tune_looks_at_the_out_folder_before_it_searches(run, tmp_path):
    (tmp_path / "precious").touch()
    assert "not a convsmith export" in run("tune", SMALL, "--seconds", 9999, "--out", tmp_path, status=2)[1]


@pytest.mark.parametrize("peer", ["onednn", "torch", "onnxruntime"])
@pytest.mark.long
def test_bench(run, tmp_path, peer, missing):
    if not peers.is_installed(peer):
        missing(peer)
    sources = [
        SMALL,
        "--dir=BWD_W ic8ih9oc8kh3",
        "--dir=BWD_D ic8ih9oc8kh3sh2",
        "--dt=u8:s8:s32 ic8iw9oc8kw3",
    ]
    rows, _ = run("bench", *sources, "--against", peer, "--rounds", 1, "--plot", tmp_path / "p.png", "--json")
    ran = {"onednn": [1, 1, 1, 1], "torch": [1, 1, 1, 0], "onnxruntime": [1, 0, 0, 1]}[peer]
    assert [peer in row["peer_seconds"] for row in rows] == ran
    assert all(row["seconds"] > 0 and row["share_of_limit"] > 0 for row in rows)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_drift_does_not_pass_for_a_share_of_the_limit(run, monkeypatch):
    seconds = {"ours": 1.0, "compute": 0.8, "memory": 0.2}
    slowdowns = (slowdown for slowdown in itertools.count(1) for _ in seconds)

    class SlowingMachine:
        def call(self, function, *args):
            if function.endswith("burst"):
                taken = seconds[args[0] if args else "ours"] * next(slowdowns)
                return taken if args else (taken, 0)
            return ["compute", "memory"] if function.endswith("limits:prepare") else "direct"

    monkeypatch.setattr(compare, "Worker", lambda _: contextlib.nullcontext(SlowingMachine()))
    (row,), _ = run("bench", SMALL, "--against", "none", "--rounds", 5, "--json")
    assert (row["seconds"], row["limit"], row["share_of_limit"]) == (3, "compute", pytest.approx(0.8))


def test_bench_refuses_an_unknown_peer(run):
    assert "expected onednn" in run("bench", SMALL, "--against", "cudnn", status=2)[1]
