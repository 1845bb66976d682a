"""Uniform sampling of the hand-written spaces, for search.py. It runs in a worker."""

from convsmith.compiler.choice import accepting, job_of
from convsmith.compiler.request import Request
from convsmith.tuning import model, proposals
from convsmith.tuning.candidate import Candidate


def start_over(seed: int) -> None:
    """The real search forgets all but the shipped model."""
    proposals.rng.seed(seed)
    proposals._searches.cache_clear()
    model.shared_model.cache_clear()


def draw(request: Request, count: int) -> tuple[list[Candidate], list[Candidate]]:
    """Each algorithm's default, and `count` other configs."""
    job, found = job_of(request), dict[Candidate, None]()
    spaces = [(each, each.space(job)) for each in accepting(request) if each.name != "auto"]
    defaults = [Candidate.of(each.name, each.version, each.default(job)) for each, _ in spaces]
    while len(found) < count:
        algorithm, knobs = proposals.rng.choice(spaces)
        config = {name: proposals.rng.choice(values) for name, values in knobs.items()}
        candidate = Candidate.of(algorithm.name, algorithm.version, config)
        if candidate not in defaults and not algorithm.conflict(job, config):
            found[candidate] = None
    return defaults, list(found)
