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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        print(f"a process that builds its kernel: {process_seconds(empty_cache):.2f} s")
        later = statistics.median(process_seconds(empty_cache) for _ in range(5))
        print(f"a later process: {later:.2f} s")
    call = min(timeit.repeat(call_of("mb1ic1iw1oc1kw1"), number=20_000, repeat=9)) / 20_000
    print(f"a bound call of a one-element kernel: {call * 1e6:.2f} us")
    for direction in ("FWD_I", "BWD_W"):
        for shape in ("g144ic144ih56oc144kh3ph1", "ic128ih56oc128kh3ph1"):
            calls = [call_of(f"--dir={direction} --mb={batch} {shape}") for batch in (64, 640)]
            small, large = in_turns([functools.partial(burst, call, 0.1) for call in calls], 5)
            print(f"{direction} {shape}: batch 640 takes {large / small:.1f} times as long as batch 64")
