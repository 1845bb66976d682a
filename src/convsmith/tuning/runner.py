"""Runs in a worker, on the hardware that is tuned for: checks built candidates, then times them."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convsmith.compiler.cache import Built
from convsmith.compiler.checking import Case, random_case
from convsmith.compiler.request import Request
from convsmith.core.hardware import Machine
from convsmith.core.problem import Problem
from convsmith.runtime import threads
from convsmith.runtime.kernel import Kernel, make_kernel
from convsmith.runtime.targets import Hardware, find_target, hardware_for

from .timing import Stopwatch, burst, in_turns, stopwatch

HOPELESS = 1.5  # times the best so far; one burst is enough to tell
BURST_SECONDS, REMATCH_BURST_SECONDS = 0.004, 0.008
KEPT_LOADED = 16

_loaded: dict[Path, Kernel] = {}


class Measurement(NamedTuple):
    time: float  # as a multiple of the best's; in seconds if there is no best yet
    checking_seconds: float


def hardware(target: str) -> Hardware:
    found = find_target(target)
    found.require_runnable()
    return hardware_for(found, threads.count)


def prepare(request: Request) -> None:
    """Compute the reference, which may take longer than any kernel is allowed to."""
    if isinstance(request.machine, Machine):
        threads.set_num_threads(request.machine.threads)
    _case(request.problem)


def measure(request: Request, built: Built, best: Built | None) -> Measurement:
    """A wrong result raises."""
    start = time.perf_counter()
    _case(request.problem)[0].check(_kernel(built), request.fast_math)
    checking = time.perf_counter() - start
    if best is None:
        return Measurement(burst(_stopwatch(built), 0.03), checking)
    bursts = [functools.partial(burst, _stopwatch(each), BURST_SECONDS) for each in (best, built)]
    for rounds in (1, 5):
        times = in_turns(bursts, rounds)
        if (ratio := times[1] / times[0]) > HOPELESS:
            break
    return Measurement(ratio, checking)


def rematch(rounds: int, *finalists: Built) -> list[float]:
    bursts: Sequence[Stopwatch] = [
        functools.partial(burst, _stopwatch(built), REMATCH_BURST_SECONDS) for built in finalists
    ]
    return in_turns(bursts, rounds)


@functools.lru_cache(maxsize=1)
def _case(problem: Problem) -> tuple[Case, np.ndarray]:
    case = random_case(problem)
    return case, case.empty_result()


def _kernel(built: Built) -> Kernel:
    """The latest few stay loaded, since an OpenCL device compiles a kernel as it loads it."""
    kernel = _loaded.pop(built.folder, None) or make_kernel(built.artefact, built.load, str)
    _loaded[built.folder] = kernel
    if len(_loaded) > KEPT_LOADED:
        del _loaded[next(iter(_loaded))]
    return kernel


def _stopwatch(built: Built) -> Stopwatch:
    return stopwatch(_kernel(built), *_case(built.artefact.problem))
