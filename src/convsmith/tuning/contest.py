"""The search for one problem: the defaults, then proposals, and rematches that settle the winner."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..compiler import records
from ..compiler.request import Request
from ..compiler.worker import WorkerError
from ..core.errors import BuildError, DeviceError, Error, UnsupportedError
from ..core.problem import Problem
from ..runtime.built import Built
from . import crowding
from .candidate import Binary, Candidate
from .runners import Runners
from .standings import Standings

LEAST_RUN_TIMEOUT = 20.0
FINALISTS, SEMIFINALISTS, TRIALS_PER_SEMIFINALIST = 3, 8, 6
FINAL_ROUNDS, INTERIM_ROUNDS, UNCONTESTED_ROUNDS = 15, 7, 3
CLEAR_LEAD = 0.97  # worth a rematch at once, so that a stopped run keeps it
CONTENDER = 1.1  # times the champion's time; no luck explains more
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
        crew: Runners,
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
        self.opening_seconds = 0.0  # for the default, and earlier runs' best
        self.is_exhausted = self._was_busy = False
        self.errors: list[tuple[Candidate, Error]] = []
        self.history: list[float] = []  # the best time after each trial; 0 until there is one
        self.spent = collections.defaultdict[str, float](float)  # seconds, by activity
        self._standings = Standings()
        self._recalled: set[Candidate] = set()  # earlier runs' trials
        self._unkept: set[Candidate] = set()
        self._by_code: dict[str, Candidate] = {}
        self._outsiders: dict[Candidate, Built] = {}
        self._verdict: dict[Candidate, float] = {}  # the last rematch's times, the winner first
        self._waiting: list[Candidate] = []
        self._default: Candidate | None = None
        self._usual: Candidate | None = None  # the default when nothing is ruled out

    @property
    def best_seconds(self) -> float:
        return self._standings.best_seconds

    def search(self, trials: float, deadline: float) -> None:
        """Goes on until this problem has had `trials` in all, and ends with a rematch by the deadline."""
        if self._default is None:
            start = time.monotonic()
            self._begin()
            self.opening_seconds = time.monotonic() - start
        while self.trials < trials and self._affordable(deadline) >= 1:
            with self._doing("proposing"):
                self._waiting = self._waiting or self._crew.search(
                    self._propose, self.request, self._standings.times, self._crew.batch
                )
            if not self._waiting:
                self.is_exhausted = True
                break
            count = int(min(self._crew.batch, trials - self.trials, max(self._affordable(deadline), 1)))
            batch, self._waiting = self._waiting[:count], self._waiting[count:]
            self._try(batch)
            if not self._was_busy and (leaders := self._standings.challengers(CLEAR_LEAD)):
                self._rematch(leaders[:2], INTERIM_ROUNDS)
        if semifinalists := self._semifinalists():
            self._rematch(semifinalists, INTERIM_ROUNDS)
        finalists = self._finalists()
        is_contested = finalists or self._outsiders or self._standings.champion != self._default
        self._rematch(finalists, FINAL_ROUNDS if is_contested else UNCONTESTED_ROUNDS)

    def result(self) -> Tuned | None:
        winner = next((each for each in self._verdict if each in self._standings.built), None)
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

    def winner(self) -> Built | None:
        built = self._standings.built
        return next((built[each] for each in self._verdict if each in built), None)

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
        self._standings.times |= recalled
        self._recalled = set(recalled)
        rivals = [each for each in (*champions, *timed[:1]) if each[:2] in allowed]
        self._try(list(dict.fromkeys([self._default, *rivals])))
        self._waiting = [each for each in defaults if each not in self._standings.times]
        # A narrowed search must not unseat what `compile` gives unless it beats that too.
        outsiders = [
            each
            for each in dict.fromkeys([self._usual, *champions])
            if each and each not in self._standings.built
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
                self._standings.times[candidate] = None
                self.trials += 1
            elif isinstance(made, Error):
                self._fail(candidate, made)
            elif self._by_code.setdefault(made.fingerprint, candidate) != candidate:
                twins[candidate] = self._by_code[made.fingerprint]
            else:
                fresh[candidate] = made.built
        while fresh:  # until one has been timed, there is nothing to time the others against
            self._measure(
                {each: fresh.pop(each) for each in list(fresh)[: None if self._standings.built else 1]}
            )
        for candidate, twin in twins.items():
            if candidate not in self._standings.times:
                self.duplicates += 1
                seconds = self._standings.times[candidate] = self._standings.times[twin]
                if twin not in self._unkept:
                    error = None if seconds else "the same code failed before"
                    self._write(self._record(candidate, seconds, error=error))

    def _measure(self, binaries: dict[Candidate, Built]) -> None:
        standings = self._standings
        champion = standings.champion and standings.built[standings.champion]

        def call(candidate: Candidate) -> tuple[Any, ...]:
            return "convsmith.tuning.runner:measure", self.request, binaries[candidate], champion

        with self._doing("timing"):
            for candidate, outcome in self._crew.run_each(
                self.request, list(binaries), call, self._timeout()
            ):
                if isinstance(outcome, Error):
                    self._fail(candidate, outcome)
                    continue
                self.spent["checking"] += outcome.checking_seconds
                self.spent["timing"] -= outcome.checking_seconds
                standings.enter(candidate, binaries[candidate], outcome.time)
                self._note(candidate, is_kept=not crowding.is_too_busy(outcome.waiting))

    def _fail(self, candidate: Candidate, error: Error) -> None:
        self._standings.times[candidate] = None
        self.errors.append((candidate, error))
        self._note(candidate, str(error))

    def _note(self, candidate: Candidate, error: str | None = None, *, is_kept: bool = True) -> None:
        """A time from a busy machine still guides this search, but no later one."""
        if not is_kept:
            self._unkept.add(candidate)
        if candidate not in self._recalled:
            if is_kept:
                self._write(self._record(candidate, self._standings.times[candidate], error=error))
            self.trials += 1
            self.history.append(self.best_seconds)
        self._progress(self)

    def _semifinalists(self) -> list[Candidate]:
        most = min(self.trials // TRIALS_PER_SEMIFINALIST, SEMIFINALISTS)
        found = self._standings.challengers(CONTENDER)[:most]
        return found if len(found) > FINALISTS else []

    def _finalists(self) -> list[Candidate]:
        return self._standings.challengers(CONTENDER)[:FINALISTS]

    def _rematch(self, challengers: Sequence[Candidate], rounds: int) -> None:
        if not (champion := self._standings.champion):
            return
        at_hand = self._outsiders | self._standings.built
        defaults = [each for each in (self._default, self._usual) if each and each in at_hand]
        entrants = {each: at_hand[each] for each in (champion, *defaults, *challengers, *self._outsiders)}
        call = ("convsmith.tuning.runner:rematch", rounds, *entrants.values())
        try:
            with self._doing("rematches"):
                for _ in range(1 if self._was_busy else 2):  # it may have been a passing thing
                    outcome, waiting = self._crew.run(self.request, *call, timeout=rounds * self._timeout())
                    if not (is_busy := crowding.is_too_busy(waiting)):
                        break
        except (
            WorkerError,
            DeviceError,
        ) as error:  # which of them did it is unknown, so the last verdict stands
            self.errors.append((champion, error))
            return
        times = dict(zip(entrants, outcome, strict=True))
        self._was_busy = is_busy
        if is_busy:
            crowding.warn("nothing was crowned or recorded on those timings")
            self._verdict = self._verdict or {each: times[each].warm for each in (champion, *defaults)}
            return
        self._verdict = {each: times[each].warm for each in self._standings.judge(times, defaults)}
        self._write(*(self._record(*each, final=True) for each in reversed(self._verdict.items())))

    def _timeout(self) -> float:
        return LEAST_RUN_TIMEOUT + max(self.request.problem.flops / 1e8, 200 * self.best_seconds)

    def _affordable(self, deadline: float) -> float:
        """How many trials fit before the closing rematches."""
        bursts = FINAL_ROUNDS * (len(self._finalists()) + 1) + INTERIM_ROUNDS * len(self._semifinalists())
        left = deadline - time.monotonic() - bursts * max(0.012, 4 * self.best_seconds)
        return left * max(self.trials, 2) / (sum(self.spent.values()) or 1)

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
