"""A tuning run: for each problem the defaults, then the search, then a rematch of the finalists."""

import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from convsmith.compiler import records
from convsmith.compiler.cache import Built
from convsmith.compiler.installation import require_tvm
from convsmith.compiler.request import Request
from convsmith.core.errors import BuildError, Error, SetupError, StorageError, UnsupportedError
from convsmith.core.hardware import Machine, usable_cpus
from convsmith.core.problem import Problem
from convsmith.runtime.shim import own_shim

from .candidate import Candidate
from .worker import Worker, WorkerError

USUAL_TRIALS = 64
MAX_BUILDERS, FINALISTS = 8, 3
BUILD_TIMEOUT, LEAST_RUN_TIMEOUT = 120.0, 20.0
MARGIN = 0.99  # a challenger must beat the default by more than the noise


@dataclass(frozen=True)
class Budget:
    trials: int | None  # for each problem
    seconds: float | None  # for the whole run


@dataclass(frozen=True)
class Tuned:
    """What the search found for one problem. Times are in seconds, from the final rematch."""

    problem: Problem
    algorithm: str
    config: dict[str, Any]
    seconds: float
    default_seconds: float
    trials: int
    failures: int


Progress = Callable[[Problem, int, float], None]  # the problem, its trials so far, and its best time


def tune_all(
    requests: Sequence[Request], budget: Budget, path: Path | None, progress: Progress = lambda *_: None
) -> Iterator[Tuned]:
    end = time.monotonic() + (budget.seconds or math.inf)
    trials = budget.trials or (math.inf if budget.seconds else USUAL_TRIALS)
    require_tvm()
    for request in requests:
        request.machine.target.require_runnable()
    if path:
        records.append(path)
    if any(isinstance(request.machine, Machine) for request in requests):
        own_shim()
    with contextlib.ExitStack() as stack:
        crew = _Crew(stack, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="convsmith-"))))
        for done, request in enumerate(requests):
            now = time.monotonic()
            yield _Contest(request, crew, path, progress).run(
                trials, now + (end - now) / (len(requests) - done)
            )


class _Crew:
    """The workers. The first builder also searches."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path) -> None:
        self.builders = [stack.enter_context(Worker()) for _ in range(min(usable_cpus(), MAX_BUILDERS))]
        self.runner = stack.enter_context(Worker())
        self.folder, self.builds = folder, 0
        for builder in self.builders:
            builder.submit("convsmith.tuning.worker:import_tvm_quickly")
        for builder in self.builders:
            builder.result()

    def search(self, function: str, *args: Any) -> Any:
        return self.builders[0].call(f"convsmith.tuning.search:{function}", *args)

    def build(self, request: Request, candidates: Sequence[Candidate]) -> dict[Candidate, Built | Error]:
        """All builds end before this returns, so that nothing runs beside a timing."""
        waiting, idle = list(candidates), list(self.builders)
        busy: dict[Any, tuple[Worker, Candidate]] = {}
        outcomes: dict[Candidate, Built | Error] = {}
        while waiting or busy:
            while waiting and idle:
                worker, candidate, self.builds = idle.pop(), waiting.pop(0), self.builds + 1
                folder = self.folder / str(self.builds)
                worker.submit(
                    "convsmith.tuning.builder:build", request, candidate, folder, timeout=BUILD_TIMEOUT
                )
                busy[worker.connection] = worker, candidate
            for connection in wait(list(busy), BUILD_TIMEOUT) or list(busy):
                worker, candidate = busy.pop(connection)
                idle.append(worker)
                try:
                    outcomes[candidate] = worker.result()
                except (BuildError, UnsupportedError, WorkerError) as error:
                    outcomes[candidate] = error
                    if isinstance(error, WorkerError):
                        worker.call("convsmith.tuning.worker:import_tvm_quickly")
        return {candidate: outcomes[candidate] for candidate in candidates}


class _Contest:
    """The search for one problem."""

    def __init__(self, request: Request, crew: _Crew, path: Path | None, progress: Progress) -> None:
        self.request, self.crew, self.path, self.progress = request, crew, path, progress
        self.times: dict[Candidate, float | None] = {}
        self.built: dict[Candidate, Built] = {}  # checked and timed in this run
        self.errors: list[Error] = []
        self.trials = 0

    def run(self, trials: float, deadline: float) -> Tuned:
        batch = 3 * len(self.crew.builders)
        self.crew.runner.submit("convsmith.tuning.runner:prepare", self.request)
        default, *others = self.crew.search("defaults", self.request)
        self.crew.runner.result()
        champions = self._recall({default.algorithm: default, **{other.algorithm: other for other in others}})
        self._try(list(dict.fromkeys([default, *champions])))
        waiting = [candidate for candidate in others if candidate not in self.times]
        while self.trials < trials and time.monotonic() + self._rematch_seconds() < deadline:
            waiting = waiting or self.crew.search("propose", self.request, self.times, batch)
            if not waiting:
                break
            count = int(min(batch, trials - self.trials))
            self._try(waiting[:count])
            del waiting[:count]
        if not self.built:
            raise BuildError(
                f"every candidate failed for {self.request.problem}: {self.errors[0]}"
            ) from self.errors[0]
        return self._rematch(default)

    def _recall(self, defaults: dict[str, Candidate]) -> list[Candidate]:
        """Take in what earlier runs on this machine measured. Returns their winner, to be measured again."""
        machine, winner = self.request.machine, list[Candidate]()
        for record in records.read(self.path, self.request.problem, machine.target.name):
            default = defaults.get(record.algorithm)
            if record.is_from(machine) and default and default.version == record.algorithm_version:
                candidate = Candidate.of(record.algorithm, record.algorithm_version, record.config)
                if record.config.keys() == default.config.keys():
                    self.times[candidate] = record.seconds
                    winner = [candidate] if record.final else winner
        return winner

    def _ranking(self) -> list[Candidate]:
        return sorted(self.built, key=lambda candidate: self.times[candidate] or 0)

    def _best_seconds(self) -> float:
        return (self.times[self._ranking()[0]] or 0) if self.built else 0

    def _rematch_seconds(self) -> float:
        return 0.5 + 11 * (FINALISTS + 1) * max(0.008, 2 * self._best_seconds())

    def _try(self, candidates: Sequence[Candidate]) -> None:
        for candidate, built in self.crew.build(self.request, candidates).items():
            self.trials += 1
            self.times[candidate] = None
            if isinstance(built, UnsupportedError):
                continue  # over this run's workspace limit, which says nothing to another run
            try:
                if isinstance(built, Error):
                    raise built
                seconds = self._measure(built)
            except (SetupError, StorageError):
                raise
            except Error as error:
                self.errors.append(error)
                self._record(candidate, None, error=str(error))
                self.crew.runner.call("convsmith.tuning.runner:prepare", self.request)
            else:
                self.times[candidate], self.built[candidate] = seconds, built
                self._record(candidate, seconds)
            self.progress(self.request.problem, self.trials, self._best_seconds())

    def _measure(self, built: Built) -> float:
        best = self.built[self._ranking()[0]] if self.built else None
        timeout = LEAST_RUN_TIMEOUT + max(self.request.problem.flops / 1e8, 200 * self._best_seconds())
        measured = self.crew.runner.call(
            "convsmith.tuning.runner:measure", self.request, built, best, timeout=timeout
        )
        return float(measured * (self._best_seconds() if best else 1))

    def _rematch(self, default: Candidate) -> Tuned:
        finalists = list(dict.fromkeys([*[default] * (default in self.built), *self._ranking()[:FINALISTS]]))
        timed = self.crew.runner.call(
            "convsmith.tuning.runner:rematch", [self.built[each] for each in finalists]
        )
        times = dict(zip(finalists, timed, strict=True))
        ranked = sorted(finalists, key=lambda each: times[each] * (MARGIN if each == default else 1))
        for candidate in reversed(ranked):
            self._record(candidate, times[candidate], final=True)
        winner = ranked[0]
        return Tuned(
            self.request.problem,
            winner.algorithm,
            winner.config,
            times[winner],
            timed[0],
            self.trials,
            len(self.errors),
        )

    def _record(self, candidate: Candidate, seconds: float | None, **outcome: Any) -> None:
        machine = self.request.machine
        where = (str(self.request.problem), machine.target.name, machine.name, machine.threads)
        if self.path:
            what = (candidate.algorithm, candidate.version, candidate.config)
            records.append(self.path, records.Record(*where, *what, seconds, **outcome))
