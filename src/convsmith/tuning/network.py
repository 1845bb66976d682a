"""The search for a whole network.

A generation tries one candidate for many kernels at once, in one program, and the steps' own clocks tell them
apart. Those that gained form a contender, which is crowned only if the whole network is faster with it.
"""

import contextlib
import dataclasses
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from convsmith.compiler import cache, records, steps
from convsmith.compiler.records import Record
from convsmith.compiler.request import Request
from convsmith.compiler.worker import Worker
from convsmith.core.errors import Error
from convsmith.core.problem import Problem
from convsmith.network.building import Builders, Weights
from convsmith.network.checking import error_bound
from convsmith.network.passes import bands
from convsmith.network.recipe import Recipe
from convsmith.runtime.program import Program

from . import crowding
from .candidate import Candidate
from .contest import FINAL_ROUNDS, PROPOSE, Tuned
from .session import DEFAULT_SECONDS, START_SECONDS, Budget
from .standings import STEADY

TRIAL_ROUNDS, VERDICT_ROUNDS, RACE_SECONDS = 5, 7, 0.4
PROMISING = 0.985  # times the champion's time for the same steps
PROPOSALS = 3  # asked for at once
RACE_TIMEOUT = 600.0

Winners = Mapping[str, Candidate]  # by key


@dataclass(eq=False)
class Subject:
    """What one record decides: the kernel of all steps that are alike, or the bands of a chain."""

    key: str
    problem: Problem
    request: Request | None
    default: Candidate
    waiting: list[Candidate]
    measured: dict[Candidate, float | None] = field(default_factory=dict)  # on the first timing's scale
    errors: list[Error] = field(default_factory=list)
    trials: int = 0
    is_exhausted: bool = False


class NetworkSearch(contextlib.AbstractContextManager["NetworkSearch"]):
    """`champion` holds what was found so far, also after an interruption."""

    def __init__(self, recipe: Recipe, path: Path | None) -> None:
        self._machine, self._path = recipe.choices.machine, path
        self._machine.target.require_runnable()
        if path:
            records.append(path)
        self._stored, self._usual = recipe.choosing(records=path), recipe.choosing(records=None, winners={})
        self.planner, self._weights = recipe.planner(), Weights()
        self._bound = error_bound(self.planner.reading) / 2
        self._stack = contextlib.ExitStack()
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="convsmith-")))
        self._builders, self._searcher = (
            self._stack.enter_context(Builders()),
            self._stack.enter_context(Worker()),
        )
        self._runner = self._stack.enter_context(Worker({"OMP_NUM_THREADS": str(self._machine.threads)}))
        self._built: set[Path] = set()  # cache entries that only this search has asked for
        self.subjects: dict[str, Subject] = {}
        self.champion: dict[str, Candidate] = {}
        self.history: list[float] = []  # the whole network's time after each generation
        self.seconds: dict[str, float] = {}  # the champion's, by key; the whole network's under ""
        self.default_seconds: dict[str, float] = {}

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        kept = {
            cache.folder_for(self._request(key, each))
            for key, each in self.champion.items()
            if self.subjects[key].request
        }
        for folder in self._built - kept:
            shutil.rmtree(folder, ignore_errors=True)

    def run(
        self, budget: Budget, start: float, progress: Callable[["NetworkSearch"], None] = lambda _: None
    ) -> None:
        choices = self._stored.choices
        missing = [
            r for r in dict.fromkeys(map(choices.request, self.planner.steps(choices))) if not steps.find(r)
        ]
        budget.expect_defaults(
            start, 2 * START_SECONDS + DEFAULT_SECONDS * len(missing) / self._builders.count
        )
        self._searcher.call("convsmith.compiler.worker:import_tvm_quickly")
        self._enrol()
        self.seconds = _by_key(*self._race([self.champion], TRIAL_ROUNDS)[0][0])
        closing = 5 * FINAL_ROUNDS * self.seconds[""] + 2
        budget.expect_defaults(start, closing)
        self.history.append(self.seconds[""])
        for_each_trial = START_SECONDS  # the builders may have to start
        while (most := (budget.end(start) - closing - (now := time.monotonic())) / for_each_trial) >= 1 and (
            trial := self._proposals(budget.most_trials, most)
        ):
            self._generation(trial)
            self.history.append(self.seconds[""])
            for_each_trial = (time.monotonic() - now) / len(trial)
            progress(self)
        self._settle()

    def recipe(self) -> Recipe:
        return self._stored.choosing(
            winners={key: self._record(key, each) for key, each in self._news(self.champion).items()}
        )

    def results(self) -> list[Tuned]:
        """A time is that of all the steps that the record decides."""
        return [
            Tuned(
                each.problem,
                winner.algorithm,
                winner.config,
                self.seconds[key],
                default,
                each.trials,
                len(each.errors),
            )
            for key, each in self.subjects.items()
            if key in self.seconds
            for winner, default in [(self.champion[key], self.default_seconds.get(key, self.seconds[key]))]
        ]

    def _enrol(self) -> None:
        """New bands bring new kernels."""
        for chain in (chain for chain in self.planner.chains if chain.key not in self.subjects):
            usual = chain.usual_bands(self._machine)
            default, stored, *others = (
                Candidate.of(bands.ALGORITHM, 1, {"bands": count})
                for count in (usual, self._stored.choices.bands(chain), *chain.rival_counts(self._machine))
            )
            self.subjects[chain.key] = Subject(chain.key, chain.layers[1]["problem"], None, default, others)
            self.champion[chain.key] = stored
        choices = self.recipe().choices
        for request in map(choices.request, self.planner.steps(choices)):
            if isinstance(request, Request) and request.key not in self.subjects:
                plain = request.with_records(())
                defaults, _, allowed = self._searcher.call("convsmith.tuning.search:openings", plain, plain)
                stored_ones = (
                    Candidate.of(r.algorithm, r.algorithm_version, r.config) for r in request.records
                )
                self.subjects[request.key] = Subject(
                    request.key, request.problem, plain, defaults[0], defaults[1:2]
                )
                self.champion[request.key] = next((c for c in stored_ones if c[:2] in allowed), defaults[0])

    def _proposals(self, most_trials: float, most: float) -> Winners:
        """Chains come first, since they decide which kernels there are. Heavy kernels get more trials."""
        open_ones = [
            each for key, each in self.subjects.items()
            if key in self.seconds and each.trials < most_trials and not each.is_exhausted
        ]  # fmt: skip
        count = int(min(most, len(open_ones)))
        if chains := [each for each in open_ones if each.waiting and not each.request]:
            return {each.key: each.waiting.pop(0) for each in chains[:count]}
        merits = {each: self.seconds[each.key] / (each.trials + 1) for each in open_ones if each.request}
        best_first = sorted(merits, key=merits.__getitem__, reverse=True)[:count]
        due = [each for each in best_first if merits[each] >= max(merits.values()) / 3]
        for each in (each for each in due if not each.waiting):
            each.measured.setdefault(self.champion[each.key], self.seconds[each.key])
            each.waiting = self._searcher.call(PROPOSE, each.request, each.measured, PROPOSALS)
            each.is_exhausted = not each.waiting
        trial = {each.key: each.waiting.pop(0) for each in due if each.waiting}
        return trial or (self._proposals(most_trials, most) if due else {})

    def _generation(self, proposed: Winners) -> None:
        trial = self._buildable(proposed)
        try:
            (old, new), is_busy = self._race([self.champion, self.champion | trial], TRIAL_ROUNDS)
        except Error as error:  # which of them did it is unknown
            for key, candidate in trial.items():
                self._fail(key, candidate, error)
            return
        ratios = {key: float(np.median(_rounds(*new, key) / _rounds(*old, key))) for key in trial}
        for key, candidate in trial.items():
            subject = self.subjects[key]
            scale = subject.measured.setdefault(self.champion[key], self.seconds[key]) or self.seconds[key]
            subject.measured[candidate], subject.trials = scale * ratios[key], subject.trials + 1
        if not is_busy and (better := {key: trial[key] for key in trial if ratios[key] < PROMISING}):
            self._challenge(better)

    def _buildable(self, proposed: Winners) -> dict[str, Candidate]:
        requests = {
            key: self._request(key, each) for key, each in proposed.items() if self.subjects[key].request
        }
        missing = {key: request for key, request in requests.items() if not steps.find(request)}
        self._built.update(map(cache.folder_for, missing.values()))
        trial = dict(proposed)
        for key, outcome in zip(missing, self._builders.each(list(missing.values())), strict=True):
            if isinstance(outcome, Error):
                self._fail(key, trial.pop(key), outcome)
        return trial

    def _challenge(self, better: Winners) -> None:
        """The best of many timings is partly luck, so each gain must show again, and in the whole."""
        (old, new), is_busy = self._race([self.champion, self.champion | dict(better)], VERDICT_ROUNDS)
        kept = {
            key: better[key]
            for key in better
            if np.median(_rounds(*new, key) / _rounds(*old, key)) < PROMISING
        }
        gain = np.median(_rounds(*new, "") / _rounds(*old, ""))
        if kept and gain < 1 and not is_busy:
            self.champion |= kept
            self._enrol()
            is_same = len(kept) == len(better)
            timed = _by_key(*new) if is_same else _by_key(*self._race([self.champion], TRIAL_ROUNDS)[0][0])
            scale = self.seconds[""] * gain / timed[""]  # the machine drifts
            self.seconds = {key: seconds * scale for key, seconds in timed.items()}
            self._write(kept)

    def _settle(self) -> None:
        """The champion must beat the defaults steadily, or they stay."""
        defaults = {key: each.default for key, each in self.subjects.items()}
        (usual, tuned), is_busy = self._race([defaults, self.champion], FINAL_ROUNDS)
        self.default_seconds, self.seconds = _by_key(*usual), _by_key(*tuned)
        if is_busy:
            crowding.warn("nothing was crowned or recorded on those timings")
            return
        if np.mean(_rounds(*tuned, "") < _rounds(*usual, "")) < STEADY:
            self.champion, self.seconds = defaults, self.default_seconds
        self._write({key: each for key, each in self.champion.items() if key in self.seconds})

    def _race(
        self, entrants: Sequence[Winners], rounds: int
    ) -> tuple[list[tuple[Program, np.ndarray]], bool]:
        """Each one's program and its steps' times, and whether the machine was busy."""
        programs = []
        for winners in entrants:
            changed = {
                k: self._record(k, each) for k, each in winners.items() if each != self.subjects[k].default
            }
            programs.append(
                self.planner.program(
                    self._usual.choosing(winners=changed).choices, self._weights, self._builders
                )
            )
        weights = self._folder / f"{self._weights.bytes}.bin"
        if not weights.exists():
            self._weights.block().tofile(weights)
        call = ("convsmith.tuning.network_runner:race", programs, weights, self._bound, rounds, RACE_SECONDS)
        times, waiting = self._runner.call(*call, timeout=RACE_TIMEOUT)
        return list(zip(programs, times, strict=True)), crowding.is_too_busy(waiting)

    def _fail(self, key: str, candidate: Candidate, error: Error) -> None:
        subject = self.subjects[key]
        subject.measured[candidate], subject.trials = None, subject.trials + 1
        subject.errors.append(error)

    def _request(self, key: str, candidate: Candidate) -> Request:
        request = self.subjects[key].request
        assert request
        return request.with_records((self._record(key, candidate),))

    def _record(self, key: str, candidate: Candidate) -> Record:
        where = (key, self._machine.target.name, self._machine.name, self._machine.threads)
        return Record(*where, candidate.algorithm, candidate.version, candidate.config, None, final=True)

    def _news(self, winners: Winners) -> Winners:
        """A default needs a record only to unseat another."""
        known = self._stored.choices.leaders
        return {
            key: each for key, each in winners.items() if each != self.subjects[key].default or known(key)
        }

    def _write(self, winners: Winners) -> None:
        if self._path:
            timed = [key for key in self._news(winners) if key in self.seconds]
            written = (
                dataclasses.replace(self._record(k, winners[k]), seconds=self.seconds[k]) for k in timed
            )
            records.append(self._path, *written)


def _rounds(program: Program, times: np.ndarray, key: str) -> np.ndarray:
    """The seconds in each round of the steps with that key; of all, for ""."""
    return np.asarray(times[:, [not key or key in step.keys for step in program.steps]].sum(axis=1))


def _by_key(program: Program, times: np.ndarray) -> dict[str, float]:
    keys = dict.fromkeys(["", *(key for step in program.steps for key in step.keys)])
    return {key: float(np.median(_rounds(program, times, key))) for key in keys}
