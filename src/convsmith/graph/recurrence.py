"""Recurrent layers.

The products with their inputs are made ahead for all times, and only the rest is serial.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from convsmith.core.formula import Formula

from . import scalars
from .elementwise import Map
from .operation import Arrays, Operation, Region, Run, TensorType, broadcast_region, whole
from .pad import pad
from .structure import Tensor, constant, emit, input_of
from .views import reshape, transpose, with_rank

UNITS = 16  # in a block of the packed weights


class Stage(NamedTuple):
    """One state is multiplied by the weights of some gates, and then some states get new values."""

    source: int
    gates: int
    updates: tuple[
        tuple[int, Formula], ...
    ]  # their inputs are the products, all states, and the other tensors


@dataclass(frozen=True)
class Recurrence(Operation):
    """Runs its stages at each time. Its results are each state's values, as `[time, batch, unit]`.

    Its inputs are each stage's weights as `[block, source unit, gate, unit]`, each state's first value as
    `[batch, unit]`, and the other tensors, which broadcast to a result. The first of those has all the times.
    """

    name: ClassVar[str] = "recurrence"
    layout = "row_major"

    stages: tuple[Stage, ...]
    states: int

    def result_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (inputs[len(self.stages) + self.states],) * self.states

    def input_regions(self, result: Region, *inputs: TensorType) -> tuple[Region, ...]:
        shape, ends = self.result_types(*inputs)[0].shape, (len(self.stages), len(self.stages) + self.states)
        region = (Run(0, shape[0]), result[1], Run(0, shape[2]))
        return (
            *(whole(each.shape) for each in inputs[: ends[0]]),
            *(broadcast_region(region[1:], shape[1:], each.shape) for each in inputs[ends[0] : ends[1]]),
            *(broadcast_region(region, shape, each.shape) for each in inputs[ends[1] :]),
        )

    def reference(self, *inputs: np.ndarray) -> Arrays:
        count, shape = len(self.stages), inputs[len(self.stages) + self.states].shape
        states = [np.broadcast_to(each, shape[1:]) for each in inputs[count : count + self.states]]
        others, history = [np.broadcast_to(each, shape) for each in inputs[count + self.states :]], []
        for time in range(shape[0]):
            for (source, gates, updates), weights in zip(self.stages, inputs, strict=False):
                products = np.einsum("nk,bkgu->gnbu", states[source], weights).reshape(gates, shape[1], -1)
                given = [*products[..., : shape[2]], *states, *(each[time] for each in others)]
                for state, formula in updates:
                    states[state] = scalars.evaluate(formula, given)
            history.append(list(states))
        return tuple(np.stack(each) for each in zip(*history, strict=True))


class Cell(NamedTuple):
    """Describes a stage.

    `update` takes the products, the states and the others, and returns new states by place.
    """

    source: int
    weights: Tensor  # as `[gate, unit, source unit]`
    update: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], dict[int, Tensor]]


def recurrence(
    cells: Sequence[Cell], first: Sequence[Tensor], others: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    stages, packed = [], []
    for source, weights, update in cells:
        gates, units, _ = weights.shape
        given = [input_of("", (), "float32") for _ in range(gates + len(first) + len(others))]
        new = update(given[:gates], given[gates : gates + len(first)], given[gates + len(first) :])
        stages.append(
            Stage(source, gates, tuple((place, _formula(each, given)) for place, each in new.items()))
        )
        padded = pad(weights, [(0, 0), (0, -units % UNITS), (0, 0)], "constant", constant(0, "float32"))
        packed.append(transpose(reshape(padded, (gates, -(-units // UNITS), UNITS, units)), (1, 3, 0, 2)))
    return emit(
        Recurrence(tuple(stages), len(first)), *packed, *first, *(with_rank(each, 3) for each in others)
    )


def _formula(result: Tensor, inputs: Sequence[Tensor]) -> Formula:
    """Joins the elementwise operations between the inputs and the result."""
    if result in inputs:
        return Formula.input(inputs.index(result))
    assert isinstance(result.operation, Map)
    return result.operation.formula.given([_formula(each, inputs) for each in result.inputs])
