"""Concatenation. Its parts are written where it needs them, so it is rarely a step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convsmith.core.errors import ArgumentError
from convsmith.core.sizes import agree, larger, smaller

from .operation import Arrays, Operation, Region, Run, TensorType, replaced
from .structure import Tensor, one
from .views import unsqueeze


@dataclass(frozen=True)
class Concat(Operation):
    name: ClassVar[str] = "concat"

    axis: int

    def result_types(self, *parts: TensorType) -> tuple[TensorType]:
        length = sum(part.shape[self.axis] for part in parts)
        return (TensorType(replaced(parts[0].shape, self.axis, length), parts[0].dtype),)

    def places(self, *parts: TensorType) -> list[Run]:
        """Where each part lies along the axis."""
        lengths = [part.shape[self.axis] for part in parts]
        return list(map(Run, itertools.accumulate(lengths, initial=0), lengths))

    def input_regions(self, result: Region, *parts: TensorType) -> tuple[Region, ...]:
        run, regions = result[self.axis], []
        is_whole = run.step != 1 or run == Run(0, self.result_types(*parts)[0].shape[self.axis])
        for start, length, _ in self.places(*parts):
            first, end = (
                smaller(larger(at - start, 0), length) for at in (run.start, run.start + run.length)
            )
            regions.append(
                replaced(result, self.axis, Run(0, length) if is_whole else Run(first, end - first))
            )
        return tuple(regions)

    def reference(self, *parts: np.ndarray) -> Arrays:
        return (np.concatenate(parts, self.axis),)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    filled = [part for part in parts if part.shape[axis : axis + 1] != (0,) and part.shape != (0,)] or parts[
        :1
    ]
    others = [replaced(part.shape, axis, 0) for part in filled]
    if len({(part.dtype, part.rank) for part in filled}) > 1 or not all(
        all(map(agree, others[0], each)) for each in others
    ):
        raise ArgumentError(f"its inputs have the shapes {[part.shape for part in parts]}, or differ in type")
    return filled[0] if len(filled) == 1 else one(Concat(axis), *filled)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis % (parts[0].rank + 1))
