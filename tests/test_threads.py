"""The runtime's threads: in Python and in exported C, beside other programs, callers and forks."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import guarded
import numpy as np
import onnx_models
import pytest
from helpers import ROOT, kernel_of, python, random, workload
from test_runtime import CALL, PROBLEM, W, X

import convsmith as cs
from convsmith.cli import main
from convsmith.compiler.choice import choose
from convsmith.compiler.request import make_request
from convsmith.core import index
from convsmith.core.cpus import allowed_cpus, usable_cpus
from convsmith.runtime import shim
from convsmith.targets.cpu.tasks import Tasks


def test_thread_count_changes_the_workspace_but_not_the_result():
    kernel = cs.compile(PROBLEM)
    expected, workspace = kernel(X, W), kernel.workspace_bytes
    cs.set_num_threads(6)
    assert kernel.workspace_bytes == 3 * workspace
    assert np.array_equal(kernel(X, W), expected)
    with pytest.raises(ValueError, match="threads is 0"):
        cs.set_num_threads(0)
    assert (
        python("import convsmith as cs; print(cs.get_num_threads())", OMP_NUM_THREADS="5,2").stdout == "5\n"
    )


def test_calls_and_builds_from_several_threads():
    run = cs.compile(PROBLEM).bind(W)
    inputs = [X * scale for scale in range(1, 7)]
    expected = [run(x) for x in inputs]

    def work(i):
        fresh = cs.conv(
            np.ones((1, 2, 31 + i % 2), "float32"), np.ones((2, 2, 3), "float32"), fast_math=False
        )
        out = np.empty_like(expected[i])
        return (fresh == 6).all() and all(
            np.array_equal(run(inputs[i], out=out), expected[i]) for _ in range(40)
        )

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_calls_release_the_gil():
    problem = cs.Problem.parse("mb4ic64ih64oc64kh5")
    run, x = cs.compile(problem).bind(random(*problem.w_shape)), random(*problem.x_shape)
    out, started, seen = np.empty(problem.y_shape, "float32"), threading.Event(), []
    other = threading.Thread(target=lambda: (started.wait(), seen.append(True)))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now only a call that lets go of the GIL lets the other thread run
    try:
        started.set()
        assert any(run(x, out=out) is out and seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


FORK = """
import os, signal
for generation in range(2):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        check()
        break
    signal.alarm(60)
    check()
"""


def test_fork():
    python(CALL + "check()" + FORK + "assert len(os.listdir('/proc/self/task')) > 1")


@pytest.mark.long
def test_fork_after_pytorch_has_started_its_threads(torch):
    python(CALL + "import torch; torch.randn(2000, 2000).exp()" + FORK)


def compiled(tmp_path, source, *flags):
    program = tmp_path / "program"
    subprocess.run(
        ["cc", "-O2", ROOT / "tests" / "c" / source, "-pthread", *flags, "-o", program], check=True
    )
    return program


@pytest.mark.parametrize("calls", [6000, pytest.param(100_000, marks=pytest.mark.long)])
def test_every_task_runs_once_among_callers_and_forks_and_a_stuck_worker_is_not_waited_for(tmp_path, calls):
    program = compiled(tmp_path, "pool.c", f"-I{shim.SOURCE.parent}")
    subprocess.run([program, str(calls), str(calls // 500)], check=True, timeout=120)


def test_the_pool_has_no_data_race(tmp_path):
    program = compiled(tmp_path, "pool.c", f"-I{shim.SOURCE.parent}", "-fsanitize=thread", "-g")
    subprocess.run([program, "6000", "0"], check=True, timeout=120)


def test_many_callers_share_the_workers():
    program = """
import os, threading
cs.set_num_threads(3)
before, done = len(os.listdir("/proc/self/task")), threading.Barrier(65)
def work():
    for _ in range(20):
        check()
    done.wait(), done.wait()
for _ in range(64):
    threading.Thread(target=work).start()
done.wait(100)
print(len(os.listdir("/proc/self/task")) - before - 64)
done.wait()
"""
    assert int(python(CALL + program).stdout) <= 2


@pytest.mark.long
def test_a_soak_with_changing_threads_callers_and_forks_gives_the_same_bits():
    program = """
import os, random, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np, convsmith as cs
warnings.simplefilter("ignore", DeprecationWarning)
rng, problem = np.random.default_rng(0), cs.Problem.parse("mb1ic16ih16oc32kh3ph1", layout="channels_last")
run = cs.compile(problem).bind(rng.standard_normal(problem.w_shape, "f"))
x = rng.standard_normal(problem.x_shape, "f")
expected = run(x).tobytes()
def work(seed):
    cs.set_num_threads(random.Random(seed).randint(1, 9))
    if seed % 50 == 0:
        child = os.fork() or os._exit(run(x).tobytes() != expected)
        assert os.waitpid(child, 0)[1] == 0
    return sum(run(x).tobytes() == expected for _ in range(100))
print(sum(sum(ThreadPoolExecutor(n + 1).map(work, range(200 * n, 200 * n + 200))) for n in range(5)))
"""
    assert int(python(program).stdout) == 100_000


def test_an_export_does_not_depend_on_the_thread_count(tmp_path, monkeypatch):
    problems = [cs.Problem.parse(f"--dir={way} mb4ic16ih14oc16kh1") for way in ("FWD_I", "BWD_W")]
    model = onnx_models.classifier()

    def exported(threads):
        cs.set_num_threads(threads)
        monkeypatch.setenv("CONVSMITH_CACHE", str(tmp_path / f"cache{threads}"))
        folder = tmp_path / str(threads)
        cs.export(problems, folder / "kernels")
        cs.export(cs.compile_network(model), folder / "network")
        return {each.relative_to(folder): each.read_bytes() for each in folder.rglob("*.*")}

    first = exported(1)
    assert any(path.suffix == ".so" for path in first)
    for other in map(exported, (2, 64)):
        assert [path for path in first if other[path] != first[path]] == []


def test_export_survives_callers_forks_and_unloading(tmp_path):
    folder = cs.export([cs.Problem.parse('mb1ic8ih24oc8kh3n"layer"')], tmp_path / "out", fast_math=False)
    program = compiled(tmp_path, "lifecycle.c", f"-I{folder}", "-ldl")
    subprocess.run([program, folder / "libkernels.so"], check=True, timeout=120)


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "100000 100000", "cpu.max": "900000 100000"}, 1),
        ("0::/a", {"other/cpu.max": "100000 100000"}, None),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "99", "cpu/a/cpu.cfs_period_us": "99"},
            1,
        ),
        ("2:cpu:/docker/id", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
@pytest.mark.long
def test_python_and_c_respect_the_quota(tmp_path, groups, files, quota):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    program = compiled(tmp_path, "usual_threads.c", f"-I{shim.SOURCE.parent}", f'-DSYSTEM_ROOT="{tmp_path}"')
    expected = min(len(allowed_cpus()), quota or 1 << 30)
    assert usable_cpus(tmp_path) == int(subprocess.check_output([program], env={})) == expected


@pytest.mark.long
def test_proc_bind_changes_neither_the_count_nor_where_helpers_run(torch, tmp_path):
    program = """
import os, torch
before = set(os.listdir("/proc/self/task"))
"""
    after = """
print(cs.get_num_threads())
cs.set_num_threads(2); check()
print(max(len(os.sched_getaffinity(int(t))) for t in set(os.listdir("/proc/self/task")) - before))
"""
    printed = python(program + CALL + after, OMP_PROC_BIND="true", OMP_NUM_THREADS="").stdout
    assert printed.split() == [str(usable_cpus()), str(len(allowed_cpus()))]
    from_c = compiled(
        tmp_path, "usual_threads.c", f"-I{shim.SOURCE.parent}", "-Wl,--no-as-needed", "-fopenmp"
    )
    assert int(subprocess.check_output([from_c], env={"OMP_PROC_BIND": "true"})) == usable_cpus()


def most_tasks(low):
    """Reads them off the loops, since building the code takes far longer."""
    nest = next(nest for symbol, nest in low.nests.items() if symbol.endswith("_run"))
    counts = (Tasks(root, nest.extents, nest.operands + 1).count for root in nest.phases)
    return max(
        index.substitute(each, {0: index.constant(low.artefact.problem.batch)}).constant for each in counts
    )


def test_the_code_has_the_tasks_that_its_loops_show():
    low = choose(make_request(cs.Problem.parse("g32mb3ic32ih40oc32kh3"), "host"))
    assert max(guarded.task_counts(kernel_of(low)._module.programs["run"], [3])) == most_tasks(low) > 1


@pytest.mark.parametrize("descriptor", ["mb8ic128ih28oc64kh1", "mb8ic64ih28oc64kh3ph1"])
def test_threads_can_share_a_split_of_a_weight_gradient(descriptor):
    low = choose(make_request(cs.Problem.parse(f"--dir=BWD_W {descriptor}"), "host"))
    nest = next(nest for symbol, nest in low.nests.items() if symbol.endswith("_run"))
    phases = [Tasks(root, nest.extents, nest.operands + 1) for root in nest.phases]
    passes = [each.count.constant // n for each in phases if (n := each.in_a_pass.constant) > 1]
    assert low.artefact.config["splits"] in passes


SUITES = [p for name in ("dense", "depthwise", "conv3d", "int8", "backward") for p in workload(name)]


@pytest.mark.parametrize(
    "problem",
    [pytest.param(p, id=p.name, marks=[pytest.mark.long] * bool(i % 20)) for i, p in enumerate(SUITES)],
)
def test_defaults_have_tasks_for_many_cores(problem):
    request = make_request(problem, "host")
    for l2 in {request.machine.l2, 2 << 20}:  # a large cache holds a whole image, and needs no bands
        low = choose(dataclasses.replace(request, machine=dataclasses.replace(request.machine, l2=l2)))
        assert most_tasks(low) >= min(16, problem.flops // 200_000)


@pytest.fixture
def crowded(monkeypatch):
    if not os.path.exists("/proc/self/schedstat"):
        pytest.skip("this kernel doesn't count how long threads wait")
    monkeypatch.delenv("CONVSMITH_TRUST_TIMINGS")
    spin = [sys.executable, "-c", "import time\nend = time.time() + 200\nwhile time.time() < end: pass"]
    others = [subprocess.Popen(spin) for _ in range(2 * len(allowed_cpus()))]
    yield
    for other in others:
        other.kill()
        other.wait()


@pytest.mark.long
def test_a_busy_machine_selects_nothing(crowded, tmp_path, capsys):
    path, flags = tmp_path / "records.jsonl", [str(PROBLEM), "--json", "--threads", "2"]
    assert main(["tune", *flags, "--trials", "3", "--records", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "too busy to time on" in err and json.loads(out)[0]["config"] == cs.compile(PROBLEM).config
    assert '"final": true' not in path.read_text()
    assert main(["bench", *flags, "--against", "none", "--rounds", "3"]) == 0
    out, err = capsys.readouterr()
    assert "too busy to time on" in err and json.loads(out)[0]["was_busy"]
