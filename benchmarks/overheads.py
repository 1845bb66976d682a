"""What a call costs beyond its kernel, how long a first call takes, and how time grows with the batch."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
from tables import print_table

import convsmith as cs
from convsmith.compiler.checking import Case
from convsmith.core.problem import operand_shapes
from convsmith.tuning.timing import Stopwatch, burst, in_turns, stopwatch

FIRST_CALL = """
import numpy as np, convsmith as cs
cs.conv(np.ones((1, 64, 56, 56), "float32"), np.ones((64, 64, 3, 3), "float32"), padding=1, records=False)
"""


def call_of(descriptor: str) -> Stopwatch:
    problem = cs.Problem.parse(descriptor)
    first, second, out = (np.ones(shape, "float32") for shape in operand_shapes(problem).values())
    return stopwatch(cs.compile(problem, records=False), Case(problem, first, second, {}, out, out, 1), out)


def process_seconds(cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", FIRST_CALL], env={**os.environ, "CONVSMITH_CACHE": cache}, check=True
    )
    return time.perf_counter() - start


def growth(descriptor: str) -> float:
    calls = [call_of(f"--mb={batch} {descriptor}") for batch in (64, 640)]
    small, large = in_turns([functools.partial(burst, call, 0.1) for call in calls], 5)
    return large / small


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        first = process_seconds(empty_cache)
        later = statistics.median(process_seconds(empty_cache) for _ in range(5))
    call = min(timeit.repeat(call_of("mb1ic1iw1oc1kw1"), number=20_000, repeat=9)) / 20_000
    shapes = ("g144ic144ih56oc144kh3ph1", "ic128ih56oc128kh3ph1")
    growths = [growth(f"--dir={direction} {shape}") for direction in ("FWD_I", "BWD_W") for shape in shapes]
    costs = {
        "a bound call of a one-element kernel": f"{call * 1e6:.1f} us",
        "a process that builds a new kernel and calls it": f"{first:.1f} s",
        "a later process, from its start to its result": f"{later:.2f} s",
        "batch 640 over 64, forward and weight gradient": f"{min(growths):.1f} to {max(growths):.1f} times",
    }
    print_table(["what", "cost"], costs.items())
