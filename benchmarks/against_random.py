"""Twelve trials of our search against 48 of random sampling, on layers that the model was not trained on.

No config is timed twice: the seeds share what was measured, and random sampling draws from one larger sample.
The winners are then timed again, in turns.
"""

import argparse
import math
import os
import random
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from convsmith.compiler.cache import Built
from convsmith.compiler.request import Request, make_request
from convsmith.core.errors import Error
from convsmith.sources.reading import read_sources
from convsmith.tuning.candidate import Binary, Candidate
from convsmith.tuning.search import PROPOSE
from convsmith.tuning.workers import Workers

OUR_TRIALS, RANDOM_TRIALS, SAMPLE, SEEDS = 12, 48, 64, 5
BEHIND = 1.1  # a default that is nearer the best known leaves too little to find
ROUNDS = 15


class Times:
    """Of one problem's candidates, as multiples of the default's."""

    def __init__(self, workers: Workers, request: Request, default: Candidate) -> None:
        self.workers, self.request, self.default = workers, request, default
        self.built: dict[Candidate, Built] = {}
        self._times: dict[Candidate, float | None] = {}

    def of(self, candidates: Sequence[Candidate]) -> dict[Candidate, float | None]:
        new = [each for each in dict.fromkeys([self.default, *candidates]) if each not in self._times]
        made = self.workers.build(self.request, new)
        self.built |= {each: made[each].built for each in new if isinstance(made[each], Binary)}
        for each in new:
            call = (
                "convsmith.tuning.runner:measure",
                self.request,
                self.built.get(each),
                self.built[self.default],
            )
            try:
                self._times[each] = self.workers.run(self.request, *call).time if each in self.built else None
            except Error:
                self._times[each] = None
        self._times[self.default] = 1
        return {each: self._times[each] for each in candidates}

    def again(self, winners: Iterable[Candidate]) -> dict[Candidate, float]:
        entrants = list(dict.fromkeys([self.default, *winners]))
        call = "convsmith.tuning.runner:remeasure", ROUNDS, *(self.built[each] for each in entrants)
        times = self.workers.run(self.request, *call)[0]
        return {each: time.warm / times[0].warm for each, time in zip(entrants, times, strict=True)}


def best(measured: dict[Candidate, float | None]) -> Candidate:
    return min(measured, key=lambda each: measured[each] or math.inf)


def our_winner(times: Times, seed: int) -> Candidate:
    workers, request = times.workers, times.request
    workers.search("random_sampling:start_over", seed)
    measured = times.of(
        workers.search("convsmith.tuning.proposals:openings", request, request)[0][:OUR_TRIALS]
    )
    while len(measured) < OUR_TRIALS and (found := workers.search(PROPOSE, request, measured, workers.batch)):
        measured |= times.of(found[: OUR_TRIALS - len(measured)])
    return best(measured)


def compare(workers: Workers, request: Request) -> float | None:
    """Random sampling's time over ours, unless the default is nearly the best."""
    defaults, sample = workers.search("random_sampling:draw", request, SAMPLE)
    times = Times(workers, request, defaults[0])
    times.of(defaults + sample)
    draws = (random.Random(seed).sample(sample, RANDOM_TRIALS - len(defaults)) for seed in range(SEEDS))
    sides = [our_winner(times, seed) for seed in range(SEEDS)], [best(times.of(defaults + d)) for d in draws]
    again = times.again(winner for side in sides for winner in side)
    ours, theirs = (statistics.geometric_mean(again[winner] for winner in side) for side in sides)
    lead = 1 / min(again.values())
    print(f"{lead:5.2f}x {1 / ours:5.2f}x {1 / theirs:5.2f}x  {request.problem}", flush=True)
    return theirs / ours if lead >= BEHIND else None


if __name__ == "__main__":
    here = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[str(here / "workloads" / "search.txt")])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(here), os.environ.get("PYTHONPATH")]))
    problems = read_sources(parser.parse_args().workloads, {"layout": "channels_last"}).counts
    print("speed over the default: the best known, ours, random sampling's")
    with Workers("host") as workers:
        ratios = [ratio for problem in problems if (ratio := compare(workers, make_request(problem, "host")))]
    print(
        f"{len(ratios)} defaults are behind; there ours is {statistics.geometric_mean(ratios):.3f}x random's"
    )
