"""Timing on machines whose speed drifts: only short bursts, taken in turn, can be compared."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convsmith.runtime.kernel import Kernel

Run = Callable[[], object]


def prepared(
    kernel: Kernel, first: np.ndarray, second: np.ndarray, options: dict[str, Any], out: np.ndarray
) -> Run:
    """The call that is timed: weights are packed ahead, and nothing is allocated."""
    if kernel.problem.direction == "backward_weight":
        return lambda: kernel(first, second, out=out)
    bound, residual = (
        kernel.bind(second, options.get("bias"), quant=options.get("quant")),
        options.get("residual"),
    )
    return lambda: bound(first, residual=residual, out=out)


def burst(run: Run, seconds: float) -> float:
    """The median time of a call, after one that warms the caches."""
    run()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(bursts: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each contender's time: the first one's median, times the median of its ratio to the first."""
    table = [[take() for take in bursts] for _ in range(rounds)]
    base = statistics.median(row[0] for row in table)
    return [base * statistics.median(row[i] / row[0] for row in table) for i in range(len(bursts))]
