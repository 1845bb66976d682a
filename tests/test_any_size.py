"""Kernels whose sizes come with the call."""

import subprocess
from random import Random

import guarded
import numpy as np
import pytest
from drawn import SEEDS, draw_case, draw_config
from helpers import assert_close, kernel_of, python, random
from test_algorithms import KINDS, draw_job

import convsmith as cs
from convsmith.compiler.checking import error_bound, random_case
from convsmith.compiler.lowering import lower
from convsmith.ops import reference
from convsmith.schedules.algorithm import Job


def draw_open_job(rng, algorithm, direction, dtype):
    while True:
        problem, machine = (job := draw_job(rng, algorithm, direction, dtype)).problem, job.machine
        job = Job(problem._made_dynamic("same" if rng.random() < 0.25 else ()), machine)
        if problem.flops < 1e7 and not algorithm.refusal(job):
            return job


def draw_sizes(rng, problem):
    """The least that there are, the typical ones, and others up to several times those."""
    wishes = [[1] * len(problem._axes), [axis.size for axis in problem._axes]]
    wishes += [[rng.randint(1, most * max(a.size, 4) + 3) for a in problem._axes] for most in (1, 1, 2, 2, 4)]
    for sizes in wishes:
        if problem._rule != "same":
            triples = zip(sizes, problem._axes, problem._rule, strict=True)
            sizes = [max(size, axis.span - sum(pair)) for size, axis, pair in triples]
        sized = problem._resized(sizes, rng.choice([1, 1, 2, 3]))
        if sized.flops < 1e8:
            yield sized


@pytest.mark.parametrize(
    ("algorithm", "direction", "dtype", "seed"),
    [
        pytest.param(*kind.values, id=kind.id, marks=[pytest.mark.long] * bool(number % 20))
        for number, kind in enumerate(KINDS)
        if kind.values[0].name != "auto" and kind.values[3] in SEEDS[: (len(SEEDS) + 1) // 2]
    ],
)
def test_drawn_sizes(algorithm, direction, dtype, seed):
    rng = Random(f"any size {algorithm.name} {direction} {dtype} {seed}")
    job = draw_open_job(rng, algorithm, direction, dtype)
    assert algorithm.fault(job, algorithm.default(job)) is None
    config = draw_config(rng, algorithm, job)
    print(job.problem, job.problem._rule, job.machine, config, flush=True)
    kernel = kernel_of(lower(job, algorithm, config))
    for number, problem in enumerate(draw_sizes(rng, job.problem)):
        print(problem, flush=True)
        case = draw_case(rng, problem, seed)
        ways = guarded.on_threads(2), guarded.shuffled(3, rng)
        results = [guarded.run(kernel, case, way, at_end=(number + i) % 2) for i, way in enumerate(ways)]
        assert case.error(results[0]) <= error_bound(problem, fast_math=algorithm.name == "winograd")
        assert np.array_equal(*results)


@pytest.mark.parametrize("padding", [1, "same", [(0, 1), (2, 0)]])
def test_one_bound_kernel_keeps_the_padding_as_it_was_stated(padding):
    w, options = random(6, 4, 3, 3), {"stride": 2, "padding": padding}
    kernel = cs.compile(cs.Problem((1, 4, 8, 8), w.shape, **options), any_size=True)
    run, workspace = kernel.bind(w), kernel.workspace_bytes
    for shape in [(1, 4, 8, 8), (2, 4, 9, 31), (2, 4, 9, 31), (1, 4, 2, 1), (0, 4, 5, 5)]:
        problem, x = cs.Problem(shape, w.shape, **options), random(*shape)
        assert_close(run(x), reference.sums(problem, x, w))
        assert np.array_equal(run(x, out=np.empty(problem.y_shape, "float32")), run(x))
    assert kernel.workspace_bytes == workspace and kernel.problem.x_shape == (1, 4, 8, 8)


def test_out_tells_a_data_gradient_its_size():
    w, options = random(4, 3, 3), {"stride": 2, "padding": 1, "direction": "backward_data"}
    kernel, dy = cs.compile(cs.Problem((1, 3, 10), w.shape, **options), any_size=True), random(1, 4, 9)
    assert kernel(dy, w).shape == (1, 3, 18)
    expected = reference.sums(cs.Problem((1, 3, 17), w.shape, **options), dy, w)
    assert_close(kernel(dy, w, out=np.empty((1, 3, 17), "float32")), expected)
    with pytest.raises(cs.Error, match=r"dy has shape \(1, 4, 9\)"):
        kernel(dy, w, out=np.empty((1, 3, 19), "float32"))


def test_refusals():
    problem, w = cs.Problem((1, 2, 9), (2, 2, 5)), random(2, 2, 5)
    kernel = cs.compile(problem, any_size=True)
    huge = np.broadcast_to(np.float32(0), (1, 2, 2**30))
    for x, fault in [(random(1, 2, 4), "spans 5"), (random(1, 3, 9), "has shape"), (huge, "2\\^31")]:
        with pytest.raises(cs.Error, match=fault):
            kernel(x, w)
    with pytest.raises(cs.Error, match="any_size is for CPU targets, and not for cuda"):
        cs.compile(problem, any_size=True, target="cuda:sm_80")


def test_the_functions_stop_building_after_a_second_size(monkeypatch):
    w = random(5, 3, 4)

    def check(length):
        x, problem = random(1, 3, length), cs.Problem((1, 3, length), w.shape, stride=3, padding="same")
        dy, options = random(*problem.y_shape), {"stride": 3, "padding": "same"}
        assert_close(cs.conv(x, w, **options), reference.sums(problem, x, w))
        backward = [problem._with(direction=each) for each in ("backward_data", "backward_weight")]
        assert_close(cs.conv_backward_data(dy, w, x.shape, **options), reference.sums(backward[0], dy, w))
        assert_close(cs.conv_backward_weight(x, dy, w.shape, **options), reference.sums(backward[1], x, dy))

    check(20), check(21)
    monkeypatch.delattr("convsmith.compiler.kernels.build")
    for length in (1, 20, 22, 23, 400):
        check(length)


@pytest.mark.long
def test_stock_tvm_builds_it():
    import tvm

    module = cs.compile(cs.Problem.parse("ic5ih9oc6kh3sh2ph1"), any_size=True, target="generic").tir()
    assert tvm.compile(module, "llvm")["run"]


CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "kernels.h"
int main(void) {
    float w[12], x[3 * 40], y[2 * 20];
    for (int i = 0; i < 120; i++) x[i] = w[i % 12] = 1;
    int64_t sizes[] = {40}, out[1], small[] = {1}, huge[] = {1 << 30};
    void *packed = malloc(kernels_f_packed_bytes());
    kernels_f_pack(w, NULL, packed, NULL, 0);
    int status = kernels_f_output_sizes(sizes, out) | kernels_f_run(1, sizes, x, packed, y, NULL, 0);
    printf("%d %d %g ", status, (int)out[0], y[39]);
    printf("%d ", kernels_f_output_sizes(small, out) == KERNELS_BAD_SIZE);
    printf("%d ", kernels_f_run(1, huge, x, packed, y, NULL, 0) == KERNELS_BAD_SIZE);
    kernels_b_output_sizes((int64_t[]){7}, out);
    printf("%d", (int)out[0]);
}
"""


def test_an_export(tmp_path):
    flags = {"f": "--dir=FWD_I", "b": "--dir=BWD_D", "w": "--dir=BWD_W"}
    problems = [cs.Problem.parse(f'{flag} mb1ic3iw12oc2kw2sw2n"{name}"') for name, flag in flags.items()]
    folder = cs.export(problems, tmp_path / "out", any_size=True)
    (tmp_path / "caller.c").write_text(CALLER)

    def printed(source):
        command = [
            "cc",
            "-Wall",
            source,
            f"-I{folder}",
            folder / "libkernels.a",
            "-pthread",
            "-o",
            tmp_path / "a",
        ]
        subprocess.run(command, check=True)
        return subprocess.run([tmp_path / "a"], capture_output=True, text=True, check=True).stdout

    assert printed(folder / "example.c").count(": ok") == 3
    assert printed(tmp_path / "caller.c") == "0 20 6 1 1 14"
    for flag in flags.values():
        other = cs.Problem.parse(f"{flag} mb3ic3iw31oc2kw2sw2")
        assert random_case(other).check(cs.load(folder)[other]) < 1e-5


def test_the_cache_drops_what_was_used_least_lately(tmp_path):
    program = """
    import os, convsmith as cs
    from convsmith.compiler import kernels

    def use(size):
        kernels._remembered.cache_clear()
        return cs.compile(cs.Problem((1, 1, size), (1, 1, 1)), algorithm="general")._passport.code

    first, second, third = map(use, (5, 6, 7))
    folder = os.environ["CONVSMITH_CACHE"] + "/kernels"
    size = sum(f.stat().st_size for f in os.scandir(f"{folder}/{first}"))
    os.environ["CONVSMITH_CACHE_MB"] = str(3.5 * size / 1e6)
    use(5)
    assert {first, third, use(8)} == set(os.listdir(folder))
    """
    python(program, CONVSMITH_CACHE=str(tmp_path))
