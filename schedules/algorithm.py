"""What an algorithm is."""

import abc
import functools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, cast

from tvm.tirx import PrimFunc

from convsmith.core.hardware import Machine, Target
from convsmith.core.operands import Fusion
from convsmith.core.problem import Problem
from convsmith.graph.step import StepProblem
from convsmith.ops.arithmetic import Arithmetic
from convsmith.ops.convolution import Convolution
from convsmith.ops.geometry import LONGEST_FLOAT_SUM, Geometry
from convsmith.ops.subpixel import FoldedConvolution, folded
from convsmith.runtime.gpu.target import Device
from convsmith.runtime.targets import Hardware

Config = dict[str, Any]
Knobs = dict[str, tuple[Any, ...]]
Features = dict[str, float]


class Counts(tuple[int, ...]):
    """The values to try for a knob that takes any positive number, as one tuned on another machine may."""


@dataclass(frozen=True)
class Job:
    problem: Problem
    hardware: Hardware
    fast_math: bool = True
    reproducible: bool = True
    fusion: Fusion | None = None  # in a network
    folds_phases: bool = False  # see ops/subpixel.py
    widens_weights: bool = False  # 4-bit ones are then not kept two to a byte

    @property
    def step(self) -> StepProblem:
        """The problem, where it is no convolution."""
        return cast(StepProblem, self.problem)

    @functools.cached_property
    def geometry(self) -> Geometry:
        stated = Geometry.of(self.problem, self.fusion)
        return folded(stated) if self.folds_phases else stated

    def with_channels(self, inputs: int, outputs: int) -> "Job":
        """The job as a register tile sees it, whose broadcast values and lanes stand for something else."""
        seen = replace(self)
        vars(seen)["geometry"] = replace(self.geometry, inputs=inputs, outputs=outputs)
        return seen

    @property
    def machine(self) -> Machine:
        assert isinstance(self.hardware, Machine)
        return self.hardware

    @property
    def device(self) -> Device:
        assert isinstance(self.hardware, Device)
        return self.hardware

    @property
    def target(self) -> Target:
        return self.machine.target

    @property
    def streams_from_memory(self) -> bool:
        """Whether the images are channels-last and too large for the last cache."""
        elements = math.prod(self.problem.x_shape) + math.prod(self.problem.y_shape)
        return (
            self.geometry.layout.channels_last
            and self.geometry.element.bytes * elements > self.machine.last_cache
        )

    def convolution(self, arithmetic: Arithmetic, batch: int | None = None) -> Convolution:
        kind = FoldedConvolution if self.folds_phases else Convolution
        return kind(self.problem, arithmetic, batch, self.fusion)

    @property
    def has_load_formula(self) -> bool:
        """Whether the input has a prologue.

        A copy of the input then pays, since it applies that only once.
        """
        x = self.fusion and self.fusion.x
        return bool(x and x.formula.operators)

    @property
    def has_small_pairs(self) -> bool:
        return bool(self.fusion and self.fusion.has_small_pairs)

    @property
    def is_symmetric(self) -> bool:
        return bool(self.fusion and self.fusion.is_symmetric)

    @property
    def has_cold_weights(self) -> bool:
        return bool(self.fusion and self.fusion.has_cold_weights)


class Scheduled(NamedTuple):
    functions: dict[str, PrimFunc]  # by role; see Artefact.entries
    packed_bytes: int = 0


class Algorithm(abc.ABC):
    """A stateless way to compute a convolution, or another step of a network."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # rises when stored configs lose their meaning
    directions: ClassVar[tuple[str, ...]] = ("forward", "backward_data")
    later_knobs: ClassVar[Config] = {}  # each with the value that a config means if it lacks it

    def serves(self, problem: object) -> bool:
        """Whether the problem is of its kind."""
        return isinstance(problem, Problem) and problem.direction in self.directions

    def refusal(self, job: Job) -> str | None:
        """Why it doesn't take the job. None promises a right result for every config without a fault."""
        if job.geometry.has_long_sums and "forward" in self.directions:
            return f"a float32 sum of more than {LONGEST_FLOAT_SUM} terms would round too much"
        return None

    def is_preferred(self, job: Job) -> bool:
        """Whether its default is expected to beat those of the algorithms listed after it."""
        return True

    def claims(self, job: Job) -> bool:
        """Whether it both takes the job and is preferred for it."""
        return not self.refusal(job) and self.is_preferred(job)

    @abc.abstractmethod
    def knobs(self, job: Job) -> Knobs:
        """The search space."""

    @abc.abstractmethod
    def default(self, job: Job) -> Config:
        """A config worked out from the registers and the caches. It doesn't depend on the thread count."""

    def frugal_defaults(self, job: Job) -> list[Config]:
        """Lists the configs to try where the default needs more workspace than the caller allows."""
        return []

    def conflict(self, job: Job, config: Config) -> str | None:
        """Why knob values that are each allowed don't go together."""
        return None

    def features(self, job: Job, config: Config) -> Features:
        """What the cost model should know of a config, beside its knobs."""
        return {}

    @abc.abstractmethod
    def schedule(self, job: Job, config: Config) -> Scheduled:
        """Define and schedule the functions."""

    def space(self, job: Job) -> Knobs:
        """The knobs, each with its default among its values."""
        default = self.default(job)
        return {name: tuple(sorted({*values, default[name]})) for name, values in self.knobs(job).items()}

    def completed(self, job: Job, stored: Config) -> Config:
        knobs = self.knobs(job)
        if "images" not in knobs and stored.get("images") == 1:
            stored = {name: value for name, value in stored.items() if name != "images"}
        return {name: value for name, value in self.later_knobs.items() if name in knobs} | stored

    def fault(self, job: Job, config: Config) -> str | None:
        """Why the config, which may come from a file, can't be built."""
        knobs = self.knobs(job)
        if config.keys() != knobs.keys():
            return f"its knobs are {sorted(config)}; expected {sorted(knobs)}"
        for name, value in config.items():
            is_count = isinstance(knobs[name], Counts) and type(value) is int and value > 0
            if not is_count and (type(value) is not type(knobs[name][0]) or value not in knobs[name]):
                return f"{name} is {value!r}; expected one of {knobs[name]}"
        return self.conflict(job, config)


class Probe(Algorithm):
    """No convolution, but a kernel that measures one of the hardware's limits."""

    def knobs(self, job: Job) -> Knobs:
        return {}

    def default(self, job: Job) -> Config:
        return {}

    def configs(self, job: Job) -> list[Config]:
        """The fastest of them counts."""
        return [{}]
