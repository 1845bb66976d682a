import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import ROOT, python

import convsmith as cs
from convsmith.compiler import records
from convsmith.compiler.checking import random_case
from convsmith.core.hardware import cpu_name

PROBLEM = cs.Problem.parse('mb1ic16ih12oc32kh3ph1n"small"')
CONFIG = {"pixels": 3, "vectors": 1, "bands": 5, "parts": 1, "order": "tiles", "unroll": 1, "prefetch": 0}


def record(**changes):
    target = cs.compile(PROBLEM, records=False).target
    return dataclasses.replace(
        records.Record(str(PROBLEM), target, cpu_name(), 2, "direct", 1, CONFIG, 1e-5), **changes
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_search_records_what_compile_then_uses(tmp_path):
    path = tmp_path / "new" / "records.jsonl"
    (tuned,) = cs.tune([PROBLEM, PROBLEM], trials=16, records=path)
    trials = [line for line in lines(path) if not line["final"]]
    default = cs.compile(PROBLEM, records=False)
    assert (tuned.trials, tuned.failures, len(trials)) == (16, 0, 16)
    assert (trials[0]["algorithm"], trials[0]["config"]) == (default.algorithm, default.config)
    assert {t["algorithm"] for t in trials} == {a.name for a in cs.algorithms(PROBLEM) if not a.refusal}
    assert len({json.dumps([t["algorithm"], t["config"]]) for t in trials}) == 16
    assert tuned.seconds <= tuned.default_seconds
    kernel = cs.compile(PROBLEM, records=path)
    assert (kernel.algorithm, kernel.config) == (tuned.algorithm, tuned.config)
    random_case(PROBLEM).check(kernel)

    cs.tune([PROBLEM], trials=8, records=path)  # only the default and the winner are measured again
    assert len({json.dumps([t["algorithm"], t["config"]]) for t in lines(path)}) >= 22


def test_search_stays_out_of_the_callers_process_and_ends_with_a_small_space():
    program = """
    import sys, convsmith as cs
    problem = cs.Problem.parse("--dir=BWD_W ic2iw4oc2kw1")
    (tuned,) = cs.tune([problem], trials=50, algorithm="general", records=False)
    assert tuned.trials == 1 and not {"tvm", "xgboost"} & set(sys.modules)
    """
    python(program)


SABOTAGE = """
import importlib.abc, importlib.util, os, sys, time

class Sabotage(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "convsmith.tuning.runner":
            return None
        sys.meta_path.remove(self)
        import convsmith.compiler.checking as checking
        check = checking.Case.check
        def spoiled(case, kernel, fast_math=True):
            fault = dict(pair.split("=") for pair in os.environ["FAULTS"].split()).get(kernel.algorithm)
            if fault == "crash": os.kill(os.getpid(), 11)
            if fault == "hang": time.sleep(1000)
            if fault == "wrong":
                honest = kernel._run
                kernel._run = lambda *args: honest(*args) * 1.001
            return check(case, kernel, fast_math)
        checking.Case.check = spoiled

sys.meta_path.insert(0, Sabotage())
"""


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("convsmith.tuning.session.LEAST_RUN_TIMEOUT", 5)
    return lambda faults: monkeypatch.setenv("FAULTS", faults)


def test_wrong_crashing_and_hanging_candidates_never_win(tmp_path, sabotage):
    sabotage("winograd=wrong direct=crash im2col=hang")
    (tuned,) = cs.tune([PROBLEM], trials=5, records=tmp_path / "records.jsonl")
    errors = {line["algorithm"]: line["error"] for line in lines(tmp_path / "records.jsonl")}
    assert tuned.algorithm in ("general", "col2im")
    assert "is off by" in errors["winograd"]
    assert "Segmentation fault" in errors["direct"]
    assert "no answer" in errors["im2col"]


def test_when_all_fail_the_cause_is_shown(sabotage):
    sabotage("direct=wrong")
    with pytest.raises(cs.Error, match=r"every candidate failed .* is off by"):
        cs.tune([PROBLEM], trials=2, algorithm="direct", records=False)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_keeps_its_records_and_leaves_no_process(tmp_path, how):
    path = tmp_path / "records.jsonl"
    command = [sys.executable, ROOT / "tune.py", str(PROBLEM), "--seconds", "300", "--records", path]
    run = subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "2", "TMPDIR": str(tmp_path)})
    while run.poll() is None and not (path.exists() and path.read_text().count("\n") >= 2):
        time.sleep(0.1)
    workers = psutil.Process(run.pid).children()
    run.send_signal(how)
    assert run.wait(60) == (130 if how == signal.SIGINT else -how)
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 5)[1])
    best = min(lines(path), key=lambda line: line["seconds"])
    assert cs.compile(PROBLEM, records=path).config == best["config"]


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
        ({"config": CONFIG | {"bands": [0]}}, "bands is", False),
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


def test_full_disk_is_an_error_of_ours():
    with pytest.raises(cs.Error, match="No space left"):
        records.append(records.Path("/dev/full"), record())


@pytest.mark.parametrize(
    ("options", "message"), [({"trials": 0}, "trials is 0"), ({"seconds": "1"}, "seconds is '1'")]
)
def test_bad_budget(options, message):
    with pytest.raises(cs.Error, match=message):
        cs.tune([PROBLEM], **options)
