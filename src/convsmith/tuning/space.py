"""An algorithm's knobs as a MetaSchedule design space.

A knob may change the TE definition itself, which a trace can't. So the trace only samples the knobs, on a
stand-in function, and the builder makes the real schedule from the config that the decisions spell.
"""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms

from convsmith.compiler.choice import algorithms_for
from convsmith.core.problem import Problem, operand_bytes
from convsmith.core.sizes import typical_shape
from convsmith.schedules.algorithm import Algorithm, Config, Features, Job

from .candidate import Candidate
from .model import shared_model

SELECTION = 8  # a config breeds by this power of its guessed speed
# These scale the time hoped for from a neighbour.
CURIOSITY = 0.92  # for a value that is new, less and less so the further away it is
FRESH_VALUES = 3  # of a knob, after which that fades
SAME_KNOB = 1.02  # for each earlier turn of its knob in the batch
CHANCE = 0.03  # the spread of a random factor, about that of a trial's noise


class Space:
    def __init__(self, job: Job, algorithm: Algorithm) -> None:
        self.job, self.algorithm, self.knobs = job, algorithm, algorithm.space(job)
        self._default = algorithm.default(job)
        self.model, self._features = shared_model(job.hardware.target.is_cpu), dict[object, Features]()
        source = te.placeholder((1,), name="stand_in")
        function = te.create_prim_func([source, te.compute((1,), lambda i: source[i], "knobs")])
        self.module = tvm.IRModule({"main": function.with_attr("problem", f"{algorithm.name} {job.problem}")})

    def sample(self, sch: Schedule, config: Config | None = None) -> Schedule:
        """The annotations give each config its own module, by which MetaSchedule tells them apart."""
        block = sch.get_sblock("knobs")
        for name, values in self.knobs.items():
            decision = None if config is None else values.index(config[name])
            choice = sch.sample_categorical(
                list(range(len(values))), [1 / len(values)] * len(values), decision
            )
            sch.annotate(block, name, choice)
        return sch

    def holds(self, config: Config) -> bool:
        return config.keys() == self.knobs.keys() and all(config[name] in self.knobs[name] for name in config)

    def config(self, trace: Any) -> Config:
        decisions = (int(trace.get_decision(instruction)) for instruction in _samples(trace))
        return {name: values[i] for (name, values), i in zip(self.knobs.items(), decisions, strict=True)}

    def neighbours(self, tried: Mapping[Candidate, float], count: int, rng: random.Random) -> list[Config]:
        """New configs one knob away from the fastest that was tried, the most promising first."""
        timed = [(each.config, tried[each]) for each in sorted(tried, key=tried.__getitem__)]
        if not (timed := [(config, seconds) for config, seconds in timed if self.holds(config)]):
            return []
        centre, known, turns = timed[0][0], [config for config, _ in timed], []
        for name, values in self.knobs.items():
            least = {config[name]: seconds for config, seconds in reversed(timed)}
            hopes = _hopes(values, centre[name], least)
            configs = [self._turned(centre, name, value) for value in hopes]
            usable = [c for c in configs if c not in known and not self.algorithm.conflict(self.job, c)]
            hoped = np.exp(self.guess(usable)) * [hopes[config[name]] for config in usable]
            turns += [
                (hoped[i] * SAME_KNOB**rank * rng.lognormvariate(0, CHANCE), usable[i])
                for rank, i in enumerate(np.argsort(hoped))
            ]
        return [config for _, config in sorted(turns, key=lambda turn: turn[0])[:count]]

    def _turned(self, config: Config, name: str, value: Any) -> Config:
        """Where the value doesn't fit, as in a full register tile, another knob goes back to its default."""
        turned = config | {name: value}
        if not self.algorithm.conflict(self.job, turned):
            return turned
        ways = (config | {other: usual, name: value} for other, usual in self._default.items())
        return next((each for each in ways if not self.algorithm.conflict(self.job, each)), turned)

    def features(self, config: Config) -> Features:
        """Each also as its change from the problem's default, which is what a tree can't work out."""
        if (key := tuple(sorted(config.items()))) not in self._features:
            problem, usual = _usual_features(self.job)
            own = _own_features(self.job, self.algorithm, config)
            changes = {f"change_{name}": own[name] - usual[name] for name in own.keys() & usual.keys()}
            self._features[key] = problem | own | changes
        return self._features[key]

    def guess(self, configs: Sequence[Config]) -> np.ndarray:
        return self.model.guess([self.features(config) for config in configs])

    def generator(self, rng: random.Random) -> Any:
        return ms.space_generator.ScheduleFn(
            self.sample, sch_rules=[], postprocs=[_Fits(self)], mutator_probs={_TurnKnob(self, rng): 1.0}
        )


def _own_features(job: Job, algorithm: Algorithm, config: Config) -> Features:
    features: Features = {f"is_{algorithm.name}": 1}
    for name, value in config.items():
        if isinstance(value, int):
            features[f"knob_{name}"] = math.log2(max(value, 0.5))
        else:
            features[f"knob_{name}_{value}"] = 1
    return features | algorithm.features(job, config)


@functools.lru_cache(maxsize=1024)
def _usual_features(job: Job) -> tuple[Features, Features]:
    """Returns the features of the problem, and those of its default."""
    usual = next(a for a in algorithms_for(job) if a.claims(job))
    problem = _of_convolution(job) if isinstance(job.problem, Problem) else _of_step(job)
    own = _own_features(job, usual, usual.default(job))
    return {f"problem_{name}": value for name, value in problem.items()}, own


def _of_convolution(job: Job) -> Features:
    shape = job.geometry
    problem = {
        job.problem.direction: 1,
        "is_integer": shape.element.is_integer,
        "has_cold_weights": job.has_cold_weights,
        "positions": math.prod(shape.out),
        "stride": math.prod(axis.stride * axis.spacing for axis in shape.axes),
        "batch": job.problem.batch,
        **{name: getattr(shape, name) for name in ("inputs", "outputs", "groups", "taps", "rank")},
    }
    if not job.hardware.target.is_cpu:
        return problem
    pixel = shape.groups * shape.inputs * shape.element.bytes
    alignment = pixel & -pixel  # decides split loads and set conflicts
    return problem | {"pixel_alignment": alignment} | _of_machine(job, sum(operand_bytes(job.problem)))


def _of_step(job: Job) -> Features:
    result, operands = typical_shape(job.step.results[0].shape), (*job.step.inputs, *job.step.results)
    sizes = (math.prod(typical_shape(each.shape)) * np.dtype(each.access.dtype).itemsize for each in operands)
    return {"positions": math.prod(result[:-1]), "outputs": math.prod(result[-1:])} | _of_machine(
        job, sum(sizes)
    )


def _of_machine(job: Job, touched_bytes: int) -> Features:
    return {"l2_fill": touched_bytes / job.machine.l2 / job.machine.threads, "lanes": job.target.lanes}


def _hopes(values: Sequence[Any], now: Any, least: Mapping[Any, float]) -> dict[Any, float]:
    """The time to hope for from each other value of a knob, given the least that each has had so far.

    One that was never tried is taken to be a little better than the last one tried on the way to it. That
    hope fades once a knob has had many values, so that one which changes nothing can't use up the trials.
    """
    hopes, start, fading = {}, values.index(now), max(len(least) - FRESH_VALUES, 1)
    for way in (values[start + 1 :], values[:start][::-1]):
        last, steps = least[now], 0
        for value in way:
            last, steps = (least[value], 0) if value in least else (last, steps + 1)
            hopes[value] = last * CURIOSITY ** (1 / steps / fading) if steps else last
    return hopes


def _samples(trace: Any) -> list[Any]:
    return [instruction for instruction in trace.insts if instruction.kind.name == "SampleCategorical"]


@derived_object
class _Fits(ms.postproc.PyPostproc):
    """Drops configs whose knobs conflict."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: Schedule) -> bool:
        return self.space.algorithm.conflict(self.space.job, self.space.config(sch.trace)) is None

    def clone(self) -> "_Fits":
        return _Fits(self.space)


@derived_object
class _TurnKnob(ms.mutator.PyMutator):
    """MetaSchedule's own mutators leave categorical samples alone. Small turns are the likeliest."""

    def __init__(self, space: Space, rng: random.Random) -> None:
        self.space, self.rng = space, rng

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        knobs = [
            pair for pair in zip(_samples(trace), self.space.knobs.values(), strict=True) if len(pair[1]) > 1
        ]
        for instruction, values in self.rng.sample(knobs, min(len(knobs), self.rng.choice((1, 1, 2)))):
            now = int(trace.get_decision(instruction))
            weights = [i != now and 1 / abs(i - now) for i in range(len(values))]
            trace = trace.with_decision(instruction, self.rng.choices(range(len(values)), weights)[0], True)
        return trace

    def clone(self) -> "_TurnKnob":
        return _TurnKnob(self.space, self.rng)


@derived_object
class Scores(ms.cost_model.PyCostModel):
    """The model's guesses, as the evolutionary search takes them: positive, and the higher the better."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        return np.exp(
            -SELECTION * self.space.guess([self.space.config(each.sch.trace) for each in candidates])
        )
