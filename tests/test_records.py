import dataclasses
import json
import subprocess
import sys

import pytest

import convsmith as cs
from convsmith.cli import main
from convsmith.compiler import record_files, records
from convsmith.core.hardware import cpu_name

PROBLEM = cs.Problem.parse('mb1ic16ih12oc32kh3ph1n"small"')
CONFIG = {"pixels": 3, "vectors": 1, "bands": 5, "parts": 1, "order": "tiles", "unroll": 1, "prefetch": 0}


def record(**changes):
    target = cs.compile(PROBLEM, records=False).target
    return dataclasses.replace(
        records.Record(str(PROBLEM), target, cpu_name(), 2, "direct", 1, CONFIG, 1e-5, final=True), **changes
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.long
def test_records_are_found_through_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSMITH_RECORDS", str(tmp_path / "records.jsonl"))
    default = cs.compile(PROBLEM).config
    records.append(tmp_path / "records.jsonl", record())
    assert cs.compile(PROBLEM).config == CONFIG != default
    assert cs.compile(PROBLEM, records=False).config == default
    assert cs.compile(PROBLEM, algorithm="general").algorithm == "general"
    assert cs.compile(cs.Problem.parse("mb2ic16ih12oc32kh3ph1")).config != CONFIG


def test_latest_verdict_outranks_older_times(tmp_path):
    later = CONFIG | {"pixels": 2}
    records.append(tmp_path / "r", record(seconds=1e-9, final=True), record(config=later, final=True))
    assert cs.compile(PROBLEM, records=tmp_path / "r").config == later


def test_cut_line_costs_only_itself(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_bytes(b'\xff\x00\n[1]\n{"format": 1, "problem": "--dir')
    records.append(path, record())
    with pytest.warns(UserWarning, match=r"line 1 .* line 2 .* line 3"):
        assert cs.compile(PROBLEM, records=path).config == CONFIG


@pytest.mark.parametrize(
    ("changes", "warning", "used"),
    [
        ({"threads": 9}, "tuned for 9 threads", True),
        ({"cpu": "another"}, "'another'", True),
        ({"algorithm_version": 99}, "no version 99", False),
        ({"algorithm": "fft"}, "'fft'", False),
        ({"config": CONFIG | {"pixels": 1000}}, "pixels is 1000", False),
        ({"config": CONFIG | {"bands": [0]}}, "neither a number", False),
    ],
)
def test_foreign_record_is_never_used_silently(tmp_path, changes, warning, used):
    records.append(tmp_path / "r", record(**changes))
    with pytest.warns(UserWarning, match=warning):
        assert (cs.compile(PROBLEM, records=tmp_path / "r").config == CONFIG) == used


def test_two_writers_share_a_file(tmp_path):
    program = f"""
from pathlib import Path
from convsmith.compiler.records import Record, append
for _ in range(300): append(Path({str(tmp_path / "r")!r}), {record()!r})
"""
    writers = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(lines(tmp_path / "r")) == 600


@pytest.mark.long
def test_full_disk_is_an_error_of_ours():
    with pytest.raises(cs.Error, match="No space left"):
        records.append(records.Path("/dev/full"), record())


def test_a_trial_that_won_no_remeasurement_leaves_the_default(tmp_path):
    records.append(tmp_path / "r", record(final=False))
    assert cs.compile(PROBLEM, records=tmp_path / "r").config != CONFIG
    assert cs.compile(PROBLEM, records=tmp_path / "r", algorithm="direct").config == CONFIG


def test_the_runner_up_serves_where_the_winner_needs_too_much_workspace(tmp_path):
    records.append(tmp_path / "r", record())
    limit = cs.compile(PROBLEM, records=tmp_path / "r").workspace_bytes
    records.append(tmp_path / "r", record(config=CONFIG | {"bands": 1}))
    assert cs.compile(PROBLEM, records=tmp_path / "r").workspace_bytes > limit
    assert cs.compile(PROBLEM, records=tmp_path / "r", workspace_limit=limit).config == CONFIG


def test_show_merge_and_prune(tmp_path, capsys):
    a, b, merged = (tmp_path / name for name in "abc")
    slower = CONFIG | {"pixels": 2}
    records.append(a, record(final=False), record(final=False, seconds=None, error="crashed"), record())
    records.append(b, record(config=slower, seconds=2e-5), record(cpu="another"))
    b.write_text(b.read_text() + '{"format": 2, "of": "a later release"}\n{"cut')

    def run(*words):
        assert main(["records", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert (
        run("merge", a, b, "--out", merged)[0]["after"]
        == run("merge", b, a, "--out", merged)[0]["after"]
        == 6
    )
    shown = {row["cpu"]: row for row in run("show", merged)}
    assert [shown[cpu_name()][key] for key in ("config", "trials", "failures")] == [CONFIG, 2, 1]
    assert run("prune", merged)[0]["after"] == 4
    assert "a later release" in merged.read_text()
    assert {row["cpu"]: row["config"] for row in run("show", merged)} == {
        cpu_name(): CONFIG,
        "another": CONFIG,
    }


def test_a_file_of_something_else_is_not_pruned(tmp_path, capsys):
    (tmp_path / "notes").write_text("my notes\n")
    assert main(["records", "prune", str(tmp_path / "notes")]) == 2
    assert main(["records", "prune", str(tmp_path / "absent")]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my notes\n"]


def test_pruning_beside_a_writer_loses_no_winner(tmp_path):
    path = tmp_path / "r"
    records.append(path, record())
    program = f"""
import dataclasses, pathlib
from convsmith.compiler.records import Record, append
for threads in range(10, 310):
    append(pathlib.Path({str(path)!r}), dataclasses.replace({record()!r}, threads=threads))
"""
    writer = subprocess.Popen([sys.executable, "-c", program])
    while writer.poll() is None:
        record_files.prune(path)
    assert len(lines(path)) == 301
