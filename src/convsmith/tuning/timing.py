"""Timing on machines whose speed drifts: only short bursts, taken in turn, can be compared."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from convsmith.compiler.checking import Case
from convsmith.core.hardware import Target
from convsmith.runtime.kernel import Kernel, WeightGradientKernel

Run = Callable[[], object]
Stopwatch = Callable[[], float]  # runs something once, and returns its seconds


def wall_clock(run: Run) -> Stopwatch:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return timed


def stopwatch(kernel: Kernel, case: Case, out: np.ndarray) -> Stopwatch:
    """Weights are packed ahead, and nothing is allocated. A GPU's operands stay on the device."""
    first, second, residual = case.first, case.second, case.options.get("residual")
    on_cpu = isinstance(kernel._artefact.target, Target)
    if isinstance(kernel, WeightGradientKernel):
        if on_cpu:
            return wall_clock(lambda: kernel(first, second, out=out))
        return kernel._module.stopwatch((first, second, kernel._usual_factors, out))
    bound = kernel.bind(second, case.options.get("bias"), quant=case.options.get("quant"))
    if on_cpu:
        return wall_clock(lambda: bound(first, residual=residual, out=out))
    return kernel._module.stopwatch((first, bound._packed, residual, out))


def burst(timed: Stopwatch, seconds: float) -> float:
    """The median time of a call, after one that warms the caches."""
    timed()
    end, times = time.perf_counter() + seconds, [timed()]
    while time.perf_counter() < end:
        times.append(timed())
    return statistics.median(times)


def in_turns(bursts: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each contender's time: the first one's median, times the median of its ratio to the first."""
    table = [[take() for take in bursts] for _ in range(rounds)]
    base = statistics.median(row[0] for row in table)
    return [base * statistics.median(row[i] / row[0] for row in table) for i in range(len(bursts))]
