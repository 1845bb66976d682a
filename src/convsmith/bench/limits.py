"""Runs in a worker: the least time that this machine's arithmetic, or its memory, allows a problem."""

import functools
import math
import tempfile
from pathlib import Path

import numpy as np

from convsmith.compiler import cache
from convsmith.compiler.build import lower
from convsmith.compiler.choice import job_of
from convsmith.compiler.request import Request
from convsmith.core.problem import operand_shapes
from convsmith.runtime import arrays
from convsmith.schedules.x86.probes import ArithmeticProbe, MemoryProbe, Probe
from convsmith.tuning.timing import burst


def least_seconds(request: Request) -> dict[str, float]:
    problem, job, arithmetic = request.problem, job_of(request), ArithmeticProbe()
    types = (problem.dtype, problem.w_dtype, problem.out_dtype)
    first, second, out = (
        arrays.empty((max(math.prod(shape), 1 << 16),), dtype)
        for shape, dtype in zip(operand_shapes(problem).values(), types, strict=True)
    )
    for operand in (first, second):
        operand.fill(1)
    seconds = functools.partial(_seconds, request, (first, second, None, out))
    return {
        "compute": problem.flops / arithmetic.operations(job) * seconds(arithmetic),
        "memory": seconds(MemoryProbe()),
    }


def _seconds(request: Request, operands: tuple[np.ndarray | None, ...], probe: Probe) -> float:
    lowered = lower(job_of(request), probe, {})
    with tempfile.TemporaryDirectory() as folder:
        module = cache.store(Path(folder) / "probe", lowered.artefact, lowered.write_object).load()
    run = module.prepared("run", operands)
    return min(burst(run, 0.01) for _ in range(5))
