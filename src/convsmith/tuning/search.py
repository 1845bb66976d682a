"""Runs in a worker: MetaSchedule's evolutionary search and XGBoost model propose what to measure next."""

import functools
import math
import random
from collections.abc import Mapping
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from convsmith.compiler.choice import accepting, choose, job_of
from convsmith.compiler.request import Request
from convsmith.schedules.algorithm import Algorithm, Job

from .candidate import Candidate
from .space import KnobFeatures, Space

FAILED = 1e9  # seconds, as MetaSchedule spells a failure
POPULATION = 48
CONTENTION = 8  # an algorithm's share of the trials falls with this power of its best time


def defaults(request: Request) -> list[Candidate]:
    """Each accepting algorithm's default; the first is what an untuned `compile` gives."""
    job, chosen = job_of(request), choose(request).artefact.algorithm
    ordered = sorted(accepting(request), key=lambda algorithm: algorithm.name != chosen)
    return [Candidate.of(algorithm.name, algorithm.version, algorithm.default(job)) for algorithm in ordered]


def propose(request: Request, measured: Mapping[Candidate, float | None], count: int) -> list[Candidate]:
    """Up to `count` new candidates; none once the spaces are exhausted."""
    searches = _searches(request)
    for search in searches:
        search.learn(measured)
    while open_searches := [search for search in searches if not search.is_exhausted]:
        fastest = min(search.best for search in searches)
        shares = [(fastest / search.best) ** CONTENTION + 1e-12 for search in open_searches]
        if found := _rng().choices(open_searches, shares)[0].propose(count):
            return found
    return []


class _Search:
    """Over one algorithm's space."""

    def __init__(self, job: Job, algorithm: Algorithm) -> None:
        self.space, self.best, self.is_exhausted = Space(job, algorithm), FAILED, False
        self.seen: set[Candidate] = set()
        self.unlearned: list[tuple[Any, Any]] = []
        self.database = ms.database.MemoryDatabase()
        self.context = ms.TuneContext(
            self.space.module,
            target="llvm",  # of the stand-in function; the builder knows the real one
            space_generator=self.space.generator(_rng()),
            search_strategy=ms.search_strategy.EvolutionarySearch(
                population_size=POPULATION,
                init_measured_ratio=0.6,
                init_min_unmeasured=1,
                genetic_num_iters=2,
                eps_greedy=0.0,
            ),
            task_name=f"{algorithm.name} {job.problem}",
            rand_state=_rng().randrange(1, 1 << 30),
            num_threads=1,
        )
        _features().spaces[self.context.task_name] = self.space

    def learn(self, measured: Mapping[Candidate, float | None]) -> None:
        for candidate, seconds in measured.items():
            if candidate.algorithm != self.space.algorithm.name or candidate in self.seen:
                continue
            self.seen.add(candidate)
            self.best = min(self.best, seconds or FAILED)
            if self.space.holds(candidate.config):
                sch = self.space.sample(Schedule(self.space.module), candidate.config)
                self.unlearned.append((sch, seconds or FAILED))

    def propose(self, count: int) -> list[Candidate]:
        self._train()
        algorithm, found = self.space.algorithm, []
        self.context.pre_tuning(1 << 30, POPULATION, database=self.database, cost_model=_model())
        for proposal in self.context.generate_measure_candidates() or []:  # the most promising first
            candidate = Candidate.of(algorithm.name, algorithm.version, self.space.config(proposal.sch.trace))
            if candidate not in self.seen and candidate not in found:
                found.append(candidate)
        self.context.post_tuning()
        self.is_exhausted = not found
        return found[:count]

    def _train(self) -> None:
        """The model learns from everything; only configs near the best become parents."""
        if self.unlearned:
            candidates = [ms.MeasureCandidate(sch, []) for sch, _ in self.unlearned]
            results = [ms.runner.RunnerResult([seconds], None) for _, seconds in self.unlearned]
            _model().update(self.context, candidates, results)
        workload = self.database.commit_workload(self.space.module)
        for sch, seconds in self.unlearned:
            copies = math.ceil(POPULATION / 4 * (self.best / seconds) ** 32) if seconds < FAILED else 0
            for _ in range(copies):
                self.database.commit_tuning_record(ms.database.TuningRecord(sch.trace, workload, [seconds]))
        self.unlearned = []


@functools.lru_cache(maxsize=1)
def _searches(request: Request) -> list[_Search]:
    return [_Search(job_of(request), algorithm) for algorithm in accepting(request)]


@functools.cache
def _rng() -> random.Random:
    return random.Random(0)


@functools.cache
def _features() -> Any:
    return KnobFeatures()


@functools.cache
def _model() -> Any:
    """One model for all problems and algorithms of a run."""
    config = ms.cost_model.xgb_model.XGBConfig(max_depth=6, eta=0.3, nthread=1)
    return ms.cost_model.XGBModel(
        extractor=_features(),
        config=config,
        num_warmup_samples=8,
        early_stopping_rounds=8,
        adaptive_training=False,
    )
