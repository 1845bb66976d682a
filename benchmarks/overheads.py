"""What a call costs beyond its kernel, how long a first call takes, and how time grows with the batch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import convsmith as cs

FIRST_CALL = """
import numpy as np, convsmith as cs
cs.conv(np.ones((1, 64, 56, 56), "float32"), np.ones((64, 64, 3, 3), "float32"), padding=1, records=False)
"""


def seconds(descriptor: str, calls: int) -> float:
    problem = cs.Problem.parse(descriptor)
    kernel, x = cs.compile(problem, records=False), np.ones(problem.x_shape, "float32")
    y, w = np.ones(problem.y_shape, "float32"), np.ones(problem.w_shape, "float32")
    if problem.direction == "backward_weight":
        return min(timeit.repeat(lambda: kernel(x, y, out=w), number=calls, repeat=9)) / calls
    run = kernel.bind(w)
    return min(timeit.repeat(lambda: run(x, out=y), number=calls, repeat=9)) / calls


def process_seconds(cache: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", FIRST_CALL], env={**os.environ, "CONVSMITH_CACHE": cache}, check=True
    )
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        print(f"a process that builds its kernel: {process_seconds(empty_cache):.2f} s")
        print(f"a later process: {statistics.median(process_seconds(empty_cache) for _ in range(5)):.2f} s")
    print(
        f"a bound call of a one-element kernel, threads included: {seconds('mb1ic1iw1oc1kw1', 20_000) * 1e6:.2f} us"
    )
    for direction in ("FWD_I", "BWD_W"):
        for shape in ("g144ic144ih56oc144kh3ph1", "ic128ih56oc128kh3ph1"):
            small, large = (seconds(f"--dir={direction} --mb={batch} {shape}", 1) for batch in (32, 320))
            print(f"{direction} {shape}: batch 320 takes {large / small:.1f} times as long as batch 32")
