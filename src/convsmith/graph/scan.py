"""Running sums and products."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .operation import Arrays, Operation, Region, Run, TensorType, replaced
from .pad import pad
from .reduce import How, neutral
from .scalars import ON_ARRAYS
from .structure import Tensor, constant, one
from .views import flipped, sliced


@dataclass(frozen=True)
class Scan(Operation):
    """Each result joins the one before it along the axis with its own element of x."""

    name: ClassVar[str] = "scan"

    how: How
    axis: int

    def result_types(self, x: TensorType) -> tuple[TensorType]:
        return (x,)

    def input_regions(self, result: Region, x: TensorType) -> tuple[Region]:
        return (replaced(result, self.axis, Run(0, x.shape[self.axis])),)

    def reference(self, x: np.ndarray) -> Arrays:
        return (ON_ARRAYS[self.how].accumulate(x, self.axis, x.dtype),)  # type: ignore[attr-defined]


def scan(how: How, x: Tensor, axis: int, *, is_exclusive: bool = False, is_reversed: bool = False) -> Tensor:
    """An exclusive scan leaves out each result's own element."""
    x = flipped(x, axis) if is_reversed else x
    if is_exclusive:
        start = constant(neutral(how, x.dtype), x.dtype)
        x = sliced(
            pad(x, replaced([(0, 0)] * x.rank, axis, (1, 0)), "constant", start), axis, Run(0, x.shape[axis])
        )
    y = one(Scan(how, axis), x)
    return flipped(y, axis) if is_reversed else y
