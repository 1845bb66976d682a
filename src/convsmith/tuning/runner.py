"""Runs in a worker: checks built candidates, then times them."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convsmith.compiler.cache import Built
from convsmith.compiler.checking import Case, random_case
from convsmith.compiler.request import Request
from convsmith.core.hardware import Machine
from convsmith.core.problem import Problem
from convsmith.runtime.kernel import Kernel, make_kernel
from convsmith.runtime.threads import set_num_threads

from .timing import Stopwatch, burst, in_turns, stopwatch

HOPELESS = 1.5  # times the best so far; one burst is enough to tell
_loaded: dict[Path, Kernel] = {}


def prepare(request: Request) -> None:
    """Compute the reference, which may take longer than any kernel is allowed to."""
    if isinstance(request.machine, Machine):
        set_num_threads(request.machine.threads)
    _case(request.problem)


def measure(request: Request, built: Built, best: Built | None) -> float:
    """The time as a multiple of `best`'s, or in seconds if there is no best yet. A wrong result raises."""
    _case(request.problem)[0].check(_kernel(built), request.fast_math)
    if best is None:
        return burst(_run(built), 0.03)
    bursts = [functools.partial(burst, _run(each), 0.004) for each in (best, built)]
    for rounds in (1, 5):
        times = in_turns(bursts, rounds)
        if (ratio := times[1] / times[0]) > HOPELESS:
            break
    return ratio


def rematch(finalists: Sequence[Built]) -> list[float]:
    return in_turns([functools.partial(burst, _run(built), 0.008) for built in finalists], 11)


@functools.lru_cache(maxsize=1)
def _case(problem: Problem) -> tuple[Case, np.ndarray]:
    case = random_case(problem)
    return case, case.empty_result()


def _kernel(built: Built) -> Kernel:
    """The latest few stay loaded, since an OpenCL device compiles a kernel as it loads it."""
    kernel = _loaded.pop(built.folder, None) or make_kernel(built.artefact, built.load, str)
    _loaded[built.folder] = kernel
    if len(_loaded) > 16:
        del _loaded[next(iter(_loaded))]
    return kernel


def _run(built: Built) -> Stopwatch:
    return stopwatch(_kernel(built), *_case(built.artefact.problem))
