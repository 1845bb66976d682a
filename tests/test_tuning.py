import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import types

import psutil
import pytest
from helpers import ROOT, lowered, python

import convsmith as cs
from convsmith.cli import main
from convsmith.compiler import records
from convsmith.compiler.checking import random_case
from convsmith.runtime.gpu.target import GpuTarget
from convsmith.tuning import session

PROBLEM = cs.Problem.parse('mb1ic16ih12oc32kh3ph1n"small"')


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.long
def test_search_records_what_compile_then_uses(tmp_path):
    path = tmp_path / "new" / "records.jsonl"
    (tuned,) = cs.tune([PROBLEM, PROBLEM], trials=16, records=path)
    trials = [line for line in lines(path) if not line["final"]]
    default = cs.compile(PROBLEM, records=False)
    assert (tuned.trials, tuned.failures) == (16, 0)
    assert (trials[0]["algorithm"], trials[0]["config"]) == (default.algorithm, default.config)
    assert len({(t["algorithm"], str(t["config"])) for t in trials}) == len(trials) >= 16  # with twins
    assert tuned.seconds <= tuned.default_seconds
    kernel = cs.compile(PROBLEM, records=path)
    assert (kernel.algorithm, kernel.config) == (tuned.algorithm, tuned.config)
    random_case(PROBLEM).check(kernel)

    # A narrowed search leaves the winner in place unless it beats it.
    (narrowed,) = cs.tune([PROBLEM], trials=1, records=path, algorithm="auto")
    assert (narrowed.algorithm, narrowed.config) == ("auto", {"trace": ""})
    assert cs.compile(PROBLEM, records=path).algorithm != "auto"


@pytest.mark.parametrize(
    ("target", "descriptor"),
    [("host", "--dt=u8:s8:u8 g2mb3ic16ih9oc32kh3ph1"), ("opencl", "--dir=BWD_W mb2ic8ih6oc16kh3ph1")],
)
@pytest.mark.long
def test_auto_stores_a_trace_that_builds_again(tmp_path, request, target, descriptor):
    if target == "opencl":
        request.getfixturevalue("opencl")
    problem, options = (
        cs.Problem.parse(descriptor),
        {"target": target, "algorithm": "auto", "records": tmp_path / "r"},
    )
    cs.tune([problem], trials=4, **options)
    trace = next(line for line in lines(tmp_path / "r") if line["config"]["trace"] and line["seconds"])
    (tmp_path / "r").write_text(json.dumps(trace | {"final": True}))
    kernel = cs.compile(problem, **options)
    assert "SamplePerfectTile" in kernel.config["trace"]
    random_case(problem).check(kernel)
    (tmp_path / "r").write_text(json.dumps(trace | {"config": {"trace": "[1]"}}))
    with pytest.warns(UserWarning, match="trace does not fit"):
        assert cs.compile(problem, **options).config == {"trace": ""}


class Pretend:
    """A search that only takes its time, on a clock of its own."""

    trials, is_exhausted = 0, False

    def __init__(self, best_seconds, clock):
        self.best_seconds, self.clock, self.spent = best_seconds, clock, 0

    opening_seconds = 0

    def timings(self, trials, deadline):
        self.spent, self.clock[0] = self.spent + deadline - self.clock[0], deadline
        yield from ()


def test_seconds_follow_time_times_count_after_a_fair_share(monkeypatch):
    clock, run = [0], session.Session([], types.SimpleNamespace(time=list), None)
    monkeypatch.setattr(session, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    run.searches = [Pretend(seconds, clock) for seconds in (1e-3, 1e-3, 2e-3, 1e-9)]
    run.run(session.Budget(None, 100), [1, 3, 1, 1], 0)
    assert [search.spent for search in run.searches] == pytest.approx([20, 40, 30, 10], abs=0.01)


def test_configs_with_the_same_code_have_one_fingerprint():
    def fingerprint(**knobs):
        low = lowered(cs.Problem.parse("mb1ic1ih12oc32kh1"), "direct", **knobs)
        return low.fingerprint(low.code())

    assert (
        fingerprint(unroll=1, pixels=2) == fingerprint(unroll=2, pixels=2) != fingerprint(unroll=1, pixels=3)
    )


@pytest.mark.long
def test_the_model_starts_from_other_problems_records():
    program = """
    import dataclasses, pathlib, tempfile, convsmith as cs
    from convsmith.compiler import records
    from convsmith.compiler.request import make_request
    from convsmith.compiler.worker import import_tvm_quickly
    import_tvm_quickly()
    from convsmith.tuning import model, proposals
    earlier, now = (make_request(cs.Problem.parse(f"ic16ih{size}oc32kh3"), "host") for size in (12, 14))
    machine, path = earlier.machine, pathlib.Path(tempfile.mkdtemp()) / "r"
    where = (str(earlier.problem), machine.target.name, machine.name, machine.threads)
    defaults = proposals.openings(earlier, earlier)[0]
    records.append(path, *(records.Record(*where, c.algorithm, c.version, c.config, 1e-5) for c in defaults))
    proposals.recall(path, [now])
    assert sum(map(len, model.shared_model(True).samples.values())) == len(defaults) > 0
    """
    python(program)


@pytest.mark.long
def test_search_stays_out_of_the_callers_process_and_ends_with_a_small_space():
    program = """
    import sys, convsmith as cs
    problem = cs.Problem.parse("--dir=BWD_W ic2iw4oc2kw1")
    (tuned,) = cs.tune([problem], trials=50, algorithm="general", records=False)
    assert tuned.trials == 1 and not {"tvm", "xgboost"} & set(sys.modules)
    """
    python(program)


SABOTAGE = """
import importlib.abc, importlib.util, numpy, os, sys, time

class Sabotage(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "convsmith.tuning.proposals":  # a model without opinions, so that every default is tried
            from convsmith.tuning.space import Space
            Space.guess = lambda space, configs: numpy.zeros(len(configs))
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
    return lambda faults: monkeypatch.setenv("FAULTS", faults)


@pytest.mark.long
def test_wrong_crashing_and_hanging_candidates_never_win(tmp_path, sabotage, capsys):
    sabotage("winograd=wrong direct=crash im2col=hang")
    named = f'{PROBLEM}n"<b>&"'
    files = ["--records", str(tmp_path / "records.jsonl"), "--report", str(tmp_path / "report.html")]
    assert main(["tune", named, "--trials", "5", "--json", *files]) == 0
    (tuned,) = json.loads(capsys.readouterr().out)
    assert (tuned["trials"], tuned["failures"], len(tuned["errors"])) == (5, 3, 3)
    assert {"proposing", "building", "checking", "timing", "rematches"} == set(tuned["time_spent"])
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("&lt;b&gt;&amp;", "Segmentation fault", "<polyline", "% of "))
    assert not re.search("<b>|<script|<link|src=|https?:", page)
    errors = {line["algorithm"]: line["error"] for line in lines(tmp_path / "records.jsonl")}
    assert tuned["algorithm"] in ("general", "col2im")
    assert "is off by" in errors["winograd"]
    assert "Segmentation fault" in errors["direct"]
    assert "no answer" in errors["im2col"]


@pytest.mark.long
def test_when_all_fail_the_cause_is_shown(sabotage, capsys):
    sabotage("direct=wrong")
    assert main(["tune", str(PROBLEM), "--trials", "2", "--algorithm", "direct", "--no-records"]) == 1
    assert re.search("every candidate failed .* is off by", capsys.readouterr().err)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long
def test_stopped_run_keeps_its_records_and_leaves_no_process(tmp_path, how):
    path = tmp_path / "records.jsonl"
    command = [sys.executable, ROOT / "tune.py", str(PROBLEM), "--seconds", "300", "--records", path]
    run = subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "2", "TMPDIR": str(tmp_path)})
    while run.poll() is None and not (path.exists() and path.read_text().count("\n") >= 12):
        time.sleep(0.1)
    workers = psutil.Process(run.pid).children()
    run.send_signal(how)
    assert run.wait(60) == (130 if how == signal.SIGINT else -how)
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 5)[1])
    if how == signal.SIGINT:
        return
    path.write_bytes(path.read_bytes() + b'{"format": 1, "prob')
    with pytest.warns(UserWarning, match="cut or garbled"):
        cs.tune([PROBLEM], trials=6, records=path)
        tried = [
            json.dumps([r.algorithm, r.config], sort_keys=True)
            for r in records.read_file(path).records
            if not r.final
        ]
    assert len(set(tried)) == len(tried) >= 12


@pytest.mark.long
def test_full_disk_ends_the_run_with_its_records_whole(tmp_path):
    """No file may grow beyond a size that the records, already padded, reach after a few trials."""
    path = tmp_path / "records.jsonl"
    path.write_text("\n" * (2**20 - 1000))
    program = f"""
        import resource, sys
        from convsmith.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        sys.exit(main(["tune", {str(PROBLEM)!r}, "--records", {str(path)!r}]))
    """
    done = python(program, check=False)
    assert done.returncode == 1 and f"can't write {path}: File too large" in done.stderr
    with pytest.warns(UserWarning, match="cut or garbled"):
        assert len(records.read_file(path).records) >= 2


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start():
    started = []

    def start(*words):
        command = [sys.executable, "-m", "convsmith", *map(str, words)]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.long
def test_two_workers_of_which_one_is_killed(tmp_path, start, sabotage):
    sabotage("im2col=crash")
    address, path = f"127.0.0.1:{(port := free_port())}", tmp_path / "records.jsonl"
    assert f"listens on {address}" in start("tracker", "--port", port).stderr.readline()
    workers = [
        start("worker", "--tracker", address, "--key", "pair", "--port", free_port()) for _ in range(2)
    ]
    assert all("listens on 127.0.0.1:" in worker.stderr.readline() for worker in workers)
    time.sleep(1)  # they register right after that
    orphans = []

    def kill_midway():
        while not (path.exists() and path.read_text().count("\n") >= 8):
            time.sleep(0.02)
        orphans.extend(psutil.Process(workers[0].pid).children(recursive=True))
        workers[0].kill()

    threading.Thread(target=kill_midway, daemon=True).start()
    with pytest.warns(UserWarning, match="its trial goes to another"):
        (tuned,) = cs.tune([PROBLEM], trials=24, records=path, tracker=address, key="pair")
    assert tuned.trials == 24
    assert {line["threads"] for line in lines(path)} == {1}  # the workers' hardware, not this process's
    assert {line["algorithm"] for line in lines(path) if line["error"]} == {"im2col"}
    assert orphans and all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(orphans, 5)[1])
    if not GpuTarget("opencl").missing():  # the survivor serves another run
        (tuned,) = cs.tune([PROBLEM], target="opencl", trials=2, records=False, tracker=address, key="pair")
        assert (tuned.trials, tuned.failures) == (2, 0)


EMULATED_NVCC = """
import functools, pathlib, sys, types
sys.path.insert(0, {tests!r})
from cuda_double import Double, nvcc
nvcc.fat_binary = functools.partial(Double.build, types.SimpleNamespace(folder=pathlib.Path({folder!r})))
"""


@pytest.mark.long
def test_cuda_is_built_here_and_run_on_a_worker_with_the_driver(tmp_path, start, double, monkeypatch):
    address, path = f"127.0.0.1:{(port := free_port())}", tmp_path / "records.jsonl"
    assert "listens on" in start("tracker", "--port", port).stderr.readline()
    with monkeypatch.context() as only_there:
        only_there.setenv("LD_LIBRARY_PATH", str(double.folder))
        worker = start("worker", "--tracker", address, "--key", "gpu", "--port", free_port())
    assert "listens on" in worker.stderr.readline()
    emulated = EMULATED_NVCC.format(tests=str(ROOT / "tests"), folder=str(double.folder))
    (tmp_path / "sitecustomize.py").write_text(emulated)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    problem = "mb1ic4ih4oc8kh3ph1"
    flags = ["--target", "cuda", "--trials", "4", "--records", path, "--tracker", address, "--key", "gpu"]
    subprocess.run([sys.executable, ROOT / "tune.py", problem, *flags], check=True)
    assert {(line["cpu"], line["error"]) for line in lines(path)} == {("Test double", None)}
    kernel = cs.compile(cs.Problem.parse(problem), target="cuda", records=path)
    assert kernel.config == lines(path)[-1]["config"]
    random_case(kernel.problem).check(kernel)


def test_absent_tracker_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(cs.Error, match=r"can't reach a tracker .* `convsmith tracker`"):
            cs.tune([PROBLEM], tracker=f"127.0.0.1:{unused.getsockname()[1]}", key="none")


@pytest.mark.parametrize(
    ("options", "message"), [({"trials": 0}, "trials is 0"), ({"seconds": "1"}, "seconds is '1'")]
)
def test_bad_budget(options, message):
    with pytest.raises(cs.Error, match=message):
        cs.tune([PROBLEM], **options)
