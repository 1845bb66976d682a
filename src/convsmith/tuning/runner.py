"""Runs in a worker: checks built candidates, then times them."""

import functools
from collections.abc import Sequence

import numpy as np

from convsmith.compiler.cache import Built
from convsmith.compiler.checking import Case, random_case
from convsmith.compiler.request import Request
from convsmith.core.problem import Problem
from convsmith.runtime.kernel import Kernel, make_kernel
from convsmith.runtime.threads import set_num_threads

from .timing import Run, burst, in_turns, prepared

HOPELESS = 1.5  # times the best so far; one burst is enough to tell


def prepare(request: Request) -> None:
    """Compute the reference, which may take longer than any kernel is allowed to."""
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
    return make_kernel(built.artefact, built.load, str)


def _run(built: Built) -> Run:
    case, out = _case(built.artefact.problem)
    return prepared(_kernel(built), case.first, case.second, case.options, out)
