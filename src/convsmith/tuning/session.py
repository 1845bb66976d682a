"""A tuning run: shares one budget among the problems."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..compiler import records
from ..compiler.request import Request
from .contest import Contest, Tuned
from .runners import Runners

USUAL_TRIALS = 64
FAIR_SHARE = 0.4  # of the seconds; it is shared equally, before any problem gets more
LEAST_VISIT = 2.5  # seconds; a shorter one would be all preparation and rematch
TOLERANCE = 1.1  # times the seconds
START_SECONDS, DEFAULT_SECONDS = 3.0, 0.4  # for the workers, and for one default, until they are measured


@dataclass
class Budget:
    trials: int | None  # for each problem
    seconds: float | None  # for the whole run
    reserve: float = 0  # of the seconds, for what follows the search
    _has_warned: bool = False

    def end(self, start: float) -> float:
        return start + (self.seconds or math.inf) - self.reserve

    def expect_defaults(self, start: float, more: float) -> None:
        """Say so, once, if the seconds don't cover the defaults, which need `more` from now."""
        needed = time.monotonic() - start + more + self.reserve
        if self.seconds and needed > TOLERANCE * self.seconds and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the defaults alone need at least {needed:.0f} s, so this takes longer than "
                f"the {self.seconds:g} s asked for",
                stacklevel=2,
            )

    @property
    def most_trials(self) -> float:
        return self.trials or (math.inf if self.seconds else USUAL_TRIALS)


class Session:
    """Its contests hold what was found so far, also after an interruption."""

    def __init__(
        self,
        requests: Sequence[Request],
        crew: Runners,
        path: Path | None,
        progress: Callable[[Contest], None] = lambda _: None,
    ) -> None:
        self._crew, self._path = crew, path
        self.contests = [Contest(request, crew, path, progress) for request in requests]

    def run(
        self,
        budget: Budget,
        counts: Sequence[int],
        start: float,
        visited: Callable[[Contest], None] = lambda _: None,
    ) -> None:
        """`counts` says how often each problem occurs, and `start` when the budget's clock began."""
        end, trials = budget.end(start), budget.most_trials
        budget.expect_defaults(start, START_SECONDS + DEFAULT_SECONDS * len(self.contests))
        if self._path and self.contests:
            records.append(self._path)
            self._crew.search(
                "convsmith.tuning.search:recall", self._path, [c.request for c in self.contests]
            )
        now, openings = time.monotonic(), list[float]()
        first_end = now + (end - now) * (FAIR_SHARE if len(self.contests) > 1 else 1)
        for done, contest in enumerate(self.contests):
            now, left = time.monotonic(), len(self.contests) - done
            typical = statistics.median(openings[1:] or [DEFAULT_SECONDS])  # the first warms the workers
            budget.expect_defaults(start, typical * left)
            contest.search(trials, min(now + (first_end - now) / left, end - typical * (left - 1)))
            openings.append(contest.opening_seconds)
            visited(contest)
        weights = {
            contest: contest.best_seconds * count
            for contest, count in zip(self.contests, counts, strict=True)
            if contest.best_seconds and contest.trials < trials and not contest.is_exhausted
        }
        # The lightest go first, so that what they leave goes to the heaviest.
        for contest in sorted(weights, key=weights.__getitem__) if budget.seconds else ():
            now = time.monotonic()
            share = (end - now) * weights[contest] / (sum(weights.values()) or 1)
            del weights[contest]
            if share >= LEAST_VISIT or not weights:
                contest.search(trials, now + share)
                visited(contest)

    def results(self) -> list[Tuned]:
        return [tuned for contest in self.contests if (tuned := contest.result())]

    def require_all(self) -> None:
        for contest in self.contests:
            if contest.result() is None:
                raise contest.failure()
