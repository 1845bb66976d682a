"""Uniform sampling of the hand-written spaces, for search.py. It runs in a worker."""

from convsmith.compiler.choice import accepting, job_of
from convsmith.compiler.request import Request
from convsmith.tuning.candidate import Candidate
from convsmith.tuning.search import Measured, rng


def seed(number: int) -> None:
    """Of this and of the real search."""
    rng.seed(number)


def propose(request: Request, measured: Measured, count: int) -> list[Candidate]:
    job, found = job_of(request), set[Candidate]()
    spaces = [
        (algorithm, algorithm.space(job)) for algorithm in accepting(request) if algorithm.name != "auto"
    ]
    while len(found) < count:
        algorithm, knobs = rng.choice(spaces)
        config = {name: rng.choice(values) for name, values in knobs.items()}
        candidate = Candidate.of(algorithm.name, algorithm.version, config)
        if candidate not in measured and not algorithm.conflict(job, config):
            found.add(candidate)
    return sorted(found, key=str)
