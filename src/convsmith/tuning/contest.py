"""The search for one problem: the defaults, then proposals, and rematches that settle the winner."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convsmith.compiler import records
from convsmith.compiler.cache import Built
from convsmith.compiler.request import Request
from convsmith.core.errors import BuildError, Error, UnsupportedError
from convsmith.core.problem import Problem

from .candidate import Binary, Candidate
from .crew import Crew
from .worker import WorkerError

FINALISTS, LEAST_RUN_TIMEOUT = 3, 20.0
FINAL_ROUNDS, INTERIM_ROUNDS = 11, 5
MARGIN = 0.98  # a challenger must beat the default by more than the noise
CLEAR_LEAD = 0.95  # worth a rematch at once, so that a stopped run keeps it
PROPOSE = "convsmith.tuning.search:propose"


@dataclass(frozen=True)
class Tuned:
    """What the search found for one problem. Times are in seconds, from the last rematch."""

    problem: Problem
    algorithm: str
    config: dict[str, Any]
    seconds: float
    default_seconds: float
    trials: int
    failures: int


class Contest:
    def __init__(
        self,
        request: Request,
        crew: Crew,
        path: Path | None,
        progress: Callable[["Contest"], None],
        propose: str = PROPOSE,
    ) -> None:
        self.request, self._crew, self._path, self._progress, self._propose = (
            request,
            crew,
            path,
            progress,
            propose,
        )
        self.trials = self.duplicates = 0
        self.is_exhausted = False
        self.errors: list[tuple[Candidate, Error]] = []
        self.history: list[float] = []  # the best time after each trial; 0 until there is one
        self.spent = collections.defaultdict[str, float](float)  # seconds, by activity
        self._times: dict[Candidate, float | None] = {}  # on one scale, since each is a ratio to the best
        self._built: dict[Candidate, Built] = {}  # checked in this run
        self._by_code: dict[str, Candidate] = {}
        self._outsiders: dict[Candidate, Built] = {}
        self._verdict: dict[Candidate, float] = {}  # the last rematch's times, the winner first
        self._waiting: list[Candidate] = []
        self._default: Candidate | None = None
        self._usual: Candidate | None = None  # the default when nothing is ruled out

    @property
    def best_seconds(self) -> float:
        return (self._times[self._ranking()[0]] or 0) if self._built else 0

    def search(self, trials: float, deadline: float) -> None:
        """Goes on until this problem has had `trials` in all, and ends with a rematch by the deadline."""
        if self._default is None:
            self._begin()
        while self.trials < trials and time.monotonic() + self._closing_seconds() < deadline:
            with self._doing("proposing"):
                self._waiting = self._waiting or self._crew.search(
                    self._propose, self.request, self._times, self._crew.batch
                )
            if not self._waiting:
                self.is_exhausted = True
                break
            count = int(min(self._crew.batch, trials - self.trials))
            batch, self._waiting = self._waiting[:count], self._waiting[count:]
            self._try(batch)
            leader = next((each for each in self._verdict if each in self._built), self._default)
            if self._built and self.best_seconds < CLEAR_LEAD * ((leader and self._times.get(leader)) or 1e9):
                self._rematch(1, INTERIM_ROUNDS)
        self._rematch(FINALISTS, FINAL_ROUNDS)

    def result(self) -> Tuned | None:
        winner = next((each for each in self._verdict if each in self._built), None)
        if winner is None:
            return None
        seconds = self._verdict[winner]
        default_seconds = self._verdict.get(self._default or winner, seconds)
        return Tuned(
            self.request.problem,
            winner.algorithm,
            winner.config,
            seconds,
            default_seconds,
            self.trials,
            len(self.errors),
        )

    def failure(self) -> Error:
        earlier = [record.error for record in self._earlier() if record.error]
        cause = self.errors[0][1] if self.errors else BuildError(*earlier[:1] or ["none was measured"])
        failure = BuildError(f"every candidate failed for {self.request.problem}: {cause}")
        failure.__cause__ = cause
        return failure

    def _begin(self) -> None:
        """Earlier runs' trials are not repeated. Their best and the default run again, as rivals."""
        request = self.request
        unrestricted = dataclasses.replace(request, algorithm=None, workspace_limit=None, fast_math=True)
        with self._doing("proposing"):
            defaults, self._usual, allowed = self._crew.search(
                "convsmith.tuning.search:openings", request, unrestricted
            )
        self._default, earlier = defaults[0], self._earlier()
        recalled = {
            _candidate(r): r.seconds
            for r in earlier
            if not r.final and (r.algorithm, r.algorithm_version) in allowed
        }
        champions = [_candidate(record) for record in records.leaders(earlier)[:1] if record.final]
        timed = sorted((each for each in recalled if recalled[each]), key=lambda each: recalled[each] or 0)
        self._times |= recalled
        rivals = [each for each in (*champions, *timed[:1]) if each[:2] in allowed]
        self._try(list(dict.fromkeys([self._default, *rivals])))
        self._waiting = [each for each in defaults if each not in self._times]
        # A narrowed search must not unseat what `compile` gives unless it beats that too.
        outsiders = [
            each for each in dict.fromkeys([self._usual, *champions]) if each and each not in self._built
        ]
        if self._path and request != unrestricted:
            with self._doing("building"):
                outcomes = self._crew.build(unrestricted, outsiders)
            self._outsiders = {
                each: made.built for each, made in outcomes.items() if isinstance(made, Binary)
            }

    def _earlier(self) -> list[records.Record]:
        machine = self.request.machine
        return [
            r
            for r in records.read(self._path, self.request.problem, machine.target.name)
            if r.is_from(machine)
        ]

    def _try(self, candidates: Sequence[Candidate]) -> None:
        with self._doing("building"):
            outcomes = self._crew.build(self.request, candidates)
        fresh, twins = {}, {}
        for candidate, made in outcomes.items():
            if isinstance(made, UnsupportedError):  # over this run's limit, which says nothing to another run
                self._times[candidate] = None
                self.trials += 1
            elif isinstance(made, Error):
                self._note(candidate, made)
            elif self._by_code.setdefault(made.fingerprint, candidate) != candidate:
                twins[candidate] = self._by_code[made.fingerprint]
            else:
                fresh[candidate] = made.built
        while fresh:  # until one has been timed, there is nothing to time the others against
            self._measure({each: fresh.pop(each) for each in list(fresh)[: None if self._built else 1]})
        for candidate, twin in twins.items():
            if candidate not in self._times:
                self.duplicates += 1
                seconds = self._times[candidate] = self._times[twin]
                self._write(
                    self._record(candidate, seconds, error=None if seconds else "the same code failed before")
                )

    def _measure(self, binaries: dict[Candidate, Built]) -> None:
        scales = {}

        def call(candidate: Candidate) -> tuple[Any, ...]:
            scales[candidate] = self.best_seconds or 1
            best = self._built[self._ranking()[0]] if self._built else None
            return "convsmith.tuning.runner:measure", self.request, binaries[candidate], best

        with self._doing("timing"):
            for candidate, outcome in self._crew.run_each(
                self.request, list(binaries), call, self._timeout()
            ):
                if isinstance(outcome, Error):
                    self._note(candidate, outcome)
                    continue
                self._built[candidate] = binaries[candidate]
                self.spent["checking"] += outcome.checking_seconds
                self.spent["timing"] -= outcome.checking_seconds
                self._note(candidate, outcome.time * scales[candidate])

    def _note(self, candidate: Candidate, outcome: float | Error) -> None:
        seconds, is_new = None if isinstance(outcome, Error) else outcome, candidate not in self._times
        self._times[candidate] = seconds
        if isinstance(outcome, Error):
            self.errors.append((candidate, outcome))
        if is_new:
            self._write(self._record(candidate, seconds, error=None if seconds else str(outcome)))
            self.trials += 1
            self.history.append(self.best_seconds)
        self._progress(self)

    def _rematch(self, challengers: int, rounds: int) -> None:
        if not self._built:
            return
        holders = [self._default, *list(self._verdict)[:1]]
        entrants = {
            each: self._built[each]
            for each in (*holders, *self._ranking()[:challengers])
            if each and each in self._built
        }
        entrants |= self._outsiders
        try:
            with self._doing("rematches"):
                call = ("convsmith.tuning.runner:rematch", rounds, *entrants.values())
                times = dict(
                    zip(
                        entrants,
                        self._crew.run(self.request, *call, timeout=rounds * self._timeout()),
                        strict=True,
                    )
                )
        except WorkerError as error:  # which of them did it is unknown, so the last verdict stands
            self.errors.append((self._ranking()[0], error))
            return
        ranked = sorted(
            entrants, key=lambda each: times[each] * (MARGIN if each in (self._default, self._usual) else 1)
        )
        self._verdict = {each: times[each] for each in ranked}
        self._write(*(self._record(each, times[each], final=True) for each in reversed(ranked)))
        self._correct(times)

    def _correct(self, rematch: dict[Candidate, float]) -> None:
        """The leader was partly lucky. The others were timed against it, so their times follow its own."""
        anchor, leader = next(iter(rematch)), self._ranking()[0]
        surer = {
            each: seconds * (self._times[anchor] or 0) / rematch[anchor] for each, seconds in rematch.items()
        }
        luck = max(surer[leader] / self.best_seconds, 1)
        for each, seconds in self._times.items():
            self._times[each] = (
                surer[each] if each in surer and each in self._built else seconds and seconds * luck
            )

    def _ranking(self) -> list[Candidate]:
        return sorted(self._built, key=lambda candidate: self._times[candidate] or 0)

    def _timeout(self) -> float:
        return LEAST_RUN_TIMEOUT + max(self.request.problem.flops / 1e8, 200 * self.best_seconds)

    def _closing_seconds(self) -> float:
        """Half a batch, by which the deadline is missed as often early as late, and the rematch."""
        batch = self._crew.batch * sum(self.spent.values()) / max(self.trials, self._crew.batch)
        return batch / 2 + FINAL_ROUNDS * (FINALISTS + 1) * max(0.01, 2 * self.best_seconds)

    @contextlib.contextmanager
    def _doing(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.spent[activity] += time.monotonic() - start

    def _record(self, candidate: Candidate, seconds: float | None, **outcome: Any) -> records.Record:
        machine = self.request.machine
        where = (str(self.request.problem), machine.target.name, machine.name, machine.threads)
        return records.Record(
            *where, candidate.algorithm, candidate.version, candidate.config, seconds, **outcome
        )

    def _write(self, *written: records.Record) -> None:
        if self._path:
            records.append(self._path, *written)


def _candidate(record: records.Record) -> Candidate:
    return Candidate.of(record.algorithm, record.algorithm_version, record.config)
