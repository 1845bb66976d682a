"""All that a network is made from, so that it can be planned again: tuned, or for other targets."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from convsmith.compiler import eviction
from convsmith.core.errors import ArgumentError
from convsmith.runtime.network import Network

from . import cache
from .building import Builders, Weights
from .checking import require_right_definitions
from .planning import Choices, Planner, Read, Reading


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path: ...

    @property
    def identity(self) -> object: ...

    def read(self, scale: int) -> Reading: ...

    def expected(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class Recipe:
    model: Model
    choices: Choices

    @staticmethod
    def of(network: Network) -> "Recipe":
        if not isinstance(network._recipe, Recipe):
            raise ArgumentError("this network is from an export, which holds no model; use compile_network")
        return network._recipe

    def choosing(self, **changes: Any) -> "Recipe":
        return Recipe(self.model, dataclasses.replace(self.choices, **changes))

    def planner(self) -> Planner:
        planner = Planner(self.model.read)
        require_right_definitions(planner)
        return planner

    @eviction.afterwards()
    def network(self, planner: Planner | None = None) -> Network:
        """It is loaded at once, so that the cache may be deleted under it."""
        model = self.model
        program, weights = cache.planned(
            model.identity, model.folder, self.choices, lambda: planner or self.planner()
        )
        network = Network(program, functools.partial(cache.executable, program, weights), self)
        if not program.target.missing():
            network._executable  # noqa: B018
        return network


@eviction.afterwards()
def in_memory(read: Read, choices: Choices) -> Network:
    """For a model that has no file, and whose weights may soon change. Only its kernels are cached."""
    planner, weights = Planner(read), Weights()
    with Builders() as builders:
        program = planner.program(choices, weights, builders)
    loaded = cache.executable(program, weights.block())
    return Network(program, lambda: loaded)
