"""Kernels whose sizes come with the call."""

from random import Random

import guarded
import numpy as np
import pytest
from drawn import SEEDS, draw_case, draw_config
from helpers import kernel_of
from test_algorithms import KINDS, draw_job

import convsmith as cs
from convsmith.compiler.build import lower
from convsmith.core.problem import is_quantized
from convsmith.schedules.algorithm import Job


def draw_open_job(rng, algorithm, direction, dtype):
    while True:
        problem, machine = (job := draw_job(rng, algorithm, direction, dtype)).problem, job.machine
        job = Job(problem._opened("same" if rng.random() < 0.25 else ()), machine)
        if problem.flops < 1e7 and not algorithm.refusal(job):
            return job


def draw_sizes(rng, problem):
    """The least that there are, the typical ones, and others up to several times those."""
    wishes = [[1] * len(problem._axes), [axis.size for axis in problem._axes]]
    wishes += [[rng.randint(1, most * max(a.size, 4) + 3) for a in problem._axes] for most in (1, 1, 2, 2, 4)]
    for sizes in wishes:
        least = [a.span - sum(pair) for a, pair in zip(problem._axes, problem._rule, strict=False) if pair != str(pair)]
        sized = problem._resized(list(map(max, sizes, least or sizes)), rng.choice([1, 1, 2, 3]))
        if sized.flops < 1e8:
            yield sized


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
@pytest.mark.parametrize(("algorithm", "direction", "dtype"), [k for k in KINDS if k.values[0].name != "auto"])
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
        bound = 0 if is_quantized(problem) else 1e-4 if algorithm.name == "winograd" else 2e-5
        assert case.error(results[0]) <= bound
        assert np.array_equal(*results)
